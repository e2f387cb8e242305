"""Validates and tokenizes requests, and turns them into jobs for the engine.

Every HTTP API and the ZeroMQ server go through `InputProcessor`: `prepare` makes one `Job` for each
prompt, and `start` or `run` submits the jobs. A request is accepted or refused as a whole, before
the scheduler hears of any part of it.
"""

import asyncio
import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError
from headrace.frontend.chat.attachments import Readable
from headrace.frontend.chat.planner import ChatPlanner
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.inputs.catalog import ModelCatalog
from headrace.frontend.inputs.defaults import Defaults
from headrace.frontend.inputs.embeds import read_embeds
from headrace.frontend.inputs.fill_in_middle import find_fill_in_middle
from headrace.frontend.inputs.job import Job
from headrace.frontend.inputs.log_once import log_each
from headrace.frontend.inputs.ranges import NO_LIMIT, check_token_ids
from headrace.frontend.inputs.sampling import (
    STRUCTURED_OUTPUTS,
    GrammarField,
    check_params,
    resolve_sampling,
)
from headrace.frontend.limits.intake import Intake, check_picture_bytes
from headrace.frontend.limits.offload import offload
from headrace.frontend.outputs.generation import Generation
from headrace.frontend.pooling.processor import PoolingProcessor, make_pooling_processor
from headrace.frontend.text.detokenizer import decode
from headrace.frontend.text.stops import StopStrings
from headrace.frontend.text.tokenizer import MAX_BATCH, MAX_TEXT_BYTES, Tokenizer, text_bytes
from headrace.frontend.weight_updates import WeightUpdates
from headrace.ipc.payloads import Adapter, Pixels, Sampling, Span
from headrace.params import Chat, Prompt, PromptEmbeds, SamplingParams
from headrace.results import Completion

if TYPE_CHECKING:
    from headrace.frontend.images.prompts import ImagePrompts

MAX_CHOICES = 2**18  # In one request, over all its prompts.
MAX_PROMPT_TOKENS = 2**26  # In all the prompts of one request: the largest frame, in English.
MAX_PROMPT_LOGPROBS = 2**21  # For one prompt. They arrive in one message, and are sent in one.
_BATCH_LENGTH = 2**18  # Characters or ids in the prompts that one request has prepared at once.
DEFAULT_MAX_TOKENS = 16  # For a prompt that is not a chat, as in OpenAI's completions API.
_TOWER_IS_OFF = ", as the server runs with --language-model-only or a limit of 0 images"


class _ResolvedParams(NamedTuple):
    """A request's parameters, with all that can be derived from them without the prompt."""

    params: SamplingParams
    stops: StopStrings | None
    sampling: Sampling
    adapter: Adapter | None
    unenforced: tuple[str, ...]


class _Encoded(NamedTuple):
    """A tokenized prompt."""

    tokens: list[int]
    text: str | None
    """This is None for a prompt of token ids. It has only one image token for each picture."""
    spans: list[Span]
    chat: Chat | None
    """The chat that was rendered, from which any images have been taken."""


