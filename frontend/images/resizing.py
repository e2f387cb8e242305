"""Resizes a screenshot on several threads, to exactly the pixels that Pillow gives on one.

A screen's width is usually a whole number of Qwen's tokens, so only its height changes. Each column
is then independent, and strips of columns can be resized side by side. The first token waits for
this work.
"""

from concurrent.futures import ThreadPoolExecutor

from PIL import Image

STRIP_WIDTH = 512
_THREADS = ThreadPoolExecutor(4, "image-strips")


def resize(image: Image.Image, width: int, height: int, resample: int) -> Image.Image:
    """Returns an image that equals what `image.resize` returns."""
    if image.size == (width, height):
        return image
    if image.width != width:
        return image.resize((width, height), resample)
    result = Image.new(image.mode, (width, height), None)

    def fill(left: int) -> None:
        strip = image.crop((left, 0, min(left + STRIP_WIDTH, width), image.height))
        result.paste(strip.resize((strip.width, height), resample), (left, 0))

    list(_THREADS.map(fill, range(0, width, STRIP_WIDTH)))
    return result
