"""Image files for requests, and a description of a tower that lets a scripted SmolLM2 take them."""

import base64
import io
import random

from PIL import Image

from headrace.checkpoint.vision_config import VisionConfig

SEEING = VisionConfig(
    model_type="qwen3_vl",
    config_json={},
    processor={"size": {"shortest_edge": 64, "longest_edge": 64 * 64}},
    token_id=6,  # SmolLM2's <filename>.
    token_size=8,
    max_tokens=64,
    patches_per_token=4,
    values_per_patch=1,
    pixel_scale=[1.0] * 3,
    pixel_shift=[0.0] * 3,
)
"""With this, an image of up to 64x64 pixels keeps its size if its sides are multiples of 8."""


def noise(width=16, height=8, seed=0):
    pixels = random.Random(seed).randbytes(3 * width * height)
    return Image.frombytes("RGB", (width, height), pixels)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    file = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(image):
    """Returns a Chat Completions part for a PIL image, a file's bytes or a URL."""
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url}}


def pictures(request):
    """Returns the pictures of a `Job` or a `Submit`, as PIL images of their final sizes."""
    return [resized(span.data) for span in request.spans]


def resized(pixels):
    """Returns what Pillow makes of a picture, which may still await resizing by the worker."""
    size = pixels.height, pixels.width
    image = Image.frombytes("RGB", (pixels.data_size or size)[::-1], pixels.data)
    return image.resize(size[::-1], Image.Resampling.BICUBIC)
