"""Wraps the model's tokenizer, so that the event loop can use it without blocking.

Encoding and decoding run in batches on one thread, in Rust calls that release the GIL. The results
equal those of transformers. So that short texts never wait for long ones, a text of over 64 KiB
goes to a second thread, and one of over 1 MiB to a process of its own.
"""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers
from transformers import AutoTokenizer

from headrace.checkpoint.model_config import read_json
from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError, StartupError
from headrace.frontend.chat.template import ChatTemplate
from headrace.frontend.limits.offload import SMALL_BYTES, offload, request_bytes
from headrace.frontend.text.batcher import MicroBatcher
from headrace.frontend.text.detokenizer import decode
from headrace.frontend.text.long_text import LongText, encode_long_text
from headrace.frontend.text.pieces import Piece, PiecedText, encode_pieces, text_only
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.params import Chat

MAX_BATCH = 32  # Texts or token lists in one call to the tokenizer.
MAX_TEXT_BYTES = 8 << 20  # In one text, as UTF-8.
SHORT_TEXT_BYTES = 64 << 10
LONG_TEXT_BYTES = 1 << 20  # The most that a thread encodes at once. Each byte needs about 150 more.
_LONG_DECODE_TOKENS = 2**16
_MESSAGE_BYTES = SMALL_BYTES // 128  # Even an empty message renders as slowly as so much text.
# At start-up, `Detokenizer` must decode this text exactly as the tokenizer's own decoder does.
_PROBE_TEXT = "The naïve river runs,  twice.\n鰻 12"


