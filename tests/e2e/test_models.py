"""Model families beyond Llama in a cluster: on two ranks, and through the transformers fallback."""

import os
import signal
from copy import deepcopy

import httpx
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save
from transformers import AutoModelForImageTextToText

from headrace import (
    Client,
    InvalidRequestError,
    PromptEmbeds,
    SamplingParams,
    launch,
)
from tests.support.adapters import STACKS, adapted_oracle, make_adapter, perturbed
from tests.support.checkpoints import (
    SHORT_VOCAB,
    gpt2_folder,
    seeded_checkpoint,
    short_vocab_checkpoint,
    shorten_tokenizer,
)
from tests.support.clusters import served
from tests.support.engine import Engine
from tests.support.families import (
    gpt_oss_in_mxfp4,
    mean_error,
    short_vocab_family,
    with_vision_tower,
)
from tests.support.fp8 import in_fp8
from tests.support.oracle import (
    COUNTING,
    DEVICE,
    PASSAGE,
    assert_completion_agrees,
    load_oracle,
    real_prompts,
    shortfalls,
)

TWO_RANKS = {"tensor_parallel_size": 2, "distributed_backend": "gloo", "max_num_seqs": 8}
TWO_RANKS |= {"max_num_batched_tokens": 48, "kv_cache_tokens": 1024, "dtype": "float32"}


def test_a_hybrid_with_experts_and_a_tower_on_two_ranks(tmp_path):
    folder = with_vision_tower(tmp_path / "model", "qwen3_5_moe", vocab_size=SHORT_VOCAB)
    shorten_tokenizer(folder)
    oracle = AutoModelForImageTextToText.from_pretrained(folder, experts_implementation="eager")
    params, messages = SamplingParams(max_tokens=8, seed=0, logprobs=2), []
    options = LoraConfig(
        init_lora_weights=False, target_modules="all-linear", target_parameters=STACKS
    )
    adapted = get_peft_model(deepcopy(oracle), options).to(DEVICE).eval()
    adapted.save_pretrained(tmp_path / "pet")
    flags = TWO_RANKS | {"lora_modules": {"pet": tmp_path / "pet"}}
    with launch(str(folder), **flags) as cluster, Client(cluster.socket) as client:
        [done] = client.generate([PASSAGE], SamplingParams(max_tokens=8, logprobs=2, adapter="pet"))
        assert_completion_agrees(done, adapted)
        known = 0
        for _ in range(3):
            messages.append({"role": "user", "content": PASSAGE})
            done = client.chat(messages, params)
            assert_completion_agrees(done, oracle.to(DEVICE))
            assert done.cached_tokens > known - 24
            messages.append({"role": "assistant", "content": "Go on."})
            known = done.prompt_tokens
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        body = {"model": str(folder), "messages": [{"role": "user", "content": [image]}]}
        reply = httpx.post(f"{cluster.url}/v1/chat/completions", json=body)
        assert reply.status_code == 400 and "image" in reply.text


def test_a_hybrid_on_two_ranks_with_drafts_and_a_killed_worker(tmp_path):
    folder = short_vocab_family(tmp_path / "model", "qwen3_5")
    few = SamplingParams(max_tokens=300, seed=0, allowed_token_ids=[7, 8], temperature=0.5)
    [expected] = Engine(folder).generate([PASSAGE], few)
    flags = {"speculative": perturbed(folder, tmp_path / "draft"), "num_speculative_tokens": 5}
    with served(folder, **TWO_RANKS | flags) as (client, status):
        workers = [each["pid"] for each in status()["processes"] if each["role"] == "worker"]
        stream, tokens = client.stream(PASSAGE, few), []
        while len(tokens) < 30:
            tokens += next(stream).token_ids
        os.kill(workers[-1], signal.SIGKILL)
        assert tokens + [token for each in stream for token in each.token_ids] == expected.token_ids
        assert status()["worker_restarts"] == 1 and status()["accepted_tokens"] > 30


