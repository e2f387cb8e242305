"""`LLM` does what a script for vLLM expects of it, against one real server."""

import asyncio
import copy
import gc
import io
import pickle
import runpy
import sys
import weakref
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from tqdm import tqdm

from headrace import (
    LLM,
    InvalidRequestError,
    LoRARequest,
    PoolingParams,
    SamplingParams,
    StartupError,
    StructuredOutputsParams,
    TokensPrompt,
)
from headrace.offline import batches, pooling
from headrace.offline.arguments import read_arguments
from tests.support.adapters import adapted_oracle, make_adapter, perturbed
from tests.support.checkpoints import copy_model, short_vocab_checkpoint
from tests.support.oracle import load_oracle
from tests.support.paths import ROOT
from tests.support.pooling import forward, seeded_model
from tests.support.templates import THINK

MAX_LEN = 512
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model whose generation config samples greedily."""
    folder = short_vocab_checkpoint(tmp_path_factory.mktemp("plain"), max_position_embeddings=512)
    return copy_model(folder, tmp_path_factory.mktemp("base"), generation_config={"top_k": 1})


@pytest.fixture(scope="module")
def llm(base):
    """Starts under an event loop, as in a notebook. Dropping the object must end its processes."""

    async def start():
        arguments = {"enforce_eager": True, "enable_lora": True, "enable_sleep_mode": True}
        sizes = {"max_model_len": MAX_LEN, "kv_cache_tokens": 8192, "quantization": None}
        return LLM(model=str(base), dtype=torch.float32, chat_template=THINK, **arguments, **sizes)

    others = set(psutil.Process().children(recursive=True))
    held = [asyncio.run(start())]
    own = set(psutil.Process().children(recursive=True)) - others
    yield weakref.proxy(held[0])
    held.clear()
    gc.collect()  # A test's traceback may hold the object in a cycle.
    assert len(own) >= 4
    assert [each for each in own if each.is_running()] == []


def assert_written_by(oracle, result):
    """Checks every reported logprob of the first reply against transformers."""
    [reply, *_] = result.outputs
    with torch.no_grad():
        logits = oracle(torch.tensor([result.prompt_token_ids + reply.token_ids])).logits[0]
    rows = logits[len(result.prompt_token_ids) - 1 : -1].log_softmax(-1)
    for token, candidates, row in zip(reply.token_ids, reply.logprobs, rows, strict=True):
        assert next(iter(candidates)) == token
        got = [each.logprob for each in candidates.values()]
        assert got == pytest.approx(row[list(candidates)].tolist(), abs=1e-4)


def test_results_have_vllms_attributes_in_the_order_of_the_prompts(llm, base):
    prompts = ["The river", TokensPrompt(prompt_token_ids=[5, 6]), {"prompt": "a"}, [7]]
    params = SamplingParams(n=2, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    results = pickle.loads(pickle.dumps(llm.generate(prompts, params)))
    assert [each.prompt for each in results] == ["The river", None, "a", None]
    assert [each.prompt_token_ids for each in results[1::2]] == [[5, 6], [7]]
    assert len({each.request_id for each in results}) == 4
    for result in results:
        assert_written_by(load_oracle(base), result)
        assert [(each.index, each.finish_reason) for each in result.outputs] == [
            (0, "length"),
            (1, "length"),
        ]
    reply = results[0].outputs[0]
    sampled = [each[token] for token, each in zip(reply.token_ids, reply.logprobs, strict=True)]
    assert reply.cumulative_logprob == pytest.approx(sum(each.logprob for each in sampled))
    first, *scored = results[0].prompt_logprobs
    assert (first, [list(each) for each in scored]) == (
        None,
        [[token] for token in results[0].prompt_token_ids[1:]],
    )
    assert "The river".endswith("".join(each.decoded_token for s in scored for each in s.values()))
    assert llm.generate([]) == []


def test_max_tokens_is_16_unless_it_is_given_even_as_none(llm):
    default, unlimited = SamplingParams(ignore_eos=True), SamplingParams(max_tokens=None)
    unlimited.ignore_eos = True
    assert default.max_tokens is None
    assert (default == unlimited, default != unlimited, default == GREEDY) == (True, False, False)
    assert repr(default) == repr(unlimited)
    params = [default, copy.copy(default), pickle.loads(pickle.dumps(default)), unlimited.clone()]
    results = llm.generate([[5] * (MAX_LEN - 20)] * 4, params)
    assert [len(each.outputs[0].token_ids) for each in results] == [16, 16, 16, 20]


def test_the_models_defaults_apply_only_to_a_call_without_parameters(llm):
    defaults = llm.get_default_sampling_params()
    assert (defaults.top_k, defaults.temperature, defaults.max_tokens) == (1, 1, 16)
    for params, distinct in (None, 1), (SamplingParams(), 3):
        results = llm.generate(["The river"] * 3, params)
        assert len({tuple(each.outputs[0].token_ids) for each in results}) == distinct


def test_a_chat_keeps_its_markup_and_shows_its_prompt(llm):
    text, thinking = "a</think>b", {"enable_thinking": True}
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=[text]))
    [result] = llm.chat(HELLO, params, chat_template_kwargs=thinking)
    assert result.outputs[0].text == text
    assert result.prompt == llm.get_tokenizer().apply_chat_template(
        HELLO, add_generation_prompt=True, tokenize=False, **thinking
    )
    params = SamplingParams(thinking_token_budget=2, ignore_eos=True)
    [result] = llm.chat(HELLO, params, chat_template_kwargs=thinking)
    assert "</think>" in result.outputs[0].text
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    results = llm.chat(np.array([HELLO, HELLO]), SamplingParams(ignore_eos=True), tools=tools)
    assert [len(each.outputs[0].token_ids) for each in results] == [16, 16]
    assert "look_up" in results[1].prompt


def test_a_batch_beyond_one_calls_limits_gives_the_same_results(llm, monkeypatch):
    prompts = [[token] for token in range(5, 30)]
    params = [SamplingParams(n=1 + index % 3, seed=index, max_tokens=3) for index in range(25)]
    whole = llm.generate(prompts, params, use_tqdm=False)
    monkeypatch.setattr(batches, "MAX_CHOICES", 7)
    bar = io.StringIO()
    cut = llm.generate(prompts, params, use_tqdm=partial(tqdm, file=bar))
    assert [each.outputs for each in cut] == [each.outputs for each in whole]
    assert "25/25" in bar.getvalue()
    prompts[17] = [10**6]
    with pytest.raises(InvalidRequestError, match="index 17"):
        llm.generate(prompts, params)


def test_each_prompt_gets_its_own_adapter(llm, base, tmp_path):
    folders = [make_adapter(base, tmp_path / str(seed), seed, r=4) for seed in (0, 1)]
    requests = [LoRARequest("same", id, str(folder)) for id, folder in enumerate(folders, 1)]
    results = llm.generate(["The river"] * 3, GREEDY, lora_request=[*requests, None])
    for result, folder in zip(results, [*folders, None], strict=True):
        assert_written_by(adapted_oracle(base, folder), result)
    make_adapter(base, folders[0], 2, r=4)
    again = LoRARequest("same", 1, str(folders[0]), load_inplace=True)
    [result] = llm.generate("The river", GREEDY, lora_request=again)
    assert_written_by(adapted_oracle(base, folders[0]), result)


def test_a_trainer_sleeps_reloads_and_wakes(llm, base, tmp_path):
    prompt = list(range(5, 45))
    llm.generate(prompt, GREEDY)
    assert llm.generate(prompt, GREEDY)[0].num_cached_tokens == 32
    assert llm.reset_prefix_cache() is True
    assert llm.generate(prompt, GREEDY)[0].num_cached_tokens == 0
    for folder in perturbed(base, tmp_path / "trained", 0.5), base:
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        llm.wake_up(tags=["kv_cache"])
        assert_written_by(load_oracle(folder), llm.generate(prompt, GREEDY)[0])


def test_the_training_example_scores_replies_as_the_server_does(llm, base, monkeypatch):
    before = llm.generate("a", GREEDY)[0].outputs[0].weight_versions[0].version
    monkeypatch.setattr("headrace.LLM", lambda *_, **__: llm)
    monkeypatch.setattr(sys, "argv", ["", "1", str(base)])
    example = runpy.run_path(str(ROOT / "examples" / "policy_gradient.py"))
    params = [SamplingParams(max_tokens=length, logprobs=0) for length in (2, 5)]
    short, long = (each.outputs[0] for each in llm.generate([[5, 6, 7]] * 2, params))
    assert int(long.weight_versions[0].version) == int(before) + 1
    scores = example["logprob"]([5, 6, 7], [short.token_ids, long.token_ids]).tolist()
    assert scores == pytest.approx([short.cumulative_logprob, long.cumulative_logprob], abs=1e-3)
    llm.collective_rpc("reload_weights")


def test_a_cross_encoder_scores_and_classifies(tmp_path, monkeypatch):
    model = seeded_model(tmp_path, "bert", "AutoModelForSequenceClassification", num_labels=1)
    monkeypatch.setattr(pooling, "CALL_INPUTS", 2)
    logits = PoolingParams(use_activation=False)
    with LLM(tmp_path, dtype="float32", runner="pooling") as reranker:
        documents = ["w8", "w9 w10", "w11 w12 w13"]
        for result in reranker.score("w20", documents, pooling_params=logits):
            expected = forward(model, result.prompt_token_ids)
            assert result.outputs.score == pytest.approx(expected.item(), abs=1e-4)
        results = reranker.classify(documents, pooling_params=[logits, logits, PoolingParams()])
        first, _, last = (forward(model, each.prompt_token_ids) for each in results)
        assert results[0].outputs.probs == pytest.approx([first.item()], abs=1e-4)
        assert results[2].outputs.probs == pytest.approx([last.sigmoid().item()], abs=1e-4)
        with pytest.raises(InvalidRequestError, match="queries has 2 entries"):
            reranker.score(["w1", "w2"], documents)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (
            lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}),
            "multi_modal",
        ),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "sampling_params"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "sampling_params"),
        (lambda llm: llm.generate("a", tokenization_kwargs={"padding": True}), "padding"),
        (lambda llm: llm.generate(None), "prompt"),
        (lambda llm: llm.chat(HELLO, chat_template="{{ 1 }}"), "chat_template"),
        (lambda llm: llm.collective_rpc("load_model"), "load_model"),
        (lambda llm: llm.embed("a"), "does not embed"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(llm, call, named):
    with pytest.raises(InvalidRequestError, match=named):
        call(llm)


def test_the_constructors_arguments_are_judged_as_vllms_flags(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    arguments = {"model": "m", "tokenizer_mode": "auto", "hf_token": True, "cpu_offload_gb": 0}
    config = read_arguments(arguments | {"speculative_config": {"method": "ngram"}})
    assert (config.deterministic, config.seed, config.speculative) == (True, 0, "ngram")
    assert config.api_keys and config.api_keys != read_arguments(arguments).api_keys
    with pytest.raises(StartupError, match="pipeline-parallel-size"):
        LLM("m", pipeline_parallel_size=2)
