"""Checks that an engine whose weights were replaced gives the same bits as a fresh one."""

import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from headrace import InvalidRequestError
from headrace.ipc.control_messages import Control, KeepOnlyKv, ResetCache
from headrace.ipc.payloads import Sampling
from headrace.ipc.scheduler_messages import Submit
from headrace.worker.startup import memory
from tests.support import engine as engines
from tests.support.checkpoints import seeded_checkpoint
from tests.support.families import FAMILIES, VOCAB, family_checkpoint
from tests.support.heads import Eagle3, Mtp, watch_drafts
from tests.support.quantized import quantized_checkpoint, save_copy
from tests.support.threaded_ranks import two_rank_engine
from tests.support.updates import (
    announce,
    bits,
    load_folder,
    load_tensors,
    nudged,
    nudged_copy,
    trained_model,
)
from tests.support.vision import VISION_FAMILIES, Prompts, generate, vision_checkpoint

EVERY_FAMILY = bool(os.environ.get("HEADRACE_TEST_ALL_UPDATES"))
NATIVE = [name for name in FAMILIES if name != "olmo"]
SIZES = {"hidden_size": 128, "intermediate_size": 192, "moe_intermediate_size": 64}
UPDATABLE = {"enable_control_routes": True, "enable_sleep_mode": False}
Engine = partial(engines.Engine, **UPDATABLE)


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def save_model(model, source, folder):
    """Saves a model as transformers would, beside the other files of `source`."""
    model.save_pretrained(folder / "raw")
    return save_copy(source, folder, tensors_in(folder / "raw"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return seeded_checkpoint(folder, vocab_size=VOCAB, tie_word_embeddings=True)


@pytest.mark.parametrize("family", NATIVE if EVERY_FAMILY else ["deepseek_v3", "nemotron_h"])
def test_a_folder_and_a_models_parameters_give_a_fresh_engines_bits(family, tmp_path):
    old = family_checkpoint(tmp_path / "old", family)
    engine, model = Engine(old), trained_model(old)
    before, expected = bits(engine), bits(Engine(new := save_model(model, old, tmp_path / "new")))
    assert before != expected
    for tensors in (dict(model.named_parameters()), dict(reversed(model.state_dict().items()))):
        update = load_tensors(engine, tensors)
        assert bits(engine) == expected
        assert not any(refill._held for refill in update), "a second copy stays in memory"
        load_folder(engine, old)
        assert bits(engine) == before
    if family in ("gemma4_moe", "deepseek_v3"):
        with pytest.raises(InvalidRequestError, match="these are buffers"):
            load_tensors(engine, dict(model.named_parameters()), needs={"buffers"})
    load_folder(engine, new)
    assert bits(engine) == expected


@pytest.mark.parametrize("hidden_size", [64, 84], ids=["oblong", "square"])
def test_experts_may_come_in_any_form_whichever_they_were_loaded_from(hidden_size, tmp_path):
    def in_every_form(model, folder):
        stacks = model.state_dict()
        transposed = {name: each.mT if each.ndim == 3 else each for name, each in stacks.items()}
        return [
            save_model(model, base, folder / "separate"),
            save_copy(base, folder / "stacks", stacks),
            save_copy(base, folder / "transposed", transposed),
        ]

    base = family_checkpoint(tmp_path / "base", "qwen3_moe", hidden_size=hidden_size)
    olds, news = (in_every_form(trained_model(base, n), tmp_path / str(n)) for n in (1, 2))
    assert "model.layers.0.mlp.experts.0.up_proj.weight" in tensors_in(olds[0])
    expected = bits(Engine(news[0]))
    for old in olds:
        engine = Engine(old)
        for new in news:
            for update in (load_folder, lambda engine, it: load_tensors(engine, tensors_in(it))):
                load_folder(engine, base)
                update(engine, new)
                assert bits(engine) == expected


@pytest.mark.parametrize(
    "flags", [{"dtype": "bfloat16"}, {"quantization": "int4"}, {"quantization": "fp8"}], ids=str
)
def test_weights_of_any_type_are_converted_and_quantized_as_at_start_up(llama, flags, tmp_path):
    engine = Engine(llama, **flags)
    for seed, dtype in enumerate([torch.float16, torch.float64]):
        tensors = {name: each.to(dtype) for name, each in nudged(tensors_in(llama), seed).items()}
        load_tensors(engine, tensors)
        fresh = Engine(save_copy(llama, tmp_path / str(seed), tensors), **flags)
        assert bits(engine) == bits(fresh)


@pytest.mark.parametrize("form", ["awq", "gptq-desc-act", "static-fp8"])
def test_a_quantized_checkpoint_takes_updates_in_its_own_format_only(form, tmp_path):
    base = family_checkpoint(tmp_path / "base", "mixtral", **SIZES)
    old, _ = quantized_checkpoint(base, tmp_path / "old", form)
    new, plain = quantized_checkpoint(nudged_copy(base, tmp_path / "next"), tmp_path / "new", form)
    engine, expected = Engine(old), bits(Engine(new))
    load_folder(engine, new)
    assert bits(engine) == expected
    load_folder(engine, old)
    with pytest.raises(InvalidRequestError, match="must be in the same format"):
        load_folder(engine, plain)
    assert bits(engine) != expected
    load_tensors(engine, dict(reversed(tensors_in(new).items())))
    assert bits(engine) == expected
    if form == "gptq-desc-act":
        reordered = {
            name: each.flip(0) if name.endswith("g_idx") else each
            for name, each in tensors_in(new).items()
        }
        with pytest.raises(InvalidRequestError, match="g_idx decides how the weights are laid out"):
            load_folder(engine, save_copy(new, tmp_path / "reordered", reordered))


def test_a_server_that_cannot_be_updated_keeps_no_loaders(llama):
    plain, updatable = engines.Engine(llama), Engine(llama)
    [[none], [some]] = (each.runner.weights._loaded for each in (plain, updatable))
    assert some.checkpoint.requests and not none.checkpoint.requests
    assert bits(plain) == bits(updatable)
    with pytest.raises(InvalidRequestError, match="cannot be updated"):
        load_folder(plain, llama)


def test_a_tied_table_may_be_named_once_or_twice(llama, tmp_path):
    def twice(folder):
        tensors = tensors_in(folder)
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}

    new = nudged_copy(llama, tmp_path / "new")
    once, both = Engine(llama), Engine(save_copy(llama, tmp_path / "both", twice(llama)))
    load_folder(once, save_copy(llama, tmp_path / "new_both", twice(new)))
    load_tensors(both, tensors_in(new))
    assert bits(once) == bits(both) == bits(Engine(new))

    untied = save_copy(llama, tmp_path / "untied", nudged(twice(new)))
    with pytest.raises(InvalidRequestError, match="differ, but the model ties them"):
        load_folder(once, untied)
    load_tensors(both, tensors_in(untied))
    assert bits(both) == bits(Engine(untied))


def test_an_update_that_does_not_fit_changes_nothing(llama, tmp_path):
    engine, new = Engine(llama, kv_cache_dtype="fp8"), nudged(tensors_in(llama))
    weights, before = engine.runner.weights, bits(engine)
    name = "model.layers.1.mlp.up_proj.weight"
    cases = {
        f"missing tensors: {name}$": {key: each for key, each in new.items() if key != name},
        "unexpected tensors: value_head.weight$": new | {"value_head.weight": torch.ones(1, 64)},
        r"has shape \[64, 112\], but the model has \[112, 64\]": new | {name: new[name].T},
        "is I8, but the model was loaded from F32": new | {name: new[name].to(torch.int8)},
    }
    for number, (message, tensors) in enumerate(cases.items()):
        with pytest.raises(InvalidRequestError, match=message):
            load_folder(engine, save_copy(llama, tmp_path / str(number), tensors))
        with pytest.raises(InvalidRequestError, match=message):
            weights.check_tensors(announce(tensors), whole=True, needs=frozenset())
    cut = save_copy(llama, tmp_path / "cut", new)
    with pytest.raises(InvalidRequestError, match="have been deleted or changed"):
        weights.load_folder(str(cut), "the stamp of other files", frozenset())
    os.truncate(cut / "model.safetensors", 100_000)
    with pytest.raises(InvalidRequestError, match="cut short"):
        load_folder(engine, cut)
    assert bits(engine) == before


def test_an_mtp_head_is_updated_if_it_is_sent_and_kept_if_not(tmp_path):
    def drafted(engine):
        seen = watch_drafts(engine)
        return bits(engine), [logits.tolist() for _, _, logits in seen]

    old = Mtp(family_checkpoint(tmp_path / "base", "qwen3_5")).save(tmp_path / "old")
    flags = {"speculative": "mtp", "num_speculative_tokens": 2}
    engine, new = Engine(old, **flags), nudged_copy(old, tmp_path / "new")
    load_folder(engine, new)
    assert drafted(engine) == (expected := drafted(Engine(new, **flags))) and expected[1]

    headless = {name: each for name, each in tensors_in(old).items() if "mtp" not in name}
    load_tensors(engine, headless)
    mixed = save_copy(old, tmp_path / "mixed", tensors_in(new) | headless)
    assert drafted(engine) == drafted(Engine(mixed, **flags))


@pytest.mark.parametrize("by_folder", [True, False])
def test_a_head_on_one_of_two_ranks_gets_its_own_copy_of_the_new_tables(by_folder, tmp_path):
    old = family_checkpoint(tmp_path / "old", "qwen3_moe")
    flags = UPDATABLE | {
        "speculative": Eagle3(old, [0, 1]).save(tmp_path / "head"),
        "num_speculative_tokens": 2,
    }
    new = nudged_copy(old, tmp_path / "new")
    with two_rank_engine(old, **flags) as engine, two_rank_engine(new, **flags) as fresh:
        load_folder(engine, new) if by_folder else load_tensors(engine, tensors_in(new))
        ours, theirs = (
            each.runner.drafter.head.embed(torch.arange(VOCAB)) for each in (engine, fresh)
        )
        assert torch.equal(ours, theirs)
        assert all(map(torch.equal, engine.runner.weights.matrices, fresh.runner.weights.matrices))


@pytest.mark.parametrize("family", VISION_FAMILIES if EVERY_FAMILY else ["qwen3_vl_moe"])
def test_a_vision_tower_is_updated_too(family, tmp_path):
    def sees(engine, seed):
        prompts = Prompts(family)
        pictures = [prompts.picture(2, 3) for _ in range(3)]  # The tower's outputs are cached.
        outputs = generate(engine, [prompts.join(pictures[seed], 4)], max_tokens=3)
        return [each.logprobs for each in outputs[0]]

    old = vision_checkpoint(tmp_path / "old", family)
    model = trained_model(old, auto_class=AutoModelForImageTextToText)
    engine, fresh = Engine(old), Engine(new := save_model(model, old, tmp_path / "new"))
    load_tensors(engine, dict(model.named_parameters()))
    assert sees(engine, 0) == sees(fresh, 0)
    load_folder(engine, old)
    assert sees(engine, 1) != sees(fresh, 1)
    load_folder(engine, new)
    assert sees(engine, 2) == sees(fresh, 2)

    rename = engine.runner.tower.checkpoint.rename
    text = {name: each for name, each in tensors_in(old).items() if not rename(name)}
    for update, source in (
        (load_folder, save_copy(old, tmp_path / "text", text)),
        (load_tensors, text),
    ):
        with pytest.raises(InvalidRequestError, match="missing tensors: the vision tower's"):
            update(engine, source, needs={"tower"})


@torch.inference_mode()
def test_discarded_matrices_are_restored_only_from_files_that_are_unchanged(llama, tmp_path):
    head, new = Eagle3(llama, [0, 1]).save(tmp_path / "head"), nudged_copy(llama, tmp_path / "new")
    engine = Engine(llama, speculative=head, num_speculative_tokens=2)
    weights = engine.runner.weights
    load_folder(engine, new)
    expected, matrices = bits(engine), [matrix.clone() for matrix in weights.matrices]
    for matrix in weights.matrices:
        matrix.zero_()
    weights.restore()
    assert bits(engine) == expected and all(map(torch.equal, matrices, weights.matrices))
    shutil.rmtree(new)
    with pytest.raises(InvalidRequestError, match="have been deleted or changed"):
        weights.restore()
    load_tensors(engine, tensors_in(llama))
    with pytest.raises(InvalidRequestError, match="came by broadcast"):
        weights.restore()


@torch.inference_mode()
@pytest.mark.parametrize("borrows", [True, False], ids=["mtp", "a head with its own LM head"])
def test_a_heads_fp8_lm_head_follows_updates_and_sleeps(llama, borrows, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "drafts_with_fp8_lm_head", lambda *_: True)
    if borrows:
        old = Mtp(family_checkpoint(tmp_path / "base", "qwen3_5")).save(tmp_path / "old")
    else:
        old = shutil.copytree(llama, tmp_path / "old")
    head = "mtp" if borrows else Eagle3(llama, [0, 1]).save(tmp_path / "head")
    new = nudged_copy(old, tmp_path / "new")
    engine, fresh = (
        Engine(folder, speculative=head, num_speculative_tokens=2) for folder in (old, new)
    )
    weights = engine.runner.weights
    assert [matrix.itemsize for matrix in weights.matrices].count(1) == borrows

    def drafted(engine):
        seen = watch_drafts(engine)
        return bits(engine), [logits.tolist() for _, _, logits in seen]

    load_folder(engine, new)
    shutil.rmtree(old)  # Nothing may still need the first weights.
    for matrix in weights.matrices:
        matrix.zero_()
    weights.restore()
    assert drafted(engine) == (expected := drafted(fresh)) and expected[1]


@pytest.mark.parametrize("command", [ResetCache(recompute=True), KeepOnlyKv()], ids=str)
@pytest.mark.parametrize("length", [129, 200], ids=["all scored", "partly scored"])
def test_a_prompt_is_scored_by_one_version_alone(llama, command, length, tmp_path):
    engine, new = Engine(llama), nudged_copy(llama, tmp_path / "new")
    scheduler, prompt = engine.scheduler, [3 + at % 50 for at in range(length)]
    sampling = Sampling(max_tokens=0, prompt_logprobs=0)
    scheduler.add(b"", Submit(0, prompt, sampling))
    with torch.inference_mode():  # Only the prompt's first chunk runs on the old weights.
        for result in [*engine.runner.run(scheduler.plan()), *engine.runner.flush()]:
            scheduler.commit(result)
    load_folder(engine, new)
    scheduler.control.add(b"", Control(1, command))
    scheduler.control.advance()
    while engine._advance():
        pass
    scores = scheduler.take_outputs()[b""][-1].prompt_logprobs
    assert scores and scores == engine.run([prompt], sampling)[0][-1].prompt_logprobs
