"""Decodes an image file into upright RGB pixels, as a viewer would show it on a white page.

The file's own bytes decide its format, whatever its name or its MIME type says. An animation gives
its first frame. Every function here blocks, and Pillow releases the GIL for the long parts.
"""

import io
import re
from contextlib import suppress
from itertools import islice

import numpy as np
from PIL import Image, ImageOps

from headrace.frontend.images.errors import ImageError

MAX_PIXELS = 2**26
MAX_SIDE = 2**16 - 1  # Pillow's memory also grows with the number of rows, however short.
MAX_SCANS = 100  # Each takes a pass over a JPEG's pixels. A progressive one has about ten.
MAX_READS = 2**18
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_JPEG = b"\xff\xd8\xff"
_SIGNATURES = (_JPEG, b"\x89PNG", b"GIF8")
# This is a scan's marker, its header's length, and its number of components.
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_TOO_LARGE = f"an image may have {MAX_PIXELS} pixels, and {MAX_SIDE} on a side; scale it down"


class _LimitedFile(io.BytesIO):
    """Ends the parsing of a file of countless tiny pieces, for which Pillow holds the GIL."""

    _reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads > MAX_READS:
            raise OSError("it has too many pieces")
        return super().read(size)


def open_image(file: bytes) -> Image.Image:
    """Reads only the file's header, and refuses an image that is too large to decode."""
    try:
        image = Image.open(_LimitedFile(file), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ImageError(f"is too large: {_TOO_LARGE}") from None
    except ValueError as error:  # This is about one of Pillow's own limits, as on metadata.
        raise ImageError(f"cannot be decoded: {error}") from None
    except Exception:  # Pillow's readers raise many kinds of error.
        if file.startswith(_SIGNATURES) or file[8:12] == b"WEBP":
            raise ImageError("is cut short or damaged") from None
        raise ImageError("is not a JPEG, PNG, WebP or GIF file" if file else "is empty") from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise ImageError(f"is {image.width}x{image.height} pixels, but {_TOO_LARGE}")
    if file.startswith(_JPEG) and any(islice(_SCAN.finditer(file), MAX_SCANS, None)):
        raise ImageError(f"has more than {MAX_SCANS} scans; save it as an ordinary JPEG")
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
