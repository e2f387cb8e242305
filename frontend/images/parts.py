"""Finds the images among a chat's content parts, in the shapes that each API gives them."""

from typing import Any

from msgspec.structs import replace

from headrace.frontend.chat.attachments import ATTACHMENTS, Readable
from headrace.frontend.chat.messages import IMAGE_MARK, Message
from headrace.frontend.images.errors import ImageError
from headrace.params import Chat

Part = dict[str, Any]


def take_images(chat: Chat) -> tuple[Chat, list[Part]]:
    """Returns the chat with `IMAGE_MARK` in place of each image part, and those parts in order.

    Any other attachment becomes a note, which says that the model does read images.
    """
    images: list[Part] = []

    def replace_part(part: object) -> object:
        if not isinstance(part, dict) or (kind := str(part.get("type"))) not in ATTACHMENTS:
            return part
        if ATTACHMENTS[kind] != "image":
            return Readable(images=True).note(kind)
        images.append(part)
        return IMAGE_MARK

    def replace_parts(message: Message) -> Message:
        if not isinstance(content := message.get("content"), list):
            return message
        return message | {"content": list(map(replace_part, content))}

    return replace(chat, messages=list(map(replace_parts, chat.messages))), images


def image_source(part: Part) -> str | bytes:
    """Returns an image part's URL, or the bytes of its file if the client library sent those."""
    value = next(filter(None, map(part.get, ("image_url", "source", "image", "url"))), None)
    if isinstance(value, dict):
        part = value
        if value.get("type") == "base64" and isinstance(data := value.get("data"), str):
            return f"data:;base64,{data}"
        value = value.get("url")
    if isinstance(value, str | bytes):
        return value
    if part.get("file_id"):
        raise ImageError("has a file_id, but this server stores no files; send a data URL")
    raise ImageError("has no URL or data")