class InputProcessor:
    """The entry point that all APIs share for generating, tokenizing and detokenizing."""

    def __init__(
        self,
        model: ModelConfig,
        tokenizer: Tokenizer,
        defaults: Defaults,
        config: ServerConfig,
        engine: EngineClient,
    ) -> None:
        self.config = config
        self._pooling = make_pooling_processor(model, tokenizer, config, engine)
        pooling_tasks = self._pooling.tasks if self._pooling else ()
        self.tasks = pooling_tasks if model.pooling else ("generate", *pooling_tasks)
        """The tasks that the model can do. `ServedModels` sends it no request for another."""
        self.engine = engine
        self.weights = WeightUpdates(engine, model, config) if config.controllable else None
        self.intake = Intake()
        self.catalog = ModelCatalog(config, model, engine)
        self.vocabulary = tokenizer.vocabulary
        self.fill_in_middle = find_fill_in_middle(self.vocabulary)
        self._model = model
        self.tokenizer = tokenizer
        self.defaults = defaults
        self._seeds = random.Random(defaults.seed)  # For the requests that have no seed.
        self._logprobs_mode = config.logprobs_mode
        self._planner = ChatPlanner(
            tokenizer.template, self.vocabulary, model.eos_token_ids, config.reasoning_parser
        )
        self.images: ImagePrompts | None = None
        if model.vision is not None:
            # Only a model that sees pays for importing transformers' image processors.
            from headrace.frontend.images.prompts import load_image_prompts

            self.images = load_image_prompts(model.vision, tokenizer, config, self.intake)
        self.readable = Readable(bool(self.images), "" if config.max_images else _TOWER_IS_OFF)

    @property
    def pooling(self) -> PoolingProcessor:
        """The processor of calls that embed, score or classify. Not every model has one."""
        assert self._pooling is not None
        return self._pooling

    async def prepare(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams],
        grammar_field: GrammarField = STRUCTURED_OUTPUTS,
    ) -> list[Job]:
        """Validates a request, and returns one job for each prompt.

        `params` has one entry for all prompts, or one for each.
        """
        self.engine.require_capacity()
        max_model_len = self.engine.info.max_model_len
        if not prompts:
            raise InvalidRequestError("there must be at least one prompt", "prompt")
        if len(prompts) > MAX_CHOICES:
            raise InvalidRequestError(f"there may be at most {MAX_CHOICES} prompts", "prompt")
        if len(params) not in (1, len(prompts)):
            raise InvalidRequestError(
                f"{len(params)} sets of parameters do not match {len(prompts)} prompts", "params"
            )
        repeats = len(prompts) // len(params)
        stops = await offload(self._check_params, params, repeats)
        resolved = []
        for each, its_stops in zip(params, stops, strict=True):
            resolved.append(await self._resolve_params(each, its_stops, grammar_field))
            if len(resolved) % MAX_BATCH == 0:
                await asyncio.sleep(0)
        resolved *= repeats
        jobs = await self._make_jobs(prompts, resolved, max_model_len)
        self.engine.require_capacity()  # A burst of calls may all have passed the check above.
        return jobs

    def _check_params(
        self, params: Sequence[SamplingParams], repeats: int
    ) -> list[StopStrings | None]:
        """Validates sets of parameters that serve `repeats` prompts each. Returns their stops."""
        stops = [check_params(each, self._model.token_count) for each in params]
        if repeats * sum(each.n for each in params) > MAX_CHOICES:
            raise InvalidRequestError(f"prompts times n must not exceed {MAX_CHOICES}", "n")
        return stops

    async def _make_jobs(
        self, prompts: Sequence[Prompt], resolved: list[_ResolvedParams], max_model_len: int
    ) -> list[Job]:
        """Makes the jobs in order. With several prompts, an error says which one caused it."""
        if len(prompts) == 1:
            return [await self._make_job(prompts[0], resolved[0], max_model_len)]
        jobs: list[Job] = []
        tokens = picture_bytes = 0
        pictures: set[int] = set()  # By identity, since prompts may share one.
        # One batch at a time, so that other requests get their turns with the tokenizer.
        for batch in _batches(prompts):
            pending = [
                self._make_job(prompt, each, max_model_len)
                for prompt, each in zip(prompts[batch], resolved[batch], strict=True)
            ]
            for job in await asyncio.gather(*pending, return_exceptions=True):
                if isinstance(job, InvalidRequestError):
                    message = f"{job} (in the prompt at index {len(jobs)})"
                    raise InvalidRequestError(message, job.param, job.code)
                if isinstance(job, BaseException):
                    raise job
                jobs.append(job)
                tokens += len(job.prompt)
                for span in job.spans:
                    if isinstance(span.data, Pixels) and id(span.data) not in pictures:
                        pictures.add(id(span.data))
                        picture_bytes += len(span.data.data)
            check_picture_bytes(picture_bytes)
            if tokens > MAX_PROMPT_TOKENS:
                message = f"the prompts of one request may have {MAX_PROMPT_TOKENS} tokens in all"
                raise InvalidRequestError(message, "prompt")
        return jobs

    def start(self, jobs: Sequence[Job], stream: bool) -> Generation:
        """Submits the jobs to the engine. Use the result in a `with` block, and read from it."""
        return Generation(self.engine, self.vocabulary, jobs, stream)

    async def run(self, jobs: Sequence[Job]) -> list[Completion]:
        """Runs the jobs to their end, and returns every choice's whole completion, in order."""
        choices: list[Completion] = []
        with self.start(jobs, stream=False) as generation:
            while not generation.done:
                choices += await generation.read()
        return sorted(choices, key=lambda choice: choice.index)

    async def tokenize(
        self, prompt: Prompt, add_special_tokens: bool, truncate: int | None
    ) -> list[int]:
        """Returns a prompt's token ids. `truncate` works as `truncate_prompt_tokens` does."""
        if isinstance(prompt, PromptEmbeds):
            raise InvalidRequestError("prompt embeddings have no token ids", "prompt")
        keep = _tokens_to_keep(truncate, self.engine.info.max_model_len)
        tokens, _, spans, _ = await self._encode(prompt, add_special_tokens)
        await _check_ids("prompt", tokens, self.vocabulary.token_count)
        return tokens if keep is None else _truncate(tokens, spans, keep)[0]

    async def detokenize(self, tokens: list[int], skip_special_tokens: bool) -> str:
        await _check_ids("token_ids", tokens, self.vocabulary.token_count)
        return await self.tokenizer.decode(tokens, skip_special_tokens)

    async def _resolve_params(
        self, params: SamplingParams, stops: StopStrings | None, grammar_field: GrammarField
    ) -> _ResolvedParams:
        adapter = None if params.adapter is None else self.catalog.find(params.adapter, "adapter")
        sampling, unenforced = await resolve_sampling(
            params, self._model, self.defaults, self.tokenizer, self._logprobs_mode, grammar_field
        )
        return _ResolvedParams(params, stops, sampling, adapter, unenforced)

    async def _make_job(self, prompt: Prompt, resolved: _ResolvedParams, max_model_len: int) -> Job:
        """Tokenizes one prompt, checks that it fits the context, and plans its reply."""
        params, stops, sampling, adapter, unenforced = resolved
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        field = _prompt_field(prompt)
        reply_tokens, reply_field = _room_for_reply(params)
        keep = _tokens_to_keep(params.truncate_prompt_tokens, max(max_model_len - reply_tokens, 1))
        markup = None
        if params.thinking_token_budget is not None and not isinstance(prompt, Chat):
            name = "thinking_token_budget"
            raise InvalidRequestError(f"{name} applies only to a chat", name)
        if isinstance(prompt, PromptEmbeds):
            _check_embeds_params(params)
            if self._model.per_layer_size:
                raise InvalidRequestError(
                    "this model's layers look up token ids, which prompt_embeds lacks",
                    "prompt_embeds",
                )
            hidden_size = self._model.hidden_size
            spans = [await asyncio.to_thread(read_embeds, prompt.data, hidden_size, keep)]
            tokens = [-1] * spans[0].length
        else:
            max_length = max_model_len if keep is None else math.inf  # Truncation lifts the limit.
            if isinstance(prompt, Chat):
                await offload(self.readable.check_question, prompt)
            tokens, text, spans, chat = await self._encode(
                prompt, params.add_special_tokens, max_length, params.cache_salt
            )
            if not tokens or prompt == "":
                raise InvalidRequestError(f"{field} must not be empty", field)
            await _check_ids(field, tokens, self._model.token_count)
            if chat is not None and not chat.raw_reply:
                sampling, markup = await self._planner.plan(chat, text or "", params, sampling)
            elif chat is not None:
                sampling = await self._planner.plan_raw(chat, text or "", params, sampling)
            if spans:
                _check_adapter_for_images(adapter)
                text = None
            if keep is not None and keep < len(tokens):
                (tokens, spans), text = _truncate(tokens, spans, keep), None
        if len(tokens) + reply_tokens > max_model_len:
            detail = (
                f"{len(tokens)} tokens > {max(max_model_len - reply_tokens, 0)} maximum, "
                f"since the reply needs room for {reply_tokens}"
            )
            at_fault = field if len(tokens) >= max_model_len else reply_field
            raise _context_length_error(max_model_len, detail, at_fault)
        _check_prompt_logprobs(len(tokens), params)
        echo = ""
        if params.echo:
            echo = text or await offload(decode, self.vocabulary, tokens, False, size=len(tokens))
        max_tokens = self._resolve_max_tokens(prompt, params, available=max_model_len - len(tokens))
        if markup is not None and markup.calls is not None:
            unenforced += markup.calls.unenforced
        log_each("not enforcing the schema keyword", unenforced)
        return Job(
            params=params,
            sampling=replace(sampling, max_tokens=max_tokens, seed=seed),
            stops=stops,
            prompt=tokens,
            spans=spans,
            context=_detokenizer_context(prompt, tokens, params),
            echo=echo,
            markup=markup,
            adapter=adapter,
            unenforced=unenforced,
        )

    async def _encode(
        self,
        prompt: str | list[int] | Chat,
        add_special_tokens: bool,
        max_length: float = math.inf,
        cache_salt: str | None = None,
    ) -> _Encoded:
        """Tokenizes a prompt. One that is plainly longer than `max_length` is refused early."""
        if isinstance(prompt, list):
            return _Encoded(prompt, None, [], None)
        if isinstance(prompt, str):
            _check_text(prompt, "prompt", max_length, self.vocabulary.max_token_bytes)
            tokens = await self.tokenizer.encode(prompt, add_special_tokens)
            return _Encoded(tokens, prompt, [], None)
        images = None
        if self.images is not None:
            check_tokens = partial(_check_image_tokens, max_length)
            prompt, images = await self.images.take(prompt, cache_salt, check_tokens)
        text = await (images.render(self.tokenizer) if images else self.tokenizer.render(prompt))
        _check_text(text, "messages", max_length, self.vocabulary.max_token_bytes)
        tokens = await self.tokenizer.encode_chat(prompt, text)
        tokens, spans = await offload(images.expand, tokens) if images else (tokens, [])
        return _Encoded(tokens, text, spans, prompt)

    def _resolve_max_tokens(self, prompt: Prompt, params: SamplingParams, available: int) -> int:
        """Returns the request's `max_tokens` or else a default, cut to `available` tokens."""
        limit = self.defaults.max_tokens_limit
        if limit is not None:
            if params.min_tokens > limit:
                message = f"min_tokens must not exceed this server's max_new_tokens ({limit})"
                raise InvalidRequestError(message, "min_tokens")
            available = min(available, limit)
        if params.max_tokens is not None:
            return available if params.max_tokens == NO_LIMIT else min(params.max_tokens, available)
        default = available if isinstance(prompt, Chat) else DEFAULT_MAX_TOKENS
        return min(max(self.defaults.max_new_tokens or default, params.min_tokens), available)


