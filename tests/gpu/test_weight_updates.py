"""The CUDA graphs serve updated weights, with the same bits as a server that started on them."""

import pytest
import torch
from safetensors.torch import load_file

from headrace import SamplingParams
from tests.support.clusters import served
from tests.support.families import family_checkpoint
from tests.support.updates import nudged_copy

SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
PROMPTS = [list(range(3, 3 + length)) for length in (1, 40, 200)]
PARAMS = SamplingParams(max_tokens=12, seed=1, logprobs=2, ignore_eos=True)


def bits(client):
    """Runs the prompts one at a time, so that no result depends on how they are batched."""
    return [client.generate([prompt], PARAMS)[0].logprobs for prompt in PROMPTS]


@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_folder_and_a_broadcast_give_a_fresh_servers_bits(backend, quantization, tmp_path):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs one GPU for the trainer and one for the worker")
    old = family_checkpoint(tmp_path / "old", "qwen3_5_moe", initializer_range=0.06, **SIZES)
    new = nudged_copy(old, tmp_path / "new")
    flags = {"dtype": "bfloat16", "quantization": quantization, "enable_prefix_caching": False}
    with served(new, **flags) as (client, _):
        expected = bits(client)
    with served(old, enable_control_routes=True, **flags) as (client, _):
        before = bits(client)
        assert before != expected
        # By default, a trainer on the worker's own GPU gets gloo, and one on another gets NCCL.
        device = "cuda:1" if backend == "nccl" else "cuda:0"
        client.update_weights(load_file(new / "model.safetensors", device))
        assert bits(client) == expected
        client.update_weights(old)
        assert bits(client) == before