def text_bytes(text: str) -> int:
    """Returns a text's size as UTF-8, which is what the tokenizer's time and memory depend on."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


class Tokenizer:
    """Loads the model's tokenizer and chat template, and encodes and decodes asynchronously."""

    def __init__(self, folder: Path, vocab_size: int, config: ServerConfig) -> None:
        """`vocab_size` is the model's, which may be padded beyond the tokenizer's."""
        self.folder = str(folder)
        try:
            loaded: Any = AutoTokenizer.from_pretrained(
                folder,
                local_files_only=True,
                trust_remote_code=config.trust_remote_code,
                mistral_format=False,  # With mistral-common installed, a tekken.json would win.
            )
            self._backend: tokenizers.Tokenizer = loaded.backend_tokenizer
            # tokenizer.json may carry settings from training, which transformers overrides too.
            self._backend.no_truncation()
            self._backend.no_padding()
            self._splits_special = loaded.split_special_tokens
            self._backend.encode_special_tokens = self._splits_special
            self.vocabulary = Vocabulary(self._backend, vocab_size)
            # All prompts reuse these int objects, so a token takes 8 bytes and not 40.
            self._ids = list(range(self.vocabulary.token_count))
            (probe,) = self._encode([_PROBE_TEXT], False)
        except Exception as error:  # The Rust library raises plain Exceptions.
            reason = str(error)
            if "trust_remote_code" in reason:
                reason = "it runs Python of its own, which needs --trust-remote-code"
            raise StartupError(f"cannot load the tokenizer in {folder}: {reason}") from None
        if [decode(self.vocabulary, probe, False)] != self._decode([probe], False):
            raise StartupError(f"the tokenizer in {folder} has a decoder that cannot be streamed")
        if not loaded.chat_template:  # A vision model may keep it in its processor's file.
            settings = read_json(folder / "chat_template.json", required=False)
            loaded.chat_template = settings.get("chat_template")
        self.loaded = loaded
        """transformers' own tokenizer. Its calls block, and encoding with it resets the backend."""
        self.template = ChatTemplate(loaded, config)
        self.named_tokens: dict[str, str | None] = {
            name: getattr(loaded, name) for name in ("bos_token", "eos_token", "pad_token")
        }
        self.special_tokens: dict[str, str] = loaded.special_tokens_map
        """All the tokens that have names, such as a vision model's `boi_token`."""
        self.sanitizes = bool(getattr(loaded, "sanitize_control_tokens", False))
        """Whether control tokens in a chat's messages are read as plain text."""
        if self.template.is_built_in:
            self._text_only = text_only(self._backend)
        self._thread = ThreadPoolExecutor(1, "tokenizer")
        self._encoder = MicroBatcher(self._encode, self._thread, MAX_BATCH)
        self._decoder = MicroBatcher(self._decode, self._thread, MAX_BATCH)
        # `_encode_sanitized` changes the backend's settings, so nothing may run beside it.
        self._medium_thread = self._thread if self.sanitizes else ThreadPoolExecutor(1, "medium")
        self._medium_encoder = MicroBatcher(self._encode, self._medium_thread, MAX_BATCH)
        self._long_text_turn = asyncio.Lock()

    def encode(self, text: str, add_special_tokens: bool) -> asyncio.Future[list[int]]:
        if (size := text_bytes(text)) > LONG_TEXT_BYTES:
            return asyncio.create_task(self._encode_long(text, add_special_tokens))
        encoder = self._medium_encoder if size > SHORT_TEXT_BYTES else self._encoder
        return encoder.submit(text, add_special_tokens)

    async def encode_many(self, texts: list[str]) -> list[list[int]]:
        """Encodes one text of any size, or several that are not long, without special tokens."""
        if len(texts) <= 1:
            return [await self.encode(text, False) for text in texts]
        thread = self._medium_thread if sum(map(len, texts)) > SMALL_BYTES else self._thread
        return await asyncio.wrap_future(thread.submit(self._encode, texts, False))

    def use_lower_case(self) -> None:
        """Puts all text in lower case, as sentence-transformers does. Call it before serving."""
        steps = [normalizers.Lowercase(), self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence(
            [step for step in steps if step is not None]
        )

    async def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        if len(tokens) <= _LONG_DECODE_TOKENS:
            return await self._decoder.submit(tokens, skip_special_tokens)
        work = self._medium_thread.submit(self._decode_long, tokens, skip_special_tokens)
        return await asyncio.wrap_future(work)

    async def render(self, chat: Chat, image: str = "") -> str:
        """Returns what `ChatTemplate.render` does. A long chat is rendered on another thread."""
        size = _MESSAGE_BYTES * (len(chat.messages) + len(chat.tools or ()))
        return await offload(self.template.render, chat, image, size=max(size, request_bytes.get()))

    async def encode_chat(self, chat: Chat, rendered: str) -> list[int]:
        """Returns the token ids of a chat, given the text that `render` returned for it."""
        if isinstance(rendered, PiecedText):
            return await self._encode_pieced(rendered)
        if self.sanitizes:
            return await asyncio.wrap_future(self._thread.submit(self._encode_sanitized, chat))
        return await self.encode(rendered, False)  # The template has written any BOS itself.

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """Encodes a batch, half at a time if all its texts together would need too much memory."""
        if len(texts) > 1 and sum(map(text_bytes, texts)) > LONG_TEXT_BYTES:
            halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
            return [ids for half in halves for ids in self._encode(half, add_special_tokens)]
        try:
            batch = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        except Exception as error:
            raise InvalidRequestError(f"the text cannot be tokenized: {error}", "prompt") from None
        return [self._shared(encoding.ids) for encoding in batch]

    async def _encode_pieced(self, text: PiecedText) -> list[int]:
        """Encodes the pieces on the thread, or in the process, that suits the whole text's size."""
        if (size := text_bytes(text)) > LONG_TEXT_BYTES:
            return await self._encode_long(text.pieces, False)
        thread = self._medium_thread if size > SHORT_TEXT_BYTES else self._thread
        work = thread.submit(lambda: self._shared(encode_pieces(self._text_only, text.pieces)))
        return await asyncio.wrap_future(work)

    async def _encode_long(self, text: str | list[Piece], add_special_tokens: bool) -> list[int]:
        async with self._long_text_turn:
            request = LongText(self._json, self._splits_special, text, add_special_tokens)
            ids = await encode_long_text(request)
        return await offload(self._shared, ids, size=len(ids))

    @cached_property
    def _json(self) -> str:
        return str(self._backend.to_str())

    def _shared(self, ids: Iterable[int]) -> list[int]:
        shared = self._ids
        # A post-processor may add a token that the vocabulary lacks.
        return [shared[id] if id < len(shared) else id for id in ids]

    def _decode_long(self, tokens: list[int], skip_special_tokens: bool) -> str:
        texts = self.vocabulary.texts
        if sum(len(texts[token] or "") for token in tokens) > 2 * MAX_TEXT_BYTES:
            message = f"token_ids may stand for at most {2 * MAX_TEXT_BYTES} characters"
            raise InvalidRequestError(message, "token_ids")
        return self._decode([tokens], skip_special_tokens)[0]

    def _decode(self, batch: list[list[int]], skip_special_tokens: bool) -> list[str]:
        return list(self._backend.decode_batch(batch, skip_special_tokens=skip_special_tokens))

    def _encode_sanitized(self, chat: Chat) -> list[int]:
        """Encodes a chat for a tokenizer that reads control tokens in messages as plain text.

        The rendered text no longer shows which tokens came from a message, so transformers renders
        and tokenizes the chat again in one call.
        """
        try:
            return self.template.tokenize(chat)
        finally:
            self._backend.encode_special_tokens = self._splits_special  # transformers changes it.