def _batches(prompts: Sequence[Prompt]) -> Iterator[slice]:
    """Cuts the prompts into runs that are quick to tokenize, and end at any long prompt."""
    start = length = 0
    for end, prompt in enumerate(prompts, 1):
        # A chat's length is not known until it is rendered.
        length += len(prompt) if isinstance(prompt, str | list) else _BATCH_LENGTH // 8
        if length >= _BATCH_LENGTH or end in (start + MAX_BATCH, len(prompts)):
            yield slice(start, end)
            start, length = end, 0


async def _check_ids(field: str, ids: list[int], token_count: int) -> None:
    await offload(check_token_ids, field, ids, token_count, size=len(ids) // 4)


def _check_text(text: str, field: str, max_length: float, max_token_bytes: int) -> None:
    """Refuses a text that is too long to tokenize, or to fit even in tokens of the longest kind."""
    if len(text) > max_length * max_token_bytes:
        raise _context_length_error(int(max_length), f"it has {len(text)} characters", field)
    if len(text) > MAX_TEXT_BYTES or text_bytes(text) > MAX_TEXT_BYTES:
        message = f"{field} is too long: at most {MAX_TEXT_BYTES} bytes of text are tokenized"
        raise InvalidRequestError(message, field)


def _check_image_tokens(max_length: float, tokens: int) -> None:
    if tokens > max_length:
        detail = f"{tokens} tokens > {max_length} maximum, counting only its images"
        raise _context_length_error(int(max_length), detail, "messages")


def _truncate(tokens: list[int], spans: list[Span], keep: int) -> tuple[list[int], list[Span]]:
    """Keeps a prompt's last `keep` tokens, or fewer if that would cut through a picture."""
    cut = max(len(tokens) - keep, 0)
    cut = next((span.end for span in spans if span.start < cut < span.end), cut)
    if tokens and cut == len(tokens):
        name = "truncate_prompt_tokens"
        raise InvalidRequestError(f"{name} would leave only a part of an image", name)
    kept = [replace(span, start=span.start - cut) for span in spans if span.start >= cut]
    return tokens[cut:], kept


def _check_adapter_for_images(adapter: Adapter | None) -> None:
    if adapter is not None and adapter.changes_tower:
        message = "this adapter also changes the vision tower, which is not supported for images"
        raise InvalidRequestError(message, "adapter")


def _check_prompt_logprobs(prompt_tokens: int, params: SamplingParams) -> None:
    top = params.prompt_logprobs
    if top is not None and prompt_tokens * (top + 1) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"a prompt may have at most {MAX_PROMPT_LOGPROBS} logprobs, but this one has "
            f"{prompt_tokens} tokens with {top + 1} each; ask for fewer top logprobs",
            "prompt_logprobs",
        )


