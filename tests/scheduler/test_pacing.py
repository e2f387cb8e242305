"""Checks the rules in `pacing.py`. The simulator covers the schedules that they lead to."""

from itertools import accumulate

from headrace.ipc.worker_messages import DraftResult, Step, StepResult
from headrace.scheduler.pacing import DraftRoom, Pipeline


def depths(gaps_ms, on_gpu=True):
    pipeline, result = Pipeline(on_gpu), []
    for now in accumulate(gaps_ms):
        pipeline.note_result(now / 1000)
        result.append(pipeline.depth)
    return result


def test_a_third_step_is_planned_only_while_steps_are_short():
    assert depths([0.7] * 10 + [20, 0.7]) == [2] * 8 + [3, 3, 2, 2]


def test_a_burst_of_results_from_long_steps_changes_nothing():
    assert set(depths([15, 0.01, 0.01] * 6)) == {2}


def test_a_cpu_never_gets_a_third_step():
    assert set(depths([0.5] * 20, on_gpu=False)) == {2}


def test_prefills_leave_room_for_as_many_drafts_as_the_worker_last_made():
    room = DraftRoom(drafting_tokens=128, limit=8192)
    assert room.reserved(32) == 0
    verified = {slot: DraftResult(3, [], None) for slot in range(20)}
    room.note_result(
        Step([*range(32)], [1] * 32, 32, [], [], []), StepResult([], verified=verified)
    )
    room.note_result(Step([1, 2], [1, 200], 1, [], [], []), StepResult([]))
    assert [room.reserved(decodes) for decodes in (0, 32, 100, 200)] == [0, 60, 28, 0]
    assert [room.budget(32, tokens) for tokens in (32, 196, 256, 257, 8192)] == [96, 60, 0, 96, 0]
    assert room.budget(200, 300) == 0
