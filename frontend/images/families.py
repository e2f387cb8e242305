"""Resizes an image into pictures for each family's tower, and writes the text that stands for it.

The pixels and the text equal those of transformers' processor. That class needs torchvision for its
videos, so this calls only its Pillow-based image processor. Where that makes a single picture, this
calls only its function that chooses the size: the worker normalizes the pixels and cuts patches,
and does the resizing too if the image hardly shrinks.

A family is a subclass of `Family`, whose fields are the settings that `mm_processor_kwargs` may
change, and a row in `FAMILIES`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from PIL import Image
from transformers.image_utils import ChannelDimension
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from headrace.checkpoint.vision_config import VisionConfig
from headrace.frontend.images.errors import ImageError
from headrace.ipc.payloads import Pixels

_Positive = Annotated[int, Meta(ge=1, le=2**40)]
_VIDEO_SETTINGS = {"do_sample_frames", "fps", "max_frames", "min_frames", "num_frames"}
_BYTES_ONLY: dict[str, Any] = {"do_rescale": False, "do_normalize": False, "do_pad": False}
_MAX_SHRINKAGE = 1.05  # This is enough to round a screenshot's sides to whole tokens.


class Resized(NamedTuple):
    pictures: list[Pixels]
    text: str
    """What replaces the placeholder. `{image_token}` stands for all the tokens of one picture."""


class Family(Struct, frozen=True):
    """A family's settings. In its texts, `{name}` is the tokenizer's special token of that name."""

    placeholder: ClassVar[str] = "{image_token}"
    """The token that the chat template writes for an image."""
    inline: ClassVar[str] = "{image_token}"
    """All that it writes for an image, for use in a message where it would write nothing."""
    tokens: ClassVar[tuple[str, ...]] = ()
    """The names of the special tokens that the texts use, other than `image_token`."""
    row_end: ClassVar[str | None] = None
    """The token that comes between the rows of a picture's tokens, if one does."""

    def resize(self, image: Image.Image, vision: VisionConfig) -> Resized:
        raise NotImplementedError


class _Area(Struct, frozen=True):
    shortest_edge: _Positive | None = None
    longest_edge: _Positive | None = None


class _Qwen(Family, frozen=True):
    """Keeps an image's size, within a least and a most number of pixels."""

    inline = "<|vision_start|>{image_token}<|vision_end|>"

    size: _Area
    min_pixels: _Positive | None = None
    max_pixels: _Positive | None = None

    def resize(self, image: Image.Image, vision: VisionConfig) -> Resized:
        default = vision.processor["size"]
        least = self.min_pixels or self.size.shortest_edge or default["shortest_edge"]
        most = self.max_pixels or self.size.longest_edge or default["longest_edge"]
        size = smart_resize(image.height, image.width, vision.token_size, least, most)
        return Resized([_resize(image, size, vision)], "{image_token}")


class _Gemma3(Family, frozen=True):
    """Makes an image square. With pan and scan, crops of an oblong image follow it."""

    placeholder = inline = "{boi_token}"
    tokens = ("boi_token", "eoi_token")

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: _Positive = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=16)] = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    def resize(self, image: Image.Image, vision: VisionConfig) -> Resized:
        processor = Gemma3ImageProcessorPil(**vision.processor)
        outputs = processor(image, **msgspec.to_builtins(self), **_BYTES_ONLY)
        pictures = list(map(_from_channels, outputs["pixel_values"]))
        text = "\n\n{boi_token}{image_token}{eoi_token}\n\n"
        if crops := " ".join([text] * (len(pictures) - 1)):
            text = (
                f"Here is the original image {text} and here are some crops to help you see better "
                + crops
            )
        return Resized(pictures, text)


class _Gemma4(Family, frozen=True):
    """Scales an image up or down to a budget of tokens."""

    tokens = ("boi_token", "eoi_token")

    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    def resize(self, image: Image.Image, vision: VisionConfig) -> Resized:
        pooling = vision.processor.get("pooling_kernel_size", 3)
        patch_size, patches = vision.token_size // pooling, self.max_soft_tokens * pooling**2
        size = get_aspect_ratio_preserving_size(
            image.height, image.width, patch_size, patches, pooling
        )
        return Resized([_resize(image, size, vision)], "{boi_token}{image_token}{eoi_token}")


class _Edge(Struct, frozen=True):
    longest_edge: Annotated[int, Meta(ge=1, le=4096)]


