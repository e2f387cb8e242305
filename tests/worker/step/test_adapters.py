"""Adapters on hybrids and on experts agree with PEFT, among other adapters and the base model."""

import json
import random

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from headrace import SamplingParams, StartupError
from headrace.checkpoint.adapter_config import CONFIG, WEIGHTS
from headrace.checkpoint.model_config import read_model_config
from headrace.frontend.inputs.adapter_reader import read_adapter
from headrace.worker.startup import build, warmup
from tests.support.adapters import (
    STACKS,
    adapted_oracle,
    make_adapter,
    make_separate_experts_adapter,
)
from tests.support.engine import Engine
from tests.support.families import (
    CRAMPED,
    VOCAB,
    family_checkpoint,
    gpt_oss_in_mxfp4,
    with_vision_tower,
)
from tests.support.oracle import (
    DEVICE,
    assert_completion_agrees,
    assert_logprobs_agree,
    logprobs_of,
)
from tests.support.quantized import quantized_checkpoint

# Sizes that quantized groups divide.
GROUPED = {"hidden_size": 128, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
GROUPED |= {"initializer_range": 0.1}
ON_HYBRIDS = {
    "all": {"r": 5, "lora_alpha": 10, "target_modules": "all-linear"},
    "some": {
        "r": 2,
        "target_modules": ["q_proj", "in_proj_a", "in_proj_z", "up_proj"],
        "rank_pattern": {"in_proj_a": 18},
        "layers_to_transform": [1, 2],
    },
}


def make_all(base, folder, kinds):
    return {
        name: make_adapter(base, folder / name, seed, strength=0.3, **options)
        for seed, (name, options) in enumerate(kinds.items())
    }


def mixed_trial(engine, names, **more):
    """Runs each adapter's requests together: chunked, preempted, and then with prefix hits.

    Returns pairs of an adapter's name and a completion.
    """
    rng, names = random.Random(0), [*names, None] * 2
    fields = {"seed": 0, "logprobs": 2, "ignore_eos": True} | more
    prompts = [rng.choices(range(3, VOCAB), k=length) for length in (90, 3, 33, 64, 9, 20, 5, 40)]
    params = [SamplingParams(adapter=name, max_tokens=50, **fields) for name in names]
    results = list(zip(names, engine.generate(prompts[: len(names)], params), strict=True))
    assert engine.stats().preemptions > 0
    for name in names[-3:]:  # One prompt for all, so a hit on another adapter's state would show.
        short = SamplingParams(adapter=name, max_tokens=2, **fields)
        [first] = engine.generate([prompts[3] + prompts[4]], short)
        [second] = engine.generate([first.prompt_token_ids + first.token_ids + [5, 6]], short)
        assert second.cached_tokens == 64
        results += [(name, first), (name, second)]
    return results


def scored(engine, names):
    """Returns what `mixed_trial` does, for one short request for each adapter."""
    params = [
        SamplingParams(adapter=name, max_tokens=2, logprobs=2, prompt_logprobs=2) for name in names
    ]
    return list(zip(names, engine.generate([list(range(3, 40))] * len(names), params), strict=True))


def configure(folder, **options):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | options))


def assert_agree(results, base, adapters):
    oracles = {name: adapted_oracle(base, adapters.get(name)) for name in dict(results)}
    for name, done in results:
        assert_completion_agrees(done, oracles[name])


def assert_match_peft(folder, adapters, twin=None, **flags):
    engine = Engine(folder, lora_modules=adapters, **CRAMPED | flags)
    assert_agree(mixed_trial(engine, adapters), twin or folder, adapters)


def on_experts(router):
    """Returns settings for an adapter on both stacks and the router, and one on a single stack."""
    both = {"r": 4, "lora_alpha": 9, "target_modules": ["q_proj", "k_proj"]}
    both |= {"target_parameters": [*STACKS, router], "rank_pattern": {STACKS[1]: 17}}
    return {"both": both, "one": {"r": 2, "target_modules": [], "target_parameters": STACKS[:1]}}


def test_adapters_on_a_hybrid_match_peft(tmp_path):
    base = family_checkpoint(tmp_path / "base", "qwen3_5")
    assert_match_peft(base, make_all(base, tmp_path, ON_HYBRIDS))


