"""Encoders agree with transformers, whatever else is in their step."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.errors import StartupError
from headrace.worker.pooling import start
from headrace.worker.step.graphs import BucketedGraphs
from tests.support.pooling import (
    PoolingEngine,
    assert_near,
    forward,
    module_files,
    save_dense,
    seeded_model,
    texts_of,
    vector_of,
    write_files,
)
from tests.support.twins import ON_GPU, cuda

CLASSIFIER = "AutoModelForSequenceClassification"
# Some are longer than a step, than a window and than the kernels' tiles.
TEXTS = texts_of(1, 5, 33, 150, 2, 64, 97, 17, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, seeded_model(folder, "bert")


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "modernbert"])
def test_a_masked_language_model_gives_its_normalized_mean(tmp_path, model_type):
    model = seeded_model(tmp_path, model_type, "AutoModelForMaskedLM").base_model
    texts = [*TEXTS, [1, 9, 1, 1, 8, 7], [9, 9, 1]]  # RoBERTa does not count its pad token, 1.
    engine = PoolingEngine(tmp_path)
    means = [forward(model, text).mean(0) for text in texts]
    assert_near(engine.pool(texts), [mean / mean.norm() for mean in means])
    assert all(0 not in step.query_lens and not step.new_blocks for step in engine.steps)
    assert max(len(step.rows) for step in engine.steps) == 8
    assert all(sum(step.query_lens) <= 64 or len(step.rows) == 1 for step in engine.steps)
    stats = engine.scheduler.stats()
    assert (stats.kv_blocks_total, stats.running, stats.cached_tokens) == (0, 0, 0)


BIASED = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"num_labels": 3}),
        ("xlm-roberta", {"num_labels": 1, "type_vocab_size": 1}),
        ("modernbert", {"num_labels": 2, "problem_type": "multi_label_classification"}),
        ("modernbert", {"num_labels": 3, "classifier_pooling": "mean"} | BIASED),
    ],
)
def test_a_classifier_scores_pairs(tmp_path, model_type, settings):
    model = seeded_model(tmp_path, model_type, CLASSIFIER, **settings)
    engine, texts = PoolingEngine(tmp_path), TEXTS[1:7]
    second_text = 2 if model_type == "bert" else None
    logits = [forward(model, text, second_text) for text in texts]
    assert_near(engine.pool(texts, second_text=2, use_activation=False), logits)
    activated = [each.softmax(0) if len(each) == 3 else each.sigmoid() for each in logits]
    assert_near(engine.pool(texts, second_text=2), activated)


def test_each_request_of_a_step_has_its_own_options(tmp_path):
    model = seeded_model(tmp_path, "bert")
    dense = {"in_features": 72, "out_features": 20}
    write_files(tmp_path, module_files(Pooling={"pooling_mode_max_tokens": True}, Dense=dense))
    linear = save_dense(tmp_path / "2_Dense", **dense)
    engine, text = PoolingEngine(tmp_path), TEXTS[1]
    options = [{}, {"dimensions": 8, "use_activation": True}, {"skip": 2}, {"skip": 99}]
    ids = [engine.submit(text, **each) for each in options]
    outputs = engine.finish()
    whole, skipped, last = (linear(forward(model, text)[n:].amax(0)).tanh() for n in (0, 2, 4))
    expected = [whole, whole[:8] / whole[:8].norm(), skipped, last]
    assert_near([vector_of(outputs[each]) for each in ids], expected)
    assert len(engine.steps) == 1


def test_a_text_that_gives_nan_fails_alone(tmp_path):
    model = seeded_model(tmp_path, "bert")
    model.embeddings.word_embeddings.weight.data[3] = torch.nan
    model.save_pretrained(tmp_path)
    engine = PoolingEngine(tmp_path, pooler_config={"use_activation": False})
    before, bad, after = (engine.submit(text) for text in (TEXTS[1], [9, 3, 9], TEXTS[2]))
    outputs = engine.finish()
    assert "NaN" in outputs[bad].error and outputs[bad].pooled is None
    expected = [forward(model, text).mean(0) for text in TEXTS[1:3]]
    assert_near([vector_of(outputs[before]), vector_of(outputs[after])], expected)


def test_deterministic_results_do_not_depend_on_the_batch(tmp_path):
    seeded_model(tmp_path, "bert", CLASSIFIER)
    engine = PoolingEngine(tmp_path, deterministic=True, max_num_batched_tokens=400)
    alone = [engine.pool([text])[0] for text in TEXTS]
    assert np.array_equal(alone, engine.pool(TEXTS))


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [({"dtype": "float16"}, 0.01), ({"dtype": "bfloat16"}, 0.05), ({"quantization": "fp8"}, 0.2)],
)
def test_lower_precision_stays_close(bert, flags, tolerance):
    folder, model = bert
    means = [forward(model, text).mean(0) for text in TEXTS]
    engine = PoolingEngine(folder, **{"dtype": "bfloat16"} | flags)
    assert_near(engine.pool(TEXTS, use_activation=False), means, tolerance)


def test_old_tensor_names_load_but_unknown_ones_do_not(tmp_path):
    model = seeded_model(tmp_path, "bert")
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    tensors["embeddings.position_ids"] = torch.arange(160)[None]
    save_file(tensors, tmp_path / "model.safetensors")
    results = PoolingEngine(tmp_path).pool(TEXTS[1:2], use_activation=False)
    assert_near(results, [forward(model, TEXTS[1]).mean(0)])
    tensors = load_file(tmp_path / "model.safetensors") | {"linear.weight": torch.ones(8, 72)}
    save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"unexpected tensors: linear\.weight"):
        PoolingEngine(tmp_path)


@pytest.mark.skipif(ON_GPU, reason="on a GPU, every other test here runs these kernels")
@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_the_triton_kernels_run_a_step_that_is_padded_to_a_graph(tmp_path, monkeypatch, model_type):
    def run_padded(graphs, size):
        graphs.function(min(each for each in graphs.sizes if each >= size))

    monkeypatch.setattr(start, "ops_for", lambda *_: cuda)
    monkeypatch.setattr(start.warmup, "start_threads", lambda *_, **__: None)
    monkeypatch.setattr(BucketedGraphs, "record_cpu", lambda _: None)
    monkeypatch.setattr(BucketedGraphs, "run", run_padded)
    model = seeded_model(tmp_path, model_type, num_hidden_layers=2)
    texts = texts_of(3, 14, 1)
    results = PoolingEngine(tmp_path).pool(texts, use_activation=False)
    assert_near(results, [forward(model, text).mean(0) for text in texts])
