"""Tests the grammar helpers' limits, queues and cache, and who is blamed when a helper dies."""

import asyncio
import sys

import pytest

from headrace import GenerationError, InvalidRequestError, StructuredOutputs
from headrace.frontend.chat.tool_grammar import build_tool_grammar
from headrace.frontend.formats.json_based.hermes import Hermes
from headrace.frontend.parsing.toolset import Tool, Toolset
from headrace.frontend.structured import helpers
from headrace.frontend.structured.grammar import build_grammar

EXPLOSIVE = {"allOf": [{"type": "string", "pattern": f"a|{i}"} for i in range(32)]}


def building(schema):
    return build_grammar(StructuredOutputs(json=schema), "field")


def build(schema):
    return asyncio.run(building(schema))


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    """Gives the test its own pool of helpers, so that its settings reach a new process."""
    monkeypatch.setattr(helpers, "pool", own := helpers.HelperPool())
    yield own
    for helper in own.idle:
        helper.close()


@pytest.mark.parametrize(
    ("seconds", "memory", "limit"),
    [(0.01, 2 << 30, "0.01 s of CPU time"), (600, 64 << 20, "0.0625 GiB of memory")],
)
def test_a_limit_refuses_the_request_and_is_named(monkeypatch, caplog, seconds, memory, limit):
    monkeypatch.setattr(helpers, "QUICK_CPU_SECONDS", 0.01)
    monkeypatch.setattr(helpers, "CPU_SECONDS", seconds)
    monkeypatch.setattr(helpers, "MEMORY_BYTES", memory)
    for _ in range(2):  # The second refusal comes from the cache, and so logs nothing.
        with pytest.raises(InvalidRequestError, match=f"takes more than {limit}$"):
            build(EXPLOSIVE)
    [record] = caplog.records
    assert record.levelname == "WARNING" and limit in record.message


@pytest.mark.parametrize(
    ("program", "cause", "printed"),
    [
        ("import no_such_module", "exited with code 1", "No module named 'no_such_module'"),
        ("import os; os.read(0, 1); os.kill(os.getpid(), 9)", "killed by signal 9", ""),
        ("import os, marshal; os.write(1, marshal.dumps('answer')[:5])", "exited with code 0", ""),
        # A Rust panic that llguidance does not catch reaches Python as a BaseException.
        ("raise BaseException('a panic')", "exited with code 1", "a panic"),
    ],
    ids=["import", "signal", "cut-off", "panic"],
)
def test_a_crash_is_the_servers_error_and_is_logged(monkeypatch, caplog, program, cause, printed):
    monkeypatch.setattr(helpers, "python_command", lambda _: [sys.executable, "-c", program])
    with pytest.raises(GenerationError, match=cause) as caught:
        build(EXPLOSIVE)
    assert "more than" not in str(caught.value)
    [record] = caplog.records
    assert record.levelname == "ERROR" and cause in record.message and printed in record.message


def test_a_helper_that_died_while_idle_is_logged_and_replaced(pool, caplog):
    assert "first" in build({"const": "first"}).text
    [first] = pool.idle
    first.process.kill()
    first.process.wait()
    assert "second" in build({"const": "second"}).text
    assert len(pool.idle) == 1 and pool.idle[0] is not first
    assert "killed by signal 9" in caplog.text


def test_the_cache_keeps_no_descriptions_and_stays_within_its_bytes(monkeypatch):
    monkeypatch.setattr(helpers, "CACHE_BYTES", 100_000)
    monkeypatch.setattr(helpers, "pool", pool := helpers.HelperPool())
    for number in range(40):
        assert len(build({"const": number, "description": "x" * 500_000}).text) < 1000
    assert 40 * 100 < pool.cache.bytes < 40 * 1000
    for number in range(40):
        assert len(build({"const": f"{number:5000}"}).text) > 5000
    assert 90_000 < pool.cache.bytes <= 100_000

    with pytest.raises(InvalidRequestError, match="field is too large to enforce: over 16 MiB"):
        build({"description": "x" * 50_000_000})
    pool.idle.pop().close()


def test_a_small_schema_passes_large_ones_whose_work_stops_when_they_leave(monkeypatch, caplog):
    monkeypatch.setattr(helpers, "CPU_SECONDS", 600)
    started, start = [], helpers._Helper
    monkeypatch.setattr(helpers, "_Helper", lambda: started.append(start()) or started[-1])

    def large(name):
        branches = [
            {"type": "object", "properties": {name: {"const": i}}, "required": [name]}
            for i in range(1000)
        ]
        return {"oneOf": branches}

    async def scenario():
        others = [asyncio.create_task(building(large(f"kind{i}"))) for i in range(8)]
        while len(started) < 2:
            await asyncio.sleep(0.01)
        assert "small" in (await building({"const": "small"})).text
        assert sum(task.done() for task in others) < 4
        for task in others:
            task.cancel()
        await asyncio.wait(others)

    asyncio.run(scenario())
    for _, threads in helpers.pool._queues:
        threads.shutdown()
    assert [helper.process.returncode for helper in started] == [-9, -9, None]
    assert not caplog.records


def test_500_tools_are_enforced():
    def tool(number):
        properties = {f"city{number}": {"type": "string"}, "days": {"type": "integer"}}
        return Tool(f"tool{number}", "Does a thing. " * 20, {"properties": properties})

    tools = [tool(number) for number in range(500)]
    toolset = Toolset(tools, {each.name: each for each in tools}, required=True, parallel=True)
    grammar = asyncio.run(build_tool_grammar(Hermes(), toolset, None, {}, all_schemas=True))
    assert "city499" in grammar.text and not grammar.unenforced
