"""Checks each family's pictures against transformers, and how they go with the other features."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from headrace.checkpoint.model_files import resolve_model
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError
from headrace.frontend.inputs.adapter_reader import read_adapter
from headrace.worker.startup import host_memory
from headrace.worker.vision.networks import build_network
from tests.support.adapters import perturbed
from tests.support.engine import Engine
from tests.support.heads import Mtp
from tests.support.oracle import DEVICE, assert_logprobs_agree
from tests.support.quantized import quantized_checkpoint, save_copy, write_awq
from tests.support.threaded_ranks import two_rank_engine
from tests.support.vision import (
    VISION_FAMILIES,
    Prompts,
    generate,
    load_vision_oracle,
    vision_checkpoint,
    vision_logprobs,
)

# Chunks are smaller than most pictures, and the requests do not all fit in the KV cache.
CRAMPED = {"kv_cache_tokens": 304, "max_num_batched_tokens": 24, "max_num_seqs": 5}


def check(engine, oracle, prompts, **fields):
    """Runs the prompts together, compares all their logprobs, and returns their outputs."""
    outputs = generate(engine, prompts, **fields)
    for prompt, each in zip(prompts, outputs, strict=True):
        reported = (each[0].prompt_logprobs or []) + [output.logprobs[0] for output in each]
        tokens = prompt.tokens + [output.token_ids[0] for output in each]
        expected = vision_logprobs(oracle, tokens[:-1], prompt.spans)
        assert_logprobs_agree(reported, expected[-len(reported) :])
    return outputs


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_logprobs_agree_with_transformers(name, tmp_path):
    folder = vision_checkpoint(tmp_path, name)
    engine, oracle, new = Engine(folder, **CRAMPED), load_vision_oracle(folder), Prompts(name)
    wide, tall, small = new.picture(4, 11), new.picture(9, 5, (45, 41)), new.picture(1, 2)
    prompts = [new.join(5, wide, 9), new.join(30), new.join(tall, 1, small, 20, wide)]
    check(engine, oracle, prompts, max_tokens=3, prompt_logprobs=3)

    prompts = [new.join(3, tall, 2), new.join(9), new.join(17, wide, 3), new.join(small, 30)]
    check(engine, oracle, prompts, max_tokens=50)
    assert engine.stats().preemptions > 0

    # A hit may end inside a picture, and the same text may come before another picture.
    first = new.join(opening := new.text(20), wide, 3)
    check(engine, oracle, [first], max_tokens=1)
    other = new.join(opening, new.picture(4, 11), first.tokens[-3:])
    later = new.join(first, 2, tall, 4)
    hits = [
        check(engine, oracle, [each], max_tokens=2)[0][0].cached_tokens for each in (later, other)
    ]
    assert hits[0] >= 48 and hits[1] <= 16


def mixed_prompts(name):
    new = Prompts(name)
    wide, tall = new.picture(3, 9), new.picture(7, 2)
    return [new.join(5, wide, 9, tall, 2), new.join(12), new.join(60, tall)]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_two_ranks_with_large_steps(name, tmp_path):
    """The ranks run the reference backend, on which such steps are also trimmed."""
    folder = vision_checkpoint(tmp_path, name)
    with two_rank_engine(folder, max_num_seqs=3) as engine:
        check(engine, load_vision_oracle(folder), mixed_prompts(name), max_tokens=4)


@pytest.mark.parametrize("drafter", ["ngram", "model", "mtp"])
def test_drafts_follow_pictures(drafter, tmp_path):
    base = vision_checkpoint(tmp_path / "base", "qwen3_5")
    folder = Mtp(base).save(tmp_path / "with_head") if drafter == "mtp" else base
    speculative = perturbed(base, tmp_path / "draft") if drafter == "model" else drafter
    engine = Engine(folder, speculative=speculative, num_speculative_tokens=3, **CRAMPED)
    few = {"allowed_token_ids": [5, 6], "temperature": 9.0, "max_tokens": 30}
    check(engine, load_vision_oracle(base), mixed_prompts("qwen3_5")[::2], **few)
    assert engine.stats().accepted_tokens > 10


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU's kernels for quantized weights need 16 bits")
def test_a_checkpoint_whose_tower_is_quantized_too(tmp_path):
    base = vision_checkpoint(tmp_path / "base", "qwen3_vl", intermediate_size=128)
    folder, twin = quantized_checkpoint(base, tmp_path, "awq", qkv=write_awq, linear_fc1=write_awq)
    assert "model.visual.blocks.0.attn.qkv.qweight" in load_file(folder / "model.safetensors")
    check(Engine(folder), load_vision_oracle(twin), mixed_prompts("qwen3_vl"), max_tokens=2)


def test_qwen3_vl_with_its_experts_stacked_either_way(tmp_path):
    base = vision_checkpoint(tmp_path / "base", "qwen3_vl_moe")
    oracle, tensors = load_vision_oracle(base), load_file(base / "model.safetensors")
    stacks = [name for name in tensors if ".experts." in name]
    tensors |= {name: tensors[name].transpose(1, 2) for name in stacks}
    engine = Engine(save_copy(base, tmp_path / "turned", tensors))
    check(engine, oracle, mixed_prompts("qwen3_vl_moe"), max_tokens=2)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_prompt_with_a_picture_comes_back_from_the_host_cache(name, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_min_tokens", lambda *_: 16)
    folder, new = vision_checkpoint(tmp_path, name), Prompts(name)
    engine = Engine(folder, kv_cache_tokens=160, max_num_seqs=1, kv_offloading_size=0.01)
    first = new.join(30, new.picture(4, 9), 25)
    for prompt in first, *(new.join(150) for _ in range(3)):
        generate(engine, [prompt], max_tokens=1)
    check(engine, load_vision_oracle(folder), [new.join(first, 9)], max_tokens=3)
    assert engine.stats().host_cached_tokens >= 64


def test_an_adapter_applies_to_image_tokens(tmp_path):
    folder = vision_checkpoint(tmp_path / "model", "smolvlm")
    options = LoraConfig(init_lora_weights=False, target_modules=r".*text_model.*(v|up)_proj")
    oracle = get_peft_model(load_vision_oracle(folder), options).eval()
    oracle.save_pretrained(tmp_path / "pet")
    engine = Engine(folder, lora_modules={"pet": tmp_path / "pet"})
    adapter = read_adapter(tmp_path / "pet", engine.runner.model.config, 8)
    engine.runner.adapters.load(adapter)
    check(engine, oracle, mixed_prompts("smolvlm"), adapter=adapter.digest, max_tokens=2)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_deterministic_results_do_not_depend_on_the_batch(name, tmp_path):
    folder, prompts = vision_checkpoint(tmp_path, name), mixed_prompts(name)
    flags = {"dtype": "bfloat16", "deterministic": True}
    together = generate(Engine(folder, **flags | CRAMPED), prompts, max_tokens=4)
    alone = generate(Engine(folder, **flags), prompts[:1], max_tokens=4)
    assert [each.logprobs for each in together[0]] == [each.logprobs for each in alone[0]]


def test_a_missing_tensor_of_the_tower_is_named_and_leaves_text_alone(tmp_path):
    base = vision_checkpoint(tmp_path / "base", "qwen3_vl")
    tensors = load_file(base / "model.safetensors")
    del tensors["model.visual.pos_embed.weight"]
    engine = Engine(save_copy(base, tmp_path / "broken", tensors))
    with pytest.raises(StartupError, match=r"missing tensors: visual\.pos_embed\.weight"):
        engine.runner.tower.load()
    check(engine, load_vision_oracle(base), mixed_prompts("qwen3_vl")[1:2], max_tokens=2)
    assert Engine(base, language_model_only=True).runner.tower is None


def test_a_fine_tune_that_has_dropped_its_tower_is_a_text_model(tmp_path):
    base = vision_checkpoint(tmp_path / "base", "qwen3_vl")
    tensors = load_file(base / "model.safetensors")
    text = {name: each for name, each in tensors.items() if ".visual." not in name}
    for folder, names in (save_copy(base, tmp_path / "text", text), text), (base, tensors):
        config, sees = ServerConfig(model=str(folder)), folder == base
        assert bool(resolve_model(config).vision) == sees
        (folder / "model.safetensors").rename(folder / "shard.safetensors")
        index = {"weight_map": dict.fromkeys(names, "shard.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        assert bool(resolve_model(config).vision) == sees


@pytest.mark.parametrize(("name", "has_one_size"), [("qwen3_vl", False), ("gemma3", True)])
def test_only_pictures_of_one_size_get_cudnns_attention(name, has_one_size, tmp_path):
    config_json = json.loads((vision_checkpoint(tmp_path, name) / "config.json").read_text())
    # This turns cuDNN's attention on, and restores the previous choice afterwards.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        build_network(config_json)
        assert torch.backends.cuda.cudnn_sdp_enabled() == has_one_size
