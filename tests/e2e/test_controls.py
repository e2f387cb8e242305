"""Per-request controls together: in one batch, through preemption, against transformers."""

import json
import random

import jsonschema
import pytest
import torch
from safetensors.torch import save

from headrace import Chat, PromptEmbeds, SamplingParams, StructuredOutputs
from tests.support.checkpoints import smol_folder
from tests.support.clusters import served
from tests.support.controls import prolonged, random_controls
from tests.support.oracle import (
    PASSAGE,
    assert_logprobs_agree,
    load_oracle,
    logprobs_of,
    real_prompts,
)
from tests.support.schemas import SCHEMAS


@pytest.fixture(scope="module")
def oracle():
    return load_oracle(smol_folder())


@pytest.fixture(scope="module")
def cramped():
    with served(smol_folder(), kv_cache_tokens=448, max_num_batched_tokens=48) as running:
        yield running


def test_a_mixed_batch_gives_what_each_request_gives_alone(cramped, oracle):
    (client, status), rng = cramped, random.Random(0)
    prompts, params = real_prompts(32), [random_controls(rng) for _ in range(32)]
    # These start in a block each, so all are admitted as they arrive, and together need 48 of the
    # 28 blocks. That forces preemption even if they arrive tens of steps apart.
    params[:8] = map(prolonged, params[:8])
    before = status()["preemptions"]
    together = client.generate(prompts, params)
    assert status()["preemptions"] > before
    for prompt, each, done in zip(prompts, params, together, strict=True):
        assert done.token_ids == client.generate([prompt], each)[0].token_ids
        expected = logprobs_of(oracle, done.prompt_token_ids + done.token_ids[:-1])
        if each.logprobs is not None:
            assert_logprobs_agree(done.logprobs, expected[done.prompt_tokens - 1 :])
            assert [entry.token_id for entry in done.logprobs] == done.token_ids
        if each.prompt_logprobs is not None:
            assert_logprobs_agree(done.prompt_logprobs[1:], expected[: done.prompt_tokens - 1])


def test_embeddings_stand_in_for_tokens(cramped, oracle):
    client, status = cramped
    prompts = [client.tokenize(PASSAGE + opening) for opening in real_prompts(8)]
    table = oracle.get_input_embeddings().weight.detach().cpu()
    embeds = [PromptEmbeds(save({"embeds": table[prompt]})) for prompt in prompts]
    params = SamplingParams(temperature=0.8, seed=3, max_tokens=40, ignore_eos=True)
    before = status()["preemptions"]
    completions = client.generate(embeds + prompts, params)
    assert status()["preemptions"] > before
    assert [done.token_ids for done in completions[:8]] == [
        done.token_ids for done in completions[8:]
    ]

    one = SamplingParams(temperature=0, max_tokens=1, logprobs=2)
    doubled = PromptEmbeds(save({"embeds": 2 * table[prompts[0]]}))
    first, again = (client.generate([doubled], one)[0] for _ in range(2))
    assert first.cached_tokens == 0 and again.cached_tokens >= 48
    with torch.inference_mode():
        inputs = 2 * table[prompts[0]][None].to(oracle.device)
        expected = oracle(inputs_embeds=inputs).logits[0, -1:].log_softmax(-1).cpu()
    assert_logprobs_agree(again.logprobs, expected)


def test_processed_logprobs_are_those_drawn_from(oracle):
    params = SamplingParams(
        max_tokens=1, temperature=0.5, top_k=3, logit_bias={260: 2.0}, logprobs=5, prompt_logprobs=1
    )
    with served(smol_folder(), logprobs_mode="processed_logprobs") as (client, _):
        (done,) = client.generate(["The capital of France is"], params)
        for keep_one in ({"top_k": 1}, {"top_p": 0}):
            (sure,) = client.generate(["Hi"], SamplingParams(max_tokens=1, logprobs=5, **keep_one))
            assert (sure.logprobs[0].top_logprobs, sure.logprobs[0].logprob) == ([0], 0)
    raw = logprobs_of(oracle, done.prompt_token_ids)
    scores = raw[-1].clone()
    scores[260] += 2
    scores[scores < scores.topk(3).values[-1]] = -torch.inf
    assert len(done.logprobs[0].top_token_ids) == 3
    assert_logprobs_agree(done.logprobs, [(scores / 0.5).log_softmax(0)])
    assert_logprobs_agree(done.prompt_logprobs[1:], raw[:-1])


def test_replies_follow_their_schemas():
    prompt = Chat([{"role": "user", "content": "Reply with a short example, in JSON."}])
    params = [
        SamplingParams(
            temperature=1, seed=i, max_tokens=400, structured_outputs=StructuredOutputs(json=schema)
        )
        for i, schema in enumerate(SCHEMAS)
    ]
    with served(smol_folder()) as (client, _):
        completions = client.generate([prompt] * len(params), params)
    finished = [
        pair for pair in zip(completions, SCHEMAS, strict=True) if pair[0].finish_reason == "stop"
    ]
    print(f"{len(finished)} of {len(SCHEMAS)} replies finished")
    assert len(SCHEMAS) >= 50 and len(finished) >= 0.9 * len(SCHEMAS)
    formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
    assert {"time", "date-time", "duration", "hostname", "uri"} <= set(formats.checkers)
    for done, schema in finished:
        jsonschema.validate(json.loads(done.text), schema, format_checker=formats)
