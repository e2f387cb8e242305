"""Tests the room for the KV cache on a mock GPU whose host has a full page cache."""

from types import SimpleNamespace

import pytest
import torch

from headrace import StartupError
from headrace.config.server_config import ServerConfig
from headrace.worker.startup import memory

GIB = 1 << 30
MODEL = SimpleNamespace(device=torch.device("cuda:0"))


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A GPU of 120 GiB, with 20 GiB of weights. CUDA finds 3 GiB free, and Linux 70 available."""
    properties = SimpleNamespace(is_integrated=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * GIB, 120 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 20 * GIB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    meminfo = tmp_path / "meminfo"
    meminfo.write_text(f"MemFree:         {3 << 20} kB\nMemAvailable:   {70 << 20} kB\n")
    monkeypatch.setattr(memory, "_MEMINFO", meminfo)
    return properties


def test_the_page_cache_is_free_memory_only_where_the_gpu_shares_it(gpu):
    assert memory.cache_bytes(ServerConfig(), MODEL) == 69 * GIB
    assert memory.cache_bytes(ServerConfig(gpu_memory_utilization=0.5), MODEL) == 40 * GIB
    gpu.is_integrated = 0
    assert memory.cache_bytes(ServerConfig(), MODEL) == 2 * GIB


def test_a_chosen_size_may_use_the_page_cache_but_no_more(gpu):
    assert memory.cache_bytes(ServerConfig(kv_cache_memory_bytes=69 * GIB), MODEL) == 69 * GIB
    with pytest.raises(StartupError, match=f"more than the {69 * GIB} that are left"):
        memory.cache_bytes(ServerConfig(kv_cache_memory_bytes=70 * GIB), MODEL)
