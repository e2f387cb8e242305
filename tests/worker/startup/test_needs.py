"""Tests that a planned share gives a worker what the plan promised, on mock GPUs."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from headrace import StartupError
from headrace.checkpoint.heads.mtp import describe_own_head
from headrace.checkpoint.model_config import read_model_config
from headrace.config.server_config import ServerConfig
from headrace.ipc.check_messages import Question
from headrace.launcher.models.memory_plan import plan_memory
from headrace.worker.startup import memory
from headrace.worker.startup.footprint import Footprint
from headrace.worker.startup.needs import LEAST_TOKENS, take_survey
from headrace.worker.state.paging import divide_memory
from tests.support.checkpoints import SMALL, seeded_checkpoint
from tests.support.families import FAMILIES, VOCAB
from tests.support.heads import QWEN_27B

GIB = 2**30
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def described(folder, model_type, **fields):
    fields = {name: value for name, value in fields.items() if value is not ...}
    AutoConfig.for_model(model_type, **fields).save_pretrained(folder)
    (folder / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    return read_model_config(folder)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "olmo"])  # Not native.
def test_the_least_cache_holds_the_promised_context(tmp_path, name):
    model_type, settings = FAMILIES[name]
    fields = SMALL | {"vocab_size": VOCAB} | settings
    model = described(tmp_path, model_type, **fields)
    for length in None, 100, 30_000:
        question = Question(ServerConfig(max_model_len=length), model, 80 * GIB)
        [need] = take_survey([question]).needs
        wanted = length or min(LEAST_TOKENS, model.context_length)
        paging = divide_memory(need.least_cache, Footprint(question).cache_sizes())
        assert paging.longest_context(wanted) == wanted


def test_a_fallback_model_is_counted_by_its_files(tmp_path):
    model = read_model_config(seeded_checkpoint(tmp_path, "olmo", vocab_size=VOCAB))
    [need] = take_survey([Question(ServerConfig(dtype="float32"), model, 80 * GIB)]).needs
    assert need.weights == pytest.approx((tmp_path / "model.safetensors").stat().st_size, rel=0.01)
    assert need.token_bytes == 2 * 2 * 2 * 16 * 4  # Two layers' keys and values, in two heads.


def test_drafts_and_adapters_are_counted(tmp_path):
    model = described(tmp_path, "llama", **LLAMA_8B)
    adapters = ServerConfig(allow_runtime_lora_updating=True, max_loras=4, max_lora_rank=16)
    plain, drafting, adapted = take_survey(
        [
            Question(ServerConfig(), model, 80 * GIB),
            Question(ServerConfig(speculative="draft"), model, 80 * GIB, model),
            Question(adapters, model, 80 * GIB),
        ]
    ).needs
    assert (drafting.weights, drafting.token_bytes) == (2 * plain.weights, 2 * 2**17)
    assert adapted.weights - plain.weights == 4 * 2 * 41_943_040  # PEFT's count at this rank.


def test_a_heads_copy_of_the_lm_head_is_counted(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_27B))
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    model, config = read_model_config(tmp_path), ServerConfig(speculative="mtp")
    small, large = (
        take_survey([Question(config, model, size * GIB, describe_own_head(model))]).needs[0]
        for size in (24, 80)
    )
    assert large.working - small.working == model.vocab_size * model.hidden_size


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs of 80 GiB. `taken` has what all processes hold, and `own` what this one does."""
    state = SimpleNamespace(taken=[0, 0], own=0)
    for name, mock in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_capability": lambda _: (9, 0),
        "get_device_properties": lambda _: SimpleNamespace(is_integrated=0),
        "mem_get_info": lambda device: (80 * GIB - state.taken[device.index], 80 * GIB),
        "memory_reserved": lambda: state.own,
        **dict.fromkeys(("set_device", "set_stream", "Stream", "empty_cache"), lambda *_: None),
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    return state


def test_workers_get_the_same_caches_in_whatever_order_they_start(tmp_path, gpus):
    model = described(tmp_path, "llama", **LLAMA_8B)
    flags = {"tensor_parallel_size": 2}, {"device": "cuda:1"}, {"device": "cuda:1"}
    configs = [ServerConfig(**each) for each in flags]
    found = take_survey([Question(config, model, None) for config in configs])
    assert [need.devices for need in found.needs] == [["cuda:0", "cuda:1"], ["cuda:1"], ["cuda:1"]]
    planned = plan_memory(ServerConfig(), configs, found).configs
    on_gpu_1 = SimpleNamespace(device=torch.device("cuda:1"))

    def start(order):
        gpus.taken[1], caches = 0, {}
        for index in order:
            gpus.own = found.needs[index].fixed
            gpus.taken[1] += gpus.own + GIB  # With its context.
            caches[index] = memory.cache_bytes(planned[index], on_gpu_1)
            gpus.taken[1] += caches[index]
        assert 73 * GIB < gpus.taken[1] <= 0.92 * 80 * GIB + GIB
        return caches

    caches = start([0, 1, 2])
    assert start([2, 1, 0]) == caches and caches[1] == pytest.approx(2 * caches[0], rel=0.01)


def test_a_device_that_is_not_there_is_refused_with_its_model(tmp_path, gpus):
    model = described(tmp_path, "llama", **LLAMA_8B)
    with pytest.raises(StartupError, match=r"^far: --device cuda:2: .* finds 2 GPUs"):
        take_survey([Question(ServerConfig(model="far", device="cuda:2"), model, None)])


def test_a_long_context_on_a_cpu_asks_for_no_more_than_its_worker_would_take(tmp_path):
    model = described(tmp_path, "llama", **LLAMA_8B | {"max_position_embeddings": 2**17})
    config = ServerConfig(device="cpu", max_model_len=2**17)
    [need] = take_survey([Question(config, model, None)]).needs
    assert need.least_cache == need.most_cache == memory.CPU_CACHE_BYTES
