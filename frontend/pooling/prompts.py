"""Tokenizes the inputs of one call to a pooling model, as sentence-transformers does.

A prompt that is too long is refused, unless the call asks for truncation. Each slice of inputs is
checked as soon as it is tokenized, so a refusal comes early.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from msgspec.structs import replace

from headrace.checkpoint.pooling.config import PoolingConfig
from headrace.errors import InvalidRequestError
from headrace.frontend.limits.offload import offload
from headrace.frontend.pooling.framing import NO_FRAME, Cut, Frame
from headrace.frontend.pooling.inputs import Inputs
from headrace.frontend.pooling.job import Prompt
from headrace.frontend.pooling.pair_template import PairTemplate
from headrace.frontend.text.tokenizer import Tokenizer
from headrace.ipc.payloads import Pooling
from headrace.params import Chat
from headrace.pooling import PoolingParams

MAX_TOKENS = 2**26  # In all the prompts of one call.
MAX_REPEATED = 2**28  # Characters that one call may have written into its prompts over and over.
_JOINED = " with its query"
_TOO_LONG = "context_length_exceeded"
_NO_ROOM = (
    "leaves no room for a document: with this model's template it takes {} tokens, and a pair is "
    "cut to {}. Shorten it, set max_tokens_per_query, or raise truncate_prompt_tokens"
)
_RENDER_BYTES = 2048  # Rendering a pair takes as long as parsing so much JSON.


@dataclass(frozen=True)
class ModelText:
    """What is known at start-up about how a pooling model reads text."""

    tokenizer: Tokenizer
    pooling: PoolingConfig
    token_count: int
    frame: Frame
    pair_frame: Frame
    template: PairTemplate | None


class PromptBuilder:
    """Makes the prompts of one call."""

    def __init__(self, model: ModelText, params: PoolingParams, max_length: int) -> None:
        self._model, self._params, self._max_length = model, params, max_length
        self._tokenizer = model.tokenizer
        self._pooling = Pooling(params.dimensions, params.use_activation)
        self._tokens = 0
        # A tokenizer may have tokens that the model lacks, and a text may spell one.
        self._checks_ids = model.tokenizer.vocabulary.token_count > model.token_count
        side = params.truncation_side or model.tokenizer.loaded.truncation_side
        self._side = Cut(max_length, side == "left")
        self._cut: Cut | None = None
        limit = params.truncate_prompt_tokens
        if limit is not None or params.max_tokens_per_doc or params.max_tokens_per_query:
            limit = max_length if limit is None or limit == -1 else min(limit, max_length)
            self._cut = self._side._replace(limit=limit)

    async def singles(self, inputs: Inputs, prefix: str, most: int | None = None) -> list[Prompt]:
        """Returns a prompt for each input. A text gets the prefix, and keeps `most` tokens."""
        frame = NO_FRAME if self._params.add_special_tokens is False else self._model.frame
        self._check_room(frame)
        pooling = replace(self._pooling, skip=await self._unpooled_tokens(prefix, frame))
        prompts = []
        async for indexes in inputs.slices(self._model.token_count, len(prefix)):
            items = inputs.items[indexes.start : indexes.stop]
            texts = [prefix + item for item in items if isinstance(item, str)]
            encoded = iter(await self._tokenizer.encode_many(texts))
            for index, item in zip(indexes, items, strict=True):
                if isinstance(item, str):
                    tokens = frame.around(self._first(next(encoded), most), self._cut)
                    prompts.append(self._prompt(tokens, pooling, inputs, index))
                else:
                    tokens = await self._not_text(inputs, index, item)
                    prompts.append(self._prompt(tokens, self._pooling, inputs, index))
        return prompts

    async def pairs(self, queries: Inputs, documents: Inputs, prefix: str) -> list[Prompt]:
        """Returns a prompt for each document, joined to its own query or to the only one."""
        params = self._params
        frame = NO_FRAME if params.add_special_tokens is False else self._model.pair_frame
        self._check_room(frame, texts=2)
        firsts = await self._encode(queries, prefix, params.max_tokens_per_query)
        prompts = []
        added = min(max(map(len, firsts)), self._max_length)
        async for indexes in documents.slices(self._model.token_count, added):
            seconds = await self._tokenizer.encode_many(_texts(documents, indexes))
            for index, second in zip(indexes, seconds, strict=True):
                second = self._first(second, params.max_tokens_per_doc)
                tokens, start = frame.around_pair(firsts[index % len(firsts)], second, self._cut)
                pooling = replace(self._pooling, second_text=start)
                prompts.append(self._prompt(tokens, pooling, documents, index, _JOINED))
        return prompts

    async def rendered_pairs(
        self, template: PairTemplate, queries: Inputs, documents: Inputs, instruction: str
    ) -> list[Prompt]:
        """Does what `pairs` does, for a model that has a template for them."""
        params = self._params
        if params.truncation_side == "left":
            message = "truncation_side must be right, as the left is this model's instructions"
            raise InvalidRequestError(message, "truncation_side")
        frame = self._model.frame if params.add_special_tokens else NO_FRAME
        room = self._cut.limit - frame.size if self._cut else None
        endings: dict[str, list[int]] = {}  # By query.
        firsts = []
        async for indexes in queries.slices(self._model.token_count):
            firsts += await self._shortened(_texts(queries, indexes), params.max_tokens_per_query)
        count = len(documents.items)
        if len(instruction) * count + sum(map(len, firsts)) * count // len(firsts) > MAX_REPEATED:
            message = f"{queries.field} is too long to be repeated for so many documents"
            raise InvalidRequestError(message, queries.field)
        prompts, added = [], len(instruction) + max(map(len, firsts))
        async for indexes in documents.slices(self._model.token_count, added):
            seconds = await self._shortened(_texts(documents, indexes), params.max_tokens_per_doc)
            asked = [firsts[index % len(firsts)] for index in indexes]
            size = _RENDER_BYTES * len(asked)
            texts = await offload(template.render, asked, seconds, instruction, size=size)
            documents.check_size(indexes[0], texts[0])  # A long text is alone in its slice.
            encoded = await self._tokenizer.encode_many(texts)
            for index, query, tokens in zip(indexes, asked, encoded, strict=True):
                if room is not None and len(tokens) > room:
                    if query not in endings:
                        taken, endings[query] = await self._surroundings(
                            template, query, instruction
                        )
                        if taken >= room:
                            problem = _NO_ROOM.format(taken, room)
                            raise queries.error(index % len(firsts), problem, _TOO_LONG)
                    tokens = tokens[: room - len(endings[query])] + endings[query]
                tokens = frame.around(tokens, None)
                prompts.append(self._prompt(tokens, self._pooling, documents, index, _JOINED))
        return prompts

    async def _surroundings(
        self, template: PairTemplate, query: str, instruction: str
    ) -> tuple[int, list[int]]:
        """Returns how many tokens surround a query's documents, and those that follow them.

        Those may hold the query or the instruction, and the score is read at the last of them.
        """
        # Two documents with no token in common leave only the rest for their prompts to share.
        texts = await offload(template.render, [query] * 2, ["a", "z"], instruction)
        one, other = [await self._tokenizer.encode(text, False) for text in texts]
        after = _shared_start(one[::-1], other[::-1])[::-1]
        return len(_shared_start(one, other)) + len(after), after

    async def _not_text(self, inputs: Inputs, index: int, item: list[int] | Chat) -> list[int]:
        """Returns the prompt for token ids or a chat."""
        if self._params.prompt_name is not None:
            raise InvalidRequestError("prompt_name applies only to texts", "prompt_name")
        cut, frame = self._cut, self._model.frame
        if isinstance(item, Chat):
            rendered = await self._tokenizer.render(item)
            inputs.check_size(index, rendered)
            item = await self._tokenizer.encode_chat(item, rendered)
            # A chat keeps its end by default, as it does when it is generated from.
            cut = cut and cut._replace(left=self._params.truncation_side != "right")
        if frame.size and (inside := frame.inside(item)) is not None:
            self._check_room(frame)
            return frame.around(inside, cut)
        return (frame if self._params.add_special_tokens else NO_FRAME).around(item, cut)

    async def _encode(self, inputs: Inputs, prefix: str, most: int | None) -> list[list[int]]:
        """Returns at most `most` tokens of each text, without special tokens."""
        encoded = []
        async for indexes in inputs.slices(self._model.token_count, len(prefix)):
            texts = [prefix + text for text in _texts(inputs, indexes)]
            encoded += [
                self._first(each, most) for each in await self._tokenizer.encode_many(texts)
            ]
        return encoded

    async def _shortened(self, texts: list[str], most: int | None) -> list[str]:
        """Returns the texts, each cut after `most` tokens."""
        if most is None:
            return texts
        return [
            text if len(tokens) <= most else await self._tokenizer.decode(tokens[:most], False)
            for text, tokens in zip(texts, await self._tokenizer.encode_many(texts), strict=True)
        ]

    async def _unpooled_tokens(self, prefix: str, frame: Frame) -> int:
        """Returns how many of the first tokens a model that excludes its prompts leaves out."""
        if not prefix or self._model.pooling.include_prompt:
            return 0
        return len(frame.before) + len(await self._tokenizer.encode(prefix, False))

    def _first(self, tokens: list[int], most: int | None) -> list[int]:
        return tokens if most is None else self._side.keep(tokens, most)

    def _check_room(self, frame: Frame, texts: int = 1) -> None:
        if self._cut and self._cut.limit < (least := frame.size + texts):
            name = "truncate_prompt_tokens"
            message = f"{name} must be at least {least}, since this model adds {frame.size} tokens"
            raise InvalidRequestError(message, name)

    def _prompt(
        self, tokens: list[int], pooling: Pooling, inputs: Inputs, index: int, joined: str = ""
    ) -> Prompt:
        """Returns a prompt, unless the model cannot take it or the call has grown too large."""
        length = len(tokens)
        if length > self._max_length:
            # Clients recognise this error by its code, or by its first words.
            raise InvalidRequestError(
                f"This model's maximum context length is {self._max_length} tokens. However, "
                f"{inputs.name(index)} has {length} tokens{joined}. Shorten it, or set "
                "truncate_prompt_tokens to -1.",
                inputs.field,
                _TOO_LONG,
            )
        if not length:
            raise inputs.error(index, "is empty")
        if self._checks_ids:
            inputs.check_ids(index, tokens, self._model.token_count)
        self._tokens += length
        if self._tokens > MAX_TOKENS:
            message = f"the inputs of one request may have {MAX_TOKENS} tokens in all"
            raise InvalidRequestError(message, inputs.field)
        return Prompt(array("I", tokens), pooling)


def _texts(inputs: Inputs, indexes: range) -> list[str]:
    """Returns a slice of a pair's inputs, which must be texts."""
    items: Sequence[object] = inputs.items[indexes.start : indexes.stop]
    for index, item in zip(indexes, items, strict=True):
        if not isinstance(item, str):
            raise inputs.error(index, "must be a text")
    return cast(list[str], list(items))


def _shared_start(one: list[int], other: list[int]) -> list[int]:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differences, len(other))]
