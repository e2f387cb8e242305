"""Image files as people have them give the pixels that a viewer shows, or a clear refusal."""

import base64
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from headrace.errors import InvalidRequestError
from headrace.frontend.images import decoding, sources
from headrace.frontend.images.decoding import decode_image, open_image
from headrace.frontend.images.errors import ImageError
from tests.support.image_files import data_url, image_part, noise, pictures, saved

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
RED, GREY, WHITE = (200, 30, 30), (90, 90, 90), (255, 255, 255)


def decoded(file):
    return decode_image(open_image(file))


def flat(mode, colour):
    return Image.new(mode, (16, 16), colour)


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_header(width, height):
    """Returns the start of a PNG that claims this size."""
    header, file = struct.pack(">II5B", width, height, 8, 2, 0, 0, 0), saved(noise())
    return file[:8] + png_chunk(b"IHDR", header) + file[33:]


FRAMES = {"save_all": True, "append_images": [flat("RGB", GREY)]}
FILES = {
    **{format: (saved(flat("RGB", RED), format), RED) for format in FORMATS},
    **{
        f"animated {format}": (saved(flat("RGB", RED), format, **FRAMES), RED)
        for format in ("PNG", "WEBP", "GIF", "MPO")
    },
    "progressive": (saved(flat("RGB", RED), "JPEG", progressive=True), RED),
    "CMYK": (saved(flat("RGB", RED).convert("CMYK"), "JPEG"), RED),
    "grey": (saved(flat("L", 90), "JPEG"), GREY),
    "one bit": (saved(flat("1", 1)), WHITE),
    "16 bits": (saved(flat("I;16", 90 * 257)), GREY),
    "palette": (saved(flat("RGB", RED).quantize()), RED),
    "opaque": (saved(flat("RGBA", (*RED, 255))), RED),
    "clear": (saved(flat("RGBA", (0, 0, 0, 0))), WHITE),
    "half clear": (saved(flat("RGBA", (0, 0, 0, 165)), "WEBP", lossless=True), GREY),
    "clear grey": (saved(flat("LA", (0, 165))), GREY),
    "clear palette": (saved(flat("RGB", RED).quantize(), "GIF", transparency=0), WHITE),
    "clear colour": (saved(flat("RGB", RED), transparency=RED), WHITE),
    "clear 16 bits": (saved(flat("I;16", 1000), transparency=1000), WHITE),
    "broken EXIF": (saved(flat("RGB", RED), exif=b"Exif\0\0nonsense"), RED),
    "trailing bytes": (saved(flat("RGB", RED), "JPEG") + b"a motion photo's video", RED),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_colour_that_a_viewer_shows(name):
    file, colour = FILES[name]
    image = decoded(file)
    assert (image.mode, image.size) == ("RGB", (16, 16))
    assert np.abs(np.asarray(image, int) - colour).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photograph_is_turned_upright(format):
    upright = flat("RGB", WHITE).resize((16, 32))
    upright.paste(flat("RGB", (0, 0, 0)))
    image = decoded(saved(upright.rotate(90, expand=True), format, exif=orientation(6)))
    assert np.abs(np.asarray(image, int) - np.asarray(upright)).max() < 20


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        *((saved(noise(64, 64), format)[:1500], "is cut short") for format in FORMATS),
        (saved(noise())[:20], "is cut short"),
        (b"", "is empty"),
        (b"%PDF-1.7", "is not a JPEG, PNG, WebP or GIF"),
        (saved(noise(), "TIFF"), "is not a JPEG, PNG, WebP or GIF"),
        (png_header(8193, 8192), "is 8193x8192 pixels, but an image may have 67108864"),
        (png_header(1, 70_000), "65535 on a side"),
        (png_header(60_000, 60_000), "is too large"),
        ("data:image/png;base64,@@@@", "is not valid base64"),
        ("photo.png", "is not a data, http, https or file URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_which_image_and_why(preparer, file, reason):
    with pytest.raises(InvalidRequestError, match=f"^messages: image 2 of 3 .*{reason}") as error:
        preparer()([image_part(noise()), image_part(file), image_part(noise())])
    assert error.value.code == "invalid_image"


def test_a_small_jpeg_cannot_be_decoded_over_and_over():
    file = saved(noise(), "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    with pytest.raises(ImageError, match="more than 100 scans"):
        open_image(file[:-2] + 100 * last_scan + file[-2:])
    video = b"\xff\xda" * 1000  # What follows a motion photo may have a scan's marker anywhere.
    assert decoded(file + video) == decoded(file)


def test_a_file_of_tiny_pieces_is_not_parsed_to_its_end(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_READS", 100)
    png, jpeg = saved(noise()), saved(noise(), "JPEG")
    assert decoded(png).size == decoded(jpeg).size
    chunks = 100 * png_chunk(b"miNe", b"")
    for file in png[:-12] + chunks + png[-12:], jpeg[:20] + bytes(100) + jpeg[20:]:
        with pytest.raises(ImageError, match="damaged"):
            decoded(file)


def test_a_png_with_too_much_metadata_is_not_called_damaged():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "a" * 2**21, zip=True)
    with pytest.raises(ImageError, match=r"cannot be decoded: .* too large"):
        decoded(saved(noise(), pnginfo=metadata))


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_pixels_or_an_image_error():
    rng, outcomes = random.Random(0), set()
    for _ in range(600):
        file = bytearray(rng.choice(list(FILES.values()))[0])
        for _ in range(rng.randint(1, 3)):
            file[rng.randrange(len(file))] = rng.randrange(256)
        try:
            image = open_image(bytes(file))
            if image.width * image.height < 2**18:
                outcomes.add(decode_image(image).mode)
        except ImageError:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}


def test_a_data_url_may_be_written_in_any_usual_way(monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(sources, "_SLICE", rng.randint(3, 40))
        file = rng.randbytes(rng.randrange(120))
        text = base64.b64encode(file).decode()
        spellings = (
            base64.encodebytes(file).decode().replace("\n", "\r\n"),
            base64.urlsafe_b64encode(file).decode().rstrip("="),
            quote(text, safe=""),
        )
        urls = [f" DATA:image/jpg;name=a.png;base64,{each}" for each in spellings]
        assert {sources.read_data_url(url) for url in [*urls, f"data:,{quote(file)}"]} == {file}


def test_the_mime_type_does_not_matter(preparer):
    url = data_url(noise()).replace("image/png", "application/octet-stream")
    assert pictures(preparer()([image_part(url)])) == [noise()]
