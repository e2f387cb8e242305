"""gpt-oss agrees with transformers as it is published, and with each feature that touches it.

`test_families.py` covers its unquantized checkpoints, and `tests/e2e/test_models.py` two ranks.
"""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding

from headrace.checkpoint.model_config import read_model_config
from headrace.ipc.payloads import Sampling
from headrace.worker.models.rope import rope_table
from tests.support.adapters import perturbed
from tests.support.checkpoints import copy_model
from tests.support.engine import Engine
from tests.support.families import CRAMPED, gpt_oss_in_mxfp4, mean_error, trial
from tests.support.oracle import DEVICE, assert_logprobs_agree, load_oracle, logprobs_of


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The MXFP4 checkpoint, and its twin in float32."""
    return gpt_oss_in_mxfp4(tmp_path_factory.mktemp("gpt_oss"))


def test_mxfp4_matches_transformers(folders):
    packed, upcast = folders
    oracle = load_oracle(upcast)
    for tokens, reported in trial(Engine(packed, **CRAMPED)):
        assert_logprobs_agree(reported, logprobs_of(oracle, tokens[:-1], len(reported)))


# Only on a GPU does the flag choose other kernels.
@pytest.mark.parametrize("deterministic", [True, False] if DEVICE == "cuda" else [True])
def test_bfloat16_is_close_to_transformers_and_can_be_deterministic(folders, deterministic):
    packed, upcast = folders
    flags = CRAMPED | {"dtype": "bfloat16", "deterministic": deterministic}
    results = trial(Engine(packed, **flags))
    oracle, rival = load_oracle(upcast), load_oracle(upcast, torch.bfloat16)
    assert mean_error(results, oracle) <= 1.5 * mean_error(results, oracle, rival)
    if deterministic:
        assert results == trial(Engine(packed, **flags | {"max_num_batched_tokens": 37}))


def test_one_gpt_oss_drafts_for_another(folders, tmp_path):
    packed, upcast = folders
    draft, prompt = perturbed(upcast, tmp_path, 0.003), list(range(3, 40))
    engine = Engine(packed, speculative=draft, num_speculative_tokens=3)
    (outputs,) = engine.run([prompt], Sampling(temperature=0, max_tokens=40, logprobs=2))
    reported = [entry for output in outputs for entry in output.logprobs]
    tokens = prompt + [entry.token_id for entry in reported]
    assert_logprobs_agree(reported, logprobs_of(load_oracle(upcast), tokens[:-1], len(reported)))
    assert engine.stats().accepted_tokens > 0.5 * engine.stats().draft_tokens


YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize("scaling", [None, YARN, YARN | {"truncate": False}], ids=str)
def test_settings_that_are_left_out_have_transformers_defaults(folders, scaling, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 16}
    sizes |= {"vocab_size": 512, "num_hidden_layers": 4, "num_local_experts": 8}
    folder = copy_model(folders[1], tmp_path, config={})
    settings = sizes | {"model_type": "gpt_oss", "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(settings))
    model, expected = read_model_config(folder), AutoConfig.from_pretrained(folder)

    windows = [layer.attention.window for layer in model.layers]
    assert windows == [expected.sliding_window, None] * 2
    assert expected.layer_types == ["sliding_attention", "full_attention"] * 2
    group = model.groups[0]
    assert (group.kv_heads, group.head_dim) == (expected.num_key_value_heads, expected.head_dim)
    assert model.qkv_bias == model.output_bias == expected.attention_bias
    assert model.experts.top_k == expected.num_experts_per_tok
    assert model.norm_eps == expected.rms_norm_eps
    assert model.context_length == expected.max_position_embeddings
    cos, sin = GptOssRotaryEmbedding(expected)(torch.zeros(1), torch.arange(300)[None])
    table = rope_table(group.rope, group.head_dim, 300, torch.device("cpu"))
    torch.testing.assert_close(table, torch.cat([cos[0], sin[0]], 1), atol=1e-4, rtol=0)
