"""Defines the error about one image, and turns it into a refusal that says which image it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.errors import InvalidRequestError


class ImageError(Exception):
    """An image cannot be used. The message is the rest of a sentence that starts "image 2 of 3"."""


@contextmanager
def naming_image(index: int, count: int) -> Iterator[None]:
    """Refuses the request if the block raises an `ImageError` about the image at this index."""
    try:
        yield
    except ImageError as error:
        message = f"messages: image {index + 1} of {count} {error}"
        raise InvalidRequestError(message, "messages", "invalid_image") from None
