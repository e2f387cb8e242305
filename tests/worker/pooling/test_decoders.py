"""Decoders that pool agree with transformers, however their prompts are scheduled."""

import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from headrace.errors import StartupError
from headrace.ipc.payloads import Sampling
from headrace.ipc.scheduler_messages import Submit
from headrace.kernels import reference
from headrace.worker.pooling import start
from tests.support.families import FAMILIES
from tests.support.pooling import (
    NO,
    YES,
    PoolingEngine,
    assert_near,
    forward,
    module_files,
    seeded_model,
    texts_of,
    vector_of,
    write_files,
)
from tests.support.quantized import quantized_checkpoint

CLASSIFIER = "AutoModelForSequenceClassification"
[PREFIX] = texts_of(70, seed=1)
TEXTS = texts_of(1, 5, 150, 33) + [PREFIX + rest for rest in texts_of(0, 3, 40, 10, 10)]
POOLS = {
    "lasttoken": lambda states, skip: states[-1],
    "cls": lambda states, skip: states[skip],
    "max": lambda states, skip: states[skip:].amax(0),
    "mean": lambda states, skip: states[skip:].mean(0),
    "mean_sqrt_len_tokens": lambda states, skip: states[skip:].sum(0) / (len(states) - skip) ** 0.5,
    "weightedmean": lambda states, skip: (
        (weights := torch.arange(skip, len(states)) + 1.0) @ states[skip:] / weights.sum()
    ),
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A bare decoder, whose tensors' names lack "model.", as Qwen3-Embedding's do."""
    folder = tmp_path_factory.mktemp("qwen")
    return folder, seeded_model(folder, "qwen3")


@pytest.mark.parametrize("mode", POOLS)
def test_chunks_prefixes_preemption_and_aborts_change_no_vector(qwen, mode):
    folder, model = qwen
    write_files(folder, module_files(Pooling={"pooling_mode": mode}))
    engine = PoolingEngine(folder, kv_cache_tokens=192, max_model_len=160)
    rng, expected = random.Random(0), {}
    for index in range(60):
        text = rng.choice(TEXTS)
        skip = rng.choice([0, 0, min(67, len(text) - 1)])
        # A later request with a better priority interrupts a prefill.
        request_id = engine.submit(text, priority=-index * (index % 2), skip=skip)
        expected[request_id] = POOLS[mode](forward(model, text), skip)
        if rng.random() < 0.7:
            engine.advance()
        if index % 10 == 9:
            engine.scheduler.abort(b"", [request_id])
            del expected[request_id]
    outputs = engine.finish()
    # Emptying the cache preempts a text of which two chunks have been pooled.
    [text] = texts_of(150, seed=2)
    expected[engine.submit(text)] = POOLS[mode](forward(model, text), 0)
    engine.advance()
    while engine.advance(planning=False):
        pass
    engine.scheduler.planner.reset_cache(recompute=True)
    outputs |= engine.finish()
    assert_near([vector_of(outputs[each]) for each in expected], list(expected.values()))
    stats = engine.scheduler.stats()
    assert stats.preemptions and (stats.running, stats.kv_blocks_used) == (0, 0)
    assert bool(stats.cached_tokens) == (mode == "lasttoken")


OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


@pytest.mark.parametrize("tied", [True, False])
def test_a_reranker_reads_a_shared_query_once(tmp_path, tied, caplog):
    model = seeded_model(tmp_path, "qwen3", "AutoModelForCausalLM", tie_word_embeddings=tied)
    if tied:
        scores = {"true_token_id": YES, "false_token_id": NO}
        write_files(tmp_path, module_files(LogitScore=scores))
    engine = PoolingEngine(tmp_path, hf_overrides={} if tied else OVERRIDES)
    pairs = [PREFIX[:64] + document for document in texts_of(*range(1, 21))]
    with torch.no_grad():
        logits = [model(torch.tensor([pair])).logits[0, -1] for pair in pairs]
    assert_near(engine.pool(pairs), [(each[[YES]] - each[[NO]]).sigmoid() for each in logits])
    assert sum(sum(step.query_lens) for step in engine.steps) == 64 + sum(range(1, 21))
    assert "changes nothing" not in caplog.text


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe", "qwen3_next", "deepseek_v3"])
def test_a_reward_model_reads_its_last_token_that_is_not_padding(tmp_path, family):
    model_type, settings = FAMILIES.get(family, (family, {}))
    model = seeded_model(tmp_path, model_type, CLASSIFIER, num_labels=1, pad_token_id=2, **settings)
    engine, texts = PoolingEngine(tmp_path), [*TEXTS, [9, 2, 8, 2, 2], [2, 2]]
    expected = [forward(model, text) for text in texts]
    for _ in range(2):
        assert_near(engine.pool(texts, use_activation=False), expected, 3e-4)
    assert engine.scheduler.stats().cached_tokens


def test_the_scale_of_the_logits_stays_out_of_embeddings(tmp_path):
    model = seeded_model(tmp_path, "granite", "AutoModelForCausalLM", **FAMILIES["granite"][1])
    engine = PoolingEngine(tmp_path, runner="pooling", pooler_config={"normalize": False})
    assert_near(engine.pool(TEXTS), [forward(model.model, text)[-1] for text in TEXTS])


def test_a_quantized_classifier_is_calibrated(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_labels": 8}
    seeded_model(tmp_path / "source", "llama", CLASSIFIER, initializer_range=0.1, **sizes)
    quantized, plain = quantized_checkpoint(tmp_path / "source", tmp_path, "w4a16")
    model = AutoModelForSequenceClassification.from_pretrained(plain)
    calibration = {"logit_mean": 1.0, "logit_sigma": 2.0, "use_activation": False}
    results = PoolingEngine(quantized, pooler_config=calibration).pool(TEXTS)
    assert_near(results, [(forward(model, text) - 1) / 2 for text in TEXTS], 1e-3)


def test_a_bias_that_the_head_would_not_apply_is_refused(tmp_path):
    model = seeded_model(tmp_path, "llama", CLASSIFIER)
    model.score.bias = torch.nn.Parameter(torch.ones(2))
    model.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"unexpected tensors: score\.bias"):
        PoolingEngine(tmp_path)
    assert len(PoolingEngine(tmp_path, convert="embed").pool([[9]])[0]) == 64


def test_the_cache_is_only_as_large_as_the_texts_need(qwen):
    assert PoolingEngine(qwen[0]).scheduler.cache.tokens == 512  # The context.
    assert PoolingEngine(qwen[0], max_model_len=20).scheduler.cache.tokens == 3 * 64


def test_a_request_to_generate_fails_without_reaching_the_worker(qwen):
    engine = PoolingEngine(qwen[0])
    engine.scheduler.add(b"", Submit(0, [9, 9], Sampling(max_tokens=4)))
    assert engine.finish()[0].error == "the model only pools" and not engine.steps


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_a_large_step_is_trimmed_only_if_last_tokens_are_pooled(qwen, monkeypatch, mode):
    folder, model = qwen
    write_files(folder, module_files(Pooling={"pooling_mode": mode}))
    monkeypatch.setattr(start, "ops_for", lambda *_: reference)  # The CPU's kernels never trim.
    results = PoolingEngine(folder, device="cpu").pool(TEXTS)
    assert_near(results, [POOLS[mode](forward(model, text), 0) for text in TEXTS])