def test_gemma_on_two_ranks_with_an_adapter_and_drafts(tmp_path):
    more = {"vocab_size_per_layer_input": SHORT_VOCAB, "num_kv_shared_layers": 1}
    folder = short_vocab_family(
        tmp_path / "model", "gemma4_moe", hidden_size_per_layer_input=8, **more
    )
    targets = r".*(self_attn|mlp)\.\w+_proj"
    options = {"r": 4, "target_modules": targets, "target_parameters": STACKS}
    adapter = make_adapter(folder, tmp_path / "pet", strength=0.3, **options)
    flags = {"lora_modules": {"pet": adapter}, "speculative": "ngram", "num_speculative_tokens": 3}
    few = {"max_tokens": 40, "seed": 0, "logprobs": 2, "allowed_token_ids": [7, 8]}
    with served(folder, **TWO_RANKS | flags) as (client, status):
        params = [SamplingParams(adapter=name, **few) for name in (None, "pet")]
        for done, used in zip(client.generate([PASSAGE] * 2, params), (None, adapter), strict=True):
            assert_completion_agrees(done, adapted_oracle(folder, used))
        assert status()["accepted_tokens"] > 0
        with pytest.raises(InvalidRequestError, match="prompt_embeds"):
            client.generate([PromptEmbeds(save({"x": torch.ones(3, 64)}))])


def test_gpt_oss_in_mxfp4_on_two_ranks_with_an_adapter_and_drafts(tmp_path):
    """The ranks get unequal parts of each expert, and only one may add its output's bias."""
    folder, upcast = gpt_oss_in_mxfp4(tmp_path, vocab_size=SHORT_VOCAB)
    shorten_tokenizer(folder)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    options = {"r": 4, "target_modules": targets, "target_parameters": [*STACKS, "router.weight"]}
    adapter = make_adapter(upcast, tmp_path / "pet", **options)
    flags = {"lora_modules": {"pet": adapter}, "speculative": "ngram", "num_speculative_tokens": 3}
    few = {"max_tokens": 40, "seed": 0, "logprobs": 2, "allowed_token_ids": [7, 8]}
    with served(folder, **TWO_RANKS | flags) as (client, status):
        params = [SamplingParams(adapter=name, **few) for name in (None, "pet")]
        for done, used in zip(client.generate([PASSAGE] * 2, params), (None, adapter), strict=True):
            assert_completion_agrees(done, adapted_oracle(upcast, used))
        assert status()["accepted_tokens"] > 0


@pytest.mark.parametrize("block", [None, [128, 128]], ids=["by channel", "by block"])
def test_an_fp8_checkpoint_on_two_ranks(block, tmp_path):
    """Each rank's shard begins at a block of scales, so a GPU keeps the weights in FP8."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    base = short_vocab_checkpoint(tmp_path / "base", "qwen3", initializer_range=0.08, **sizes)
    fp8, upcast = in_fp8(base, tmp_path, block)
    with served(fp8, **TWO_RANKS | {"dtype": "bfloat16"}) as (client, _):
        params = SamplingParams(max_tokens=30, seed=0, logprobs=3, ignore_eos=True)
        completions = client.generate([PASSAGE, *real_prompts(3)], params)
    results = [(done.prompt_token_ids + done.token_ids, done.logprobs) for done in completions]
    oracle, half_precision = load_oracle(upcast), load_oracle(upcast, torch.bfloat16)
    assert mean_error(results, oracle) <= 1.5 * mean_error(results, oracle, half_precision)


# Several of torch's threads would wait for each other, as other tests keep the cores busy.
FALLBACK = {"threads": 1, "speculative": "ngram", "num_speculative_tokens": 3}


def assert_greedy(folder, completions):
    oracle = load_oracle(folder)
    for done in completions:
        assert shortfalls(oracle, done.prompt_token_ids, done.token_ids).max() < 1e-3


def test_gpt2_runs_through_the_transformers_fallback(capfd):
    """The published weights are slow on a CPU, so the longer workload below has random ones."""
    greedy, prompt = SamplingParams(temperature=0, max_tokens=8), COUNTING[:80]
    with served(gpt2_folder(), max_num_batched_tokens=16, **FALLBACK) as (client, status):
        results = client.generate([prompt, *real_prompts(2)], greedy)
        results += client.generate([prompt], greedy)
        assert status()["accepted_tokens"] > 0
    assert "slower path" in capfd.readouterr().err
    assert results[-1].cached_tokens > 0
    assert_greedy(gpt2_folder(), results)


def test_gpt2s_architecture_with_chunks_preemption_hits_and_drafts(tmp_path):
    absent = dict.fromkeys(["intermediate_size", "num_key_value_heads", "head_dim"], ...)
    folder = seeded_checkpoint(tmp_path, "gpt2", **absent)
    engine = Engine(folder, kv_cache_tokens=256, max_num_batched_tokens=48, **FALLBACK)
    greedy = SamplingParams(temperature=0, max_tokens=32)
    results = engine.generate([*real_prompts(24)[::3], PASSAGE], greedy)
    results += engine.generate([PASSAGE], greedy)
    assert results[-1].cached_tokens > 0
    assert engine.stats().preemptions > 0 and engine.stats().draft_tokens > 0
    assert_greedy(folder, results)
