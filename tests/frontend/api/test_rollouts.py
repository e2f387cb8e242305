"""Tests the trainers' token routes against a scripted scheduler."""

import math

import pytest

from headrace.errors import InvalidRequestError
from headrace.frontend.api.rollouts.sglang_generate import _check_logprobs
from headrace.ipc.payloads import Sampling
from headrace.ipc.scheduler_messages import Abort, Output, Submit
from headrace.results import Logprobs
from tests.frontend.scripted import MAX_MODEL_LEN, STATS, events, strict_json

CAT, DOG, EOS = 2644, 2767, 2
VLLM, SGLANG = "/inference/v1/generate", "/generate"
# A cat that is less likely than a dog, and then the end.
REPLY = [Logprobs(CAT, -2.0, 2, [DOG], [-1.0]), Logprobs(EOS, -0.5, 1, [EOS], [-0.5])]
PROMPT = [Logprobs(CAT, -math.inf, 9, [DOG], [-0.25]), Logprobs(DOG, -3.0, 1, [DOG], [-3.0])]


@pytest.fixture
def post(frontend, background):
    return lambda route, **body: background(frontend.http.post, route, json=body)


def test_vllms_route_spells_each_token_both_ways_and_fills_the_context(frontend, post):
    params = {"logprobs": 1, "stop_token_ids": [DOG], "output_kind": 2, "top_k": -1}
    body = {"model": "scripted", "cache_salt": "v3", "priority": 7, "features": None}
    reply = post(VLLM, token_ids=[DOG], sampling_params=params, request_id="mine", **body)
    request = frontend.answer([CAT, EOS], "stop", logprobs=REPLY)
    assert (request.prompt, request.cache_salt, request.priority) == ([DOG], "v3", 7)
    assert request.sampling.max_tokens == MAX_MODEL_LEN - 1
    assert request.sampling.stop_token_ids == (EOS, DOG)
    body = reply.result().json()
    [choice] = body["choices"]
    assert (body["request_id"], body["usage"]["total_tokens"]) == ("mine", 3)
    assert (choice["token_ids"], choice["finish_reason"]) == ([CAT, EOS], "stop")
    cat = {"token": f"token_id:{CAT}", "token_id": CAT, "logprob": -2.0, "rank": 2}
    dog = {"token": f"token_id:{DOG}", "token_id": DOG, "logprob": -1.0, "rank": 1}
    first, last = choice["logprobs"]["content"]
    assert first == cat | {"top_logprobs": [cat, dog]}
    assert [each["token_id"] for each in last["top_logprobs"]] == [EOS]


def test_vllms_route_puts_the_prompts_own_token_first_when_it_scores(frontend, post):
    params = {"max_tokens": 1, "prompt_logprobs": 1}
    reply = post(VLLM, token_ids=[DOG, CAT, DOG], sampling_params=params)
    frontend.answer([CAT], prompt_logprobs=PROMPT)
    first, second, third = strict_json(reply.result().text)["prompt_logprobs"]
    assert (first, list(second), list(third)) == (None, [str(CAT), str(DOG)], [str(DOG)])
    assert (second[str(CAT)]["logprob"], third[str(DOG)]["logprob"]) == (-9999.0, -3.0)


def test_vllms_route_streams(frontend, post):
    options = {"stream_options": {"include_usage": True}, "return_token_ids": True}
    reply = post(VLLM, token_ids=[DOG], stream=True, **options)
    frontend.replay([CAT, DOG, EOS])
    *chunks, last = events(reply.result().text)
    assert [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]] == [CAT, DOG, EOS]
    assert (chunks[0]["prompt_token_ids"], last["usage"]["completion_tokens"]) == ([DOG], 3)


def test_a_seed_of_minus_one_gives_vllms_route_different_rollouts(frontend, post):
    seeds = set()
    for _ in range(2):
        reply = post(VLLM, token_ids=[DOG], sampling_params={"seed": -1})
        seeds.add(frontend.answer([CAT]).sampling.seed)
        assert reply.result().is_success
    assert len(seeds) == 2


def test_a_null_length_fills_the_context_on_sglangs_route(frontend, post):
    reply = post(SGLANG, input_ids=[DOG], sampling_params={"max_new_tokens": None}, priority=3)
    assert frontend.answer([CAT]).sampling.max_tokens == MAX_MODEL_LEN - 1
    assert reply.result().is_success


def test_sglangs_route_answers_slime(frontend, post):
    params = {
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": -1,
        "max_new_tokens": 9,
        "stop": None,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "sampling_seed": 5,
        "spaces_between_special_tokens": False,
    }
    reply = post(SGLANG, input_ids=[DOG], sampling_params=params, return_logprob=True, rid="a")
    sampling = frontend.answer([CAT, EOS], "stop", logprobs=REPLY).sampling
    assert (sampling.max_tokens, sampling.seed, sampling.logprobs) == (9, 5, 0)
    body = reply.result().json()
    assert (body["text"], body["output_ids"]) == (" cat<|im_end|>", [CAT, EOS])
    assert body["meta_info"] == {
        "id": "a",
        "finish_reason": {"type": "stop", "matched": EOS},
        "prompt_tokens": 1,
        "completion_tokens": 2,
        "cached_tokens": 0,
        "input_token_logprobs": [],
        "output_token_logprobs": [[-2.0, CAT, None], [-0.5, EOS, None]],
    }