class _Idefics3(Family, frozen=True):
    """Cuts an image into square tiles, which a small copy of the whole image follows."""

    size: _Edge = _Edge(1456)
    do_image_splitting: bool = True

    def resize(self, image: Image.Image, vision: VisionConfig) -> Resized:
        processor = Idefics3ImageProcessorPil(**vision.processor)
        settings = msgspec.to_builtins(self) | {"return_row_col_info": True}
        outputs = processor(image, **settings, **_BYTES_ONLY)
        [[rows]], [[columns]], [tiles] = outputs["rows"], outputs["cols"], outputs["pixel_values"]
        edge, text = "<fake_token_around_image>", ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{edge}<row_{row}_col_{column}>{{image_token}}"
            text += "\n\n" if row == rows else "\n"
        return Resized(
            list(map(_from_channels, tiles)), f"{text}{edge}<global-img>{{image_token}}{edge}"
        )


class _Mistral3(Family, frozen=True):
    """Keeps an image's size, up to a longest side."""

    row_end = "[IMG_BREAK]"

    size: _Edge = _Edge(1024)

    def resize(self, image: Image.Image, vision: VisionConfig) -> Resized:
        shaped = np.broadcast_to(0, (3, image.height, image.width))
        height, width = get_resize_output_image_size(
            shaped, self.size.longest_edge, vision.token_size, ChannelDimension.FIRST
        )
        return Resized([_resize(image, (height, width), vision)], "{image_token}[IMG_END]")


FAMILIES: Mapping[str, type[Family]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), _Qwen),
    "gemma3": _Gemma3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), _Gemma4),
    "mistral3": _Mistral3,
    **dict.fromkeys(("idefics3", "smolvlm"), _Idefics3),
}


def read_family(vision: VisionConfig, kwargs: Mapping[str, Any]) -> Family:
    """Returns the model's family with `kwargs` applied, or raises a ValueError with a reason."""
    family = FAMILIES[vision.model_type]
    known = family.__struct_fields__
    if unknown := sorted(kwargs.keys() - {*known, *_VIDEO_SETTINGS}):
        raise ValueError(f"cannot set {unknown[0]!r:.80}; this model takes {', '.join(known)}")
    given = {name: value for name, value in kwargs.items() if value is not None}
    if isinstance(size := given.get("size"), dict):
        keys = _Area.__struct_fields__ if family is _Qwen else _Edge.__struct_fields__
        if unknown := sorted(size.keys() - {*keys}):
            raise ValueError(f"cannot set {unknown[0]!r:.80} in size; it takes {', '.join(keys)}")
    try:
        return msgspec.convert(vision.processor | given, family)
    except msgspec.ValidationError as error:
        raise ValueError(f"is not valid: {error}".replace("`$.", "`")) from None


def _resize(image: Image.Image, size: tuple[int, int], vision: VisionConfig) -> Pixels:
    """Returns an image as a picture of this size, if the worker has reserved memory for that."""
    height, width = size
    if (tokens := height * width // vision.token_size**2) > vision.max_tokens:
        raise ImageError(
            f"would take {tokens} tokens, but this server allows {vision.max_tokens} for an image; "
            "raise that with --mm-processor-kwargs"
        )
    resample = vision.processor.get("resample", Image.Resampling.BICUBIC)
    if resample == Image.Resampling.BICUBIC and _worker_can_resize(image, height, width):
        return Pixels(height, width, memoryview(image.tobytes()), (image.height, image.width))
    return Pixels(height, width, memoryview(image.resize((width, height), resample).tobytes()))


def _worker_can_resize(image: Image.Image, height: int, width: int) -> bool:
    """Says whether the worker, which is far faster at it, may resize an image to this size.

    An image that shrinks much would take too much memory on its way. The worker also resizes the
    width first, and versions of Pillow differ on the order when it is mainly rows that are lost.
    """
    if max(image.height / height, image.width / width) > _MAX_SHRINKAGE:
        return False
    lost_rows, lost_columns = image.height - height, image.width - width
    return lost_rows <= 0 or not lost_columns or (lost_rows <= lost_columns and height <= width)


def _from_channels(array: Any) -> Pixels:
    """Converts a numpy array of bytes with the shape [3, height, width]."""
    _, height, width = array.shape
    return Pixels(height, width, memoryview(array.transpose(1, 2, 0).tobytes()))
