"""Runs SmolVLM's trained weights in a real server, and compares its replies with transformers'."""

import os
import signal

from PIL import Image, ImageDraw

from headrace import Chat, SamplingParams
from tests.support.checkpoints import smolvlm_folder
from tests.support.clusters import served
from tests.support.image_files import data_url
from tests.support.oracle import cached, greedy_chats

# A tile takes seconds on a CPU, so an image gets only one.
OPTIONS = {"size": {"longest_edge": 512}}


def chat(question, *images):
    parts = [{"type": "image", "image": data_url(image)} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def circle(colour):
    image = Image.new("RGB", (300, 150), "white")
    ImageDraw.Draw(image).circle((100, 75), 60, colour)
    return image


def test_greedy_replies_equal_those_of_transformers_and_outlive_a_scheduler(cache):
    chats = [chat("Describe the image in detail.", circle("red")), chat("Name three rivers.")]
    expected = cached(cache, greedy_chats, smolvlm_folder(), chats, 24, OPTIONS)
    params = SamplingParams(max_tokens=24, temperature=0)
    # The tile has 64 tokens, so a chunk cuts through it.
    flags = {"mm_processor_kwargs": OPTIONS, "max_num_batched_tokens": 48, "max_model_len": 512}
    with served(smolvlm_folder(), **flags) as (client, status):
        replies = client.generate([Chat(each) for each in chats], params)
        assert [[each.prompt_token_ids, each.token_ids] for each in replies] == expected
        assert "red" in replies[0].text

        [pid] = [each["pid"] for each in status()["processes"] if each["role"] == "scheduler"]
        stream = client.stream(Chat(chats[0]), params)
        tokens = next(stream).token_ids
        os.kill(pid, signal.SIGKILL)
        assert tokens + [token for each in stream for token in each.token_ids] == expected[0][1]
        assert status()["scheduler_restarts"] == 1
