"""Wraps the model's tokenizer, so that the event loop can use it without blocking.

Encoding and decoding run in batches on one thread, in Rust calls that release the GIL. The results
equal those of transformers.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError, StartupError
from headrace.frontend.chat.template import ChatTemplate
from headrace.frontend.text.batcher import MicroBatcher
from headrace.frontend.text.detokenizer import decode
from headrace.frontend.text.pieces import PiecedText, encode_pieces, text_only
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.params import Chat

MAX_BATCH = 32  # Texts or token lists in one call to the tokenizer.
MAX_CHARACTERS = 2**23  # In one call to the encoder, which needs about 150 bytes for each.
# Jinja holds the GIL, so a thread only pays off for a conversation that renders slowly.
_MESSAGES_RENDERED_INLINE = 128
# At start-up, `Detokenizer` must decode this text exactly as the tokenizer's own decoder does.
_PROBE_TEXT = "The naïve river runs,  twice.\n鰻 12"


class Tokenizer:
    """Loads the model's tokenizer and chat template, and encodes and decodes asynchronously."""

    def __init__(self, folder: Path, vocab_size: int, config: ServerConfig) -> None:
        """`vocab_size` is the model's, which may be padded beyond the tokenizer's."""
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
            (probe,) = self._encode([_PROBE_TEXT], False)
        except Exception as error:  # The Rust library raises plain Exceptions.
            reason = str(error)
            if "trust_remote_code" in reason:
                reason = "it runs Python of its own, which needs --trust-remote-code"
            raise StartupError(f"cannot load the tokenizer in {folder}: {reason}") from None
        if [decode(self.vocabulary, probe, False)] != self._decode([probe], False):
            raise StartupError(f"the tokenizer in {folder} has a decoder that cannot be streamed")
        self.template = ChatTemplate(loaded, config)
        self.named_tokens: dict[str, str | None] = {
            name: getattr(loaded, name) for name in ("bos_token", "eos_token", "pad_token")
        }
        self._sanitizes = bool(getattr(loaded, "sanitize_control_tokens", False))
        if self.template.is_built_in:
            self._text_only = text_only(self._backend)
        self._thread = ThreadPoolExecutor(1, "tokenizer")
        self._encoder = MicroBatcher(self._encode, self._thread, MAX_BATCH)
        self._decoder = MicroBatcher(self._decode, self._thread, MAX_BATCH)

    def encode(self, text: str, add_special_tokens: bool) -> asyncio.Future[list[int]]:
        return self._encoder.submit(text, add_special_tokens)

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> asyncio.Future[str]:
        return self._decoder.submit(tokens, skip_special_tokens)

    async def render(self, chat: Chat) -> str:
        """Returns the chat's prompt text. A long chat is rendered on another thread."""
        if len(chat.messages) + len(chat.tools or ()) <= _MESSAGES_RENDERED_INLINE:
            return self.template.render(chat)
        return await asyncio.to_thread(self.template.render, chat)

    async def encode_chat(self, chat: Chat, rendered: str) -> list[int]:
        """Returns the token ids of a chat, given the text that `render` returned for it."""
        if isinstance(rendered, PiecedText):
            work = self._thread.submit(encode_pieces, self._text_only, rendered.pieces)
            return await asyncio.wrap_future(work)
        if self._sanitizes:
            return await asyncio.wrap_future(self._thread.submit(self._encode_sanitized, chat))
        return await self.encode(rendered, False)  # The template has written any BOS itself.

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """Encodes a batch, or its texts one by one if together they would need too much memory."""
        if len(texts) > 1 and sum(map(len, texts)) > MAX_CHARACTERS:
            return [self._encode([text], add_special_tokens)[0] for text in texts]
        try:
            batch = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        except Exception as error:
            raise InvalidRequestError(f"the text cannot be tokenized: {error}", "prompt") from None
        return [encoding.ids for encoding in batch]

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
