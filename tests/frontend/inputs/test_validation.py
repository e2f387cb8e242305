"""Tests what a valid request submits to the scheduler, and that an invalid one submits nothing."""

import math

import pytest
import torch
from safetensors.torch import save

from headrace.config.limits import MAX_BANS, MAX_LOGIT_BIAS
from headrace.frontend.inputs.sampling import MAX_STOP_STRINGS
from headrace.frontend.text.tokenizer import MAX_TEXT_BYTES
from headrace.ipc.client_messages import Failure, Generate
from headrace.ipc.payloads import Sampling
from headrace.params import Chat, PromptEmbeds, SamplingParams, StructuredOutputs
from tests.frontend.scripted import MAX_MODEL_LEN, ScriptedFrontend
from tests.support.checkpoints import copy_model, smol_folder

CAT, DOG, EOS, HIDDEN = 2644, 2767, 2, 576
HELLO = Chat([{"role": "user", "content": "Hello"}])


def submitted(frontend, prompt=(5, 6), **fields):
    """Runs a request, and returns the `Submit` that the scheduler got, or a list if n > 1."""
    params = SamplingParams(**fields)
    with frontend.dial() as client:
        client.send(Generate(1, [prompt], [params], False))
        requests = [frontend.answer([CAT]) for _ in range(params.n)]
        while not client.receive().done:
            pass
    return requests if params.n > 1 else requests[0]


def refusal(frontend, prompts, *params):
    """Sends a request that must be refused as invalid, and returns the `Failure`."""
    with frontend.dial() as client:
        client.send(Generate(1, prompts, list(params), True))
        reply = client.receive()
    assert isinstance(reply, Failure)
    assert (reply.call, reply.kind) == (1, "invalid")
    return reply


def embeds(*tensors):
    return PromptEmbeds(save({f"t{i}": tensor for i, tensor in enumerate(tensors)}))


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("n", [0, 10**9, "2"]),
        ("max_tokens", [-2, 1.5]),
        ("min_tokens", [-1]),
        ("temperature", [-0.1, math.nan, math.inf, 1e39]),
        ("top_k", [0.5]),
        ("top_p", [-0.1, 1.5, math.nan]),
        ("min_p", [-0.1, 1.5, math.nan]),
        ("frequency_penalty", [-2.1, 2.1, math.nan]),
        ("presence_penalty", [-2.1, math.inf]),
        ("repetition_penalty", [0, -1, 1e-46, 1e39, math.nan]),
        ("logprobs", [-1, 129]),
        ("prompt_logprobs", [-1, 129]),
        ("priority", [2**63]),
        ("stop", ["", ["a", ""], [3], [f"s{i}" for i in range(MAX_STOP_STRINGS + 1)]]),
        ("stop_token_ids", [[-1], [49152]]),
        ("allowed_token_ids", [[], [-1], [CAT, 49152]]),
        ("logit_bias", [{-1: 1}, {49152: 1}, {CAT: 101}, {CAT: math.nan}]),
        ("logit_bias", [dict.fromkeys(range(MAX_LOGIT_BIAS + 1), 1)]),
        ("bad_words", [[""], [f"w{i}" for i in range(600)], ["a b " * 2000]]),
        ("truncate_prompt_tokens", [0, -2]),
        ("cache_salt", [""]),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(frontend, field, values):
    for value in values:
        reply = refusal(frontend, ["Hi"], SamplingParams(**{field: value}))
        assert reply.param == field
        assert field in reply.message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"min_tokens": 3, "allowed_token_ids": [EOS]}, "min_tokens"),
        ({"min_tokens": 3, "allowed_token_ids": [EOS, CAT], "bad_words": ["cat"]}, "min_tokens"),
        ({"allowed_token_ids": [CAT], "bad_words": ["cat"]}, "bad_words"),
        ({"min_tokens": 1, "stop_token_ids": list(range(MAX_BANS + 1))}, "stop_token_ids"),
        ({"structured_outputs": StructuredOutputs(regex="[a-")}, "structured_outputs"),
    ],
)
def test_parameters_that_cannot_work_are_refused(frontend, fields, param):
    assert refusal(frontend, ["Hi"], SamplingParams(**fields)).param.startswith(param)


