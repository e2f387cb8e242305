"""Tests when the statistics line is logged and what it says, with a fake clock."""

import logging

import pytest
from msgspec.structs import replace

from headrace.errors import StartupError
from headrace.ipc.scheduler_messages import Stats
from headrace.scheduler.stats.logger import StatsLogger, read_interval


class Server:
    """Stands in for the socket loop, with a fake clock and fake statistics."""

    def __init__(self, seconds):
        self.now = 100.0
        self.stats = Stats(**dict.fromkeys(Stats.__struct_fields__, 0) | {"kv_blocks_total": 200})
        self._logger = StatsLogger(lambda: self.stats, seconds, lambda: self.now)

    def after(self, seconds, busy, **stats):
        self.now += seconds
        self.stats = replace(self.stats, **stats)
        return self._logger.log_if_due(busy)


def test_lines_come_only_while_there_is_work_to_report(caplog):
    caplog.set_level(logging.INFO, "headrace")
    server = Server(5)
    assert server.after(60, False) == -1
    assert server.after(60, True, prompt_tokens=400, cached_tokens=100, running=3) == 5000
    assert server.after(2, False) == 3000
    assert caplog.messages == []
    assert server.after(3, True, generated_tokens=6000, waiting=1, kv_blocks_used=25) == 5000
    ended = {"running": 0, "waiting": 0, "kv_blocks_used": 0, "generated_tokens": 6010}
    assert server.after(5, False, preemptions=2, failed_requests=1, **ended) == -1
    assert server.after(60, False) == -1
    assert caplog.messages == [
        "1,200.0 tokens/s out, 80.0 in, 3 running, 1 waiting, KV 12.5%, prefix hits 25%",
        "2.0 tokens/s out, 0.0 in, 0 running, 0 waiting, KV 0.0%, 2 preempted, 1 failed",
    ]


def test_an_interval_of_zero_sets_no_timer():
    assert Server(0).after(60, True) == -1


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf"])
def test_a_bad_interval_is_refused_by_name(monkeypatch, value):
    monkeypatch.setenv("HEADRACE_LOG_STATS_INTERVAL", value)
    with pytest.raises(StartupError, match=f"HEADRACE_LOG_STATS_INTERVAL .* not '{value}'"):
        read_interval()
