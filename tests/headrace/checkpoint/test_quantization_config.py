"""Tests which quantization settings are accepted, wherever a checkpoint keeps them."""

import pytest

from headrace import StartupError
from headrace.checkpoint.model_config import check_architecture, read_model_config
from headrace.checkpoint.quantization_config import QuantizationConfig, describe_quantization
from tests.support.checkpoints import copy_model, smol_folder

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def compressed(*groups, **settings):
    """Each group is a pair of a format and the settings of its weights."""
    groups = {str(at): {"format": form, "weights": each} for at, (form, each) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | settings


def mixed(*algorithms):
    layers = {f"layer{at}": {"quant_algo": each} for at, each in enumerate(algorithms)}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GPTQ | {"bits": 3}, "bits 3 .* it can be 4, 8"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"group_size": "wide"}, "not valid"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (AUTO_ROUND | {"spinquant_config": {"r3": True}}, "spinquant_config"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 2}}}, "bits 2"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
        (AUTO_ROUND | {"packing_format": "mlx"}, "packing_format 'mlx'"),
        (compressed(("marlin-24", INT4)), "format 'marlin-24'"),
        (compressed(("pack-quantized", INT4 | {"num_bits": 3})), "num_bits 3"),
        (compressed(("mxfp8-quantized", FP8 | {"strategy": "group"})), "strategy 'group'"),
        (compressed(("pack-quantized", INT4), transform_config={"a": 1}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-bitmask"}), "'sparse-bitmask'"),
        (compressed(config_groups=["group_0"]), "not valid"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        (mixed("FP8", "W4A8_AWQ"), "quant_algo 'W4A8_AWQ'"),
    ],
)
def test_a_scheme_without_a_reader_is_refused_from_the_config_alone(settings, message, tmp_path):
    copy_model(smol_folder(), tmp_path, config={"quantization_config": settings})
    with pytest.raises(StartupError, match=message):
        check_architecture(tmp_path)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            GPTQ | {"dynamic": {"-:.*gate": {"bits": 2}, ".*": {"group_size": 32, "sym": False}}},
            {"names": ["gptq", "moe_wna16"], "group_sizes": [32, 128], "zeros_minus_one": True},
        ),
        (
            AUTO_ROUND | {"packing_format": "auto_round", "extra_config": {"gate": {"bits": 16}}},
            {"names": ["auto-round"], "group_sizes": [128], "symmetric": True},
        ),
        (
            compressed(
                ("float-quantized", FP8),
                ("nvfp4-pack-quantized", FP4),
                (None, None),
                format="mixed-precision",
                kv_cache_scheme=FP8,
                sparsity_config={},
            ),
            {"names": ["compressed-tensors", "fp8"]},
        ),
        (mixed("FP8", "W4A16_NVFP4"), {"names": ["modelopt", "fp8"]}),
        (mixed("NVFP4") | {"quant_method": "modelopt_fp4"}, {"names": ["modelopt"]}),
        ({"quantization": mixed("NVFP4")}, {"names": ["modelopt"]}),
    ],
)
def test_layers_may_have_schemes_of_their_own(settings, expected):
    assert describe_quantization(settings) == QuantizationConfig(**expected)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"hf_quant_config": {"quantization": {"quant_algo": "NVFP4"}}}, "modelopt"),
        ({"quantize_config": {"bits": 4, "group_size": -1}}, "gptq"),
        ({"quant_config": {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}}, "awq"),
        ({"config": {"compression_config": compressed()}}, "compressed-tensors"),
        ({"config": {"quantization_config": AWQ}, "quantize_config": {"bits": 4}}, "awq"),
    ],
)
def test_older_checkpoints_keep_their_settings_elsewhere(files, name, tmp_path):
    model = read_model_config(copy_model(smol_folder(), tmp_path, **files))
    assert model.quantization.names[0] == name
