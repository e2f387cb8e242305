"""Tests that values are counted rightly without being decoded, and that large frames decode."""

import json
import random

import msgspec
import pytest

from headrace.errors import InvalidRequestError
from headrace.frontend.limits.sizes import FRAME, FRAME_PART, JsonCounter, Limits, check_msgpack
from headrace.frontend.rpc.frames import call_number, decode_frame
from headrace.ipc.client_messages import Generate
from headrace.params import Chat, SamplingParams
from headrace.surrogates import replace_half_surrogates

SCALARS = [None, True, 1.5, 7, -7, 200, -100, 300, -300, 70_000, -70_000, 2**40, -(2**40)]


def random_value(rng, depth, leaves):
    def text():
        return "".join(rng.choices('\\\\"",[{aé', k=rng.choice([0, 1, 2, 5, 40, 300])))

    kind, count = rng.randrange(4 if depth else 2), rng.choice([0, 1, 3, 17])
    if kind < 2:
        return text() if kind else rng.choice(leaves)
    members = [random_value(rng, depth - 1, leaves) for _ in range(count)]
    return members if kind == 2 else {text(): member for member in members}


def walk(value):
    """Yields the value, and every key and value inside it."""
    yield value
    if isinstance(value, dict | list):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from walk(member)


@pytest.mark.parametrize("seed", range(20))
def test_json_is_counted_the_same_wherever_it_is_cut(seed):
    rng = random.Random(seed)
    value = [random_value(rng, 2, SCALARS) for _ in range(5)]
    text, counter = json.dumps(value).encode(), JsonCounter()
    while counter.size < len(text):
        counter.add(text[counter.size : counter.size + rng.choice([1, 1, 2, 3, 50])])
    containers = [each for each in walk(value) if isinstance(each, dict | list)]
    assert counter.values == sum(len(each) - 1 for each in containers if each)
    assert counter.objects == len(containers) + sum(isinstance(each, str) for each in walk(value))


@pytest.mark.parametrize("seed", range(20))
def test_msgpack_passes_at_its_exact_counts_and_not_below(seed):
    rng = random.Random(seed)
    blobs = [b"\xdd" * size for size in (1, 2, 3, 4, 8, 16, 300, 70_000)]
    leaves = [*SCALARS, *blobs, *(msgspec.msgpack.Ext(9, blob) for blob in blobs)]
    value = [random_value(rng, 2, leaves) for _ in range(5)]
    data = memoryview(msgspec.msgpack.encode(value))
    values = sum(len(each) for each in walk(value) if isinstance(each, dict | list))
    objects = sum(not isinstance(each, int | float | None) for each in walk(value))
    check_msgpack(data, Limits(len(data), values, objects))
    for limits in Limits(len(data), values - 1, objects), Limits(len(data), values, objects - 1):
        with pytest.raises(InvalidRequestError, match="must not exceed"):
            check_msgpack(data, limits)


def test_a_large_batch_decodes_as_a_small_one_does_and_names_its_faults():
    prompts = ["a" * FRAME_PART.objects, [5, 300], Chat([{"role": "user", "content": "Hi"}])]
    message = Generate(70_000, prompts, [SamplingParams(n=2)], True)
    assert decode_frame(memoryview(msgspec.msgpack.encode(message))) == message
    message.params = [SamplingParams(), SamplingParams(top_p="high")]
    frame = memoryview(msgspec.msgpack.encode(message))
    with pytest.raises(InvalidRequestError, match=r"params\[1\].top_p") as refusal:
        decode_frame(frame)
    assert (refusal.value.param, call_number(frame)) == ("top_p", 70_000)


def test_a_batch_may_hold_far_more_ids_than_one_prompt():
    prompt = msgspec.Raw(msgspec.msgpack.encode([5] * 1000))
    check_msgpack(memoryview(msgspec.msgpack.encode([prompt] * 17_000)), FRAME)
    with pytest.raises(InvalidRequestError, match=f"{FRAME_PART.values} values"):
        check_msgpack(memoryview(msgspec.msgpack.encode([5] * (FRAME_PART.values + 1))), FRAME)


def test_long_json_is_repaired_without_splitting_a_pair():
    text = "".join(random.Random(0).choices(["🦜", "\ud83d ", "\\", "ud83d", " \udc00"], k=20_000))
    repaired = msgspec.json.decode(replace_half_surrogates(json.dumps(text).encode()))
    assert repaired == text.replace("\ud83d", "\ufffd").replace("\udc00", "\ufffd")
