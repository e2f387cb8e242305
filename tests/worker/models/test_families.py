"""Each model family beyond Llama agrees with transformers, in float32, bfloat16 and FP8."""

import json
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from headrace import StartupError
from headrace.checkpoint.model_config import read_model_config
from headrace.frontend.inputs.adapter_reader import read_adapter
from headrace.ipc.payloads import Sampling
from tests.support.checkpoints import seeded_checkpoint
from tests.support.engine import Engine, make_runner, run_alone
from tests.support.families import (
    CRAMPED,
    FAMILIES,
    SCALED,
    VOCAB,
    family_checkpoint,
    mean_error,
    trial,
    whole_tiles,
    with_vision_tower,
)
from tests.support.fp8 import in_fp8, rounded_oracle
from tests.support.oracle import DEVICE, assert_logprobs_agree, load_oracle, logprobs_of

SCORING = Sampling(max_tokens=1, logprobs=3, prompt_logprobs=3)


def assert_passes(folder, oracle=None, **flags):
    oracle = oracle or load_oracle(folder)
    for tokens, reported in trial(Engine(folder, **CRAMPED | flags)):
        assert_logprobs_agree(reported, logprobs_of(oracle, tokens[:-1], len(reported)))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers(name, tmp_path):
    assert_passes(family_checkpoint(tmp_path, name))


@pytest.mark.parametrize("name", FAMILIES if DEVICE == "cuda" else ["qwen3_5_moe", "gemma4"])
def test_bfloat16_is_about_as_close_as_transformers_own(name, tmp_path):
    folder = family_checkpoint(tmp_path, name)
    results, oracle = trial(Engine(folder, dtype="bfloat16", **CRAMPED)), load_oracle(folder)
    error = mean_error(results, oracle)
    baseline = mean_error(results, oracle, load_oracle(folder, torch.bfloat16))
    print(f"{name}: mean logprob error {error:.4f}, and {baseline:.4f} in transformers")
    assert error <= 1.5 * baseline


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4_unified", "qwen3_5"])
def test_a_checkpoint_with_a_vision_tower_loads_as_a_text_model(name, tmp_path):
    sizes = {"vocab_size": VOCAB, "final_logit_softcapping": None}
    folder, prompt = with_vision_tower(tmp_path, name, **sizes), list(range(3, 50))
    oracle = AutoModelForImageTextToText.from_pretrained(folder).to(DEVICE)
    _, sampled, scored = run_alone(make_runner(folder), prompt, SCORING)
    assert_logprobs_agree(scored + sampled, logprobs_of(oracle, prompt))


