"""Checks when the scheduler keeps a third step in flight. The simulator covers such schedules."""

from itertools import accumulate

from headrace.scheduler.pacing import Pipeline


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
