"""Tests that whole quantized models give what transformers gives for the same numbers."""

import pytest

from tests.support.engine import Engine
from tests.support.families import CRAMPED, family_checkpoint, trial
from tests.support.oracle import assert_logprobs_agree, load_oracle, logprobs_of
from tests.support.quantized import FORMATS, quantized_checkpoint

SIZES = {"hidden_size": 128, "intermediate_size": 192, "moe_intermediate_size": 64}
SIZES |= {"shared_expert_intermediate_size": 64, "initializer_range": 0.1}


@pytest.mark.parametrize(
    ("family", "form"),
    [("qwen3_5_moe", "w4a16"), ("mixtral", "gptq-desc-act"), ("gemma4", "nvfp4-modelopt")],
)
def test_a_quantized_checkpoint_gives_what_its_numbers_do(family, form, tmp_path):
    base = family_checkpoint(tmp_path / "base", family, **SIZES)
    folder, twin = quantized_checkpoint(base, tmp_path, form, lm_head=FORMATS[form][0])
    oracle = load_oracle(twin)
    for tokens, reported in trial(Engine(folder, **CRAMPED)):
        assert_logprobs_agree(reported, logprobs_of(oracle, tokens[:-1], len(reported)))
