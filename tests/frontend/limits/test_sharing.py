"""Tests, in process and with small budgets, how requests share memory and threads."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError, OverloadedError
from headrace.frontend.api import whole_reply
from headrace.frontend.limits import body
from headrace.frontend.limits.budget import Budget, Share
from headrace.frontend.limits.intake import Intake
from headrace.frontend.limits.offload import LARGE_BYTES, SMALL_BYTES, offload
from headrace.frontend.text import tokenizer
from tests.frontend.metaspace import write_metaspace_tokenizer

MIB = 1 << 20


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def test_large_bodies_wait_for_room_and_small_ones_pass_them():
    async def main():
        budget = Budget(30, kept=5)
        shares = [Share(budget) for _ in range(5)]
        sizes = zip(shares, [10, 10, 10, 10, 2], strict=True)
        waits = [asyncio.create_task(share.reserve(size)) for share, size in sizes]
        await settle()
        assert [wait.done() for wait in waits] == [True, True, False, False, True]
        waits[2].cancel()
        for share in shares[0], shares[4]:
            share.resize(0)
        await settle()
        assert ([share.size for share in shares], budget.free) == ([0, 10, 0, 10, 0], 10)

    asyncio.run(main())


def reading(budget, declared, *parts):
    """Reads a body that comes in these parts. Without an empty last part, it never ends."""

    async def main():
        messages = asyncio.Queue()
        for part in parts:
            messages.put_nowait({"type": "http.request", "body": part, "more_body": bool(part)})
        with Share(budget) as share:
            return await body.read_body(messages.get, declared, share), share.size

    return asyncio.run(main())


def test_a_body_has_a_deadline_for_getting_room_and_one_for_arriving(monkeypatch):
    monkeypatch.setattr(body, "TRANSFER_SECONDS", 0.01)
    budget = Budget(MIB)
    with pytest.raises(InvalidRequestError, match="did not arrive"):
        reading(budget, 100_000, bytes(99_999))
    with pytest.raises(OverloadedError, match="no room"):
        reading(budget, 2 * MIB, bytes(2 * MIB), b"")
    assert budget.free == MIB


def test_a_body_of_unknown_length_takes_room_as_it_comes():
    budget = Budget(6 * MIB)
    assert reading(budget, 0, *[bytes(MIB)] * 3, b"") == (bytes(3 * MIB), 3 * MIB)
    with pytest.raises(OverloadedError, match="no room"):
        reading(budget, 0, *[bytes(MIB)] * 4)
    assert budget.free == 6 * MIB


def test_a_large_request_holds_up_only_large_ones_and_ends_with_its_client():
    began, release, ran = threading.Event(), threading.Event(), []

    def work(name):
        if name == "first":
            began.set()
            release.wait(60)
        ran.append(name)

    async def main():
        intake = Intake()

        async def prepare(name, size):
            async with intake.preparing(size):
                await offload(work, name)
                ran.append(f"rest of {name}")

        first, second = (asyncio.create_task(prepare(n, LARGE_BYTES + 1)) for n in ("first", "2nd"))
        await asyncio.to_thread(began.wait)
        await prepare("medium", SMALL_BYTES + 1)
        first.cancel()
        second.cancel()
        await settle()
        assert second.done() and not first.done()  # The first keeps its turn while its thread runs.
        release.set()
        await prepare("third", LARGE_BYTES + 1)

    asyncio.run(main())
    assert ran == ["medium", "rest of medium", "first", "third", "rest of third"]


def replying(intake, size, reads=1000):
    """Sends a reply of about this size to a client that takes so many messages. Returns those."""
    sent = []

    async def write(_):
        return "a" * size

    async def send(message):
        if len(sent) == reads:
            await asyncio.Event().wait()
        sent.append(message)

    reply = whole_reply.WholeReply(SimpleNamespace(intake=intake), write)
    asyncio.run(reply({"type": "http", "path": "/route"}, None, send))
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def test_replies_share_a_budget_in_which_only_large_ones_fail():
    intake = SimpleNamespace(replies=Budget(3 * MIB))
    assert replying(intake, 2 * MIB) == (200, b'"%b"' % (b"a" * 2 * MIB))
    status, error = replying(intake, 3 * MIB)
    assert (status, json.loads(error)["error"]["code"]) == (400, "reply_too_large")
    with Share(intake.replies) as other:
        other.resize(3 * MIB)
        assert [replying(intake, size)[0] for size in (2 * MIB, 100)] == [429, 200]
    assert intake.replies.free == 3 * MIB


def test_a_reply_that_is_not_read_is_cut_and_logged(monkeypatch, caplog):
    monkeypatch.setattr(whole_reply, "TRANSFER_SECONDS", 0.05)
    intake = Intake()
    _, received = replying(intake, MIB, reads=2)
    assert f"/route was cut after {len(received)} of {MIB + 2} bytes" in caplog.text
    assert intake.replies.free == intake.replies.size


@pytest.mark.slow
def test_a_long_text_gets_the_same_tokens_from_its_own_process(tmp_path, monkeypatch):
    write_metaspace_tokenizer(tmp_path)
    ours = tokenizer.Tokenizer(tmp_path, 0, ServerConfig())

    async def encode():
        return await ours.encode(" The river  runs</s>Phở 鰻🦜\n" * 20, True)

    expected = asyncio.run(encode())
    monkeypatch.setattr(tokenizer, "LONG_TEXT_BYTES", 100)
    monkeypatch.setattr(ours, "_encoder", None)
    assert asyncio.run(encode()) == expected


def test_a_short_text_does_not_wait_for_a_medium_one(tmp_path, monkeypatch):
    write_metaspace_tokenizer(tmp_path)
    release, encode = threading.Event(), tokenizer.Tokenizer._encode

    def slow_if_medium(self, texts, add_special_tokens):
        if len(texts[0]) > tokenizer.SHORT_TEXT_BYTES:
            release.wait(60)
        return encode(self, texts, add_special_tokens)

    monkeypatch.setattr(tokenizer.Tokenizer, "_encode", slow_if_medium)
    ours = tokenizer.Tokenizer(tmp_path, 0, ServerConfig())

    async def main():
        medium = ours.encode(text := "river " * 11_000 + "runs", False)
        assert await ours.decode(await ours.encode("The river", False), False) == "The river"
        assert not medium.done()
        release.set()
        assert await ours.decode(await medium, False) == text

    asyncio.run(main())


def test_bodies_that_wait_for_one_model_leave_room_for_those_of_another():
    door, busy, other = Intake(), Intake(), Intake()

    def arrive(model, size):
        share = Share(door.bodies)
        with share:
            share.resize(size)
            body.hand_over(share, model.bodies)
            assert door.bodies.free == door.bodies.size
            Share(model.bodies).resize(size)  # It stays as if it were waiting for its turn.

    arrive(busy, 100 * MIB)
    with pytest.raises(OverloadedError):
        arrive(busy, 100 * MIB)
    arrive(busy, MIB)
    arrive(other, 100 * MIB)
    assert door.bodies.free == door.bodies.size


def test_one_models_slow_request_holds_no_thread_of_another():
    async def main():
        release = threading.Event()

        async def prepare(intake, work):
            async with intake.preparing(2 * LARGE_BYTES):
                return await offload(work)

        slow = asyncio.create_task(prepare(Intake(), lambda: release.wait(30)))
        await settle()
        await prepare(Intake(), release.set)
        assert await slow

    asyncio.run(main())
