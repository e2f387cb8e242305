"""Formats logprobs for OpenAI's completions and chat APIs, and for vLLM's `prompt_logprobs`.

JSON has no infinity, so every logprob is clamped to at least `MIN_LOGPROB`. Each position's top
logprobs are encoded at once. As objects they would take far more memory, and encoding them all in
one call would hold the GIL for long.
"""

from collections.abc import Callable

from msgspec import Raw, Struct
from msgspec.json import encode

from headrace.frontend.inputs.job import Job
from headrace.frontend.text.detokenizer import Detokenizer, decode
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.results import Completion, Logprobs

MIN_LOGPROB = -9999.0


class TokenLogprobs(Struct, gc=False):
    """The `logprobs` of a completion's choice: parallel lists, with an entry for each token."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[Raw | None]
    text_offset: list[int]


class RankedToken(Struct, gc=False):
    """One candidate for a position in `prompt_logprobs`."""

    logprob: float
    rank: int
    decoded_token: str


class ChatToken(Struct, omit_defaults=True, gc=False):
    """One token in the logprobs of a chat completion or a response."""

    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: "list[ChatToken] | None" = None


class LogprobsWriter:
    """Formats the logprobs of one choice of /v1/completions.

    It must be given the pieces in order, because it detokenizes them to find each token's offset in
    the text.
    """

    def __init__(self, job: Job, vocabulary: Vocabulary, as_ids: bool) -> None:
        """With `as_ids`, a token is named "token_id:N" instead of by its text."""
        self._job = job
        self._vocabulary = vocabulary
        self._token_name: Callable[[int], str] = (
            "token_id:{}".format if as_ids else vocabulary.names.__getitem__
        )
        self._detokenizer = Detokenizer(vocabulary, job.params.skip_special_tokens, job.context)
        self._offset = len(job.echo)

    def write(self, piece: Completion) -> TokenLogprobs:
        """Returns a piece's logprobs, after those of the prompt if it is echoed."""
        result = TokenLogprobs([], [], [], [])
        if piece.prompt_logprobs is not None and self._job.params.echo:
            self._write_prompt(result, piece.prompt_logprobs)
        for entry in piece.logprobs or ():
            self._write_token(result, entry, entry.top_token_ids, self._offset)
            self._offset += len(self._detokenizer.push(entry.token_id))
        return result

    def _write_prompt(self, result: TokenLogprobs, entries: list[Logprobs | None]) -> None:
        job = self._job
        offset = 0
        # Special tokens that the tokenizer added to a text prompt are not in its echo.
        added_special = decode(self._vocabulary, job.prompt, False) != job.echo
        detokenizer = Detokenizer(self._vocabulary, added_special)
        for token, entry in zip(job.prompt, entries, strict=True):
            if entry is None:  # The first token has no logprob.
                result.tokens.append(self._token_name(token))
                result.token_logprobs.append(None)
                result.top_logprobs.append(None)
                result.text_offset.append(offset)
            else:
                self._write_token(result, entry, entry.top_token_ids[: job.params.logprobs], offset)
            offset = min(offset + len(detokenizer.push(token)), len(job.echo))

    def _write_token(
        self, result: TokenLogprobs, entry: Logprobs, ids: list[int], offset: int
    ) -> None:
        """Appends one token. Its top logprobs are those of `ids`, and always its own."""
        name, values = self._token_name, entry.top_logprobs
        top = dict(zip(map(name, ids), values, strict=False))
        if len(top) < len(ids) or (values and values[-1] < MIN_LOGPROB):
            # This slower path is for values that need clamping, and for tokens that share a name,
            # of which the likeliest must be the one that stays.
            top = {}
            for token, value in zip(ids, values, strict=False):
                top.setdefault(name(token), max(value, MIN_LOGPROB))
        token_name = name(entry.token_id)
        logprob = entry.logprob if entry.logprob > MIN_LOGPROB else MIN_LOGPROB
        top.setdefault(token_name, logprob)
        result.tokens.append(token_name)
        result.token_logprobs.append(logprob)
        result.top_logprobs.append(Raw(encode(top)))
        result.text_offset.append(offset)


def _rank_tokens(entry: Logprobs, top: int, vocabulary: Vocabulary) -> dict[int, RankedToken]:
    """Returns one prompt position's own token and then its `top` likeliest, by token id."""
    names = vocabulary.names
    return {
        token: RankedToken(max(value, MIN_LOGPROB), rank, names[token])
        for token, value, rank in entry.ranked(top)
    }


def ranked_prompt_logprobs(
    entries: list[Logprobs | None], top: int, vocabulary: Vocabulary
) -> list[Raw | None]:
    """Returns vLLM's `prompt_logprobs`, with the `top` likeliest tokens at each position."""
    return [
        None if entry is None else Raw(encode(_rank_tokens(entry, top, vocabulary)))
        for entry in entries
    ]


def chat_logprobs(entries: list[Logprobs], vocabulary: Vocabulary, as_ids: bool) -> list[Raw]:
    """Returns a `ChatToken` for each entry, as chat completions and responses give them."""

    def chat_token(token: int, logprob: float) -> ChatToken:
        name = f"token_id:{token}" if as_ids else vocabulary.names[token]
        return ChatToken(name, max(logprob, MIN_LOGPROB), list(vocabulary.bytes_of(token)))

    def encoded(entry: Logprobs) -> Raw:
        token = chat_token(entry.token_id, entry.logprob)
        token.top_logprobs = list(map(chat_token, entry.top_token_ids, entry.top_logprobs))
        return Raw(encode(token))

    return [encoded(entry) for entry in entries]
