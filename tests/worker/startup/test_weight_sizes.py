"""The estimate of a model's weights agrees with transformers' models and with quantized files."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.checkpoint.model_config import read_model_config, read_settings
from headrace.worker.startup.weight_sizes import weight_bytes
from tests.support.checkpoints import SMALL, seeded_checkpoint
from tests.support.families import FAMILIES, VOCAB
from tests.support.quantized import quantized_checkpoint

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 64}
ATTENTION, MLP, TABLE = 2 * 3 * 256 * 256, 2 * 3 * 256 * 512, 64 * 256  # Their weights, in `WIDE`.


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return seeded_checkpoint(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "olmo"])  # Not native.
def test_each_familys_matrices_are_counted(tmp_path, name):
    model_type, settings = FAMILIES[name]
    fields = SMALL | {"vocab_size": VOCAB} | settings
    config = AutoConfig.for_model(model_type, **{k: v for k, v in fields.items() if v is not ...})
    config.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    model = read_model_config(tmp_path)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    count = sum(each.numel() for key, each in parameters if each.ndim > 1 and "bias" not in key)
    assert weight_bytes(model, None, 2, None, True, True) == pytest.approx(2 * count, rel=0.02)


@pytest.mark.parametrize("form", ["w4a16", "w8a16", "w8a8", "awq", "gptq", "auto-round", "nvfp4"])
def test_a_quantized_checkpoint_takes_about_what_its_tensors_do(wide, tmp_path, form):
    folder, _ = quantized_checkpoint(wide, tmp_path, form)
    stored = sum(each.nbytes for each in load_file(folder / "model.safetensors").values())
    settings = read_settings(folder, None)["quantization_config"]
    estimate = weight_bytes(read_model_config(folder), settings, 4, None, True, True)
    assert estimate == pytest.approx(stored, rel=0.08)


def groups(**targets):
    floats = {"fp8": {"num_bits": 8}, "fp4": {"num_bits": 4, "group_size": 16}}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {
            name: {"targets": names, "weights": floats[name] | {"type": "float"}}
            for name, names in targets.items()
        },
    }


FP8 = {"quant_method": "fp8"}
NVFP4 = {"quant_algo": "NVFP4", "exclude_modules": ["model.language_model.layers.*.self_attn*"]}


@pytest.mark.parametrize(
    ("settings", "rounding", "keeps_fp8", "attention_bits", "mlp_bits"),
    [
        (FP8, None, True, 8, 8),
        (FP8, None, False, 16, 16),
        (FP8, "int4", True, 4.5, 4.5),
        (None, "fp8", True, 8, 8),
        (FP8 | {"modules_to_not_convert": ["self_attn", "gate"]}, None, True, 16, 8),
        ({"quantization": NVFP4}, None, True, 16, 4.5),
        (groups(fp4=["Linear"], fp8=["re:.*self_attn"]), None, True, 8, 4.5),
        (groups(fp8=["Linear"]) | {"ignore": ["model.layers.0.self_attn"]}, None, True, 8, 8),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "dynamic": {"-:.*mlp": {}}},
         None, True, 8, 16),
    ],
)  # fmt: skip
def test_only_the_matrices_that_the_settings_name_are_quantized(
    wide, settings, rounding, keeps_fp8, attention_bits, mlp_bits
):
    estimate = weight_bytes(read_model_config(wide), settings, 2, rounding, True, keeps_fp8)
    assert 8 * estimate == ATTENTION * attention_bits + MLP * mlp_bits + 2 * TABLE * 16
