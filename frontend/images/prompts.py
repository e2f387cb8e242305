"""Builds the prompt of a chat that has images: its token ids, and a span for each picture.

`InputProcessor` calls `ImagePrompts.take` to read the images, and then has the `ImageChat` render
its text and expand its tokens. The text has a single image token for each picture, so a repeated
screenshot is not thousands of tokens for the tokenizer. An image token that a user typed stays an
ordinary token, and never takes an image's place.
"""

import logging
import secrets
from collections.abc import Callable, Mapping
from itertools import cycle, islice
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from headrace.checkpoint.vision_config import VisionConfig
from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError, StartupError
from headrace.frontend.images.errors import naming_image
from headrace.frontend.images.families import Family, read_family
from headrace.frontend.images.parts import image_source, take_images
from headrace.frontend.images.reader import ImageReader, ReadyImage
from headrace.frontend.limits.intake import Intake
from headrace.frontend.limits.offload import offload
from headrace.frontend.text.tokenizer import Tokenizer
from headrace.ipc.payloads import Span
from headrace.params import Chat

logger = logging.getLogger(__name__)

# While a chat renders, this stands for what is between the brackets of a typed placeholder.
_TYPED = secrets.token_hex(16)


class _Tokens(NamedTuple):
    """The tokens with which one model writes an image."""

    texts: Mapping[str, str]
    """The text of each that the family's texts name."""
    image_id: int
    row_end: list[int]
    """The id of the token between a picture's rows, or nothing."""


class ImageChat:
    """A chat that has `IMAGE_MARK` in place of each image, and those images."""

    def __init__(
        self, chat: Chat, images: list[ReadyImage], family: Family, tokens: _Tokens
    ) -> None:
        self._chat = chat
        self._images = images
        self._tokens = tokens
        self._placeholder = family.placeholder.format_map(tokens.texts)
        self._inline = family.inline.format_map(tokens.texts)
        # The picture of each image token in the text, or None for one that a user typed.
        self._pictures: list[Span | None] = []

    async def render(self, tokenizer: Tokenizer) -> str:
        """Returns the prompt's text."""
        text = await tokenizer.render(await offload(self._hide_typed), self._inline)
        return await offload(self._fill_placeholders, text)

    def expand(self, tokens: list[int]) -> tuple[list[int], list[Span]]:
        """Returns the text's tokens with each picture's token repeated, and the pictures' spans."""
        token_id = self._tokens.image_id
        if tokens.count(token_id) != len(self._pictures):
            raise _invalid("this model's tokenizer does not read its image token as one token")
        expanded, spans, start = [], [], 0
        for span in self._pictures:
            end = tokens.index(token_id, start) + 1
            expanded += tokens[start:end]
            if span is not None:
                spans.append(replace(span, start=len(expanded) - 1))
                row = [token_id] * span.columns + self._tokens.row_end
                expanded += islice(cycle(row), 1, span.length)
            start = end
        return expanded + tokens[start:], spans

    def _hide_typed(self) -> Chat:
        """Returns the chat without the placeholder in any text, be it a message's or a tool's."""
        bracket, name = self._placeholder[0], self._placeholder[1:-1]
        try:
            json = msgspec.json.encode(self._chat).decode()
            # A call's arguments are JSON text, in which some clients escape the brackets.
            for spelling in bracket, f"\\u{ord(bracket):04x}", f"\\u{ord(bracket):04X}":
                json = json.replace(spelling + name, spelling + _TYPED)
            return msgspec.json.decode(json, type=Chat) if _TYPED in json else self._chat
        except (TypeError, RecursionError, msgspec.MsgspecError) as error:
            raise _invalid(f"messages holds a value that is not JSON: {error}") from None

    def _fill_placeholders(self, text: str) -> str:
        pieces = text.split(self._placeholder)
        if len(pieces) - 1 != len(self._images):
            raise _invalid(
                f"the chat template wrote {self._placeholder} {len(pieces) - 1} times for "
                f"{len(self._images)} images; check --chat-template and the messages' roles"
            )
        filled = []
        for piece, image in zip(pieces, [*self._images, None], strict=True):
            filled.append(piece.replace(_TYPED, self._placeholder[1:-1]))
            self._pictures += [None] * filled[-1].count(self._tokens.texts["image_token"])
            if image is not None:
                filled.append(image.text.format_map(self._tokens.texts))
                self._pictures += image.spans
        return "".join(filled)


class ImagePrompts:
    """Reads the images of chats for one model. Create it with `load_image_prompts`."""

    def __init__(
        self, vision: VisionConfig, tokens: _Tokens, config: ServerConfig, intake: Intake
    ) -> None:
        self._vision = vision
        self._reader = ImageReader(vision, config, intake.bodies)
        self._tokens = tokens
        self._max_images = config.max_images
        self._intake = intake

    async def take(
        self, chat: Chat, cache_salt: str | None, check_tokens: Callable[[int], None]
    ) -> tuple[Chat, ImageChat | None]:
        """Returns the chat without its attachments, and an `ImageChat` if any were images.

        The last two arguments are those of `ImageReader.read`.
        """
        chat, parts = await offload(take_images, chat)
        if not parts:
            return chat, None
        if len(parts) > self._max_images:
            raise _invalid(
                f"messages has {len(parts)} images, but --limit-mm-per-prompt allows "
                f"{self._max_images}"
            )
        try:
            family = read_family(self._vision, chat.mm_processor_kwargs or {})
        except ValueError as error:
            field = "mm_processor_kwargs"
            raise InvalidRequestError(f"{field} {error}", field) from None
        sources = []
        for index, part in enumerate(parts):
            with naming_image(index, len(parts)):
                sources.append(image_source(part))
        self._intake.discount(sum(map(len, sources)))
        images = await self._reader.read(sources, family, cache_salt, check_tokens)
        return chat, ImageChat(chat, images, family, self._tokens)


def load_image_prompts(
    vision: VisionConfig, tokenizer: Tokenizer, config: ServerConfig, intake: Intake
) -> ImagePrompts | None:
    """Checks the flags for images. Returns None if the tokenizer cannot write an image's tokens."""
    try:
        family = read_family(vision, config.mm_processor_kwargs or {})
    except ValueError as error:
        raise StartupError(f"--mm-processor-kwargs {error}") from None
    ids = tokenizer.vocabulary.control_tokens
    texts = {name: tokenizer.special_tokens.get(name, "") for name in family.tokens}
    texts["image_token"] = next((text for text, id in ids.items() if id == vision.token_id), "")
    row_end = [family.row_end] if family.row_end else []
    missing = [name for name, text in texts.items() if not text]
    if missing := missing or [text for text in row_end if text not in ids]:
        reason = f"has no {missing[0]}"
    elif tokenizer.sanitizes:
        reason = "sets sanitize_control_tokens"
    else:
        tokens = _Tokens(texts, vision.token_id, [ids[text] for text in row_end])
        return ImagePrompts(vision, tokens, config, intake)
    logger.warning("warning: the server takes no images, because the tokenizer %s", reason)
    return None


def _invalid(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "messages")
