"""Pauses and sleeps two fake replicas, which answer late and lose their processes at any moment."""

import asyncio
import random
from array import array
from collections import Counter, deque
from contextlib import nullcontext, suppress

import pytest

from headrace.errors import (
    ControlError,
    GenerationError,
    InvalidRequestError,
    ServerUnavailableError,
)
from headrace.frontend.engine import control, replica
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.pooling.job import PoolingJob, Prompt
from headrace.frontend.pooling.run import PoolingRun
from headrace.ipc.control_messages import (
    ConfirmAdapter,
    Control,
    ControlDone,
    Failure,
    Pause,
    Residency,
    Resume,
)
from headrace.ipc.payloads import Pooling, Sampling
from headrace.ipc.scheduler_messages import Abort, EngineInfo, Output, Outputs, Submit
from headrace.pooling import PoolingParams

AWAKE = Residency("device", kv_cache=True)
RELOAD = ConfirmAdapter("stands for loading the weights again")
EVERYTHING = "weights", "kv_cache"


class FakeLink:
    """Plays a replica. `step` asserts that it never computes without its memory or its weights."""

    def __init__(self, context, address, on_message, on_disconnect):
        self.on_message, self.on_disconnect = on_message, on_disconnect
        self.inbox, self.requests, self.failures = deque(), set(), {}
        self.up = self.paused = False
        self.residency, self.has_weights = AWAKE, True

    def send(self, message):
        self.inbox.append(message)

    def kill(self, worker):
        self.inbox.clear()
        self.requests.clear()
        self.up = self.paused = False
        if worker:
            self.residency, self.has_weights = AWAKE, True
        self.on_disconnect()

    def step(self):
        if not self.up:
            self.up = True
            self.on_message(EngineInfo("cpu", "float32", 64, 64, []))
        elif self.inbox:
            self.handle(self.inbox.popleft())
        elif self.requests and not self.paused:
            assert self.residency == AWAKE and self.has_weights
            output = Output(self.requests.pop(), 0, [1], "length", pooled=bytes(4))
            self.on_message(Outputs([output]))

    def handle(self, message):
        match message:
            case Submit():
                self.requests.add(message.id)
            case Abort(ids):
                self.requests -= set(ids)
            case Control(_, Pause() | Resume() as command):
                self.paused = command == Pause()
            case Control(_, Residency() as residency) if not self.failures:
                assert self.paused or not self.requests
                self.residency = residency
                self.has_weights &= residency.weights != "discarded"
            case Control(_, ConfirmAdapter()):
                assert self.residency.weights == "device"
                self.has_weights = True
        if isinstance(message, Control):
            failures = self.failures if isinstance(message.command, Residency) else {}
            self.on_message(ControlDone(message.id, failures))


class Caller:
    def __init__(self, engine):
        self.engine, self.id, self.ending = engine, engine.mint_id(), None
        engine.submit(Submit(self.id, [1], Sampling(max_tokens=1)), self)

    def receive(self, output):
        self.ending = output.finish_reason

    def cancel(self):
        self.engine.abort([self.id])
        self.ending = "abort"


@pytest.fixture(autouse=True)
def _fake_links(monkeypatch):
    monkeypatch.setattr(replica, "SchedulerLink", FakeLink)
    monkeypatch.setattr(control, "_POLL_SECONDS", 0)


def start():
    engine = EngineClient(None, ["one", "two"], 1000)
    engine.pausing.on_weights_discarded = lambda: engine.control.run(RELOAD)
    links = [each._link for each in engine.replicas]
    for link in links:
        link.step()
    return engine, links


async def turn(links, times=60):
    for _ in range(times):
        for link in links:
            link.step()
        await asyncio.sleep(0)


async def finish(operation, links):
    task = asyncio.ensure_future(operation)
    await turn(links)
    return task.result()


