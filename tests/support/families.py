"""Small seeded checkpoints of the families beyond Llama, and a workload that each must pass."""

import random

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from headrace.ipc.payloads import Sampling
from tests.support.checkpoints import SMALL, save_seeded, seeded_checkpoint, short_vocab_checkpoint
from tests.support.oracle import logprobs_of
from tests.support.quantized import save_copy

VOCAB = 512
SPARSE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 42}
ROUTED = {
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 2.5,
}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "head_dim": ...,
    "kv_lora_rank": 40,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
SHARING_HYBRID = HYBRID | SPARSE | {"shared_expert_intermediate_size": 40}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
HALF_ROTARY = {"partial_rotary_factor": 0.5}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
MSCALED = {"rope_scaling": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7}}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.7,
    "rms_norm_eps": 0.1,  # It is large, or a wrong scale of the hidden state would not show.
}
NEMOTRON = {
    "layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba", "moe"],
    "num_hidden_layers": ...,
    "mamba_num_heads": 4,
    "mamba_head_dim": 12,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "moe_intermediate_size": 42,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
    "layer_norm_epsilon": 0.01,
    "initializer_range": 0.1,
    "rescale_prenorm_residual": False,
    "time_step_floor": 0.3,  # With a small time step, the recurrent state would hardly matter.
    "time_step_min": 1e-9,  # transformers 5.17 wrongly clamps a prompt's time steps to this.
}
GRANITE_HYBRID = MULTIPLIERS | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "num_local_experts": 5,
    "shared_intermediate_size": 40,
}
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "final_logit_softcapping": 6.0,
}
GEMMA4 = GEMMA | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCAB}
SCALED = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}
# For each family, its model_type and the fields of its config.
FAMILIES = {
    "qwen3_moe": ("qwen3_moe", SPARSE | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 70}),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", SHARING_HYBRID),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 24, "rope_scaling": SCALED}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 24, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        GEMMA | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 20},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        LATENT | MSCALED | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": ("deepseek_v3", LATENT | MSCALED | {"rope_interleave": False}),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"rms_norm_eps": 1e-2}),
    "glm4_moe": ("glm4_moe", ROUTED | {"attention_bias": True, "use_qk_norm": True}),
    "minimax_m2": ("minimax_m2", {"num_local_experts": 5, "num_experts_per_tok": 2} | HALF_ROTARY),
    "qwen3_next": ("qwen3_next", SHARING_HYBRID | {"mlp_only_layers": [0]}),
    "gemma2": ("gemma2", GEMMA | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 2.0}),
    "ministral3": ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}),
    "phi3": ("phi3", {"sliding_window": 70, "pad_token_id": 0, "head_dim": ...} | HALF_ROTARY),
    "olmo3": ("olmo3", SLIDING | {"rope_scaling": YARN, "rope_theta": 5e5}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "granite": ("granite", MULTIPLIERS),
    "granitemoe": ("granitemoeshared", MULTIPLIERS | {"shared_intermediate_size": 40}),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "granitemoehybrid": ("granitemoehybrid", GRANITE_HYBRID),
    # This one runs through transformers' code.
    "olmo": ("olmo", {"clip_qkv": 2.0, "head_dim": ...}),
}
# Flags under which `trial` has its prompts chunked and its requests preempted.
CRAMPED = {"kv_cache_tokens": 352, "max_num_batched_tokens": 80, "max_num_seqs": 6}


def family_checkpoint(folder, name, **more):
    model_type, settings = FAMILIES[name]
    return seeded_checkpoint(folder, model_type, **{"vocab_size": VOCAB} | settings | more)


def short_vocab_family(folder, name, **more):
    """Saves the family with a tokenizer that fits it, for tests that need text or grammars."""
    model_type, settings = FAMILIES[name]
    return short_vocab_checkpoint(folder, model_type, **settings | more)


