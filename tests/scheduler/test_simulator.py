"""Runs the simulator over many seeds, which checks the scheduler's outputs and its bookkeeping."""

from collections import Counter

import pytest

from tests.scheduler.simulator import Simulation

# The runs must exercise each of these often, or their passing would prove little.
EVENTS = (
    *("swaps", "condenses", "idle slots", "preemptions", "hits", "window hits", "embeds hits"),
    *("stop", "length", "error", "aborts", "resumed", "scored", "adapters", "accepted drafts"),
    *("late masks", "abandoned masks", "moves", "stores", "loads", "restarts"),
)


RETURN_EVENTS = (
    *("host hits", "salted or adapted loads", "refusals"),
    *("aborts during a load", "preemptions during a copy", "restarts during a copy"),
)


def simulate(cases, returns=False):
    seen = Counter()
    for seed, snapshots in cases:
        try:
            seen += Simulation(seed, snapshots, returns).run()
        except Exception as error:
            error.add_note(f"in Simulation({seed}, {snapshots}, {returns})")
            raise
    return seen


@pytest.mark.slow
def test_a_thousand_seeded_runs_match_the_reference():
    seen = simulate((seed, 0) for seed in range(1000))
    assert {event: seen[event] for event in EVENTS if seen[event] < 50} == {}


@pytest.mark.slow
def test_runs_with_recurrent_state_match_the_reference():
    seen = simulate((seed, (1, 8, 30)[seed % 3]) for seed in range(600))
    assert seen["restored"] >= 50 and seen["preemptions"] >= 50, seen


@pytest.mark.slow
def test_runs_of_returning_conversations_match_the_reference():
    seen = simulate(((seed, (0, 30)[seed % 2]) for seed in range(120)), returns=True)
    assert {event: seen[event] for event in RETURN_EVENTS if seen[event] < 10} == {}
