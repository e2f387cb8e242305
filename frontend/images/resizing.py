"""Resizes a screenshot on several threads, to exactly the pixels that Pillow gives on one.

A screen's width is usually a whole number of Qwen's tokens, so only its height changes. Each column
is then independent, and strips of columns can be resized side by side. The first token waits for
this work.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

STRIP_WIDTH = 128  # A strip then stays in a core's cache from one pass over it to the next.
_THREADS = ThreadPoolExecutor(8, "image-strips")


def resize(image: Image.Image, width: int, height: int, resample: int) -> memoryview:
    """Returns the bytes of what `image.resize` returns for an RGB image."""
    if image.width != width:
        return memoryview(image.resize((width, height), resample).tobytes())
    result = np.empty((height, width, 3), np.uint8)

    def fill(left: int) -> None:
        right = min(left + STRIP_WIDTH, width)
        strip = image.crop((left, 0, right, image.height))
        result[:, left:right] = np.asarray(strip.resize((right - left, height), resample))

    list(_THREADS.map(fill, range(0, width, STRIP_WIDTH)))
    return result.data.cast("B")
