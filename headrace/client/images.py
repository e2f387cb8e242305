"""Reads the images that a caller of the client library gives as paths or as PIL images.

Only an `os.PathLike` is read as a file. A string is always a URL, so a program that passes on its
users' messages cannot be made to read its own files.
"""

import io
import os
from pathlib import Path
from typing import Any

from headrace.errors import InvalidRequestError

_IMAGE_KEYS = {"image": ("image", "path"), "image_pil": ("image_pil",)}  # By the part's type.
_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")


def with_image_files(messages: Any) -> Any:
    """Returns the messages with the bytes of a file for each image. Malformed ones are kept."""
    if not isinstance(messages, list | tuple):
        return messages
    return [
        message | {"content": list(map(_with_file, message["content"]))}
        if isinstance(message, dict) and isinstance(message.get("content"), list | tuple)
        else message
        for message in messages
    ]


def _with_file(part: Any) -> Any:
    keys = _IMAGE_KEYS.get(str(part.get("type")), ()) if isinstance(part, dict) else ()
    for key in keys:
        if (image := part.get(key)) is not None:
            return {"type": "image", "image": _file_of(image)}
    return part


def _file_of(image: Any) -> str | bytes:
    if isinstance(image, str | bytes):
        return image
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    try:
        return Path(image).read_bytes() if isinstance(image, os.PathLike) else _as_png(image)
    except (OSError, ValueError) as error:
        message = f"messages has an image that cannot be read: {error}"
        raise InvalidRequestError(message, "messages") from None


def _as_png(image: Any) -> bytes:
    """Encodes a PIL image without loss, and turned as its EXIF data says."""
    from PIL import Image, ImageOps  # Only a caller that has such an image pays for this.

    if not isinstance(image, Image.Image):
        raise ValueError(f"give a pathlib.Path, bytes or a PIL image, not {type(image).__name__}")
    if image.mode in ("I", "F"):  # Pillow would clip the values, which have no fixed range.
        raise ValueError(f"its mode {image.mode} does not say which value is white; convert it")
    image = ImageOps.exif_transpose(image)
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()
