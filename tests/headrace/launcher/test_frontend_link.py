"""Tests how the launcher finds that a frontend hangs, and how it says why the server stops."""

import asyncio
import os
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from headrace.frontend.lifecycle import send_heartbeats, stop_reason
from headrace.launcher import children, frontend_link, stopwatch
from headrace.launcher.frontend_link import HUNG_SECONDS, FrontendLink
from tests.support.paths import ROOT

# This frontend's loop is stuck in a regular expression, which also keeps every other thread out.
HANGING_FRONTEND = """
import asyncio, re, sys, types
sys.path.insert(0, {root!r})
from headrace.frontend.lifecycle import send_heartbeats

async def stuck_here():
    beats = asyncio.create_task(send_heartbeats(types.SimpleNamespace(launcher_fd={fd})))
    await asyncio.sleep(0)
    re.fullmatch("(.*)*x", "a" * 99)

asyncio.run(stuck_here())
"""


@pytest.fixture
def link():
    with closing(FrontendLink()) as link:
        yield link


@pytest.fixture
def hangs_within(link, monkeypatch):
    """Returns a function that checks the link for some seconds of a fake clock."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)

    def hangs_within(seconds, gap=0.25):
        for _ in range(int(seconds / gap)):
            clock.now += gap
            if link.is_hung():
                return True
        return False

    return hangs_within


def test_only_a_long_silence_after_the_first_heartbeat_is_a_hang(link, hangs_within):
    assert not hangs_within(10 * HUNG_SECONDS)
    for _ in range(3):
        os.write(link.frontend_fd, b".")
        assert not hangs_within(HUNG_SECONDS - 1)
    assert hangs_within(2)


def test_time_in_which_the_launcher_did_not_run_either_is_no_hang(link, hangs_within):
    os.write(link.frontend_fd, b".")
    assert not hangs_within(30)
    assert not hangs_within(86_400, gap=86_400)  # The machine was suspended for a day.
    assert not hangs_within(250, gap=5)  # It is so busy that the launcher runs once in 5 s.
    assert hangs_within(10)


def test_a_stopped_launcher_does_not_block_the_heartbeats(link):
    with pytest.raises(BlockingIOError):
        while True:
            os.write(link.frontend_fd, b".")
    beats = send_heartbeats(SimpleNamespace(launcher_fd=link.frontend_fd))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(beats, 0.01))


def test_the_cause_is_added_only_if_the_launcher_gave_up(link):
    process_config = SimpleNamespace(launcher_fd=link.frontend_fd)
    assert stop_reason(process_config) == "the server is shutting down"
    link.explain_stop("\udc80" + "😀" * 1_000_000)
    expected = "the server is shutting down after a failure: ?" + "😀" * 999
    assert stop_reason(process_config) == expected


@pytest.mark.slow
def test_a_real_hang_is_a_failure_and_the_log_shows_where(link, monkeypatch, capfd):
    program = HANGING_FRONTEND.format(root=str(ROOT), fd=link.frontend_fd)
    monkeypatch.setattr(children, "FrontendLink", lambda: link)
    monkeypatch.setattr(children, "python_command", lambda _: [sys.executable, "-c", program])
    monkeypatch.setattr(frontend_link, "HUNG_SECONDS", 0.3)
    child = children.Child("frontend")
    try:
        while not (failure := child.failure(15)):
            time.sleep(0.02)
        assert failure.startswith(f"the frontend (pid {child.pid}) hangs")
        while "stuck_here" not in capfd.readouterr().err:
            child.failure(15)
            time.sleep(0.1)
    finally:
        children.stop_all([child])
