"""Tests how a model's configuration is read, and that what cannot be applied is refused by name."""

import pytest

from headrace import StartupError
from headrace.checkpoint.model_config import read_model_config
from tests.support.checkpoints import copy_model, smol_folder


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"model_type": "deberta", "architectures": ["DebertaModel"]},
            "DebertaModel.*not supp",
        ),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method 'bitsandbytes'"),
        ({"model_type": "bloom", "architectures": None}, "BloomForCausalLM.*another attention"),
        ({"quantization_config": "fp8"}, "quantization_config"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 0]}},
            "fp8_block",
        ),
        (
            {"model_type": "gemma3_text", "architectures": None, "attn_logit_softcapping": 50},
            "attn_logit_softcapping 50",
        ),
        ({"model_type": "vaultgemma", "architectures": None, "hidden_size": 1152}, "softcap"),
        ({"model_type": "minicpm3", "architectures": None}, "minicpm3.*latent attention"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"rope_type": "axial"}}, "rope_type 'axial'"),
        ({"rope_scaling": {"type": "yarn"}}, "needs a factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 2}, "multiple of num_key_value_heads"),
        ({"intermediate_size": "wide"}, "intermediate_size"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(StartupError, match=message):
        read_model_config(copy_model(smol_folder(), tmp_path, config=config))


def test_every_eos_id_counts(tmp_path):
    folder = copy_model(smol_folder(), tmp_path, generation_config={"eos_token_id": [30, 7]})
    assert sorted(read_model_config(folder).eos_token_ids) == [2, 7, 30]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_missing_or_broken_file_is_named(tmp_path, name):
    (copy_model(smol_folder(), tmp_path) / name).unlink()
    with pytest.raises(StartupError, match=f"has no {name}"):
        read_model_config(tmp_path)
    (tmp_path / name).write_text('{"model_type": ')
    with pytest.raises(StartupError, match=f"cannot read .*{name}"):
        read_model_config(tmp_path)
