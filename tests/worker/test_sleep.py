"""A rank's memory can be freed and taken again: on a GPU against a fake driver, and on a CPU."""

import ctypes
import mmap
import random

import pytest
import torch

from headrace.config.command_line import parse_command_line
from headrace.errors import InvalidRequestError
from headrace.frontend.engine.pausing import require_sleep_mode
from headrace.ipc.control_messages import Residency
from headrace.ipc.payloads import Sampling
from headrace.offline.arguments import read_arguments
from headrace.worker.sleep import regions
from headrace.worker.sleep.cuda_driver import CudaDriver
from headrace.worker.sleep.regions import CudaRegion
from headrace.worker.sleep.sleeper import Sleeper
from headrace.worker.startup.build import make_sleeper
from tests.support.engine import Engine
from tests.support.fake_cuda import GRANULARITY, ORDINAL, FakeCuda
from tests.support.families import family_checkpoint

CAPACITY = 64 * GRANULARITY
AWAKE, LEVEL_1, LEVEL_2 = (
    Residency("device", True),
    Residency("host", False),
    Residency("discarded", False),
)


class DriverOnHost(CudaDriver):
    def wrap(self, address, nbytes):
        return torch.frombuffer((ctypes.c_ubyte * nbytes).from_address(address), dtype=torch.uint8)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(regions, "_PINNED_CHUNK_BYTES", 3 * GRANULARITY)


def fake_gpu(available=lambda: 1 << 40):
    """Returns the fake, a sleeper on it, its matrices with random contents, and its KV cache."""
    cuda = FakeCuda(CAPACITY)
    driver = DriverOnHost(torch.device("cuda", ORDINAL), cuda)
    sleeper = Sleeper(*(CudaRegion(driver, CAPACITY - 1, available) for _ in range(2)))
    blanks = torch.empty(300, 70), torch.empty(3), torch.empty(9, 200, 50).movedim(0, -2)
    matrices = [sleeper.place(blank) for blank in blanks]
    for blank, matrix in zip(blanks, matrices, strict=True):
        assert matrix.stride() == blank.stride() and matrix.data_ptr() % 512 == 0
        assert not matrix.any()
        matrix.normal_()
    return cuda, sleeper, matrices, sleeper.cache.zeros(20 * GRANULARITY + 5)


def test_any_order_of_commands_keeps_or_zeroes_the_weights_and_leaks_nothing():
    cuda, sleeper, matrices, cache = fake_gpu()
    assert cuda.used == sleeper.gpu_bytes == (7 + 21) * GRANULARITY
    rng, expected = random.Random(0), [matrix.clone() for matrix in matrices]
    for _ in range(80):
        weights, has_cache = rng.choice(["device", "host", "discarded"]), rng.random() < 0.5
        sleeper.apply(Residency(weights, has_cache))
        assert cuda.used == (7 * (weights == "device") + 21 * has_cache) * GRANULARITY
        assert len(cuda.pinned) <= 3 * (weights != "discarded")
        if has_cache:
            assert not cache.any()
        if weights == "discarded":
            expected = list(map(torch.zeros_like, expected))
        elif weights == "device":
            assert all(map(torch.equal, matrices, expected))
            expected = [matrix.normal_().clone() for matrix in matrices]  # As an update would.


@pytest.mark.parametrize("failure", ["memory", "cuMemMap", "cuMemSetAccess", "cuMemcpyHtoD_v2"])
def test_a_wake_that_has_failed_can_be_tried_again(failure):
    cuda, sleeper, matrices, _ = fake_gpu()
    expected = [matrix.clone() for matrix in matrices]
    sleeper.apply(LEVEL_1)
    cuda.failing, cuda.capacity = {failure}, GRANULARITY if failure == "memory" else CAPACITY
    error = torch.OutOfMemoryError if failure == "memory" else RuntimeError
    with pytest.raises(error, match="has failed on cuda:3: the fake has refused"):
        sleeper.apply(AWAKE)
    assert not cuda.used
    cuda.failing, cuda.capacity = set(), CAPACITY
    sleeper.apply(AWAKE)
    assert all(map(torch.equal, matrices, expected))


@pytest.mark.parametrize(("room", "ranks"), [(6, 1), (10, 2)])
def test_weights_stay_on_the_gpu_if_the_host_has_no_room_for_them(room, ranks):
    def available():  # Every rank pins its 7 granules at the same pace.
        return (1 << 30) + room * GRANULARITY - ranks * sum(map(len, cuda.pinned.values()))

    cuda, sleeper, matrices, _ = fake_gpu(available)
    expected = [matrix.clone() for matrix in matrices]
    with pytest.raises(MemoryError, match="sleep at level 2"):
        sleeper.apply(LEVEL_1)
    assert not cuda.pinned
    sleeper.apply(AWAKE)
    assert all(map(torch.equal, matrices, expected))


def test_only_a_server_that_may_sleep_leaves_torchs_allocator():
    cpu, routes = torch.device("cpu"), ["model", "--enable-control-routes"]
    assert make_sleeper(parse_command_line(routes, {}), cpu)
    assert make_sleeper(read_arguments({"model": "model", "enable_sleep_mode": True}), cpu)
    declined = parse_command_line([*routes, "--no-enable-sleep-mode"], {})
    for config in (declined, read_arguments({"model": "model"})):
        assert config.controllable and make_sleeper(config, cpu) is None
        with pytest.raises(InvalidRequestError, match="--enable-sleep-mode"):
            require_sleep_mode(config)


def resident_pages(tensor):
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    pages = (ctypes.c_ubyte * -(-tensor.nbytes // mmap.PAGESIZE))()
    assert not ctypes.CDLL(None).mincore(
        ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), pages
    )
    return sum(page & 1 for page in pages)


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3_moe", {}), ("qwen3_5", {}), ("gemma3", {"quantization": "int8"})],
)
def test_a_cpu_gives_its_pages_back_and_wakes_to_the_same_bits(tmp_path, family, flags):
    folder = family_checkpoint(tmp_path, family)
    flags = {"device": "cpu", **flags}
    prompts, sampling = [list(range(3, 90)), [5, 6]], Sampling(max_tokens=12, logprobs=2)
    expected = Engine(folder, **flags).run(prompts, sampling)
    engine = Engine(folder, enable_sleep_mode=True, **flags)
    runner = engine.runner

    def run():
        found = engine.run(prompts, sampling)
        return [[(each.token_ids, each.logprobs) for each in outputs] for outputs in found]

    bits = [[(each.token_ids, each.logprobs) for each in outputs] for outputs in expected]
    assert run() == bits
    for residency in (LEVEL_1, LEVEL_2):
        assert resident_pages(runner.memory.buffer)
        engine.scheduler.planner.reset_cache(recompute=True)
        runner.sleeper.apply(residency)
        assert not resident_pages(runner.memory.buffer)
        assert any(map(resident_pages, runner.weights.matrices)) == (residency == LEVEL_1)
        runner.sleeper.apply(AWAKE)
        if residency == LEVEL_2:
            runner.weights.restore()
        assert run() == bits
