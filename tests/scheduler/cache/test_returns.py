"""Tests the policies for conversations that return: what is kept, where, and who goes first."""

import pytest

from headrace.ipc.worker_messages import HostMemory
from headrace.scheduler.planner import MAX_PASSED
from tests.scheduler.test_scheduler import Engine, prompt

LENGTH = 160  # Ten blocks.


def with_host(blocks=24, units=100, min_tokens=16, **limits):
    return Engine([(None, blocks)], host=HostMemory(units, 1000, [1], min_tokens), **limits)


def conversation(number, more=0):
    return prompt(LENGTH + more, 1000 * number)


def test_the_two_tiers_sizes_add_up():
    engine = with_host(blocks=44, units=50)
    for number in range(8):
        engine.hit(conversation(number))
    assert [engine.hit(conversation(number, 1)) for number in range(8)] == [LENGTH] * 8
    stats = engine.scheduler.stats()
    assert stats.cached_tokens == 8 * LENGTH and stats.host_cached_tokens > 6 * LENGTH
    assert 36_000 <= stats.host_bytes_used <= stats.host_bytes_total == 50_000


def test_a_cycle_that_is_longer_than_both_tiers_keeps_some_of_its_hits():
    engine = with_host(units=50)
    for turn in range(6):
        hits = [engine.hit(conversation(number, 2 * turn + 1)) for number in range(10)]
    assert sum(hit == LENGTH for hit in hits) >= 3  # Least-recently-used eviction would leave none.

    # Once those conversations have ended, the others take their place.
    others = [number for number, hit in enumerate(hits) if not hit][:4]
    for turn in range(3):
        hits = [engine.hit(conversation(number, 12 + turn)) for number in others]
    assert hits == [LENGTH] * 4


def test_host_memory_is_taken_as_needed_and_short_requests_need_none():
    engine = with_host(blocks=64, units=1000, min_tokens=100)
    for number in range(40):
        engine.hit(prompt(64, 1000 * number))
    assert engine.worker.memory.granted == 0
    for number in range(10):
        engine.hit(conversation(100 + number))
    assert 36 < engine.worker.memory.granted < 100


def test_a_preempted_request_comes_back_from_the_host():
    computed = []
    for units in (0, 100):
        engine = with_host(blocks=20, units=units, max_model_len=320)
        requests = [engine.add(prompt(100, 1000 * number), 200) for number in range(2)]
        engine.run()
        assert engine.scheduler.stats().preemptions == 1
        assert [engine.tokens(each) for each in requests] == [
            engine.expected(n)[0] for n in requests
        ]
        computed.append(engine.worker.computed - 2 * 299)
    assert computed[0] > 130 and computed[1] < 40


def test_decodes_go_on_while_no_copy_ends():
    engine = with_host(blocks=40)
    for number in range(5):
        engine.hit(conversation(number))
    decoding = engine.add(prompt(3, 9000), 200)
    engine.run(2)
    engine.worker.memory.finish = list
    returning = [engine.add(conversation(0, 1)) for _ in range(2)]
    engine.run()
    assert engine.finished[-1] == decoding and len(engine.tokens(decoding)) == 200

    del engine.worker.memory.finish
    engine.run(), engine.run()
    assert [engine.tokens(each) for each in returning] == [engine.expected(n)[0] for n in returning]
    assert engine.scheduler.stats().host_cached_tokens == LENGTH  # They shared one load.


@pytest.mark.parametrize("returns", [False, True])
def test_decodes_do_not_keep_a_long_prompt_waiting_for_one_store_after_another(returns):
    engine = with_host(blocks=400, units=1000, seqs=20, tokens=1024, max_model_len=1024)
    for number in range(8):
        engine.hit(prompt(960, 1000 * number))  # That is more than the device keeps in reserve.
    for number in range(16):  # In every step, one of these needs a block.
        engine.add(prompt(1 + number, 10_000 + 100 * number), 100)
    engine.run(4)
    long = engine.add(prompt(961, 0 if returns else 20_000))
    engine.run(8)
    assert engine.finished[-1] == long
    assert engine.outputs[long][0].cached_tokens == 960 * returns


def test_others_pass_a_request_that_is_loading_but_only_once():
    engine = with_host(blocks=64, units=300, seqs=1, max_model_len=1024)
    for number in range(8):
        engine.hit(conversation(number))
    returning = engine.add(conversation(0)[:49])
    # Each of these fills the device, which evicts what has just been loaded.
    others = [engine.add(prompt(10, 9000 + 100 * number), 1010) for number in range(2)]
    engine.run()
    assert engine.admitted()[8:] == [others[0], returning, others[1]]
    assert engine.outputs[returning][0].cached_tokens == 48


def test_a_prefix_that_gave_nan_leaves_the_host_too():
    engine = with_host()
    for number in range(4):
        engine.hit(conversation(number))
    failing = engine.add(conversation(0)[:40])
    engine.worker.failures[failing] = 40, "nan"
    engine.run()
    assert engine.hit(conversation(0, 1)) == 0


def test_a_request_whose_prefix_is_at_hand_goes_first_but_starves_nobody():
    engine = Engine([(None, 200)], seqs=1)
    engine.hit(conversation(0))
    cold = engine.add(conversation(1))
    for _ in range(2 * MAX_PASSED):
        engine.add(conversation(0, 1))
    urgent = engine.add(conversation(2), priority=-1)
    engine.run()
    assert engine.admitted()[1] == urgent
    assert engine.admitted().index(cold) == 1 + MAX_PASSED


def test_a_queue_of_conversations_does_not_evict_each_one_just_before_its_turn():
    engine = Engine([(None, 44)], seqs=1)
    for number in range(6):
        engine.hit(conversation(number))
    for number in range(6):
        engine.add(conversation(number, 1))
    engine.run()
    assert engine.scheduler.stats().cached_tokens >= 4 * LENGTH


def test_blocks_that_have_left_a_window_do_not_push_out_conversations():
    # A page holds one block of the windowed group, or five of the other.
    engine = Engine([(32, 999, 1), (None, 999, 5)], pages=140, max_model_len=2000)
    prompts = [prompt(1600, 10_000 * number) for number in range(3)]
    for each in prompts:
        engine.hit(each)
    assert [engine.hit([*each, 1]) for each in prompts] == [1600] * 3
    # A shared beginning gets its window once a second prompt has shown where it ends.
    assert [engine.hit(prompts[0][:800] + [n] * 400) for n in (1, 2)] == [0, 800]


@pytest.mark.parametrize(("length", "running"), [(20, 16), (600, 4)])
def test_state_and_blocks_share_the_memory_as_the_load_needs(length, running):
    engine = Engine([(None, 999, 8)], snapshots=24, pages=24, seqs=16, max_model_len=2000)
    for number in range(16):
        engine.add(prompt(length, 1000 * number), 60)
    engine.run()
    assert max(len(step.rows) for step in engine.steps) == running
