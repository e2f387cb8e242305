"""Decides what becomes of an attachment that the model cannot read, such as audio.

It is replaced by a note that says so. An agent's history would otherwise be refused on every later
turn. Only a plain question about it is refused, as the reply would be about something that the
model never saw, and the caller could not tell.
"""

from typing import NamedTuple

from headrace.errors import InvalidRequestError
from headrace.frontend.inputs.log_once import log_once
from headrace.params import Chat

ATTACHMENTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("file", "input_file", "document", "document_url"), "file"),
}
"""The types of the content parts that are not text, with the word for each in its note."""


class Readable(NamedTuple):
    """What a model can read besides text."""

    images: bool = False
    advice: str = ""
    """This ends the error about an image."""

    def reads(self, kind: str) -> bool:
        """Returns whether the model reads an attachment of a type such as "image_url"."""
        return self.images and ATTACHMENTS[kind] == "image"

    def note(self, kind: str) -> str:
        """Returns the text that stands in for an attachment of this type."""
        noun = ATTACHMENTS[kind]
        log_once(f"replacing {noun} content with a note, because the model takes {self._only}")
        return f"[{noun} omitted: this model reads {self._only}]"

    def check_question(self, chat: Chat) -> None:
        """Refuses a chat without tools that ends with a user's attachment which is not read."""
        last = chat.messages[-1] if chat.messages else {}
        if not chat.tools and last.get("role") == "user" and isinstance(last.get("content"), list):
            for part in last["content"]:
                if isinstance(part, dict) and (kind := str(part.get("type"))) in ATTACHMENTS:
                    self.require(kind)

    def require(self, kind: str) -> None:
        """Refuses a question about an attachment of this type, unless the model reads it."""
        if not self.reads(kind):
            advice = self.advice if ATTACHMENTS[kind] == "image" else ""
            reason = f"this model takes {self._only}{advice}"
            message = f"messages ends with a part of type {kind!r}; {reason}"
            raise InvalidRequestError(message, "messages")

    @property
    def _only(self) -> str:
        return "only text and images" if self.images else "only text"


TEXT_ONLY = Readable()
