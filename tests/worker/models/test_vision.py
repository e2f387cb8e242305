"""Checks each family's pictures against transformers, and how they go with the other features."""

import pytest

from tests.support.engine import Engine
from tests.support.oracle import assert_logprobs_agree
from tests.support.vision import (
    VISION_FAMILIES,
    Prompts,
    generate,
    load_vision_oracle,
    vision_checkpoint,
    vision_logprobs,
)

# Chunks are smaller than most pictures, and the requests do not all fit in the KV cache.
CRAMPED = {"kv_cache_tokens": 304, "max_num_batched_tokens": 24, "max_num_seqs": 5}


def check(engine, oracle, prompts, **fields):
    """Runs the prompts together, compares all their logprobs, and returns their outputs."""
    outputs = generate(engine, prompts, **fields)
    for prompt, each in zip(prompts, outputs, strict=True):
        reported = (each[0].prompt_logprobs or []) + [output.logprobs[0] for output in each]
        tokens = prompt.tokens + [output.token_ids[0] for output in each]
        expected = vision_logprobs(oracle, tokens[:-1], prompt.spans)
        assert_logprobs_agree(reported, expected[-len(reported) :])
    return outputs


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_logprobs_agree_with_transformers(name, tmp_path):
    folder = vision_checkpoint(tmp_path, name)
    engine, oracle, new = Engine(folder, **CRAMPED), load_vision_oracle(folder), Prompts(name)
    wide, tall, small = new.picture(4, 11), new.picture(9, 5), new.picture(1, 2)
    prompts = [new.join(5, wide, 9), new.join(30), new.join(tall, 1, small, 20, wide)]
    check(engine, oracle, prompts, max_tokens=3, prompt_logprobs=3)

    prompts = [new.join(3, tall, 2), new.join(9), new.join(17, wide, 3), new.join(small, 30)]
    check(engine, oracle, prompts, max_tokens=50)
    assert engine.stats().preemptions > 0

    # A hit may end inside a picture, and the same text may come before another picture.
    first = new.join(opening := new.text(20), wide, 3)
    check(engine, oracle, [first], max_tokens=1)
    other = new.join(opening, new.picture(4, 11), first.tokens[-3:])
    later = new.join(first, 2, tall, 4)
    hits = [
        check(engine, oracle, [each], max_tokens=2)[0][0].cached_tokens for each in (later, other)
    ]
    assert hits[0] >= 48 and hits[1] <= 16
