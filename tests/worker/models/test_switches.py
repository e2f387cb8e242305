"""The families that vary Llama's names, norms and scales work with the other features."""

import json

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from headrace import PromptEmbeds, SamplingParams, StartupError
from headrace.checkpoint.adapter_config import WEIGHTS
from headrace.checkpoint.model_config import read_model_config
from headrace.checkpoint.model_files import resolve_model
from headrace.config.server_config import ServerConfig
from headrace.frontend.inputs.adapter_reader import read_adapter
from headrace.kernels.state import FP8, FP8_MAX
from tests.support.adapters import (
    STACKS,
    adapted_oracle,
    make_adapter,
    make_separate_experts_adapter,
)
from tests.support.checkpoints import SMALL, copy_model, save_seeded, seeded_checkpoint
from tests.support.engine import Engine
from tests.support.families import VOCAB, YARN, family_checkpoint, gpt_oss_in_mxfp4
from tests.support.oracle import DEVICE, assert_completion_agrees, load_oracle
from tests.support.quantized import quantized_checkpoint, save_copy, write_awq, write_static_fp8
from tests.support.threaded_ranks import two_rank_engine

PROMPT = list(range(3, 80))
SCORING = {"max_tokens": 4, "logprobs": 2, "prompt_logprobs": 2, "ignore_eos": True, "seed": 0}
on_the_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="this test's oracle is exact on a CPU")


def assert_agrees(engine, oracle, prompt=PROMPT, **more):
    [done] = engine.generate([prompt], SamplingParams(**SCORING | more))
    assert_completion_agrees(done, oracle)


@on_the_cpu
@pytest.mark.parametrize(
    "name", ["glm4_moe", "minimax_m2", "qwen3_next", "phi3", "olmo3", "granitemoe"]
)
def test_two_ranks_run_a_quantized_checkpoint_with_an_adapter(name, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.1}
    sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    sizes |= {"shared_intermediate_size": 64} if "granite" in name else {}
    if name == "minimax_m2":  # Both ranks then hold the one KV head.
        sizes["num_key_value_heads"] = 1
    base = family_checkpoint(tmp_path / "base", name, **sizes)
    fused = ("in_proj_qkvz", "shared_mlp.input_linear", "shared_mlp.output_linear")
    folder, twin = quantized_checkpoint(base, tmp_path, "awq", **dict.fromkeys(fused, write_awq))
    options = {"target_parameters": STACKS} if "moe" in name else {}
    adapter = make_adapter(
        twin, tmp_path / "pet", strength=0.3, r=3, target_modules="all-linear", **options
    )
    with two_rank_engine(folder, lora_modules={"pet": adapter}) as engine:
        assert_agrees(engine, adapted_oracle(twin, adapter), adapter="pet")


@on_the_cpu
@pytest.mark.parametrize("name", ["glm4_moe", "gpt_oss", "mixtral"])
def test_two_ranks_may_hold_whole_experts(name, tmp_path):
    folder = twin = family_checkpoint(tmp_path / "base", name)
    if name == "gpt_oss":
        folder, twin = gpt_oss_in_mxfp4(tmp_path)
    if name == "mixtral":
        adapter = make_separate_experts_adapter(twin, tmp_path / "pet")
    else:
        options = {"target_modules": [], "target_parameters": STACKS}
        adapter = make_adapter(twin, tmp_path / "pet", strength=0.3, r=3, **options)
    flags = {"lora_modules": {"pet": adapter}, "enable_expert_parallel": True}
    with two_rank_engine(folder, **flags) as engine:
        assert_agrees(engine, adapted_oracle(twin, adapter), adapter="pet")
        model = engine.runner.model
    down = next(part for part in model.modules if part.module.endswith("moe.down_proj"))
    assert down.in_stack == (0, model.config.experts.count // 2)
    assert down.in_features == model.config.experts.size


@pytest.mark.parametrize("name", ["glm4_moe", "olmo3", "granitemoe", "gemma2"])
def test_drafts_and_chunks_change_no_deterministic_result(name, tmp_path):
    folder, params = (
        family_checkpoint(tmp_path, name),
        SamplingParams(**SCORING | {"max_tokens": 9}),
    )
    plain, drafted = (
        Engine(folder, deterministic=True, **flags).generate([PROMPT, PROMPT[:5]], params)
        for flags in ({}, {"speculative": str(folder), "max_num_batched_tokens": 37})
    )
    assert [(each.token_ids, each.logprobs) for each in plain] == [
        (each.token_ids, each.logprobs) for each in drafted
    ]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("olmo2", {}),
        ("granitemoe", {"attention_bias": True}),
        (
            "ministral",
            {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9},
        ),
    ],
)
def test_a_familys_siblings_match_transformers(model_type, settings, tmp_path):
    folder = seeded_checkpoint(tmp_path, model_type, vocab_size=VOCAB, **settings)
    assert_agrees(Engine(folder), load_oracle(folder))


@pytest.mark.parametrize("name", ["phi3", "granite"])
def test_another_activation_goes_to_the_fallback(name, tmp_path):
    """These also show that the fallback applies a sliding window and Granite's multipliers."""
    folder = family_checkpoint(tmp_path, name, head_dim=..., hidden_act="gelu")
    engine = Engine(folder)
    assert not engine.runner.model.config.native
    assert_agrees(engine, load_oracle(folder))


