"""Updates the weights of two fake replicas, which fail halfway and die at any moment.

Each weight is the number of the update that wrote it. A replica may compute only if it has every
weight's latest number, and the frontend names that version.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from headrace.errors import HeadraceError
from headrace.frontend import weight_updates
from headrace.frontend.engine import control, replica
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.weight_updates import Options, WeightUpdates
from headrace.ipc.control_messages import Control, ControlDone, Failure, Residency
from headrace.ipc.scheduler_messages import EngineInfo
from headrace.ipc.weight_messages import (
    CheckFolder,
    CheckTensors,
    CheckWhole,
    Group,
    JoinGroup,
    LeaveGroup,
    LoadFolder,
    ReceiveTensors,
    RestoreWeights,
    TensorInfo,
)
from tests.frontend.engine.test_pausing import EVERYTHING, Caller, FakeLink

TEXT = ["model.a", "model.b"]
EXTRAS = {"tower": ["visual.a", "visual.b"], "buffers": ["model.layer_scalar"]}
ALL = [*EXTRAS["tower"], *EXTRAS["buffers"], *TEXT]
GROUP = Group(name="trainer", host="nowhere", port=1, world_size=3, backend="gloo", timeout=1)


def save(folder, number, names):
    folder.mkdir(exist_ok=True)
    save_file({name: np.zeros(number) for name in names}, folder / "model.safetensors")
    return str(folder)


def read(folder):
    return {name: len(it) for name, it in load_file(Path(folder, "model.safetensors")).items()}


def announce(names, number):
    return [TensorInfo(name, "float32", (number,)) for name in names]


def refusal(names, needs):
    is_whole = {*TEXT, *(name for extra in needs for name in EXTRAS[extra])} <= set(names)
    return None if is_whole else Failure("missing tensors", refused=True)


class UpdatedLink(FakeLink):
    restarts = 0

    def start_worker(self):
        self.weights, self.origin, self.received = read(self.server.first), self.server.first, {}
        self.in_group = False

    def kill(self, worker):
        super().kill(worker)
        if worker:
            self.restarts += 1
            self.start_worker()

    def step(self):
        if not self.up:
            self.up, info = True, EngineInfo("cpu", "float32", 64, 64, [])
            return self.on_message(replace(info, restarts={"worker": self.restarts}))
        if self.requests and not (self.inbox or self.paused):
            latest = self.server.latest
            assert self.weights == latest and all(
                len({latest[it] for it in names}) == 1 for names in (TEXT, EXTRAS["tower"])
            )
            assert self.server.engine.weight_version == str(latest["model.a"])
            self.server.seen["steps"] += 1
        return super().step()

    def handle(self, message):
        if isinstance(message, Control) and (failure := self.run(message.command)):
            self.server.seen[failure.message] += 1
            self.on_message(ControlDone(message.id, {0: failure}))
        else:
            super().handle(message)

    def run(self, command):
        match command:
            case LoadFolder(folder, _, needs):
                return refusal(read(folder), needs) or self.write(read(folder), folder)
            case CheckFolder(folder, _, needs):
                return refusal(read(folder), needs)
            case CheckTensors(tensors, True, needs):
                return refusal([each.name for each in tensors], needs)
            case JoinGroup() | LeaveGroup():
                self.in_group = isinstance(command, JoinGroup)
            case ReceiveTensors() if not self.in_group:
                return Failure("no group", refused=False)
            case ReceiveTensors(_, int(update), tensors):
                self.received.setdefault(update, []).extend(each.name for each in tensors)
                return self.write({each.name: each.shape[0] for each in tensors}, None)
            case CheckWhole(update, needs):
                return refusal(self.received.get(update, ()), needs)
            case Residency("discarded"):
                self.weights |= dict.fromkeys(TEXT, -1)
            case RestoreWeights():
                if self.origin is None:
                    return Failure("they came by broadcast", refused=True)
                self.write({name: read(self.origin)[name] for name in TEXT}, self.origin, False)
        return None

    def write(self, weights, origin, may_fail=True):
        assert self.paused or not self.requests
        self.origin, self.has_weights = None, True
        for name, number in weights.items():
            if may_fail and self.server.rng.random() < self.server.failure_rate:
                return Failure("halfway", refused=False)
            self.weights[name] = number
            self.server.latest[name] = max(number, self.server.latest[name])
        self.origin = origin
        return None


class Server:
    def __init__(self, root, seed=0, failure_rate=0):
        self.root, self.rng, self.failure_rate = root, random.Random(seed), failure_rate
        self.first = save(root / "0", 0, ALL)
        self.latest, self.seen = read(self.first), Counter()
        self.engine = EngineClient(None, ["one", "two"], 1000)
        model = SimpleNamespace(folder=self.first, native=True, pooling=None, vision=True)
        config = SimpleNamespace(data_parallel_size=2, tensor_parallel_size=1, hf_overrides=None)
        self.weights = WeightUpdates(self.engine, model, config)
        self.links = [each._link for each in self.engine.replicas]
        for link in self.links:
            link.server = self
            link.start_worker()
            link.step()

    async def finish(self, operation, kill_rate=0):
        """Runs the replicas until an operation has ended, and a while longer."""
        task, turns = asyncio.ensure_future(operation), 0
        while (turns := turns + task.done()) < 30:
            link = self.rng.choice(self.links)
            if link.up and self.rng.random() < kill_rate:
                link.kill(worker=self.rng.random() < 0.8)
            else:
                link.step()
            await asyncio.sleep(0)
        return task.result()

    async def update(self, number):
        rng, weights, options = self.rng, self.weights, Options(str(number))
        tower, buffers = (rng.choice([[], names]) for names in EXTRAS.values())
        names = tower + buffers + TEXT
        match rng.choice(["folder", "tensors", "buckets", "sleep"]):
            case "folder":
                names = tower + EXTRAS["buffers"] + TEXT
                await weights.from_folder(save(self.root / str(number), number, names), options)
            case "tensors":
                await weights.from_trainer(GROUP, announce(names, number), options)
            case "buckets":
                await weights.join(GROUP)
                for name in names[: rng.choice([1, None, None])]:
                    await weights.from_bucket(GROUP.name, announce([name], number), options)
            case "sleep":
                try:
                    await self.engine.pausing.sleep(rng.choice([1, 2]), "keep")
                finally:
                    await self.engine.pausing.wake(EVERYTHING)


@pytest.fixture(autouse=True)
def _fakes(monkeypatch):
    async def at_once(function, *arguments):  # A thread would make a seed's run vary.
        return function(*arguments)

    monkeypatch.setattr(replica, "SchedulerLink", UpdatedLink)
    monkeypatch.setattr(control, "_POLL_SECONDS", 0)
    monkeypatch.setattr(weight_updates, "read_settings", lambda *_: {})
    monkeypatch.setattr(asyncio, "to_thread", at_once)


def test_no_replica_computes_with_mixed_or_stale_weights(tmp_path):
    async def run(server):
        callers = []
        for number in range(1, 12):
            callers += [Caller(server.engine), Caller(server.engine)]
            with suppress(HeadraceError):
                await server.finish(server.update(number), kill_rate=0.01)
        server.failure_rate = 0
        await server.finish(server.engine.pausing.wake(EVERYTHING))
        await server.finish(server.weights.from_trainer(GROUP, announce(ALL, 99), Options("99")))
        await server.finish(asyncio.sleep(0))
        await server.finish(asyncio.sleep(0))
        assert server.weights.problem is None and all(each.ending for each in callers)
        return server.seen

    seen = Counter()
    for seed in range(40):
        (root := tmp_path / str(seed)).mkdir()
        try:
            seen += asyncio.run(run(Server(root, seed, failure_rate=0.02)))
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert all(
        seen[it] > 5 for it in ("steps", "halfway", "missing tensors", "they came by broadcast")
    )


def test_a_new_worker_does_not_take_its_tower_from_an_overwritten_first_folder(tmp_path):
    async def run(server):
        folder = save(tmp_path / "1", 1, EXTRAS["buffers"] + TEXT)
        await server.finish(server.weights.from_folder(folder, Options()))
        save(tmp_path / "0", 2, ALL)
        server.links[0].kill(worker=True)
        await server.finish(asyncio.sleep(0))
        assert "a new worker lacks the weights of version 1" in server.weights.problem

    asyncio.run(run(Server(tmp_path)))


def test_an_unnamed_update_gets_a_number_that_no_version_has_had(tmp_path):
    async def run(server):
        updates = (
            server.weights.from_trainer(GROUP, announce(TEXT, 1), Options(version))
            for version in ("2", None, "best", "1", None)
        )
        return [await server.finish(each) for each in updates]

    assert asyncio.run(run(Server(tmp_path))) == ["2", "3", "best", "1", "6"]


def test_a_tensor_under_another_spelling_begins_a_new_update(tmp_path):
    async def run(server):
        await server.finish(server.weights.join(GROUP))
        for names in (TEXT, ["model.language_model.a"]):
            await server.finish(
                server.weights.from_bucket(GROUP.name, announce(names, 1), Options())
            )
        assert "under way" in server.weights.problem

    server = Server(tmp_path)
    server.latest["model.language_model.a"] = 0
    asyncio.run(run(server))
