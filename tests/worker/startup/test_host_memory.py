"""Tests the size of the tier in host memory, and from what length a prefix is loaded from it."""

from types import SimpleNamespace

import pytest
import torch

from headrace.config.server_config import ServerConfig
from headrace.worker.startup import host_memory
from headrace.worker.state.paging import Sizes

GIB = 2**30
V2 = {"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/box/memory.max": "max"}
V2 |= {"sys/fs/cgroup/pod/memory.max": 16 * GIB, "sys/fs/cgroup/pod/memory.current": 10 * GIB}
V1 = {"proc/self/cgroup": "4:memory:/docker/1\n3:cpu:/docker/1"}
V1 |= {f"sys/fs/cgroup/memory/memory.{name}_in_bytes": 8 * GIB for name in ("limit", "usage")}


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        ({}, 100),
        (V2, 6),
        (V2 | {"sys/fs/cgroup/pod/memory.stat": f"active_file {GIB}\ninactive_file {2 * GIB}"}, 9),
        (V2 | {"sys/fs/cgroup/pod/memory.max": 999 * GIB}, 100),
        (V1 | {"sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {3 * GIB}"}, 3),
    ],
)
def test_the_available_memory_obeys_cgroups_and_includes_cached_files(files, gibibytes, tmp_path):
    meminfo = f"MemFree: 1 kB\nMemAvailable:   {100 << 20} kB"
    for name, text in (files | {"proc/meminfo": meminfo}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory.available_bytes(tmp_path) == gibibytes * GIB


@pytest.mark.parametrize(
    ("device", "flags", "gibibytes"),
    [
        ("cpu", {}, 0),
        ("cpu", {"kv_offloading_size": 1.5}, 1.5),
        ("cuda", {}, 16),
        ("cuda", {"tensor_parallel_size": 2, "data_parallel_size": 2}, 4),
        ("cuda", {"tensor_parallel_size": 2, "kv_offloading_size": 6}, 3),
        ("cuda", {"kv_offloading_size": 0}, 0),
        ("cuda", {"enable_prefix_caching": False}, 0),
    ],
)
def test_each_ranks_share(device, flags, gibibytes, monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 64 * GIB)
    properties = SimpleNamespace(is_integrated=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert host_memory.wanted_bytes(ServerConfig(**flags), torch.device(device)) == gibibytes * GIB


def gpu_model(layers, hidden_size, heads):
    layer = SimpleNamespace(attention=SimpleNamespace(window=None, heads=heads, head_dim=128))
    config = SimpleNamespace(layers=[layer] * layers, hidden_size=hidden_size, context_length=40960)
    return SimpleNamespace(config=config, device=torch.device("cuda"), ranks=None)


def test_a_small_model_with_a_large_cache_computes_all_but_long_prefixes():
    llama_8b = host_memory.describe(GIB, Sizes([2**21], [None], 0, 2**15), gpu_model(32, 4096, 32))
    qwen_06b = host_memory.describe(
        GIB, Sizes([7 << 18], [None], 0, 2**15), gpu_model(28, 1024, 16)
    )
    assert llama_8b.min_tokens < 1000 and 8000 < qwen_06b.min_tokens < 20000
    assert (llama_8b.units, llama_8b.block_units) == (512, [1])


def test_blocks_of_any_sizes_waste_little_of_their_units():
    model = SimpleNamespace(config=None, device=torch.device("cpu"))
    for blocks in ([52 << 17, 10 << 17], [18 << 15, 19 << 15]):
        sizes = Sizes(blocks, [1024, None], 0, 2**14)
        host = host_memory.describe(GIB, sizes, model)
        for size, units in zip(blocks, host.block_units, strict=True):
            assert size <= units * host.unit_bytes < 1.15 * size
        assert host_memory.describe(max(blocks), sizes, model) is None


# These are Qwen3.5-27B's KV, and one that no conversation makes as large as its snapshot.
@pytest.mark.parametrize("block_bytes", [2**20, 2**15])
def test_a_hybrid_keeps_long_conversations_and_no_short_requests(block_bytes):
    sizes = Sizes([block_bytes], [None], 159 << 20, 2**15)
    hybrid = host_memory.describe(GIB, sizes, gpu_model(64, 5120, 24))
    assert 2048 < hybrid.min_tokens < 3000
