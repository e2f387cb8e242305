"""The worker resizes what the frontend leaves to it, to exactly the pixels that Pillow gives."""

import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from headrace.frontend.images.families import read_family
from headrace.worker.vision.resizing import resize
from tests.support.image_files import SEEING, noise, resized
from tests.support.oracle import DEVICE

SIZE = {"shortest_edge": 256**2, "longest_edge": 4096**2}
QWEN = replace(SEEING, processor={"size": SIZE}, token_size=32, max_tokens=128**2)


def is_left_to_the_worker(image):
    """Also checks the pixels, if it is."""
    [pixels], _ = read_family(QWEN, {}).resize(image, QWEN)
    if pixels.data_size:
        picture = torch.from_numpy(np.array(image)).to(DEVICE)
        got = resize(picture, pixels.height, pixels.width)
        np.testing.assert_array_equal(got.cpu().numpy(), resized(pixels))
    return bool(pixels.data_size)


@pytest.mark.parametrize("size", [(1920, 1080), (1366, 768), (2880, 1800), (3024, 1964)])
def test_the_worker_resizes_common_screenshots(size):
    assert is_left_to_the_worker(noise(*size))


def test_any_size_gives_pillows_pixels():
    rng = random.Random(0)
    images = (noise(rng.randint(3, 600), rng.randint(3, 600), seed) for seed in range(150))
    assert set(map(is_left_to_the_worker, images)) == {True, False}
