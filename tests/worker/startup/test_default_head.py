"""A dense Qwen3.5 uses its own head unasked, unless that could break or shrink what is served."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file

from headrace import StartupError
from headrace.checkpoint.heads.mtp import describe_default_head, describe_own_head
from headrace.checkpoint.model_config import read_model_config
from headrace.config.flags import parse_flags
from headrace.ipc.payloads import Sampling
from headrace.worker.startup import default_head
from headrace.worker.startup.default_head import HeadCost
from tests.support.engine import Engine
from tests.support.families import family_checkpoint
from tests.support.heads import QWEN_27B, Mtp
from tests.support.quantized import save_copy

GIB = 2**30
# A GPU's size, and what the 27B's weights leave of 0.92 of it.
FP8_ON_80, FP8_ON_48, INT4_ON_24 = (80, 46.2), (48, 16.8), (24, 5.3)


def described(folder, **settings):
    (folder / "config.json").write_text(json.dumps(QWEN_27B | settings))
    (folder / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    return read_model_config(folder)


@pytest.mark.parametrize(
    ("gpu", "flags", "reason"),
    [
        (FP8_ON_80, {}, None),
        (FP8_ON_80, {"kv_cache_tokens": 100_000}, None),
        (FP8_ON_80, {"kv_cache_memory_bytes": 30 * GIB}, None),
        (FP8_ON_80, {"enable_control_routes": True, "enable_sleep_mode": False}, None),  # `LLM`
        (FP8_ON_80, {"enable_control_routes": True}, "can sleep"),
        (FP8_ON_80, {"kv_cache_tokens": 680_000}, "too little memory"),
        (FP8_ON_80, {"kv_cache_tokens": 560_000}, "over a fifth"),  # Of the requests' states.
        (FP8_ON_80, {"kv_cache_memory_bytes": 42 * GIB}, "too little memory"),
        (FP8_ON_80, {"kv_cache_memory_bytes": 8 * GIB}, "lower the context"),
        (FP8_ON_80, {"allow_runtime_lora_updating": True, "max_loras": 40}, "lower the context"),
        (FP8_ON_48, {}, "lower the context"),
        (FP8_ON_48, {"max_model_len": 200_000}, "lower the context"),
        (INT4_ON_24, {}, "too little memory|lower the context"),
        (INT4_ON_24, {"max_model_len": 4096, "max_num_batched_tokens": 2048}, "over a fifth"),
    ],
)
def test_the_27b_gets_its_head_only_with_memory_to_spare(tmp_path, gpu, flags, reason):
    model, (total, left) = described(tmp_path), gpu
    cost = HeadCost(parse_flags(flags), model, describe_own_head(model), total * GIB)
    if reason is None:
        return cost.check(int(left * GIB))
    with pytest.raises(StartupError, match=reason):
        cost.check(int(left * GIB))


def test_the_lm_heads_copy_is_counted_only_on_a_large_gpu(tmp_path):
    model = described(tmp_path)
    small, large = (
        HeadCost(parse_flags({}), model, describe_own_head(model), size * GIB) for size in (24, 80)
    )
    assert large.nbytes - small.nbytes == 248_320 * 5120
    assert small.nbytes > 2 * 424_673_280 + (533 << 20)  # Its matrices, and the drafts' updates.
    assert large.sizes.blocks == [17 * 16 * 2 * 4 * 256 * 2]


@pytest.fixture(scope="module")
def headless(tmp_path_factory):
    return family_checkpoint(tmp_path_factory.mktemp("headless"), "qwen3_5")


@pytest.fixture(scope="module")
def with_head(headless, tmp_path_factory):
    return Mtp(headless).save(tmp_path_factory.mktemp("with_head"))


def test_only_a_dense_qwen_with_a_head_on_one_rank_has_a_default(headless, with_head, tmp_path):
    def has_default(folder, **flags):
        return describe_default_head(parse_flags(flags), read_model_config(folder)) is not None

    assert has_default(with_head) and has_default(with_head, data_parallel_size=2)
    assert not has_default(headless)
    assert not has_default(
        Mtp(family_checkpoint(tmp_path / "a", "qwen3_5_moe")).save(tmp_path / "b")
    )
    for name in "none", "ngram":
        assert not has_default(with_head, speculative=name)
    assert not has_default(with_head, tensor_parallel_size=2)
    assert not has_default(with_head, distributed_backend="nccl")


@pytest.fixture
def gpu(monkeypatch, caplog):
    """Makes any device look like a GPU of 80 GiB, of which the dict says how much is left."""
    caplog.set_level(logging.INFO)
    room = {"left": 40 * GIB}
    monkeypatch.setattr(default_head, "_measure_gpu", lambda *_: (room["left"], 80 * GIB))
    return room


def generate(engine):
    [outputs] = engine.run([[3, 1, 4, 1, 5]], Sampling(max_tokens=16, temperature=4.0, seed=5))
    return [token for output in outputs for token in output.token_ids]


def test_the_default_head_drafts_and_changes_no_token(with_head, gpu, caplog):
    plain = Engine(with_head, speculative="none")
    assert plain.runner.drafter is None and "MTP" not in caplog.text
    fixed = Engine(with_head, speculative=None, num_speculative_tokens=2)
    assert generate(fixed) == generate(plain) and fixed.stats().draft_tokens > 0
    assert "--speculative none turns it off" in caplog.text
    assert Engine(with_head, speculative=None).runner.speculation.step_seconds


@pytest.mark.parametrize("fault", ["memory", "missing", "unexpected", "shape"])
def test_a_head_that_cannot_be_used_is_left_out(headless, with_head, gpu, caplog, tmp_path, fault):
    tensors = load_file(with_head / "model.safetensors")
    if fault == "memory":
        gpu["left"] = 1 << 20
    elif fault == "missing":
        del tensors["mtp.fc.weight"]
    else:
        tensors["mtp.fc.weight" if fault == "shape" else "mtp.gate.weight"] = torch.zeros(4, 4)
    folder = save_copy(with_head, tmp_path, tensors)
    engine = Engine(folder, speculative=None)
    [line] = [message for message in caplog.messages if "MTP" in message]
    assert "not used" in line and "--speculative mtp" in line
    assert engine.runner.drafter is None and generate(engine) == generate(Engine(headless))
    with pytest.raises(StartupError, match=r"needs --speculative: .* not used, as"):
        Engine(folder, speculative=None, num_speculative_tokens=2)


def test_only_a_gpu_uses_the_head_unasked(with_head):
    drafter = Engine(with_head, speculative=None).runner.drafter
    assert (drafter is not None) == torch.cuda.is_available()
    with pytest.raises(StartupError, match="needs --speculative"):
        Engine(with_head, speculative=None, num_speculative_tokens=2, device="cpu")
    with pytest.raises(StartupError, match="cannot go with --speculative none"):
        Engine(with_head, speculative="none", num_speculative_tokens=2)
