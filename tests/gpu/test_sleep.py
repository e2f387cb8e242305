"""Sleep frees real GPU memory, and the CUDA graphs give the same bits after a wake."""

import pytest
import torch

from headrace import SamplingParams
from headrace.worker.sleep.sleeper import Sleeper
from tests.support.checkpoints import smol_folder
from tests.support.clusters import served
from tests.support.oracle import real_prompts

GIB = 1 << 30


def test_a_graph_reads_a_region_at_the_same_addresses_after_it_comes_back():
    region = Sleeper.for_device(torch.device("cuda"), lambda: 64 * GIB).weights
    parts = [region.zeros(size).view(torch.int32) for size in (GIB + 4, 12, GIB)]
    for number, part in enumerate(parts):
        part.fill_(number + 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ends = torch.stack([part[-1] for part in parts])
    for keep, expected in ((True, [1, 2, 3]), (False, [0, 0, 0])):
        free = torch.cuda.mem_get_info()[0]
        region.release(keep)
        assert torch.cuda.mem_get_info()[0] - free > 1.9 * GIB
        region.reclaim()
        graph.replay()
        assert ends.tolist() == expected
    region.release(keep=False)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_server_frees_its_memory_and_wakes_to_the_same_bits(quantization):
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=2)
    flags = {"dtype": "bfloat16", "kv_cache_tokens": 400_000, "quantization": quantization}
    [prompt] = real_prompts(1)
    with served(smol_folder(), enable_sleep_mode=True, **flags) as (client, _):
        expected = client.generate([prompt], params)
        for level in (1, 2, 1):
            free = torch.cuda.mem_get_info()[0]
            client.sleep(level)
            assert torch.cuda.mem_get_info()[0] - free > 8 * GIB  # The KV cache has 8.6.
            client.wake_up()
            assert client.generate([prompt], params) == expected
