"""Pooling models at their real layer sizes agree with transformers, in graphs of every size."""

import random

import pytest

from tests.support.pooling import PoolingEngine, assert_near, forward, seeded_model, texts_of

LARGE = {"hidden_size": 1024, "num_attention_heads": 16, "max_position_embeddings": 512}
MODELS = {
    "bert": {"intermediate_size": 4096},
    "modernbert": {"intermediate_size": 2624, "local_attention": 128},
    "qwen3": {"intermediate_size": 3072, "num_key_value_heads": 8, "head_dim": 128},
}
DEFAULT_LIMITS = {"max_num_seqs": 256, "max_num_batched_tokens": None}


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ({"dtype": "float32"}, 1e-4),
        ({"dtype": "auto"}, 0.03),
        ({"dtype": "auto", "deterministic": True}, 0.03),
        ({"dtype": "auto", "pooler_config": {"pooling_type": "MEAN"}}, 0.03),
    ],
)
@pytest.mark.parametrize("model_type", MODELS)
def test_real_layer_sizes(tmp_path, model_type, flags, tolerance):
    model = seeded_model(tmp_path, model_type, initializer_range=0.03, **LARGE | MODELS[model_type])
    engine, rng = PoolingEngine(tmp_path, **DEFAULT_LIMITS | flags), random.Random(0)
    texts = texts_of(1, 20, 100, 512, *(rng.randint(20, 500) for _ in range(150)))
    is_mean = engine.model.pooling.mode == "mean"
    model.cuda()
    states = [forward(model, text) for text in texts]
    expected = [each.mean(0) if is_mean else each[-1] for each in states]
    mixed = engine.pool(texts, use_activation=False)
    alone = [engine.pool([text], use_activation=False)[0] for text in texts[:8]]
    assert_near(mixed + alone, expected + expected[:8], tolerance)
    if flags.get("deterministic"):
        assert [each.tobytes() for each in alone] == [each.tobytes() for each in mixed[:8]]
