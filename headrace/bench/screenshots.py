"""Draws the screenshots that the image workloads send, each different from any other."""

import base64
import io
import random
import string

from PIL import Image, ImageDraw, ImageFont

SIZE = 1920, 1080
_LINE_HEIGHT = 20


def random_text(words: int) -> str:
    """Returns made-up words. They are unseeded, so that no cache has seen them."""
    lengths = random.choices(range(2, 9), k=words)
    return " ".join("".join(random.choices(string.ascii_lowercase, k=each)) for each in lengths)


class Screenshots:
    """Makes pictures of an editor: a side bar, coloured text, and a title that is always new."""

    def __init__(self) -> None:
        self._font = ImageFont.load_default(14)
        self._window = Image.new("RGB", SIZE, (250, 250, 250))
        draw = ImageDraw.Draw(self._window)
        draw.rectangle((0, 0, 300, SIZE[1]), (40, 44, 52))
        for y in range(2 * _LINE_HEIGHT, SIZE[1], _LINE_HEIGHT):
            colour = tuple(random.choices(range(160), k=3))
            draw.text((20, y), random_text(3), "white", self._font)
            draw.text((340, y), random_text(random.randint(5, 35)), colour, self._font)

    def new_part(self) -> dict[str, object]:
        """Returns a chat message's content part that holds a new screenshot, as a PNG."""
        image = self._window.copy()
        ImageDraw.Draw(image).text((340, 10), random_text(8), "black", self._font)
        image.save(file := io.BytesIO(), "PNG", compress_level=3)
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