@pytest.mark.parametrize("prompt", ["", [], [-1], [5, 49152]])
def test_one_bad_prompt_refuses_the_whole_request(frontend, prompt):
    reply = refusal(frontend, [*["Hi"] * 40, prompt], SamplingParams())
    assert reply.param == "prompt"
    assert "index 40" in reply.message


def test_prompts_and_parameters_must_pair_up(frontend):
    assert refusal(frontend, [], SamplingParams()).param == "prompt"
    assert refusal(frontend, ["a"]).param == "params"
    assert refusal(frontend, ["a", "b", "c"], SamplingParams(), SamplingParams()).param == "params"


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        ([5] * MAX_MODEL_LEN, {}),
        ([5] * 250, {"min_tokens": 7}),
        ([5] * (MAX_MODEL_LEN + 1), {"max_tokens": 0}),
        ([5], {"max_tokens": 2**63, "truncate_prompt_tokens": -1}),
        ("cat " * 1_000_000, {}),
        (Chat([{"role": "user", "content": "cat " * 400}]), {}),
    ],
    ids=range(6),
)
def test_what_does_not_fit_the_context_is_refused(frontend, prompt, fields):
    reply = refusal(frontend, [prompt], SamplingParams(**fields))
    assert reply.code == "context_length_exceeded"
    assert reply.message.startswith("This model's maximum context length is 256 tokens")


