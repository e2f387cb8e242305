"""Answers `headrace check`, with the same packages hidden as in a real frontend."""

from headrace.frontend.hidden_packages import hide_packages
from headrace.ipc.check_messages import answer

if __name__ == "__main__":
    hide_packages()
    from headrace.frontend.check.facts import describe

    answer(describe)
