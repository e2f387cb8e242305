"""Tests that no pattern or file in an adapter's folder can freeze the process that reads it."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.numpy import load_file, save_file

from headrace import StartupError
from headrace.checkpoint import adapter_patterns
from headrace.checkpoint.adapter_config import CONFIG, WEIGHTS, read_targets
from headrace.checkpoint.families.projections import projections
from headrace.checkpoint.model_config import ExpertsConfig, read_model_config
from headrace.frontend.inputs.adapter_reader import read_adapter
from tests.support.checkpoints import SMALL

SIZE = SMALL["hidden_size"]
TENSOR = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
PATTERNS = [
    r".*\.(q|v)_proj",
    r"^(?!.*layers\.1\.).*(?:up|down)_proj$",
    r"(?i)MODEL\.layers\.\d+\.mlp\..*",
    r".*(?<!k)_proj",
    r"model\.layers\.(\d)\1\..*",
]
NAMES = ["q_proj", "proj", "mlp.up_proj", "1.mlp.down_proj", "model.layers.3.self_attn.o_proj"]
KEYS = [*NAMES, r"^model\.layers\.1\..*", r"layers\.\d\..*[qk]_proj"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = SMALL | {"model_type": "llama", "vocab_size": 2, "num_hidden_layers": 12}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0, "b": 1}}}))
    return read_model_config(folder)


@pytest.fixture
def folder(tmp_path):
    """A valid adapter, for the first layer's q_proj."""
    lora_a = np.arange(2 * SIZE, dtype="float16").reshape(2, SIZE)
    tensors = {TENSOR.format("A"): lora_a, TENSOR.format("B"): np.ones((SIZE, 2), "float32")}
    save_file(tensors, tmp_path / WEIGHTS, {"format": "pt"})
    configure(tmp_path)
    return tmp_path


def configure(folder, **options):
    valid = {"r": 2, "target_modules": ["0.self_attn.q_proj"]}
    (folder / CONFIG).write_text(json.dumps(valid | options))


@pytest.mark.parametrize("seed", range(12))
def test_modules_ranks_and_scales_are_those_that_peft_chooses(model, folder, seed):
    rng = random.Random(seed)
    options = {
        "target_modules": PATTERNS[seed] if seed < len(PATTERNS) else rng.sample(NAMES, 3),
        "exclude_modules": rng.choice([None, rng.choice(PATTERNS[::2]), rng.sample(NAMES, 1)]),
        "layers_to_transform": None if seed < len(PATTERNS) else rng.choice([None, 0, [1, 11]]),
        "rank_pattern": {key: rng.randint(3, 99) for key in rng.sample(KEYS, 4)},
        "alpha_pattern": {key: rng.randint(9, 99) for key in rng.sample(KEYS, 2)},
    }
    configure(folder, **options)
    peft, expected = LoraConfig(**options), {}
    for module in projections(model):
        if check_target_module_exists(peft, module):
            rank = peft.rank_pattern.get(get_pattern_key(peft.rank_pattern, module), 2)
            alpha = peft.alpha_pattern.get(get_pattern_key(peft.alpha_pattern, module), 8)
            expected[module] = rank, alpha / rank
    targets = read_targets(folder, model)
    assert {name: (each.rank, each.scale) for name, each in targets.items()} == expected


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "(.*)*x"},
        {"exclude_modules": "(.*)*x"},
        {"rank_pattern": {"(.*)*x": 2}},
        {"alpha_pattern": {"(.*)*x": 2}},
    ],
)
def test_a_pattern_that_backtracks_for_ever_is_refused(model, folder, monkeypatch, options):
    monkeypatch.setattr(adapter_patterns, "CPU_SECONDS", 0.1)
    configure(folder, **options)
    with pytest.raises(StartupError, match=rf"{next(iter(options))} in .* more than 0\.1 s"):
        read_adapter(folder, model, 8)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(?:a?){4000000000}", "MemoryError"), ("(" * 9999, "RecursionError"), ("(", "missing")],
    ids=["memory", "depth", "syntax"],
)
def test_a_pattern_that_cannot_be_matched_is_refused(model, folder, pattern, cause):
    configure(folder, target_modules=pattern)
    with pytest.raises(StartupError, match=f"target_modules in .* not valid: .*{cause}"):
        read_adapter(folder, model, 8)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
@pytest.mark.parametrize(
    "make", [os.mkfifo, Path.mkdir, Path.touch, lambda path: path.symlink_to("/dev/zero")]
)
def test_a_special_file_is_refused_unopened(model, folder, name, make):
    (folder / name).unlink()
    make(folder / name)
    with pytest.raises(StartupError, match=f"{name}: it is empty, or not a regular file"):
        read_adapter(folder, model, 8)


def test_huge_json_is_refused_unread(model, folder):
    (folder / WEIGHTS).write_bytes((90 << 20).to_bytes(8, "little"))
    with pytest.raises(StartupError, match="no safetensors header of 8 MiB or less"):
        read_adapter(folder, model, 8)
    os.truncate(folder / CONFIG, 1 << 36)
    with pytest.raises(StartupError, match="larger than 8 MiB"):
        read_adapter(folder, model, 8)


def test_the_header_has_room_for_every_experts_tensors(model, folder):
    save_file(load_file(folder / WEIGHTS), folder / WEIGHTS, {"padding": "x" * (9 << 20)})
    with pytest.raises(StartupError, match="no safetensors header of 8 MiB or less"):
        read_adapter(folder, model, 8)
    assert read_adapter(folder, replace(model, experts=ExpertsConfig(256, 8, 16, True)), 8).modules


def test_a_huge_tensor_is_refused_unread(model, folder):
    header = {
        TENSOR.format("A"): {"dtype": "F16", "shape": [1 << 33], "data_offsets": [0, 1 << 34]},
        TENSOR.format("B"): {"dtype": "F16", "shape": [0], "data_offsets": [1 << 34, 1 << 34]},
    }
    text = json.dumps(header).encode()
    (folder / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / WEIGHTS, 8 + len(text) + (1 << 34))  # The file is sparse.
    with pytest.raises(StartupError, match=rf"has shape \[{1 << 33}\]"):
        read_adapter(folder, model, 8)


def test_files_may_be_links_as_in_the_hubs_cache(model, folder):
    (snapshot := folder / "snapshot").mkdir()
    for name in (CONFIG, WEIGHTS):
        (snapshot / name).symlink_to(folder / name)
    configure(folder, target_modules=["model.layers.0.self_attn.q_proj"])
    [module] = read_adapter(snapshot, model, 8).modules
    assert np.frombuffer(module.lora_a.data, "float16").tolist() == list(range(2 * SIZE))
    assert np.frombuffer(module.lora_b.data, "float32").tolist() == [1] * 2 * SIZE
