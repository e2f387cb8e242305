"""Validates and tokenizes the calls to a pooling model, and starts them.

The HTTP routes and the ZeroMQ server share this, as they share `InputProcessor` for generation. A
call is accepted or refused as a whole, before the scheduler hears of any part of it.
"""

import math
from itertools import chain

from msgspec.structs import replace

from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.pooling.both_uses import warn_of_only_generating
from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError, StartupError
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.inputs.ranges import RANGES, check_range
from headrace.frontend.inputs.sampling import check_cache_salt
from headrace.frontend.pooling.framing import read_frame
from headrace.frontend.pooling.inputs import Inputs
from headrace.frontend.pooling.job import PoolingJob, Prompt
from headrace.frontend.pooling.named_prompts import choose_prompt
from headrace.frontend.pooling.pair_template import find_pair_template
from headrace.frontend.pooling.prompts import ModelText, PromptBuilder
from headrace.frontend.pooling.run import PoolingRun
from headrace.frontend.text.tokenizer import Tokenizer
from headrace.pooling import PoolingParams, PoolingTask

# A call keeps this many tokens in each replica's queue: enough that no step waits for the frontend,
# and few enough that another caller's text does not wait long behind them.
_GPU_WINDOW, _CPU_WINDOW = 2**17, 2**13
_WINDOW_STEPS = 4


