"""Lists Harmony's special tokens, and builds the worker's tables for the analysis channel.

Only a token acts as a tag. The same characters as plain text, such as in a file that the model
reads or writes, stay text. The parsers therefore see each token as a mark that no text can hold.
"""

from enum import StrEnum

from headrace.frontend.text.vocabulary import Vocabulary
from headrace.ipc.payloads import Thinking


class Tag(StrEnum):
    """The text of a special token."""

    START = "<|start|>"
    CHANNEL = "<|channel|>"
    CONSTRAIN = "<|constrain|>"
    MESSAGE = "<|message|>"
    END = "<|end|>"
    RETURN = "<|return|>"
    CALL = "<|call|>"


MARKS = {tag: chr(code) for code, tag in enumerate(Tag, 0xD801)}
"""The character that stands for each tag: a lone surrogate, which decoded text never contains."""
STOP_TAGS = (Tag.RETURN, Tag.CALL)
"""The tags that end a reply. `Tag.END` ends only a message."""


def marked_tokens(vocabulary: Vocabulary, skip_special_tokens: bool) -> dict[int, str]:
    """Returns `Markup.special_texts`: the tags' marks, and the other special tokens that show."""
    shown = {} if skip_special_tokens else vocabulary.special_tokens
    marks = {vocabulary.control_tokens[tag]: mark for tag, mark in MARKS.items()}
    return {token: text for text, token in shown.items()} | marks


def analysis_tables(vocabulary: Vocabulary) -> Thinking:
    """Returns the tables that make a first message on the analysis channel the think block.

    The block opens with <|channel|>analysis<|message|>, and closes with <|end|>. The gap after it
    is <|start|>assistant, so the request's grammar begins at the same point as a reply does. The
    worker matches bytes, so each tag stands for the bytes of its mark, which no text can spell.
    """
    ids = vocabulary.control_tokens
    tag_bytes = {ids[tag]: mark.encode(errors="surrogatepass") for tag, mark in MARKS.items()}

    def spell(tokens: list[int]) -> tuple[bytes, list[int]]:
        """Returns the tokens' bytes, and for each byte the token that holds it."""
        pieces = [(token, tag_bytes.get(token) or vocabulary.bytes_of(token)) for token in tokens]
        owners = [token for token, data in pieces for _ in data]
        return b"".join(data for _, data in pieces), owners

    start, openers = spell([ids[Tag.CHANNEL], *_tokens("analysis", vocabulary), ids[Tag.MESSAGE]])
    end, enders = spell([ids[Tag.END]])
    gap, starters = spell([ids[Tag.START], *_tokens("assistant", vocabulary)])
    # Any other tag would end the message for the parser, but not for the worker.
    other_tags = [ids[tag] for tag in Tag if tag is not Tag.END]
    return Thinking(
        start=start,
        end=end,
        gap=gap,
        tag_tokens=tag_bytes,
        openers=[[token] for token in openers],
        closers=enders + starters,
        overruns=[other_tags] * len(end),
    )


def _tokens(word: str, vocabulary: Vocabulary) -> list[int]:
    """Spells a word with the longest tokens. For gpt-oss, each of the words is one token."""
    parts = {text: token for token, text in enumerate(vocabulary.texts) if text and text in word}
    tokens = []
    while word:
        part = max(filter(word.startswith, parts), key=len)
        tokens.append(parts[part])
        word = word.removeprefix(part)
    return tokens
