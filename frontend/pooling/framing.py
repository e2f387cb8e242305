"""Puts a model's special tokens around the tokens of a text or a pair, and cuts what does not fit.

The results equal the tokenizer's own with `truncation="longest_first"`, which sentence-transformers
uses. Doing it here lets each call have its own limit, and tokenizes a query once for all documents.
"""

from typing import Any, NamedTuple


class Cut(NamedTuple):
    """How long a prompt may be, and which end of a longer text is dropped."""

    limit: int
    left: bool

    def keep(self, tokens: list[int], count: int) -> list[int]:
        """Returns at most `count` of the tokens."""
        if len(tokens) <= count:
            return tokens
        return tokens[len(tokens) - count :] if self.left else tokens[:count]


class Frame(NamedTuple):
    """The tokens that go before a text, between the texts of a pair, and after the last."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int | None = None
    """Token type 1 begins this many tokens after the first text's end, if it is used at all."""

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, tokens: list[int], cut: Cut | None) -> list[int]:
        """Returns the prompt for one text."""
        if cut:
            tokens = cut.keep(tokens, cut.limit - self.size)
        return self.before + tokens + self.after if self.size else tokens

    def around_pair(
        self, first: list[int], second: list[int], cut: Cut | None
    ) -> tuple[list[int], int | None]:
        """Returns the prompt for a pair, and the index at which its token type 1 begins."""
        if cut:
            room = cut.limit - self.size
            # The shorter text keeps up to half of the room, and the longer gets all the rest.
            shorter = min(len(first), len(second), room // 2)
            counts = shorter, room - shorter
            if len(first) > len(second):
                counts = counts[1], counts[0]
            first, second = cut.keep(first, counts[0]), cut.keep(second, counts[1])
        prompt = [*self.before, *first, *self.between, *second, *self.after]
        if self.second_type is None:
            return prompt, None
        return prompt, len(self.before) + len(first) + self.second_type

    def inside(self, tokens: list[int]) -> list[int] | None:
        """Returns the text's tokens if this frame is around them, and otherwise None."""
        start, end = len(self.before), len(tokens) - len(self.after)
        framed = start <= end and tokens[:start] == self.before and tokens[end:] == self.after
        return tokens[start:end] if framed else None


NO_FRAME = Frame([], [], [])


def read_frame(tokenizer: Any, pair: bool) -> Frame:
    """Returns the frame that one of transformers' tokenizers puts around a text or a pair."""
    encoded = tokenizer("a", "b") if pair else tokenizer("a")
    ids, owners = encoded["input_ids"], encoded.sequence_ids()
    in_text = [index for index, owner in enumerate(owners) if owner is not None]
    before, after = ids[: in_text[0]], ids[in_text[-1] + 1 :]
    if not pair:
        return Frame(before, [], after)
    first_end = len(before) + owners.count(0)
    types = encoded.get("token_type_ids", [])
    second_type = types.index(1) - first_end if 1 in types else None
    return Frame(before, ids[first_end : owners.index(1)], after, second_type)
