from collections import Counter

from tests.scheduler.simulator import Simulation

EVENTS = (
    *("swaps", "condenses", "idle slots", "preemptions", "hits", "window hits", "embeds hits"),
    *("stop", "length", "error", "aborts", "resumed", "scored", "adapters", "accepted drafts"),
    "restored",
)


def test_a_thousand_seeded_runs_match_the_reference():
    seen = Counter()
    for seed in range(1000):
        try:
            seen += Simulation(seed).run()
        except Exception as error:
            error.add_note(f"in Simulation({seed})")
            raise
    assert {event: seen[event] for event in EVENTS if seen[event] < 50} == {}
