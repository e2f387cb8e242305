"""The families with Mamba-2 layers work with every feature, and load as they are published.

`test_families.py` compares them with transformers under batching, preemption and prefix hits.
"""

import json
import math
import random

import pytest
from safetensors.torch import load_file, save_file

from headrace import SamplingParams, StartupError
from headrace.checkpoint.adapter_config import WEIGHTS
from headrace.checkpoint.model_config import read_model_config
from headrace.config.server_config import ServerConfig
from headrace.frontend.inputs.adapter_reader import read_adapter
from headrace.launcher.compatibility import check_combinations
from tests.support.adapters import make_adapter, perturbed
from tests.support.checkpoints import copy_model
from tests.support.engine import Engine
from tests.support.families import CRAMPED, VOCAB, family_checkpoint
from tests.support.oracle import assert_completion_agrees, load_oracle
from tests.support.quantized import quantized_checkpoint, save_copy
from tests.support.threaded_ranks import two_rank_engine
from tests.worker.loading.test_quantized_models import assert_gives_the_numbers_of
from tests.worker.step.test_adapters import assert_match_peft, make_all, mixed_trial

SCORED = SamplingParams(max_tokens=6, seed=0, logprobs=2, prompt_logprobs=2, ignore_eos=True)
PROMPTS = [random.Random(length).choices(range(3, VOCAB), k=length) for length in (37, 2)]


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    return family_checkpoint(tmp_path_factory.mktemp("nemotron"), "nemotron_h")


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return family_checkpoint(tmp_path_factory.mktemp("granite"), "granitemoehybrid")


def assert_agrees(engine, folder):
    oracle = load_oracle(folder)
    for done in engine.generate(PROMPTS, SCORED):
        assert_completion_agrees(done, oracle)


def test_nemotron_with_its_published_config_and_with_stacked_experts(nemotron, tmp_path):
    tensors = {name: each.cpu() for name, each in load_oracle(nemotron).state_dict().items()}
    tensors["mtp.layers.0.norm.weight"] = tensors["model.norm_f.weight"]
    published = {"layers_block_type": None, "hybrid_override_pattern": "ME*-ME"}
    folder = save_copy(nemotron, tmp_path, tensors, time_step_limit=[0.0, math.inf], **published)
    assert "[0.0, Infinity]" in (folder / "config.json").read_text()
    assert_agrees(Engine(folder), nemotron)


def test_granite_without_mamba_or_experts_and_with_rope(tmp_path):
    dense = {"num_local_experts": 0, "position_embedding_type": "rope"}
    base = family_checkpoint(
        tmp_path / "base", "granitemoehybrid", layer_types=["full_attention"] * 3, **dense
    )
    folder = copy_model(base, tmp_path / "published", config={"layer_types": ["attention"] * 3})
    assert_agrees(Engine(folder), base)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("nemotron_h", {"moe_latent_size": 24}), ("granitemoehybrid", {})],
    ids=["a group for each rank, with whole latent experts", "one group for both ranks"],
)
def test_two_ranks_match_transformers(name, settings, tmp_path):
    folder = family_checkpoint(tmp_path, name, **settings)
    flags = {"max_num_batched_tokens": 16, "enable_expert_parallel": name == "nemotron_h"}
    with two_rank_engine(folder, **flags) as engine:
        assert_agrees(engine, folder)


def test_adapters_on_nemotron_with_latent_experts_match_peft(tmp_path):
    base = family_checkpoint(tmp_path / "base", "nemotron_h", moe_latent_size=24)
    modules = ["in_proj", "q_proj", "o_proj", "fc1_latent_proj", "fc2_latent_proj"]
    stacks = ["experts.up_proj", "experts.down_proj", "gate.weight"]
    kinds = {
        "modules": {"r": 5, "target_modules": rf".*\.({'|'.join(modules)}|(up|down)_proj)"},
        "experts": {"r": 2, "target_modules": [], "target_parameters": stacks},
    }
    assert_match_peft(base, make_all(base, tmp_path, kinds))


def test_an_adapter_made_with_nemotrons_own_code_is_read_alike(nemotron, tmp_path):
    folder = make_adapter(nemotron, tmp_path, r=2, target_modules=["in_proj", "k_proj"])
    model, tensors = read_model_config(nemotron), load_file(folder / WEIGHTS)
    expected = read_adapter(folder, model, 2)
    renamed = {name.replace("model.layers.", "backbone.layers."): t for name, t in tensors.items()}
    save_file(renamed, folder / WEIGHTS)
    assert read_adapter(folder, model, 2).digest == expected.digest


def test_adapters_on_granite_match_peft(granite, tmp_path):
    kinds = {"all": {"r": 5, "target_modules": "all-linear"}}
    assert_match_peft(granite, make_all(granite, tmp_path, kinds))


def test_a_quantized_nemotron_gives_what_its_numbers_do(tmp_path, caplog):
    sizes = {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 80}
    base = family_checkpoint(tmp_path / "base", "nemotron_h", **sizes)
    folder, twin = quantized_checkpoint(base, tmp_path, "nvfp4-modelopt")
    assert_gives_the_numbers_of(twin, folder, caplog)


@pytest.mark.parametrize(("name", "drafter"), [("nemotron", "model"), ("granite", "ngram")])
def test_chunks_and_drafts_change_no_bit(name, drafter, request, tmp_path):
    folder = request.getfixturevalue(name)
    flags = CRAMPED | {"dtype": "bfloat16", "deterministic": True}
    speculative = perturbed(folder, tmp_path, noise=0.1) if drafter == "model" else drafter
    drafts = {"speculative": speculative, "num_speculative_tokens": 5, "max_num_batched_tokens": 37}
    engines = Engine(folder, **flags), Engine(folder, **flags | drafts)
    first, second = (
        [done.logprobs for _, done in mixed_trial(engine, [None], allowed_token_ids=[7, 8, 9])]
        for engine in engines
    )
    assert first == second
    assert 0 < engines[1].stats().accepted_tokens < engines[1].stats().draft_tokens


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("nemotron", {"time_step_limit": [0.001, math.inf]}, "time_step_limit is not supported"),
        ("granite", {"time_step_limit": [0, 100]}, "time_step_limit is not supported"),
        ("nemotron", {"mamba_conv_bias": False}, "use_conv_bias=false is not supported"),
        ("nemotron", {"use_bias": True}, "use_bias is not supported"),
        ("granite", {"mamba_proj_bias": True}, "mamba_proj_bias is not supported"),
        ("nemotron", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act 'gelu' is not supported"),
        ("nemotron", {"mlp_hidden_act": "silu"}, "mlp_hidden_act 'silu' is not supported"),
        ("nemotron", {"layers_block_type": ["attention", "rwkv"]}, "no layer of type 'rwkv'"),
        ("granite", {"layer_types": ["mamba"] * 3}, "no attention layer"),
        ("granite", {"mamba_n_groups": 3}, "Mamba heads must be a multiple of their groups"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(name, settings, message, request, tmp_path):
    source = request.getfixturevalue(name)
    config = json.loads((source / "config.json").read_text()) | settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        read_model_config(tmp_path, source)


def test_ranks_must_divide_the_mamba_heads(nemotron, tmp_path):
    model = read_model_config(copy_model(nemotron, tmp_path, config={"mamba_num_heads": 6}))
    with pytest.raises(StartupError, match=r"6 Mamba heads and 2 groups .* between 1, 2, 6 ranks"):
        check_combinations(ServerConfig(tensor_parallel_size=4), model)
