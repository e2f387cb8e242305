"""A message arrives whole when its pictures travel in frames of their own."""

import random

import msgspec
import pytest
import zmq

from headrace.ipc.frames import encode_frames, receive_message, send_frames
from headrace.ipc.payloads import Embeds, Pixels, Sampling, Span
from headrace.ipc.scheduler_messages import Hello, Submit
from headrace.ipc.worker_messages import Step


@pytest.fixture
def deliver(tmp_path, monkeypatch):
    """Returns a function that sends a message over a real socket, and returns what arrives."""
    monkeypatch.chdir(tmp_path)  # An ipc path must be short.
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.bind("ipc://frames")
        b.connect("ipc://frames")
        a.linger, b.linger, b.rcvtimeo = 0, 0, 30_000

        def deliver(message):
            send_frames(a, encode_frames(message))
            received = receive_message(b, msgspec.msgpack.Decoder(type(message)).decode)
            assert not b.rcvmore
            return received

        yield deliver


def test_every_mix_of_spans_arrives_unchanged(deliver):
    rng = random.Random(0)

    def span(start):
        data = memoryview(rng.randbytes(rng.choice([3, 300, 300_000])))
        kinds = [None, Embeds("float32", data), Pixels(1, len(data) // 3, data, (2, 2))]
        return Span(start, 1, rng.randbytes(8), rng.choice(kinds), columns=1)

    for number in range(40):
        spans = [span(start) for start in range(rng.randrange(5))]
        submit = Submit(number, [1, 2], Sampling(max_tokens=1), spans=spans)
        for message in submit, Step([1], [2], 0, [], [], [], pictures=spans), Hello():
            before = msgspec.msgpack.encode(message)
            assert msgspec.msgpack.encode(deliver(message)) == before
            assert msgspec.msgpack.encode(message) == before


def test_a_received_picture_keeps_no_other_in_memory(deliver):
    spans = [Span(n, 1, b"", Pixels(100, 100, memoryview(bytes(30_000)))) for n in range(3)]
    received = deliver(Submit(0, [1, 2, 3], Sampling(max_tokens=1), spans=spans))
    assert [memoryview(span.data.data.obj).nbytes for span in received.spans] == [30_000] * 3