def _prompt_field(prompt: Prompt) -> str:
    """Returns the name of the request field that holds this kind of prompt, for errors."""
    if isinstance(prompt, Chat):
        return "messages"
    return "prompt_embeds" if isinstance(prompt, PromptEmbeds) else "prompt"


def _room_for_reply(params: SamplingParams) -> tuple[int, str]:
    """Returns how many tokens the prompt must leave for the reply, and the field that says so."""
    limit = params.max_tokens
    # Truncating to what fits is how a request asks for room for all of its `max_tokens`.
    if limit == 0 or (params.truncate_prompt_tokens == -1 and limit not in (None, NO_LIMIT)):
        return limit or 0, "max_tokens"
    return max(params.min_tokens, 1), "min_tokens"


def _tokens_to_keep(truncate: int | None, available: int) -> int | None:
    """Returns how many of the prompt's last tokens to keep, or None to keep them all."""
    if truncate is not None and truncate < 1 and truncate != -1:
        raise InvalidRequestError(
            f"truncate_prompt_tokens must be at least 1, or -1 for what fits, not {truncate}",
            "truncate_prompt_tokens",
        )
    return available if truncate == -1 else truncate


def _check_embeds_params(params: SamplingParams) -> None:
    if params.echo or params.prompt_logprobs is not None:
        field = "echo" if params.echo else "prompt_logprobs"
        raise InvalidRequestError(f"{field} needs token ids, which prompt_embeds lacks", field)


def _detokenizer_context(
    prompt: Prompt, tokens: list[int], params: SamplingParams
) -> list[int] | None:
    """Returns the tokens that the reply's text continues, as `Detokenizer` takes them."""
    # None keeps a leading space. A grammar has matched the tokens' exact bytes, so it needs that.
    if isinstance(prompt, PromptEmbeds) or params.structured_outputs is not None:
        return None
    # A new message has no context, which drops the space that SentencePiece puts before a text.
    starts_message = isinstance(prompt, Chat) and not (prompt.continue_final_message or params.echo)
    return [] if starts_message else tokens


def _context_length_error(max_model_len: int, detail: str, field: str) -> InvalidRequestError:
    # Clients recognise this error by its code, its first words, or "prompt is too long".
    # Claude Code also reads "N tokens > M" after that, to learn how much of its history to compact.
    advice = f" or lower {field}" if field in ("max_tokens", "min_tokens") else ""
    return InvalidRequestError(
        f"This model's maximum context length is {max_model_len} tokens. However, the prompt is "
        f"too long: {detail}. Shorten it{advice}.",
        field,
        "context_length_exceeded",
    )