def whole_tiles(folder, hidden_size):
    """Saves a hybrid whose projections all consist of whole tiles of 128 by 128 weights."""
    heads = hidden_size // 128
    sizes = {"hidden_size": hidden_size, "intermediate_size": hidden_size, "head_dim": 128}
    sizes |= {"num_attention_heads": heads, "linear_num_value_heads": heads}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return family_checkpoint(
        folder, "qwen3_5", initializer_range=hidden_size**-0.5, **sizes, **layers
    )


def with_vision_tower(folder, name, **more):
    """Saves the family as it is published, inside a vision model, with SmolLM2's vocabulary."""
    model_type, settings = FAMILIES[name]
    text = SMALL | settings | {"vocab_size": 49152} | more
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    tower |= {"depth": 1, "out_hidden_size": 64} if "qwen" in name else {"num_hidden_layers": 1}
    if "unified" in name:
        tower = {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type.removesuffix("_text"), text_config=text, vision_config=tower
    )
    return save_seeded(AutoModelForImageTextToText.from_config(config), folder)


def gpt_oss_in_mxfp4(folder, **more):
    """Saves gpt-oss as it is published, with random MXFP4 codes for its experts' weights.

    Returns the folder, and one with the same model as transformers dequantizes it. As in the
    real model, neither the hidden nor the intermediate size is a multiple of 128.
    """
    sizes = {"hidden_size": 96, "intermediate_size": 192, "initializer_range": 0.15}
    base = family_checkpoint(folder / "base", "gpt_oss", **sizes | more)
    tensors = load_file(base / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, in_features, out_features = tensors.pop(name).shape
        groups = experts, out_features, in_features // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": [*kept, "lm_head"]}
    packed = save_copy(base, folder / "mxfp4", tensors, quantization_config=settings)
    model = AutoModelForCausalLM.from_pretrained(
        packed, dtype=torch.float32, quantization_config=Mxfp4Config(dequantize=True)
    )
    return packed, save_copy(base, folder / "float32", model.float().state_dict())


def trial(engine):
    """Runs requests that are batched, chunked, preempted, prefix-cached and longer than any window.

    Returns a pair for each request: all its tokens, and the logprobs of the last few of them.
    """
    rng, results = random.Random(0), []

    def run(prompts, **fields):
        sampling = Sampling(temperature=1.0, logprobs=3, **fields)
        outputs = engine.run(prompts, sampling)
        for prompt, each in zip(prompts, outputs, strict=True):
            sampled = [output.logprobs[0] for output in each]
            tokens = prompt + [entry.token_id for entry in sampled]
            results.append((tokens, (each[0].prompt_logprobs or []) + sampled))
        return [each[0].cached_tokens for each in outputs]

    def text(length):
        return rng.choices(range(3, VOCAB), k=length)

    run([text(length) for length in (150, 1, 2, 67)], max_tokens=5, prompt_logprobs=3)
    run([text(length) for length in (20, 3, 33, 9, 64, 5)], max_tokens=60)
    assert engine.scheduler.stats().preemptions > 0
    run([first := text(110)], max_tokens=20)
    (hit,) = run([results[-1][0] + text(9)], max_tokens=4)
    assert hit >= 96, "the next turn started over"
    hits = run([first[:70] + text(9) for _ in range(3)], max_tokens=4)
    assert hits[1:] == [64, 64]
    return results


def mean_error(results, oracle, rival=None):
    """Returns the mean absolute error, against the oracle, of the logprobs in `trial`'s results.

    With `rival`, another transformers model, it is that model's error on the same tokens instead.
    """
    errors = []
    for tokens, reported in results:
        ids = torch.tensor([[entry.token_id, *entry.top_token_ids] for entry in reported])
        values = torch.tensor([[entry.logprob, *entry.top_logprobs] for entry in reported])
        if rival:
            values = logprobs_of(rival, tokens[:-1], len(reported)).gather(1, ids)
        errors.append(values - logprobs_of(oracle, tokens[:-1], len(reported)).gather(1, ids))
    return float(torch.cat(errors).abs().mean())