@pytest.mark.parametrize(
    ("name", "dropped", "published"),
    [
        (
            "gemma3",
            ["layer_types", "rope_parameters", "tie_word_embeddings", "hidden_activation"],
            {"sliding_window_pattern": 2, "rope_theta": 1e4, "rope_scaling": SCALED},
        ),
        (
            "gemma4_moe",
            ["per_layer_config"],
            {"global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        ("qwen3_5_moe", ["layer_types"], {"full_attention_interval": 2}),
    ],
)
def test_configs_and_experts_as_they_are_published(name, dropped, published, tmp_path):
    folder, prompt = family_checkpoint(tmp_path, name), list(range(3, 50))
    oracle = load_oracle(folder)
    tensors = {name: each.cpu().clone() for name, each in oracle.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")  # With the experts in two stacks.
    config = json.loads((folder / "config.json").read_text())
    config = {field: value for field, value in config.items() if field not in dropped}
    (folder / "config.json").write_text(json.dumps(config | published))
    _, sampled, scored = run_alone(make_runner(folder), prompt, SCORING)
    assert_logprobs_agree(scored + sampled, logprobs_of(oracle, prompt))


def test_experts_and_gemma_are_deterministic(tmp_path):
    folder = family_checkpoint(tmp_path, "gemma4_moe", hidden_size_per_layer_input=8)
    flags = CRAMPED | {"dtype": "bfloat16", "deterministic": True}
    first, second = (
        trial(Engine(folder, **flags | {"max_num_batched_tokens": tokens})) for tokens in (200, 37)
    )
    assert first == second


@pytest.mark.parametrize("block", [None, [128, 128]], ids=["by channel", "by block"])
def test_an_fp8_checkpoint_gives_what_its_numbers_do(block, tmp_path):
    sizes = {"hidden_size": 272, "moe_intermediate_size": 144, "initializer_range": 0.08}
    fp8, upcast = in_fp8(
        family_checkpoint(tmp_path / "base", "qwen3_5_moe", **sizes), tmp_path, block
    )
    if DEVICE == "cpu":
        return assert_passes(fp8, load_oracle(upcast), quantization="fp8")
    engine, oracle = Engine(fp8, dtype="bfloat16", **CRAMPED), load_oracle(upcast)
    results, rival = trial(engine), load_oracle(upcast, torch.bfloat16)
    assert mean_error(results, oracle) <= 1.5 * mean_error(results, oracle, rival)


@pytest.mark.slow
def test_a_block_scaled_checkpoint_of_whole_tiles_gives_what_its_numbers_do(tmp_path):
    fp8, upcast = in_fp8(whole_tiles(tmp_path / "base", hidden_size=512), tmp_path, [128, 128])
    if DEVICE == "cpu":
        return assert_passes(fp8, load_oracle(upcast), quantization="fp8")
    engine, oracle = Engine(fp8, dtype="bfloat16", **CRAMPED), load_oracle(upcast)
    results, rival = trial(engine), load_oracle(upcast, torch.bfloat16)
    assert mean_error(results, oracle) <= 1.5 * mean_error(results, oracle, rival)


@pytest.mark.parametrize("name", ["gemma4_moe", "qwen3_5_moe", "olmo"])
@pytest.mark.slow
def test_the_fp8_flags_cost_no_more_than_their_rounding(name, tmp_path):
    folder = family_checkpoint(tmp_path, name, initializer_range=0.08)
    flags = {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    flags |= {} if name == "olmo" else {"quantization": "fp8"}
    results, oracle = trial(Engine(folder, **CRAMPED | flags)), load_oracle(folder)
    error = mean_error(results, oracle)
    baseline = mean_error(results, oracle, rounded_oracle(folder, "quantization" in flags))
    print(f"{name} in FP8: mean logprob error {error:.4f}, and {baseline:.4f} in transformers")
    assert 0.5 * baseline < error < 1.5 * baseline


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("vaultgemma", {}, "its attention takes softcap"),
        ("granite_swa", {}, "its attention takes s_aux"),
        ("lfm2", {"full_attn_idxs": [1]}, "it has conv layers"),
        ("roberta", {"is_decoder": True, "pad_token_id": 0}, "it gives other logits"),
        ("bert", {"is_decoder": False}, "it gives other logits"),
    ],
)
def test_attention_that_is_not_ordinary_is_refused(model_type, settings, reason, tmp_path):
    with pytest.raises(StartupError, match=f"{model_type}.* is not supported: .*{reason}"):
        make_runner(seeded_checkpoint(tmp_path, model_type, vocab_size=VOCAB, **settings))


def test_an_adapter_made_beside_a_tower_is_read_as_the_text_models(tmp_path):
    folder = with_vision_tower(tmp_path / "model", "gemma3", vocab_size=VOCAB)
    options = LoraConfig(target_modules=["q_proj"], rank_pattern={r"language_model.*1.*q_proj": 3})
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(folder), options)
    model.save_pretrained(tmp_path / "pet")
    adapter = read_adapter(tmp_path / "pet", read_model_config(folder), 8)
    assert [(module.name, module.rank) for module in adapter.modules] == [
        (f"model.layers.{layer}.self_attn.q_proj", rank) for layer, rank in enumerate([8, 3, 8, 8])
    ]
    assert not adapter.changes_tower
    tower_b = (each for name, each in model.named_parameters() if re.search("tower.*lora_B", name))
    next(tower_b).data[0, 0] = 1
    model.save_pretrained(tmp_path / "pet")
    assert read_adapter(tmp_path / "pet", read_model_config(folder), 8).changes_tower
