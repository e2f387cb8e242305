"""Tests that whole quantized models give what transformers gives for the same numbers."""

import pytest
import torch
from safetensors.torch import load_file

from headrace import SamplingParams, StartupError
from headrace.kernels.reference.grouped import dequantize_groups
from headrace.kernels.reference.matrices import dequantize, quantize
from headrace.worker.loading.rounding import int4_format, round_to_int4
from tests.support.adapters import KINDS, adapted_oracle, make_adapter
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.engine import Engine
from tests.support.families import CRAMPED, family_checkpoint, mean_error, trial
from tests.support.oracle import (
    COUNTING,
    DEVICE,
    assert_completion_agrees,
    assert_logprobs_agree,
    load_oracle,
    logprobs_of,
)
from tests.support.quantized import (
    FORMATS,
    PROJECTIONS,
    quantized_checkpoint,
    save_copy,
    write_nvfp4,
    write_static_fp8,
)

SIZES = {"hidden_size": 128, "intermediate_size": 192, "moe_intermediate_size": 64}
SIZES |= {"shared_expert_intermediate_size": 64, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return short_vocab_checkpoint(tmp_path_factory.mktemp("llama"), intermediate_size=128)


def assert_gives_the_numbers_of(twin, folder, caplog, widened=False, **flags):
    """A GPU's kernels for these formats need 16 bits, so there the measure is their rounding."""
    oracle = load_oracle(twin)
    if DEVICE == "cuda":
        results = trial(Engine(folder, dtype="bfloat16", **CRAMPED | flags))
        rival = load_oracle(twin, torch.bfloat16)
        assert mean_error(results, oracle) <= 1.5 * mean_error(results, oracle, rival)
    else:
        for tokens, reported in trial(Engine(folder, **CRAMPED | flags)):
            expected = logprobs_of(oracle, tokens[:-1], len(reported))
            assert_logprobs_agree(reported, expected)
    assert widened or "have no kernel here" not in caplog.text


@pytest.mark.parametrize(
    ("family", "form"),
    [("qwen3_5_moe", "awq"), ("mixtral", "gptq-desc-act"), ("gemma4", "nvfp4-modelopt")],
)
def test_a_quantized_checkpoint_gives_what_its_numbers_do(family, form, tmp_path, caplog):
    base = family_checkpoint(tmp_path / "base", family, **SIZES)
    folder, twin = quantized_checkpoint(base, tmp_path, form, lm_head=FORMATS[form][0])
    assert_gives_the_numbers_of(twin, folder, caplog)


def test_a_hybrid_may_mix_fp8_fp4_and_16_bits(tmp_path, caplog):
    base = family_checkpoint(tmp_path / "base", "qwen3_5", **SIZES)
    writers = dict.fromkeys(["gate_proj", "up_proj", "down_proj", "lm_head"], write_nvfp4)
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}}
    form = write_static_fp8, settings
    folder, twin = quantized_checkpoint(base, tmp_path, form, out_proj=None, **writers)
    assert_gives_the_numbers_of(twin, folder, caplog, widened=True)


def test_the_int4_flag_gives_the_model_with_its_weights_rounded(tmp_path, caplog):
    base = family_checkpoint(tmp_path / "base", "qwen3_5_moe", **SIZES)
    tensors = load_file(base / "model.safetensors")
    for name, weight in tensors.items():
        if name.removesuffix(".weight").endswith(PROJECTIONS):
            rounded = round_to_int4(weight.to(DEVICE), int4_format(weight.shape[1]))
            tensors[name] = dequantize_groups(rounded).cpu()
        elif DEVICE == "cpu" and ("embed_tokens" in name or "lm_head" in name):
            tensors[name] = dequantize(*quantize(weight, torch.int8))
    twin = save_copy(base, tmp_path / "rounded", tensors)
    assert_gives_the_numbers_of(twin, base, caplog, quantization="int4")


def test_adapters_and_drafts_work_on_reordered_weights(llama, tmp_path):
    folder, twin = quantized_checkpoint(llama, tmp_path / "target", "gptq-desc-act")
    draft, _ = quantized_checkpoint(twin, tmp_path / "draft", "awq")
    adapter = make_adapter(twin, tmp_path / "pet", strength=0.1, **KINDS["all"])
    engine = Engine(
        folder, lora_modules={"pet": adapter}, speculative=draft, num_speculative_tokens=2
    )
    fields = {"max_tokens": 24, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    params = [SamplingParams(adapter=name, **fields) for name in ("pet", None)]
    completions = engine.generate([COUNTING[:90]] * 2, params)
    for done, path in zip(completions, (adapter, None), strict=True):
        assert_completion_agrees(done, adapted_oracle(twin, path))
    assert engine.stats().accepted_tokens > 0


def test_4_bit_experts_are_deterministic(tmp_path):
    base = family_checkpoint(tmp_path / "base", "qwen3_moe", **SIZES)
    folder, _ = quantized_checkpoint(base, tmp_path, "awq")
    flags = CRAMPED | {"dtype": "bfloat16", "deterministic": True}
    first, second = (
        trial(Engine(folder, **flags | {"max_num_batched_tokens": tokens})) for tokens in (200, 37)
    )
    assert first == second


def test_an_fp8_cache_is_refused_only_if_stored_scales_say_that_it_would_clip(llama, tmp_path):
    folder, _ = quantized_checkpoint(llama, tmp_path, "static-fp8")
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.self_attn.k_scale"
    fits, clips = (
        save_copy(folder, tmp_path / str(scale), tensors | {name: torch.tensor([0.01, scale])})
        for scale in (1.0, 2.0)
    )
    flags = {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    Engine(fits, **flags)
    Engine(clips)
    with pytest.raises(StartupError, match=f"--kv-cache-dtype fp8 .* {name} .* reach 896"):
        Engine(clips, **flags)