def test_truncation_does_not_let_an_enormous_text_reach_the_tokenizer(frontend):
    text = "cat " * (MAX_TEXT_BYTES // 4 + 1)
    reply = refusal(frontend, [text], SamplingParams(truncate_prompt_tokens=5))
    assert reply.param == "prompt" and str(MAX_TEXT_BYTES) in reply.message


def test_a_model_without_eos_refuses_grammars(tmp_path):
    no_id, no_token = {"eos_token_id": None}, {"eos_token": None}
    copy_model(smol_folder(), tmp_path, generation_config=no_id, tokenizer_config=no_token)
    params = SamplingParams(structured_outputs=StructuredOutputs(choice=["a"]))
    with ScriptedFrontend(tmp_path) as frontend:
        reply = refusal(frontend.become_ready(), ["Hi"], params)
    assert reply.param == "structured_outputs" and "EOS" in reply.message


def test_defaults(frontend):
    request = submitted(frontend, "The river runs", seed=0)
    assert request.prompt == [504, 4626, 7313]
    assert request.sampling == Sampling(max_tokens=16, temperature=1.0, stop_token_ids=(EOS,))


def test_every_sampling_parameter_is_passed_on(frontend):
    same = {"max_tokens": 9, "min_tokens": 2, "temperature": 0.5, "top_k": 7, "top_p": 0.8}
    same |= {"min_p": 0.1, "seed": -4, "frequency_penalty": 0.2, "presence_penalty": -0.3}
    same |= {"repetition_penalty": 1.2, "logit_bias": {CAT: -5}, "allowed_token_ids": [CAT, DOG]}
    same |= {"logprobs": 0, "prompt_logprobs": 3}
    request = submitted(frontend, stop_token_ids=[30, EOS], priority=-3, cache_salt="s", **same)
    assert request.sampling == Sampling(stop_token_ids=(EOS, 30), **same)
    assert (request.priority, request.cache_salt) == (-3, "s")


def test_an_absent_max_tokens_follows_the_prompt(frontend):
    chat = submitted(frontend, HELLO)
    assert len(chat.prompt) + chat.sampling.max_tokens == MAX_MODEL_LEN
    assert submitted(frontend, [5] * 250).sampling.max_tokens == 6
    assert submitted(frontend, min_tokens=40).sampling.max_tokens == 40


@pytest.mark.parametrize(
    "greedy",
    [{"temperature": 0}, {"temperature": 9e-6}, {"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}],
)
def test_greedy_has_one_form(frontend, greedy):
    sampling = submitted(frontend, **{"top_k": 9, "top_p": 0.5, "min_p": 0.1} | greedy).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) == (0, 0, 1, 0)


@pytest.mark.parametrize("top_k", [0, -1, 49152, 2**63])
def test_a_top_k_that_keeps_everything_is_zero(frontend, top_k):
    assert submitted(frontend, top_k=top_k).sampling.top_k == 0


def test_seeds_count_up_and_wrap(frontend):
    seeds = [each.sampling.seed for each in submitted(frontend, n=3, seed=2**63 - 2)]
    assert seeds == [2**63 - 2, 2**63 - 1, -(2**63)]
    unseeded = submitted(frontend, n=8)
    assert (
        len({each.sampling.seed for each in unseeded}) == len({each.id for each in unseeded}) == 8
    )


def test_eos_ends_a_grammar_even_when_ignored(frontend):
    assert submitted(frontend, ignore_eos=True).sampling.stop_token_ids == ()
    choice = StructuredOutputs(choice=["a"])
    sampling = submitted(frontend, ignore_eos=True, structured_outputs=choice).sampling
    assert sampling.stop_token_ids == (EOS,)
    assert sampling.grammar


def test_bad_words_are_banned_with_and_without_a_space(frontend):
    banned = submitted(frontend, bad_words=[" cat dog", "cat dog"]).sampling.bad_words
    assert sorted(banned) == [[CAT, DOG], submitted(frontend, "cat dog").prompt]


def test_truncation_keeps_the_end(frontend):
    prompt = list(range(300))
    assert submitted(frontend, prompt, truncate_prompt_tokens=3).prompt == [297, 298, 299]
    fitted = submitted(frontend, prompt, truncate_prompt_tokens=-1, max_tokens=56)
    assert fitted.prompt == prompt[-200:]
    assert submitted(frontend, " cat" * 20_000, truncate_prompt_tokens=2).prompt == [CAT, CAT]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_embeddings_keep_their_bytes(frontend, dtype):
    tensor = torch.randn(4, HIDDEN).to(getattr(torch, dtype))
    tensor[3, 0] = torch.finfo(tensor.dtype).max
    request = submitted(frontend, embeds(tensor), truncate_prompt_tokens=3)
    assert request.prompt == [-1] * 3
    assert request.spans[0].data.dtype == dtype
    assert request.spans[0].data.data == tensor[1:].view(torch.uint8).numpy().tobytes()
    for poison in (math.nan, -math.inf):
        tensor[2, 7] = poison
        assert "NaN" in refusal(frontend, [embeds(tensor)], SamplingParams()).message


def test_bad_embeddings_are_refused(frontend):
    good = torch.zeros(2, HIDDEN)
    for prompt in [
        PromptEmbeds(b""),
        PromptEmbeds(embeds(good).data[:-1]),
        embeds(),
        embeds(good, good.clone()),
        embeds(good.long()),
        embeds(good[0]),
        embeds(good[None]),
        embeds(torch.zeros(0, HIDDEN)),
        embeds(torch.zeros(2, HIDDEN + 1)),
        embeds(torch.zeros(MAX_MODEL_LEN, HIDDEN)),
    ]:
        assert refusal(frontend, [prompt], SamplingParams()).param == "prompt_embeds"
    assert refusal(frontend, [embeds(good)], SamplingParams(echo=True)).param == "echo"
    scored = SamplingParams(prompt_logprobs=0)
    assert refusal(frontend, [embeds(good)], scored).param == "prompt_logprobs"
