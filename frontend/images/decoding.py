"""Decodes an image file into upright RGB pixels, as a viewer would show it on a white page.

The file's own bytes decide its format, whatever its name or its MIME type says. An animation gives
its first frame. Every function here blocks, and Pillow releases the GIL for the long parts.
"""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps

from headrace.frontend.images.errors import ImageError

MAX_PIXELS = 2**26
MAX_SIDE = 2**16 - 1  # Pillow's memory also grows with the number of rows, however short.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8")
_TOO_LARGE = f"an image may have {MAX_PIXELS} pixels, and {MAX_SIDE} on a side; scale it down"


def open_image(file: bytes) -> Image.Image:
    """Reads only the file's header, and refuses an image that is too large to decode."""
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ImageError(f"is too large: {_TOO_LARGE}") from None
    except Exception:  # Pillow's readers raise many kinds of error.
        if file.startswith(_SIGNATURES) or file[8:12] == b"WEBP":
            raise ImageError("is cut short or damaged") from None
        raise ImageError("is not a JPEG, PNG, WebP or GIF file" if file else "is empty") from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise ImageError(f"is {image.width}x{image.height} pixels, but {_TOO_LARGE}")
    return image


def decode_image(image: Image.Image) -> Image.Image:
    """Returns the pixels of an image that `open_image` returned."""
    try:
        image.load()
    except Exception as error:
        raise ImageError(f"is cut short or damaged: {error}") from None
    with suppress(Exception):  # Viewers also show a photograph whose EXIF data is broken.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    if image.getchannel("A").getextrema() == (255, 255):  # Most screenshots are like this.
        return image.convert("RGB")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey, which Pillow's own conversion would clip to white."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
