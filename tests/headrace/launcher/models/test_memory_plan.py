"""Tests the division of memory between models, by what each worker would make of its flags."""

import random
from collections import Counter

import pytest

from headrace import StartupError
from headrace.config.server_config import ServerConfig
from headrace.ipc.check_messages import Device, Need, Survey
from headrace.launcher.models.memory_plan import plan_memory

GIB = 2**30
SERVER = ServerConfig()


def gpu(total, free=None):
    return Device(True, total * GIB, (free or total) * GIB, GIB)


def generator(weights, devices=("cuda:0",), token_bytes=2**17, most=2**50, **fields):
    return Need(list(devices), weights * GIB, GIB, 2048 * token_bytes, most, token_bytes, **fields)


def plan(devices, *needs, flags=None):
    flags = flags or [{}] * len(needs)
    configs = [ServerConfig(model=f"m{index}", **each) for index, each in enumerate(flags)]
    return plan_memory(SERVER, configs, Survey(devices, list(needs), 12 * GIB)).configs


def gibs(configs, total):
    return pytest.approx([each.gpu_memory_utilization * total for each in configs], abs=0.01)


def test_the_generator_gets_what_an_encoder_leaves():
    configs = plan({"cuda:0": gpu(100)}, generator(16), Need(["cuda:0"], 2 * GIB, GIB))
    assert gibs(configs, 100) == [92 - 1 - 3, 3]


def test_caches_get_equal_numbers_of_tokens():
    configs = plan({"cuda:0": gpu(100)}, generator(19), generator(10, token_bytes=2**16))
    assert gibs(configs, 100) == [20 + 40, 11 + 20]


def test_a_model_with_a_gpu_to_itself_gets_what_it_would_alone():
    devices = {"cuda:0": gpu(80), "cuda:1": gpu(80)}
    configs = plan(devices, generator(16), Need(["cuda:1"], GIB, GIB))
    assert gibs(configs, 1) == [0.92, 0.92]


def test_a_fraction_in_an_entry_is_kept_and_other_programs_are_left_their_memory():
    flags = [{}, {"gpu_memory_utilization": 0.25}]
    configs = plan({"cuda:0": gpu(100, free=60)}, generator(16), generator(1), flags=flags)
    assert gibs(configs, 100) == [60 - 2 - 25, 25]


def test_a_model_that_cannot_keep_to_its_fraction_is_left_what_it_takes():
    sized = Need(["cuda:0"], GIB, GIB, 8 * GIB, 8 * GIB)
    small = {"gpu_memory_utilization": 0.01}
    flags = [{}, small, small | {"kv_cache_memory_bytes": 8 * GIB}]
    needs = generator(16), Need(["cuda:0"], 2 * GIB, GIB), sized
    configs = plan({"cuda:0": gpu(100)}, *needs, flags=flags)
    assert gibs(configs[:1], 100) == [92 - 2 - 3 - 10]


def test_cpu_caches_keep_their_default_unless_memory_is_short():
    needs = [generator(1, ["cpu"], most=4 * GIB)] * 2
    for free, expected in (20, None), (10, 1.5 * GIB):
        configs = plan({"cpu": Device(False, free * GIB, free * GIB, GIB)}, *needs)
        assert [each.kv_cache_memory_bytes for each in configs] == [expected] * 2


def test_the_default_host_memory_is_divided_between_replicas():
    devices = {"cuda:0": gpu(80), "cuda:1": gpu(80)}
    needs = generator(1, devices, offloads=True), generator(1, offloads=True), generator(1)
    configs = plan(devices, *needs, flags=[{"data_parallel_size": 2}, {}, {}])
    assert [each.kv_offloading_size for each in configs] == [4, 4, None]


def test_a_set_that_cannot_fit_is_refused_with_its_figures():
    with pytest.raises(StartupError) as raised:
        plan({"cuda:0": gpu(25)}, generator(16), Need(["cuda:0"], 5 * GIB, GIB))
    assert str(raised.value).splitlines()[:3] == [
        "the models need about 23.2 GiB of cuda:0, which has room for 22.0 GiB:",
        "  m0: 17.2 GiB, with 16.0 GiB for weights, 1.0 GiB for steps, 256 MiB for KV cache",
        "  m1: 6.0 GiB, with 5.0 GiB for weights, 1.0 GiB for steps",
    ]


def test_no_plan_overfills_a_gpu_or_starves_a_model():
    outcomes = Counter()
    for seed in range(100):
        rng = random.Random(seed)
        names = [f"cuda:{index}" for index in range(rng.randint(1, 4))]
        sizes = [rng.choice([24, 80, 80]) for _ in names]
        devices = {n: gpu(s, s - rng.choice([0, 9])) for n, s in zip(names, sizes, strict=True)}
        needs = []
        for _ in range(rng.randint(2, 4)):
            span = names[rng.randrange(len(names)) :]
            # More workers than GPUs go round them again, as gloo allows.
            places = [span[worker % len(span)] for worker in range(rng.randint(1, 3))]
            most = rng.choice([GIB, 2**50])
            needs.append(generator(rng.randint(1, 12), places, 2 ** rng.randint(12, 18), most))
        devices = {name: devices[name] for need in needs for name in need.devices}
        try:
            configs = plan(devices, *needs)
        except StartupError:
            outcomes["refused"] += 1
            continue
        outcomes["planned"] += 1
        taken = Counter()
        for config, need in zip(configs, needs, strict=True):
            fraction = config.gpu_memory_utilization / max(Counter(need.devices).values())
            assert 0 < config.gpu_memory_utilization <= 1
            for name in need.devices:
                share = fraction * devices[name].total
                assert share > need.fixed + need.least_cache - 2**20
                taken[name] += share + GIB
        for name, device in devices.items():
            assert taken[name] <= min(device.free, 0.92 * device.total + GIB) + 1
    assert min(outcomes["refused"], outcomes["planned"]) > 10
