"""Each family is within bfloat16's error of transformers at a published model's layer sizes.

The checkpoints have only a few layers and experts, and keep the switches of `FAMILIES`.
"""

import gc

import pytest
import torch

from tests.support.engine import Engine
from tests.support.families import CRAMPED, family_checkpoint, mean_error, trial
from tests.support.oracle import DEVICE, load_oracle


def layer(name, hidden_size, intermediate_size, heads, kv_heads, head_dim, **more):
    """Returns a family's name and settings, with weights that keep activations near one."""
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return name, sizes | {"initializer_range": 1.35 * hidden_size**-0.5} | more


EPS = {"rms_norm_eps": 1e-5}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
GLM_LATENT = LATENT | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
TOP_8 = {"n_routed_experts": 12, "n_group": 4, "topk_group": 3, "num_experts_per_tok": 8}
DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
NEMOTRON = {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
NEMOTRON |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
NEMOTRON |= {"layers_block_type": ["mamba", "attention", "moe"], "layer_norm_epsilon": 1e-5}
MODELS = {
    "DeepSeek-V2-Lite": layer(
        "deepseek_v2", 2048, 10944, 16, 16, ..., moe_intermediate_size=1408, **LATENT
    ),
    "DeepSeek-V3": layer(
        "deepseek_v3", 7168, 18432, 128, 128, ..., moe_intermediate_size=2048, q_lora_rank=1536,
        **LATENT, **TOP_8,
    ),
    "GLM-4.7-Flash": layer(
        "glm4_moe_lite", 2048, 10240, 20, 20, ..., moe_intermediate_size=1536, **GLM_LATENT, **EPS
    ),
    "GLM-4.5-Air": layer("glm4_moe", 4096, 10944, 96, 8, 128, moe_intermediate_size=1408, **TOP_8),
    "MiniMax-M2": layer(
        "minimax_m2", 3072, 1536, 48, 8, 128, num_local_experts=12, num_experts_per_tok=8
    ),
    "Qwen3-Next": layer(
        "qwen3_next", 2048, 5120, 16, 2, 256, num_experts=24, num_experts_per_tok=10,
        moe_intermediate_size=512, shared_expert_intermediate_size=512, **DELTA,
    ),
    "Nemotron-3-Nano": layer("nemotron_h", 2688, 1856, 32, 2, 128, **NEMOTRON),
    "Granite-4.0-H-Tiny": layer(
        "granitemoehybrid", 1536, 512, 12, 4, 128, mamba_n_heads=48, mamba_d_state=128,
        shared_intermediate_size=1024, **EPS,
    ),
    "Granite-3.3-8B": layer("granite", 4096, 12800, 32, 8, 128, **EPS),
    "Granite-3.1-1B-A400M": layer(
        "granitemoe", 1024, 512, 16, 8, 64, num_local_experts=32, num_experts_per_tok=8,
        shared_intermediate_size=0, **EPS,
    ),
    "Devstral-Small-2": layer("ministral3", 5120, 32768, 32, 8, 128),
    "Phi-3-mini": layer("phi3", 3072, 8192, 32, 32, ..., partial_rotary_factor=1.0),
    "Phi-4-mini": layer("phi3", 3072, 8192, 24, 8, ..., partial_rotary_factor=0.75),
    "OLMo-3-32B": layer("olmo3", 5120, 27648, 40, 8, 128),
    "SmolLM3": layer("smollm3", 2048, 11008, 16, 4, 128),
    "Gemma-2-9B": layer("gemma2", 3584, 14336, 16, 8, 256, query_pre_attn_scalar=256),
}  # fmt: skip


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("model", MODELS)
def test_real_layer_sizes(model, tmp_path):
    name, settings = MODELS[model]
    free_memory()
    with torch.device(DEVICE):  # A CPU would take longer over the weights than the test takes.
        folder = family_checkpoint(tmp_path, name, **settings)
    free_memory()
    results = trial(Engine(folder, dtype="bfloat16", **CRAMPED))
    free_memory()
    oracle, rival = load_oracle(folder), load_oracle(folder, torch.bfloat16)
    error, baseline = mean_error(results, oracle), mean_error(results, oracle, rival)
    (folder / "model.safetensors").unlink()  # pytest would keep these gigabytes.
    print(f"{model}: mean logprob error {error:.4f}, and {baseline:.4f} in transformers")
    assert error <= 1.5 * baseline
