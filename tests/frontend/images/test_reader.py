"""An image is decoded once, off the event loop, and within the frontend's limits."""

import asyncio
import gc
import threading

import pytest

from headrace.errors import InvalidRequestError, OverloadedError
from headrace.frontend.images import reader
from headrace.frontend.limits import intake
from headrace.frontend.limits.offload import LARGE_BYTES
from headrace.ipc.payloads import Adapter
from headrace.params import Chat, SamplingParams
from tests.support.image_files import SEEING, image_part, noise, pictures, saved

ONE, TWO, THREE = (image_part(noise(seed=seed)) for seed in range(3))
SIZE = 3 * 16 * 8


@pytest.fixture
def decodes(monkeypatch):
    """Lists the thread of each decoding."""
    threads, decode = [], reader.decode_image

    def watched(image):
        threads.append(threading.current_thread())
        return decode(image)

    monkeypatch.setattr(reader, "decode_image", watched)
    return threads


def test_an_image_is_decoded_once_however_it_is_repeated(preparer, decodes):
    prepare = preparer()

    async def together():
        return await asyncio.gather(*(prepare.prepare([ONE, TWO, ONE]) for _ in range(6)))

    jobs = [*asyncio.run(together()), prepare([ONE, TWO, ONE])]
    assert len(decodes) == 2 and threading.main_thread() not in decodes
    assert pictures(jobs[0]) == [noise(seed=0), noise(seed=1), noise(seed=0)]
    assert all(job.spans == jobs[0].spans for job in jobs)
    first, second, third = (span.digest for span in jobs[0].spans)
    assert first == third != second


def test_other_settings_or_another_salt_share_nothing(preparer, decodes):
    prepare = preparer()
    larger = Chat([{"role": "user", "content": [ONE]}], mm_processor_kwargs={"min_pixels": 512})
    jobs = [prepare([ONE]), prepare([ONE], cache_salt="mine"), prepare(larger)]
    assert len(decodes) == len({job.spans[0].digest for job in jobs}) == 3


def test_the_cache_keeps_to_its_size(preparer, decodes):
    prepare = preparer(mm_processor_cache_gb=2 * SIZE / 2**30)
    for part in ONE, TWO, ONE, THREE, ONE, TWO:
        prepare([part])
    assert len(decodes) == 4


def test_the_limit_counts_the_images_of_every_turn(preparer, decodes):
    messages = [{"role": role, "content": [ONE]} for role in ("user", "tool", "user")]
    with pytest.raises(InvalidRequestError, match="3 images, but --limit-mm-per-prompt allows 2"):
        preparer(limit_mm_per_prompt={"image": 2})(Chat(messages))
    assert decodes == []


def test_images_that_overfill_the_context_are_not_all_decoded(preparer, decodes):
    with pytest.raises(InvalidRequestError) as error:
        preparer(context=8)([image_part(noise(seed=seed)) for seed in range(50)])
    assert error.value.code == "context_length_exceeded" and len(decodes) < 15


def test_truncation_keeps_whole_pictures_or_none(preparer):
    prepare = preparer()
    whole = prepare([ONE, TWO])
    for keep in range(1, len(whole.prompt)):
        job = prepare([ONE, TWO], truncate_prompt_tokens=keep)
        assert keep - len(job.prompt) in (0, 1) and job.prompt == whole.prompt[-len(job.prompt) :]
        covered = [index for span in job.spans for index in range(span.start, span.end)]
        assert covered == [i for i, token in enumerate(job.prompt) if token == SEEING.token_id]
        assert pictures(job) == pictures(whole)[2 - len(job.spans) :]


def test_one_request_may_hold_only_so_many_pixels(preparer, monkeypatch):
    monkeypatch.setattr(intake, "MAX_PICTURE_BYTES", 2 * SIZE)
    prepare = preparer()

    def batch(*parts):
        chats = [Chat([{"role": "user", "content": [part]}]) for part in parts]
        return asyncio.run(prepare.processor.prepare(chats, [SamplingParams()]))

    assert len(batch(ONE, TWO, ONE)) == 3
    for attempt in lambda: batch(ONE, TWO, THREE), lambda: prepare([ONE, TWO, THREE]):
        with pytest.raises(InvalidRequestError, match="send fewer at a time"):
            attempt()


def test_a_new_image_waits_until_other_requests_free_their_pixels(preparer, monkeypatch):
    monkeypatch.setattr(reader, "PICTURE_BUDGET_BYTES", SIZE - 1)
    monkeypatch.setattr(reader, "STALLED_SECONDS", 0.07)
    monkeypatch.setattr(reader, "_POLL_SECONDS", 0.001)
    prepare = preparer(mm_processor_cache_gb=0)

    async def scenario():
        with pytest.raises(InvalidRequestError):  # A refused request must free its pixels too.
            await prepare.prepare([ONE], min_tokens=5000, max_tokens=5000)
        with pytest.raises(InvalidRequestError):
            await prepare.prepare([*[ONE] * 9, image_part(b"junk")])
        held = await prepare.prepare([ONE])
        with pytest.raises(OverloadedError):
            await prepare.prepare([TWO])
        waiting = asyncio.create_task(prepare.prepare([TWO]))
        await prepare.prepare("Text goes on")
        await asyncio.sleep(0.003)
        assert not waiting.done()
        del held
        assert pictures(await waiting) == [noise(seed=1)]

    gc.disable()  # An idle server may not collect cycles for a long time.
    try:
        asyncio.run(scenario())
    finally:
        gc.enable()


@pytest.mark.parametrize(("other_bytes", "overtaken"), [(0, True), (LARGE_BYTES + 1, False)])
def test_a_request_that_only_its_images_make_large_holds_up_no_other(
    preparer, monkeypatch, other_bytes, overtaken
):
    prepare, started, proceed = preparer(), threading.Event(), threading.Event()
    part = image_part(saved(noise()) + bytes(LARGE_BYTES))
    monkeypatch.setattr(reader, "decode_image", lambda it: (started.set(), proceed.wait(), it)[2])

    async def request(content, size):
        async with prepare.processor.intake.preparing(size):
            await prepare.prepare(content)

    async def scenario():
        first = asyncio.create_task(request([part], len(part["image_url"]["url"]) + other_bytes))
        await asyncio.to_thread(started.wait)
        second = asyncio.create_task(request("Text", LARGE_BYTES + 1))
        done, _ = await asyncio.wait([second], timeout=60 if overtaken else 0.1)
        proceed.set()
        await asyncio.gather(first, second)
        return bool(done)

    assert asyncio.run(scenario()) == overtaken


def test_an_adapter_that_changes_the_tower_serves_only_text(preparer, monkeypatch):
    prepare = preparer()
    adapter = Adapter("digest", [], changes_tower=True)
    monkeypatch.setattr(prepare.processor.catalog, "find", lambda *_: adapter)
    assert prepare("Text", adapter="pet").adapter is adapter
    with pytest.raises(InvalidRequestError, match="vision tower"):
        prepare([ONE], adapter="pet")