class PoolingProcessor:
    """The entry point that all APIs share for embedding, classifying, scoring and reranking."""

    def __init__(
        self, model: ModelConfig, tokenizer: Tokenizer, config: ServerConfig, engine: EngineClient
    ) -> None:
        assert model.pooling is not None
        self._pooling = pooling = model.pooling
        self._engine = engine
        self._step_tokens = config.max_num_batched_tokens or 0
        scores = pooling.task == "classify" and pooling.size == 1
        self.tasks: tuple[str, ...] = ("score", "classify") if scores else (pooling.task,)
        self.labels = pooling.labels
        if pooling.lower_case:
            tokenizer.use_lower_case()
        loaded, template = tokenizer.loaded, None
        if scores:
            source, from_flag = tokenizer.template.default_source, config.chat_template is not None
            template = find_pair_template(loaded, source, from_flag, model)
        frames = read_frame(loaded, pair=False), read_frame(loaded, pair=True)
        self._text = ModelText(tokenizer, pooling, model.token_count, *frames, template)

    async def prepare(
        self,
        task: PoolingTask,
        params: PoolingParams,
        inputs: Inputs,
        queries: Inputs | None = None,
    ) -> PoolingJob:
        """Validates a call, and returns its job.

        To score or rerank, `inputs` are the documents, and `queries` has one text or one for each.
        """
        self._engine.require_capacity()
        context = self._engine.info.max_model_len
        builder = PromptBuilder(
            self._text, params, min(context, self._pooling.max_length or context)
        )
        self._check_params(task, params)
        inputs.check_count()
        count = len(inputs.items)
        if task in ("embed", "classify"):
            if queries is not None:
                raise InvalidRequestError(f"{task} takes no {queries.field}", queries.field)
            prompts = await builder.singles(inputs, self._prompt(params, params.input_type))
            width = params.dimensions or self._pooling.dimensions or self._pooling.size
            job = PoolingJob(prompts=prompts, params=params, count=count, width=width)
        elif queries is None or len(queries.items) not in (1, count):
            field = queries.field if queries else "queries"
            message = f"{field} must be one text, or have one for each of the {count} in "
            raise InvalidRequestError(message + inputs.field, field)
        elif self._pooling.task == "embed":
            job = await self._cosine_job(builder, task, params, queries, inputs)
        else:
            prompts = await self._pair_prompts(builder, params, queries, inputs)
            job = PoolingJob(prompts=prompts, params=params, count=count, width=1)
        self._engine.require_capacity()  # A burst of calls may all have passed the check above.
        return job

    def start(self, job: PoolingJob) -> PoolingRun:
        """Returns the job's run. Use it in a `with` block, and read from it."""
        window = _CPU_WINDOW if self._engine.info.device == "cpu" else _GPU_WINDOW
        window = max(window, _WINDOW_STEPS * self._step_tokens)
        return PoolingRun(self._engine, job, window)

    def lacks_special_tokens(self, tokens: list[int]) -> bool:
        """Returns whether token ids lack those that the model's tokenizer puts around any text."""
        return self._text.frame.inside(tokens) is None

    def _prompt(self, params: PoolingParams, input_type: str | None = None) -> str:
        return choose_prompt(self._pooling, params, input_type)

    async def _cosine_job(
        self,
        builder: PromptBuilder,
        task: PoolingTask,
        params: PoolingParams,
        queries: Inputs,
        documents: Inputs,
    ) -> PoolingJob:
        """Returns the job by which an embedding model scores. Only a search has two sides."""
        sides = ("query", "document") if task == "rerank" else (None, None)
        for_query, for_document = (self._prompt(params, side) for side in sides)
        firsts = await builder.singles(queries, for_query, params.max_tokens_per_query)
        seconds = await builder.singles(documents, for_document, params.max_tokens_per_doc)
        shared = len(firsts) == 1
        return PoolingJob(
            prompts=firsts + seconds if shared else list(chain(*zip(firsts, seconds, strict=True))),
            params=params,
            count=len(seconds),
            width=1,
            cosine="with_first" if shared else "in_pairs",
        )

    async def _pair_prompts(
        self, builder: PromptBuilder, params: PoolingParams, queries: Inputs, documents: Inputs
    ) -> list[Prompt]:
        prompt = self._prompt(params)
        if template := self._text.template:
            instruction = params.instruction or prompt
            return await builder.rendered_pairs(template, queries, documents, instruction)
        if self._pooling.from_tokens:
            raise InvalidRequestError(
                "this model scores a pair only in the prompt that it was trained on; start the "
                'server with a --chat-template that writes the roles "query" and "document"'
            )
        return await builder.pairs(queries, documents, prompt)

    def _check_params(self, task: PoolingTask, params: PoolingParams) -> None:
        pooling, has_pairs = self._pooling, task in ("score", "rerank")
        for name, applies, subject in (
            ("dimensions", pooling.task == "embed", "an embedding model"),
            ("instruction", has_pairs and self._text.template, "a reranker that has a template"),
            ("input_type", not has_pairs, "embedding and classifying"),
            ("max_tokens_per_query", has_pairs, "scoring and reranking"),
            ("max_tokens_per_doc", has_pairs, "scoring and reranking"),
        ):
            if not applies and getattr(params, name) not in (None, ""):
                raise InvalidRequestError(f"{name} applies only to {subject}", name)
        check_range("dimensions", params.dimensions, (1, pooling.size))
        sizes = pooling.matryoshka_dimensions
        if sizes and params.dimensions not in (None, pooling.size, *sizes):
            message = f"dimensions must be one of {', '.join(map(str, sizes))} for this model"
            raise InvalidRequestError(message, "dimensions")
        if params.truncate_prompt_tokens != -1:
            check_range("truncate_prompt_tokens", params.truncate_prompt_tokens, (1, math.inf))
        check_range("max_tokens_per_query", params.max_tokens_per_query, (1, math.inf))
        check_range("max_tokens_per_doc", params.max_tokens_per_doc, (1, math.inf))
        check_range("priority", params.priority, RANGES["priority"])
        check_cache_salt(params.cache_salt)


def make_pooling_processor(
    model: ModelConfig, tokenizer: Tokenizer, config: ServerConfig, engine: EngineClient
) -> PoolingProcessor | None:
    """Returns None for a model that only generates."""
    if not model.also_pools:
        return PoolingProcessor(model, tokenizer, config, engine) if model.pooling else None
    # Here --chat-template may be meant for chats, so pairs use it only if it names their roles.
    model, config = replace(model, pooling=model.also_pools), replace(config, chat_template=None)
    try:
        return PoolingProcessor(model, tokenizer, config, engine)
    except StartupError as error:
        warn_of_only_generating(error)
        return None