async def run_randomly(rng, seen):
    engine, links = start()
    pausing, callers, tasks = engine.pausing, [], []

    async def operate():
        mode, tags = (
            rng.choice(["abort", "wait", "keep"]),
            rng.sample(EVERYTHING, rng.randint(1, 2)),
        )
        operation, *arguments = rng.choice(
            [
                (pausing.pause, mode, True),
                (pausing.resume,),
                (pausing.sleep, rng.randint(0, 2), mode),
                (pausing.release, tags),
                *[(pausing.wake, tags, rng.random() < 0.5)] * 3,
            ]
        )
        try:
            await operation(*arguments)
        except (ServerUnavailableError, InvalidRequestError) as error:
            seen[type(error).__name__] += 1

    for _ in range(400):
        if rng.random() < 0.05:
            tasks.append(asyncio.create_task(operate()))
        if tasks and rng.random() < 0.02:
            seen["callers that left"] += tasks[-1].cancel()
        if rng.random() < 0.1:
            callers.append(Caller(engine))
        if (link := rng.choice(links)).up and rng.random() < 0.03:
            seen[f"kills while {pausing.state}"] += 1
            link.kill(worker=rng.random() < 0.5)
        await turn([rng.choice(links)], 1)
    while engine.control._tasks or not all(link.up for link in links):
        await turn(links, 1)
    assert all(link.paused == (pausing.state != "running") for link in links)
    await finish(pausing.wake(EVERYTHING), links)
    await turn(links, len(callers))
    assert pausing.state == "running" and all(caller.ending for caller in callers)
    for task in tasks:
        with suppress(asyncio.CancelledError):
            task.result()


def test_no_replica_computes_while_asleep_and_every_request_ends():
    seen = Counter()
    for seed in range(60):
        asyncio.run(run_randomly(random.Random(seed), seen))
    assert len(seen) == 6 and min(seen.values()) >= 5, seen


def test_a_sleep_waits_for_the_slowest_replica_and_outlives_its_caller():
    async def scenario():
        engine, links = start()
        sleep = asyncio.create_task(engine.pausing.sleep(1, "keep"))
        wake = asyncio.create_task(engine.pausing.wake(["kv_cache"]))
        await turn(links[:1])
        assert not sleep.done() and not wake.done()
        sleep.cancel()
        await finish(wake, links)
        assert [link.residency for link in links] == [Residency("host", kv_cache=True)] * 2

    asyncio.run(scenario())


def test_a_replica_that_dies_in_a_command_is_named_and_comes_back_asleep():
    async def scenario():
        engine, links = start()
        await finish(engine.pausing.sleep(1, "abort"), links)
        wake = asyncio.create_task(engine.pausing.wake(EVERYTHING))
        await turn(links[:1])
        links[1].kill(worker=True)
        with pytest.raises(ServerUnavailableError, match="replica 1 has lost its worker"):
            await finish(wake, links)
        assert engine.pausing.state == "sleeping"
        assert links[1].paused and links[1].residency == Residency("host", kv_cache=False)

    asyncio.run(scenario())


def test_a_rank_that_cannot_wake_is_named_and_the_engine_stays_asleep():
    async def scenario():
        engine, links = start()
        await finish(engine.pausing.sleep(1, "abort"), links)
        links[1].failures = {3: Failure("out of memory", refused=False)}
        with pytest.raises(ControlError, match="rank 3 of replica 1 has failed: out of memory"):
            await finish(engine.pausing.wake(EVERYTHING), links)
        await finish(engine.pausing.resume(), links)
        assert engine.pausing.state == "sleeping" and all(link.paused for link in links)

    asyncio.run(scenario())


@pytest.mark.parametrize("mode", ["wait", "abort"])
def test_a_pause_sees_a_call_that_waits_for_its_reader_to_submit_more(mode):
    async def scenario():
        engine, links = start()
        prompts = [Prompt(array("I", [1]), Pooling())] * 100
        job = PoolingJob(prompts=prompts, params=PoolingParams(), count=100, width=1)
        with PoolingRun(engine, job, window_tokens=1) as run:
            await finish(run.read(), links)
            assert not any(each.open for each in engine.replicas) and not run.done
            pause = asyncio.create_task(engine.pausing.pause(mode, clear_cache=False))
            await turn(links)
            assert pause.done() == (mode == "abort")
            with pytest.raises(GenerationError) if mode == "abort" else nullcontext():
                while not run.done:
                    await finish(run.read(), links)
            await finish(pause, links)
        assert not engine.unsent

    asyncio.run(scenario())
