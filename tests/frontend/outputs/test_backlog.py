"""Tests the limit on how many of a call's choices are in the engine at once."""

from headrace.frontend.inputs.job import Job
from headrace.frontend.outputs.backlog import MAX_ACTIVE_BYTES, MAX_ACTIVE_CHOICES, Backlog
from headrace.ipc.client_messages import Cancel, Generate
from headrace.ipc.payloads import Embeds, Sampling, Span
from headrace.ipc.scheduler_messages import Abort, Output, Submit
from headrace.params import SamplingParams


def job(embeds=None, **fields):
    return Job(
        params=SamplingParams(**fields),
        sampling=Sampling(max_tokens=1),
        stops=None,
        prompt=[5],
        spans=[Span(0, 1, b"", embeds)] if embeds else [],
        context=None,
        echo="",
    )


def test_large_choices_take_turns():
    backlog = Backlog([job(Embeds("float32", bytes(MAX_ACTIVE_BYTES // 8)), n=4096)])
    assert [index for index, _, _ in backlog.take()] == list(range(8))
    assert list(backlog.take()) == []
    backlog.finish(3)
    assert [index for index, _, _ in backlog.take()] == [8]


def test_a_better_priority_starts_first_and_keeps_its_index():
    backlog = Backlog([job(n=2), job(n=2, priority=-1), job()])
    started = [(index, number) for index, _, number in backlog.take()]
    assert started == [(2, 0), (3, 1), (0, 0), (1, 1), (4, 0)]


def test_waiting_choices_start_as_others_finish_and_are_cancelled_with_them(frontend):
    with frontend.dial() as raw:
        raw.send(Generate(7, [[5]] * 5, [SamplingParams(n=4096, seed=0)], False))
        ids = [frontend.expect(Submit).id for _ in range(MAX_ACTIVE_CHOICES)]
        assert not frontend.pending(200)
        frontend.emit(Output(ids.pop(9), 0, [6], "length"))
        late = frontend.expect(Submit)
        assert late.sampling.seed == MAX_ACTIVE_CHOICES % 4096
        raw.send(Cancel(7))
        assert frontend.receive() == Abort([*ids, late.id])
        replies = [raw.receive()]
        while not replies[-1].done:
            replies.append(raw.receive())
    ends = sorted((piece.index, piece.finish_reason) for each in replies for piece in each.pieces)
    assert ends == [(index, "length" if index == 9 else "abort") for index in range(5 * 4096)]


def test_a_failure_starts_no_waiting_choice(frontend):
    with frontend.dial() as raw:
        raw.send(Generate(7, [[5]] * 5, [SamplingParams(n=4096)], False))
        ids = [frontend.expect(Submit).id for _ in range(MAX_ACTIVE_CHOICES)]
        frontend.emit(Output(ids[0], 0, [6], "length"), Output(ids[1], 0, [], "error", error="NaN"))
        assert not raw.receive().done
        assert raw.receive().message == "NaN"
    assert set(frontend.expect(Abort).ids) == set(ids[2:])
    assert not frontend.pending(200)