@pytest.mark.parametrize("form", [None, "awq"])
def test_adapters_on_a_hybrid_with_experts_match_peft(form, tmp_path):
    """A quantized hybrid has DeltaNet's two small projections in a matrix of their own."""
    sizes = GROUPED if form else {}
    folder = twin = family_checkpoint(tmp_path / "base", "qwen3_5_moe", **sizes)
    if form:
        folder, twin = quantized_checkpoint(folder, tmp_path, form)
    kinds = ON_HYBRIDS | {"both": on_experts("mlp.gate.weight")["both"]}
    assert_match_peft(folder, make_all(twin, tmp_path, kinds), twin)


def test_adapters_on_latent_attention_match_peft(tmp_path):
    base = family_checkpoint(tmp_path / "base", "glm4_moe_lite")
    kinds = {"all": ON_HYBRIDS["all"], "kv_b": {"r": 18, "target_modules": ["kv_b_proj"]}}
    assert_match_peft(base, make_all(base, tmp_path, kinds))


def test_adapters_on_gemmas_experts_match_peft(tmp_path):
    base = family_checkpoint(tmp_path / "base", "gemma4_moe")
    kinds = on_experts("router.proj.weight") | {"all": ON_HYBRIDS["all"]}
    assert_match_peft(base, make_all(base, tmp_path, kinds))


def test_adapters_on_experts_in_mxfp4_match_peft(tmp_path):
    folder, twin = gpt_oss_in_mxfp4(tmp_path)
    assert_match_peft(folder, make_all(twin, tmp_path, on_experts("router.weight")), twin)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_separate_and_stacked_experts_match_peft(name, tmp_path):
    base = family_checkpoint(tmp_path / "base", name, mlp_only_layers=[])
    adapters = make_all(base, tmp_path, {"all": ON_HYBRIDS["all"]})
    adapters["separate"] = make_separate_experts_adapter(base, tmp_path / "separate")
    assert_match_peft(base, adapters)


def test_experts_of_one_adapter_may_have_different_ranks_or_none(tmp_path):
    base = family_checkpoint(tmp_path / "base", "mixtral")
    sparse, padded = (make_separate_experts_adapter(base, tmp_path / name) for name in "ab")
    kept, zeroed = {}, load_file(padded / WEIGHTS)
    for name, tensor in zeroed.items():
        ranks = tensor if "lora_A" in name else tensor.T
        rank = 0 if ".experts.2." in name else 1 if ".experts.0.w3" in name else 3
        ranks[rank:] = 0
        if rank:
            kept[name] = (ranks[:rank] if "lora_A" in name else ranks[:rank].T).contiguous()
    save_file(zeroed, padded / WEIGHTS)
    save_file(kept, sparse / WEIGHTS)
    options = {"rank_pattern": {r"experts\.0\.w3": 1}, "alpha_pattern": {r"experts\.0\.w3": 4 / 3}}
    configure(sparse, exclude_modules=r".*experts\.2\..*", **options)
    engine = Engine(base, lora_modules={"pet": sparse})
    assert_agree(scored(engine, ["pet"]), base, {"pet": padded})


@pytest.mark.parametrize(("size", "stacks"), [(42, STACKS), (64, STACKS), (64, STACKS[1:])])
def test_stacks_from_before_peft_0_19_are_read_transposed(size, stacks, tmp_path):
    """With an intermediate size of 64, the down projections are square."""
    base = family_checkpoint(tmp_path / "base", "qwen3_moe", moe_intermediate_size=size)
    model = read_model_config(base)
    folder = make_adapter(base, tmp_path / "pet", r=2, target_modules=[], target_parameters=stacks)
    expected, new, old = read_adapter(folder, model, 2, 2), load_file(folder / WEIGHTS), {}
    for a_name in [name for name in new if "lora_A" in name]:
        b_name, count = a_name.replace("lora_A", "lora_B"), model.experts.count
        old[a_name] = new[b_name].unflatten(1, (2, count)).permute(2, 1, 0).flatten(0, 1)
        old[b_name] = new[a_name].unflatten(0, (count, 2)).permute(2, 1, 0).flatten(1)
    save_file({name: tensor.contiguous() for name, tensor in old.items()}, folder / WEIGHTS)
    configure(folder, peft_version="0.18.1")
    assert read_adapter(folder, model, 2, 2).digest == expected.digest