@pytest.mark.parametrize("start", [0, 2])
def test_sglangs_route_scores_a_prompt_from_a_position(frontend, post, start):
    options = {"logprob_start_len": start, "top_logprobs_num": 1, "return_text_in_logprobs": True}
    params = {"max_new_tokens": 0}
    ids = [DOG, CAT, DOG]
    reply = post(SGLANG, input_ids=ids, sampling_params=params, return_logprob=True, **options)
    frontend.answer([], prompt_logprobs=PROMPT)
    meta_info = strict_json(reply.result().text)["meta_info"]
    scores = [[None, DOG, " dog"], [-9999.0, CAT, " cat"], [-3.0, DOG, " dog"]]
    assert meta_info["input_token_logprobs"] == scores[start:]
    tops = [None, [[-0.25, DOG, " dog"]], [[-3.0, DOG, " dog"]]]
    assert meta_info["input_top_logprobs"] == tops[start:]


def test_sglangs_route_returns_a_list_for_a_batch(frontend, post):
    reply = post(SGLANG, text=["The river", "runs"], sampling_params={"stop": " dog"})
    first, second = frontend.expect(Submit), frontend.expect(Submit)
    assert first.sampling.max_tokens == 128
    frontend.emit(Output(second.id, 0, [CAT, DOG]), Output(first.id, 0, [CAT], "length"))
    frontend.expect(Abort)
    endings = [each["meta_info"]["finish_reason"] for each in reply.result().json()]
    assert endings == [{"type": "length", "length": 1}, {"type": "stop", "matched": " dog"}]


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        (VLLM, {"token_ids": None}, "token_ids"),
        (VLLM, {"token_ids": [10**6]}, "token_ids"),
        (VLLM, {"features": {"mm_hashes": {}}}, "features"),
        (VLLM, {"temperature": 0}, "temperature"),
        (VLLM, {"sampling_params": [1]}, "sampling_params"),
        (VLLM, {"sampling_params": {"top_p": 2}}, "top_p"),
        (VLLM, {"sampling_params": {"extra_args": {"a": 1}}}, "extra_args"),
        (SGLANG, {"text": "both"}, "input_ids"),
        (SGLANG, {"input_ids": [1, [2]]}, "input_ids"),
        (SGLANG, {"input_ids": []}, "prompt"),
        (SGLANG, {"input_ids": None, "text": ""}, "text"),
        (SGLANG, {"image_data": ["a"]}, "image_data"),
        (SGLANG, {"stream": True}, "stream"),
        (SGLANG, {"return_routed_experts": True}, "return_routed_experts"),
        (SGLANG, {"lora_path": "other"}, "other"),
        (SGLANG, {"sampling_params": {"max_tokens": 4}}, "max_tokens"),
        (SGLANG, {"sampling_params": {"max_new_tokens": -4}}, "max_new_tokens"),
        (SGLANG, {"sampling_params": {"custom_params": {"a": True}}}, "custom_params"),
        (SGLANG, {"sampling_params": {"regex": "a", "ebnf": "b"}}, "regex, ebnf"),
        (SGLANG, {"sampling_params": {"temperature": 0.7}, "return_logprob": True}, "processed"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(frontend, route, body, named):
    prompt = {"token_ids" if route == VLLM else "input_ids": [CAT]}
    reply = frontend.http.post(route, json=prompt | body)
    assert reply.is_client_error
    assert named in reply.json()["error"]["message"]


def test_processed_logprobs_are_sglangs_only_without_a_filter():
    _check_logprobs(Sampling(max_tokens=1, temperature=0.7), "processed_logprobs")
    _check_logprobs(Sampling(max_tokens=1, top_p=0.9), "raw_logprobs")
    with pytest.raises(InvalidRequestError, match="top_p"):
        _check_logprobs(Sampling(max_tokens=1, top_p=0.9), "processed_logprobs")


def test_trainers_can_poll_and_inspect_the_server(frontend):
    assert frontend.http.get("/health_generate").status_code == 200
    assert frontend.http.get("/liveness").status_code == 200
    [load] = frontend.get_with_stats("/v1/loads?include=core").json()["loads"]
    assert load["num_running_reqs"] == STATS["running"]
    assert load["num_waiting_reqs"] == STATS["waiting"]
    config = frontend.http.get("/server_info?config_format=json").json()["vllm_config"]
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["model_config"]["logprobs_mode"] == "raw_logprobs"
    assert config["lora_config"] is None
