"""A language model that also pools gives transformers' tokens and vectors, in the same steps."""

import asyncio

import pytest
from safetensors.torch import save_file

from headrace.checkpoint.model_files import resolve_model
from headrace.config.flags import parse_flags
from headrace.errors import InvalidRequestError
from headrace.frontend.pooling.inputs import Inputs
from headrace.ipc.payloads import Pooling, Sampling
from headrace.ipc.scheduler_messages import Submit
from headrace.pooling import PoolingParams
from tests.support.engine import Engine
from tests.support.families import FAMILIES
from tests.support.pooling import (
    NO,
    YES,
    assert_near,
    forward,
    module_files,
    save_dense,
    seeded_model,
    texts_of,
    vector_of,
    write_files,
)
from tests.support.updates import load_folder, nudged_copy

[PREFIX] = texts_of(40, seed=1)
TEXTS = texts_of(1, 150, 33) + [PREFIX + rest for rest in texts_of(0, 3, 40)]
CAUSAL = "AutoModelForCausalLM"


def serve(folder, **flags):
    return Engine(folder, resolve_model(parse_flags({"model": folder})), **flags)


def generate_and_pool(engine, count=12):
    """Returns each text's greedy tokens and its vector. Pooling begins among the decodes."""
    for index, text in enumerate(TEXTS):
        sampling = Sampling(max_tokens=count, temperature=0)
        engine.scheduler.add(b"", Submit(index, text, sampling))
    for index, text in enumerate(TEXTS):
        engine._advance()
        engine.scheduler.add(
            b"", Submit(100 + index, text, Sampling(max_tokens=0), pooling=Pooling())
        )
    while engine._advance():
        pass
    outputs = engine.scheduler.take_outputs()[b""]
    tokens = [
        [token for output in outputs if output.id == index for token in output.token_ids]
        for index in range(len(TEXTS))
    ]
    pooled = sorted((each for each in outputs if each.id >= 100), key=lambda each: each.id)
    return tokens, list(map(vector_of, pooled))


def assert_greedy(model, tokens):
    for text, reply in zip(TEXTS, tokens, strict=True):
        assert reply == forward(model, text + reply)[len(text) - 1 : -1].argmax(1).tolist() != []


def scores_of(model):
    logits = [forward(model, text)[-1] for text in TEXTS]
    return [(each[[YES]] - each[[NO]]).sigmoid() for each in logits]


def test_a_reranker_scores_among_drafts_and_follows_a_weight_update(tmp_path):
    folder = tmp_path / "Qwen3-Reranker-0.6B"
    model = seeded_model(folder, "qwen3", CAUSAL, tie_word_embeddings=True)
    assert serve(folder)._processor.tasks == ("generate", "score", "classify")
    drafts = {"speculative": "ngram", "num_speculative_tokens": 2}
    engine = serve(folder, enable_control_routes=True, **drafts)
    tokens, scores = generate_and_pool(engine)
    assert_greedy(model, tokens)
    assert_near(scores, scores_of(model))
    assert engine.stats().cached_tokens and engine.stats().draft_tokens

    load_folder(engine, updated := nudged_copy(folder, tmp_path / "updated"))
    engine.scheduler.planner.reset_cache(recompute=True)
    assert_near(generate_and_pool(engine)[1], scores_of(type(model).from_pretrained(updated)))


def test_a_mean_takes_no_prefix_hit_and_no_scale_of_the_logits(tmp_path):
    model = seeded_model(tmp_path, "granite", CAUSAL, **FAMILIES["granite"][1])
    files = module_files(Pooling={"pooling_mode": "mean"}, Dense={"out_features": 4})
    write_files(tmp_path, files | {"sentence_bert_config.json": {"max_seq_length": 200}})
    dense = save_dense(tmp_path / "2_Dense", 64, 4)
    engine = serve(tmp_path, kv_cache_tokens=320, max_model_len=256)
    tokens, vectors = generate_and_pool(engine)
    assert_greedy(model, tokens)
    assert_near(vectors, [dense(forward(model.model, text).mean(0)).tanh() for text in TEXTS])
    too_long = Inputs("input", texts_of(201))
    with pytest.raises(InvalidRequestError, match="context length is 200"):
        asyncio.run(engine._processor.pooling.prepare("embed", PoolingParams(), too_long))


def test_a_template_for_chats_does_not_stop_a_reranker(tmp_path):
    seeded_model(folder := tmp_path / "qwen3-reranker", "qwen3", CAUSAL)
    model = resolve_model(parse_flags({"model": folder}))
    engine = Engine(folder, model, chat_template="{{ messages[0].content }}")
    assert "score" in engine._processor.tasks


def test_a_bare_decoder_that_calls_itself_a_language_model_only_pools(tmp_path):
    model = seeded_model(tmp_path, "qwen3", CAUSAL)
    save_file(model.model.state_dict(), tmp_path / "model.safetensors")
    write_files(tmp_path, module_files(Pooling={"pooling_mode": "lasttoken"}))
    resolved = resolve_model(parse_flags({"model": tmp_path}))
    assert (resolved.pooling.task, resolved.also_pools) == ("embed", None)