def test_an_adapter_on_experts_made_beside_a_tower_matches_peft(tmp_path):
    base = with_vision_tower(tmp_path / "base", "qwen3_5_moe", vocab_size=VOCAB)
    model = AutoModelForImageTextToText.from_pretrained(base, experts_implementation="eager")
    options = LoraConfig(init_lora_weights=False, target_parameters=STACKS, **ON_HYBRIDS["all"])
    model = get_peft_model(model, options).to(DEVICE).eval()
    model.save_pretrained(tmp_path / "pet")
    [(_, done)] = scored(Engine(base, lora_modules={"pet": tmp_path / "pet"}), ["pet"])
    assert_completion_agrees(done, model)


def test_chunks_drafts_and_other_adapters_change_no_bit(tmp_path):
    base = family_checkpoint(tmp_path / "base", "qwen3_5_moe")
    kinds = {"all": ON_HYBRIDS["all"], "both": on_experts("mlp.gate.weight")["both"]}
    adapters = make_all(base, tmp_path, kinds)
    flags = CRAMPED | {"dtype": "bfloat16", "deterministic": True, "lora_modules": adapters}
    drafts = {"speculative": "ngram", "num_speculative_tokens": 3, "max_num_batched_tokens": 37}
    engines = Engine(base, **flags), Engine(base, **flags | drafts)
    first, second = (
        [done.logprobs for _, done in mixed_trial(engine, adapters, allowed_token_ids=[7, 8, 9])]
        for engine in engines
    )
    assert first == second
    assert 0 < engines[1].stats().accepted_tokens < engines[1].stats().draft_tokens


@pytest.mark.slow
def test_the_triton_kernels_match_peft_on_a_quantized_hybrid(tmp_path, monkeypatch):
    """Without a GPU, the whole engine runs them in Triton's interpreter."""
    from tests.support.twins import cuda

    monkeypatch.setattr(build, "ops_for", lambda *_: cuda)
    monkeypatch.setattr(warmup, "record_cpu_graphs", lambda runner: None)
    # Each token takes every expert, or float16's rounding could settle a near tie the other way.
    sizes = GROUPED | {"num_experts": 3, "num_experts_per_tok": 3, "linear_value_head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    base = family_checkpoint(tmp_path / "base", "qwen3_5_moe", **sizes)
    folder, twin = quantized_checkpoint(base, tmp_path, "awq")
    adapter = make_adapter(twin, tmp_path / "pet", target_parameters=STACKS, **ON_HYBRIDS["all"])
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64}
    engine = Engine(folder, dtype="float16", lora_modules={"pet": adapter}, **limits)
    fields = {"max_tokens": 2, "logprobs": 2, "temperature": 0}
    params = [SamplingParams(adapter=name, **fields) for name in ("pet", None)]
    for done, used in zip(engine.generate([[5, 6, 7]] * 2, params), (adapter, None), strict=True):
        tokens = done.prompt_token_ids + done.token_ids[:-1]
        expected = logprobs_of(adapted_oracle(twin, used), tokens, last=2)
        assert_logprobs_agree(done.logprobs, expected, tolerance=2e-2)


def test_room_for_experts_is_reserved_only_when_asked_for(tmp_path):
    base = family_checkpoint(tmp_path / "base", "qwen3_moe")
    folder = make_adapter(base, tmp_path / "pet", **on_experts("mlp.gate.weight")["one"])
    without, with_room = (
        Engine(base, allow_runtime_lora_updating=True, **flags).runner.adapters.on_device
        for flags in ({}, {"max_expert_lora_rank": 1})
    )
    assert with_room.on_experts and not without.on_experts
    assert with_room.weights.numel() > without.weights.numel()
    for limit, shown in (0, "not set"), (1, "1"):
        with pytest.raises(StartupError, match=f"rank 2, but max_expert_lora_rank.* is {shown}"):
            read_adapter(folder, read_model_config(base), 64, limit)


def test_a_parameter_that_is_no_projection_is_refused(tmp_path):
    base = family_checkpoint(tmp_path / "base", "gpt_oss")
    parameters = [*STACKS, "experts.down_proj_bias"]
    folder = make_adapter(base, tmp_path / "pet", target_modules=[], target_parameters=parameters)
    with pytest.raises(StartupError, match=r"unused tensors: .*experts\.base_layer\.base_layer"):
        read_adapter(folder, read_model_config(base), 8, 8)
