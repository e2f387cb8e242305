"""Tests that a replica's totals carry on from one scheduler to the next."""

import signal
import subprocess
import sys

from headrace.scheduler.stats.totals import Totals, map_totals
from tests.support.paths import ROOT

COUNT_AND_DIE = """
import pathlib, signal, sys
from headrace.scheduler.stats.totals import map_totals
totals = map_totals(pathlib.Path(sys.argv[1]))
totals.steps += 3
totals.accepted_tokens += 2**40
signal.raise_signal(signal.SIGKILL)
"""


def test_a_killed_process_loses_nothing_that_it_counted(tmp_path):
    path = tmp_path / "totals"
    for _ in range(2):
        died = subprocess.run([sys.executable, "-c", COUNT_AND_DIE, path], cwd=ROOT)
        assert died.returncode == -signal.SIGKILL
    assert map_totals(path).as_dict() == Totals(steps=6, accepted_tokens=2**41).as_dict()
