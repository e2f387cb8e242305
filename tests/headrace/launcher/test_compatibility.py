"""Flags that a model's family cannot support, or that clash with each other, are refused."""

import pytest

from headrace import StartupError
from headrace.checkpoint.model_config import read_model_config
from headrace.config.flags import parse_flags
from headrace.launcher.compatibility import check_combinations
from tests.support.checkpoints import copy_model, smol_folder
from tests.support.families import family_checkpoint
from tests.support.quantized import FORMATS


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("olmo", {"deterministic": True}, "--deterministic cannot go with olmo"),
        ("qwen3_5", {"tensor_parallel_size": 4}, "does not divide .* linear_num_key_heads"),
        ("olmo", {"tensor_parallel_size": 2}, "--tensor-parallel-size.* cannot go with olmo"),
        ("mixtral", {"quantization": "awq_marlin"}, "is awq, but the checkpoint is not quantized"),
    ],
)
def test_what_does_not_go_together_is_refused_by_name(name, flags, message, tmp_path):
    model = read_model_config(family_checkpoint(tmp_path, name))
    with pytest.raises(StartupError, match=message):
        check_combinations(parse_flags(flags), model)


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_vllms_names_for_a_format_are_accepted_for_that_format_alone(method, tmp_path):
    config = {"quantization_config": FORMATS[method][1]}
    model = read_model_config(copy_model(smol_folder(), tmp_path, config=config))
    for name in (method, f"auto_{method}", f"{method}_marlin", "moe_wna16"):
        check_combinations(parse_flags({"quantization": name}), model)
    with pytest.raises(StartupError, match=f"is modelopt, but the checkpoint is {method}"):
        check_combinations(parse_flags({"quantization": "modelopt_fp4"}), model)
