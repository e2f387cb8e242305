"""Encodes a prompt whose control tokens are kept apart from its texts.

Only the ids that the prompt's writer put there become control tokens. A text stays text even where
it spells one, so a message cannot end itself and pose as the next.
"""

import tokenizers

Piece = str | int
"""A text, or a control token's id."""


class PiecedText(str):
    """A prompt's text, which also holds the pieces that it was joined from."""

    pieces: list[Piece]


def text_only(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Returns a tokenizer that shares this one's vocabulary, but never matches a control token.

    Switching the setting on `backend` for each call would wait for all other threads that use it.
    """
    plain = tokenizers.Tokenizer(backend.model)
    plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    added = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
    for token in added:
        token.special |= token.content.startswith("<|")  # Some fine-tunes unmark their tags.
    plain.add_tokens(added)  # In the same order, they get the same ids.
    plain.encode_special_tokens = True
    return plain


def encode_pieces(plain: tokenizers.Tokenizer, pieces: list[Piece]) -> list[int]:
    """Returns the token ids of the pieces. `plain` is from `text_only`."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    encodings = iter(plain.encode_batch_fast(texts, add_special_tokens=False))
    tokens: list[int] = []
    for piece in pieces:
        tokens += next(encodings).ids if isinstance(piece, str) else [piece]
    return tokens
