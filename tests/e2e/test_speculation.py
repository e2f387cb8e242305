"""Drafts change no token and no logprob, whatever else a request asks for."""

import random

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save

from headrace import Chat, PromptEmbeds, SamplingParams, StartupError, StructuredOutputs, launch
from tests.support.adapters import make_adapters, perturbed
from tests.support.checkpoints import copy_model, seeded_checkpoint, smol_folder
from tests.support.clusters import assert_same, served
from tests.support.controls import prolonged, random_controls
from tests.support.oracle import PASSAGE, real_prompts
from tests.support.templates import MAY_THINK, THINK

COUNTING = " one two three four five six seven" * 12


def in_waves(client, prompts, params):
    """The first eight together, which forces preemption; then batches with room for drafts."""
    cuts = [0, *range(8, len(prompts), 4), None]
    parts = map(slice, cuts, cuts[1:])
    return [done for part in parts for done in client.generate(prompts[part], params[part])]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    rng = random.Random(1)
    adapters = make_adapters(smol_folder(), tmp_path_factory.mktemp("adapters"), strength=0.1)
    prompts = real_prompts(8) + [PASSAGE[:130] * 2 + PASSAGE[:19], COUNTING[:140]] * 8
    params = [
        replace(
            random_controls(rng),
            adapter=rng.choice([None, None, *adapters]),
            stop=rng.choice([None, None, "pond to", "mill"]),
            stop_token_ids=rng.choice([None, [30]]),
        )
        for _ in prompts
    ]
    params[:8] = (
        replace(prolonged(each), adapter=None, stop_token_ids=None) for each in params[:8]
    )
    flags = {"kv_cache_tokens": 448, "max_num_batched_tokens": 48, "lora_modules": adapters}
    with served(smol_folder(), **flags) as (client, _):
        return prompts, params, flags, in_waves(client, prompts, params)


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_random_mixes_of_controls_grammars_and_adapters(mixed, kind, tmp_path):
    prompts, params, flags, expected = mixed
    speculative = "ngram" if kind == "ngram" else perturbed(smol_folder(), tmp_path)
    flags = flags | {"speculative": speculative, "num_speculative_tokens": 3, "max_loras": 2}
    with served(smol_folder(), **flags) as (client, status):
        assert_same(in_waves(client, prompts, params), expected)
        counts = status()
    print(f"{counts['accepted_tokens']} of {counts['draft_tokens']} drafts were accepted")
    assert counts["preemptions"] > 0
    assert 30 < counts["accepted_tokens"] < counts["draft_tokens"]


@pytest.mark.parametrize("kind", ["ngram", "itself", "wider", "narrower"])
def test_windows_embeddings_thinking_and_the_end_of_the_context(kind, tmp_path):
    shape = {"sliding_window": 21, "vocab_size": 49216, "max_position_embeddings": 256}
    target = seeded_checkpoint(tmp_path / "target", "mistral", **shape)
    speculative = {"ngram": "ngram", "itself": target}.get(kind) or seeded_checkpoint(
        tmp_path / "draft", vocab_size=49280 if kind == "wider" else 49152
    )
    few = {"allowed_token_ids": [300, 301, 302], "seed": 1, "logprobs": 1}
    chat, digits = Chat([{"role": "user", "content": "Hi"}]), StructuredOutputs(regex="(12){9,40}")
    torch.manual_seed(0)
    requests = [
        (list(range(56)), SamplingParams(max_tokens=200, frequency_penalty=0.1, **few)),
        (list(range(250)), SamplingParams(max_tokens=6, **few)),
        (PromptEmbeds(save({"embeds": torch.randn(30, 64)})), SamplingParams(max_tokens=60, **few)),
        (
            chat,
            SamplingParams(max_tokens=90, thinking_token_budget=30, seed=2, logit_bias={300: 20}),
        ),
        (chat, SamplingParams(thinking_token_budget=5, structured_outputs=digits, seed=3)),
    ]
    template = THINK if kind == "ngram" else MAY_THINK
    flags = {"chat_template": template, "default_chat_template_kwargs": {"enable_thinking": True}}
    outcomes = []
    for drafting in ({}, {"speculative": speculative, "num_speculative_tokens": 5}):
        with served(target, kv_cache_tokens=320, **flags | drafting) as (client, status):
            outcomes.append(client.generate(*map(list, zip(*requests, strict=True))))
            client.generate(
                [[5, 6]], SamplingParams(max_tokens=200, seed=4, repetition_penalty=1.3)
            )
            counts = status()
    assert_same(*outcomes)
    assert counts["accepted_tokens"] > (0.5 * counts["draft_tokens"] if kind == "itself" else 20)


def test_drafting_follows_the_text():
    greedy = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    with served(smol_folder(), speculative="ngram", dtype="auto") as (client, status):
        assert client.generate([COUNTING], greedy)[0].text.startswith(" one two three four")
        copying = status()
        client.generate(["Hi"], replace(greedy, temperature=100))
        assert status()["draft_tokens"] == copying["draft_tokens"]
    assert copying["accepted_tokens"] > 20 and copying["steps"] < 20


def test_a_draft_model_needs_the_same_tokenizer(tmp_path):
    other = copy_model(smol_folder(), tmp_path, tokenizer={"model": {"vocab": {"a": 0}}})
    with pytest.raises(StartupError, match="its tokenizer is not that of"):
        launch(smol_folder(), speculative=other)
    with pytest.raises(StartupError, match="needs --speculative"):
        launch(smol_folder(), num_speculative_tokens=2)