@on_the_cpu
def test_mistral3_loads_in_static_fp8_from_beside_its_tower(tmp_path):
    text = SMALL | {"model_type": "ministral3", "vocab_size": VOCAB}
    text["rope_parameters"] = YARN | {"llama_4_scaling_beta": 0.3}
    tower = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config=tower)
    torch.manual_seed(0)
    base = save_seeded(AutoModelForImageTextToText.from_config(config), tmp_path / "base")
    quantized, twin = load_file(base / "model.safetensors"), load_file(base / "model.safetensors")
    for name in [name for name in twin if "language_model" in name and "_proj" in name]:
        tensors, twin[name] = write_static_fp8(quantized.pop(name))
        quantized |= {name.removesuffix("weight") + end: each for end, each in tensors.items()}
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    folder = save_copy(base, tmp_path / "fp8", quantized, quantization_config=settings)
    oracle = AutoModelForImageTextToText.from_pretrained(save_copy(base, tmp_path / "twin", twin))
    assert_agrees(Engine(folder), oracle, list(range(20, 100)))


@on_the_cpu
def test_granites_stacked_experts_load_in_fp8(tmp_path):
    base = family_checkpoint(tmp_path / "base", "granitemoehybrid")
    quantized, twin = load_file(base / "model.safetensors"), load_file(base / "model.safetensors")
    names = [name for name in twin if name.endswith(("_proj.weight", "put_linear.weight"))]
    assert any(twin[name].ndim == 3 for name in names)
    for name in names:
        scales = quantized[f"{name}_scale"] = twin[name].abs().amax(-1, keepdim=True) / FP8_MAX
        quantized[name] = (twin[name] / scales).to(FP8)
        twin[name] = quantized[name].float() * scales
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings["config_groups"] = {"0": {"weights": weights}}
    folder = save_copy(base, tmp_path / "fp8", quantized, quantization_config=settings)
    assert_agrees(Engine(folder), load_oracle(save_copy(base, tmp_path / "twin", twin)))


@pytest.mark.parametrize("declared", [0, 1])
def test_glm_skips_its_mtp_layer(declared, tmp_path):
    base = family_checkpoint(tmp_path / "base", "glm4_moe")
    tensors = load_file(base / "model.safetensors") | {
        "model.layers.2.enorm.weight": torch.ones(64)
    }
    folder = save_copy(base, tmp_path / "mtp", tensors, num_nextn_predict_layers=declared)
    assert_agrees(Engine(folder), load_oracle(base))


def test_olmo_3_may_have_one_section_of_rope_parameters_for_all_layers(tmp_path):
    """Its scaling is still for full attention alone, and its base is for every layer."""
    base = family_checkpoint(tmp_path / "base", "olmo3")
    flat = copy_model(base, tmp_path / "flat", config={"rope_parameters": YARN})
    sliding, full = (group.rope for group in read_model_config(flat).groups)
    assert (sliding.rope_type, sliding.rope_theta) == ("default", YARN["rope_theta"])
    assert full == read_model_config(base).groups[1].rope


def test_max_model_len_chooses_longropes_scaling(tmp_path):
    factors = {"short_factor": [1.0, 1.1, 1.5, 2.0], "long_factor": [1.0, 3.0, 6.0, 8.0]}
    settings = {"original_max_position_embeddings": 64, "sliding_window": 4096}
    folder = family_checkpoint(
        tmp_path / "base", "phi3", rope_scaling={"type": "longrope"} | factors, **settings
    )
    short = Engine(folder)
    assert short.runner.model.config.context_length == 64
    assert_agrees(short, load_oracle(folder), PROMPT[:40])
    assert_agrees(Engine(folder, max_model_len=512), load_oracle(folder))
    with pytest.raises(StartupError, match="context length of 512"):
        resolve_model(ServerConfig(model=str(folder), max_model_len=513))
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    config = {"rope_parameters": rope | {"long_factor": [1.0]}}
    with pytest.raises(StartupError, match="long_factor must have 4 numbers"):
        Engine(copy_model(folder, tmp_path / "wrong", config=config))


def test_granite_multiplies_prompt_embeddings_as_it_does_tokens(tmp_path):
    folder = family_checkpoint(tmp_path, "granite")
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    prompts = [PromptEmbeds(save({"embeds": table[PROMPT]})), PROMPT]
    first, second = Engine(folder).generate(prompts, SamplingParams(temperature=0, max_tokens=8))
    assert first.token_ids == second.token_ids


def test_an_adapter_may_have_the_older_name_for_granites_router(tmp_path):
    folder, pet = family_checkpoint(tmp_path / "base", "granitemoe"), tmp_path / "pet"
    LoraConfig(r=2, target_modules=["layer"], layers_to_transform=[1]).save_pretrained(pet)
    router = "base_model.model.model.layers.1.block_sparse_moe.router.layer"
    shapes = {f"{router}.lora_A.weight": (2, 64), f"{router}.lora_B.weight": (8, 2)}
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, pet / WEIGHTS)
    [module] = read_adapter(pet, read_model_config(folder), 8, 8).modules
    assert module.name == "model.layers.1.moe.router"
