"""Implements `LLM`, which has the methods of vLLM's class of that name.

It starts a server of its own, and calls it through a `Client`. The server stops when the object is
closed or collected, and when the program ends in any way.
"""

import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Self, TypedDict, Unpack

from msgspec.structs import replace

from headrace.client import calls
from headrace.client.sync_client import Client
from headrace.errors import InvalidRequestError
from headrace.ipc.client_messages import (
    Describe,
    Description,
    PauseMode,
    UpdateWeights,
    WakeTag,
    WeightState,
)
from headrace.launcher.cluster import Cluster
from headrace.offline.adapters import Adapters, LoRARequest
from headrace.offline.arguments import read_arguments
from headrace.offline.batches import run_batch
from headrace.offline.inputs import (
    Input,
    for_each_prompt,
    read_conversations,
    read_prompts,
    read_tokenization,
    with_vllm_defaults,
)
from headrace.offline.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    Output,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    candidates,
    completion_output,
)
from headrace.offline.pooling import pool_rows, read_pairs
from headrace.params import Chat, SamplingParams
from headrace.pooling import PoolingParams, PoolingTask
from headrace.results import Completion

_KEPT_ADAPTERS = 16

Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Progress = bool | Callable[..., Any]
"""Whether to show a progress bar, or a function to call in place of `tqdm`."""


class PoolingOptions(TypedDict, total=False):
    """The keywords of `embed`, `classify` and `score`."""

    use_tqdm: Progress
    pooling_params: PoolingParams | Sequence[PoolingParams] | None
    tokenization_kwargs: Mapping[str, Any] | None
    truncate_prompt_tokens: int | None
    lora_request: None


class ServedModel(NamedTuple):
    """What `LLM.model_config` says of the model."""

    model: str
    dtype: str
    max_model_len: int


class LLM:
    """A model to run batches on. The keywords are vLLM's, or the flags of `headrace serve`."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        self._config = config = read_arguments({"model": model} | arguments)
        cluster = Cluster(config)
        self.client = Client(cluster.socket)
        """The client of this object's server, for what vLLM's API lacks, such as streams."""
        self._stop = weakref.finalize(self, _stop, self.client, cluster)
        kept = max(config.max_loras or 0, _KEPT_ADAPTERS) if config.enable_lora else 0
        self._adapters = Adapters(self.client, kept)
        self._weights_path: str | os.PathLike[str] | None = None
        self._request_ids = map(str, itertools.count())
        self._description = info = self.client._call(Describe(0), Description)
        self.model_config = ServedModel(config.model, info.dtype, info.max_model_len)

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns a result for each prompt, in order. A prompt is text, token ids or a dict.

        None of them has images, so `mm_processor_kwargs` has no effect.
        """
        inputs = read_prompts(prompts)
        return self._generate(
            inputs, sampling_params, use_tqdm, lora_request, priority, tokenization_kwargs
        )

    def chat(
        self,
        messages: Iterable[Any],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many. Any reasoning and tool calls stay in the text."""
        if chat_template not in (None, self._description.chat_template):
            message = "chat_template is not supported in a call; give it to LLM()"
            raise InvalidRequestError(message, "chat_template")
        if (tokenization_kwargs or {}).get("add_special_tokens"):
            name = "add_special_tokens"
            raise InvalidRequestError(f"{name} must be false: the chat template adds them", name)
        chat = Chat(
            [],
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
            raw_reply=True,
        )
        inputs = [Input(replace(chat, messages=each)) for each in read_conversations(messages)]
        return self._generate(
            inputs, sampling_params, use_tqdm, lora_request, priority, tokenization_kwargs
        )

    def embed(
        self, prompts: Any, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Returns each prompt's embedding, as `outputs.embedding`."""
        return self._pool("embed", read_prompts(prompts), None, EmbeddingOutput, **options)

    def classify(
        self, prompts: Any, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Returns each prompt's probability for each label, as `outputs.probs`."""
        return self._pool("classify", read_prompts(prompts), None, ClassificationOutput, **options)

    def score(
        self, queries: Any, documents: Any, /, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Returns each document's `outputs.score`, against one query for all or one for each."""
        texts, inputs = read_pairs(queries, documents)
        return self._pool("score", inputs, texts, lambda row: ScoringOutput(row[0]), **options)

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the parameters of a call that gives none, from the model's generation config."""
        return with_vllm_defaults(self._description.defaults)

    def get_tokenizer(self) -> Any:
        """Returns transformers' tokenizer for the model, with the server's chat template."""
        return self._tokenizer

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forgets every cached prefix, in host memory too. Unlike vLLM's, it always succeeds."""
        self.client.reset_prefix_cache(reset_running_requests)
        return True

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Frees the GPU's memory. Level 1 keeps the weights on the host, and level 2 does not."""
        self.client.sleep(level, mode)

    def wake_up(self, tags: Sequence[WakeTag] | None = None) -> bool:
        """Takes back all memory, or the parts that `tags` name. Returns whether all is awake."""
        self.client.wake_up(tags)
        return not self.client.is_sleeping()

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Runs "reload_weights", from `weights_path`, `weights_iterator` or the last folder."""
        if method != "reload_weights":
            message = f"collective_rpc supports only the method 'reload_weights', not {method!r}"
            raise InvalidRequestError(message, "method")
        self._reload_weights(*args, **kwargs or {})
        return [None] * self._config.tensor_parallel_size

    def close(self) -> None:
        """Stops the server, and waits until its processes are gone."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer  # This takes seconds, so only its users pay.

        tokenizer: Any = AutoTokenizer.from_pretrained(
            self._description.tokenizer_folder,
            trust_remote_code=self._config.trust_remote_code,
            mistral_format=False,
        )
        if self._config.chat_template or not tokenizer.chat_template:
            tokenizer.chat_template = self._description.chat_template
        return tokenizer

    @cached_property
    def _token_names(self) -> list[str]:
        return self.client._call(Describe(0, token_names=True), Description).token_names

    def _reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, Any]] | None = None,
        weights_path: str | os.PathLike[str] | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if not is_checkpoint_format:
            name = "is_checkpoint_format"
            raise InvalidRequestError(f"{name} must be true: weights need their own names", name)
        if source := weights_iterator or weights_path or self._weights_path:
            self.client.update_weights(source)
            self._weights_path = weights_path or self._weights_path
        else:  # With no folder, the server reads the one that it started on.
            self.client._call(UpdateWeights(0), WeightState)

    def _generate(
        self,
        inputs: list[Input],
        given: Params,
        use_tqdm: Progress,
        lora_request: LoRARequests,
        priority: int | Sequence[int] | None,
        tokenization_kwargs: Mapping[str, Any] | None,
    ) -> list[RequestOutput]:
        if not (count := len(inputs)):
            return []
        shared = self.get_default_sampling_params() if given is None else given
        adapters = for_each_prompt(lora_request, count, "lora_request")
        tokenization = read_tokenization(tokenization_kwargs, SamplingParams)
        names = self._adapters.load(adapters)
        params = [
            with_vllm_defaults(
                each,
                adapter=names.get(adapter),
                priority=rank,
                cache_salt=input.cache_salt,
                **tokenization,
            )
            for input, each, adapter, rank in zip(
                inputs,
                for_each_prompt(shared, count, "sampling_params"),
                adapters,
                for_each_prompt(priority, count, "priority"),
                strict=True,
            )
        ]
        # The server checks each set of parameters, and compiles its grammar, once.
        distinct = params[0] if params.count(params[0]) == count else params
        batch = calls.generate([each.prompt for each in inputs], distinct, stream=False)
        ids = list(itertools.islice(self._request_ids, count))
        unfinished: dict[int, dict[int, Completion]] = {}
        results: dict[int, RequestOutput] = {}
        choices = run_batch(self.client._connection, batch)
        with closing(choices), _progress(use_tqdm, count) as advance:
            for index, number, done in choices:
                (found := unfinished.setdefault(index, {}))[number] = done
                if len(found) == params[index].n:
                    replies = [each for _, each in sorted(unfinished.pop(index).items())]
                    results[index] = self._result(
                        ids[index], inputs[index], params[index], adapters[index], replies
                    )
                    advance(1)
        return [results[index] for index in range(count)]

    def _pool(
        self,
        task: PoolingTask,
        inputs: list[Input],
        queries: Sequence[str] | None,
        make_output: Callable[[list[float]], Output],
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: None = None,
    ) -> list[PoolingRequestOutput[Output]]:
        if lora_request is not None:
            raise InvalidRequestError(f"lora_request is not supported by {task}", "lora_request")
        settings = {"truncate_prompt_tokens": truncate_prompt_tokens, **(tokenization_kwargs or {})}
        changes = read_tokenization(settings, PoolingParams)
        given = for_each_prompt(pooling_params or PoolingParams(), len(inputs), "pooling_params")
        params = [
            replace(each, **changes, cache_salt=input.cache_salt or each.cache_salt)
            for each, input in zip(given, inputs, strict=True)
        ]
        results = []
        with _progress(use_tqdm, len(inputs)) as advance:
            for row, tokens in pool_rows(self.client, task, inputs, queries, params):
                id = next(self._request_ids)
                results.append(PoolingRequestOutput(id, make_output(row), tokens))
                advance(1)
        return results

    def _result(
        self,
        id: str,
        input: Input,
        params: SamplingParams,
        adapter: LoRARequest | None,
        replies: list[Completion],
    ) -> RequestOutput:
        first, text = replies[0], input.text
        if isinstance(input.prompt, Chat):
            text = self.client.detokenize(first.prompt_token_ids or [])
        scores = first.prompt_logprobs
        names = self._token_names if scores or params.logprobs is not None else []
        by_position = [candidates(entry, names) if entry else None for entry in scores or ()]
        return RequestOutput(
            id,
            text,
            first.prompt_token_ids,
            by_position or None,
            [completion_output(*each, params.detokenize, names) for each in enumerate(replies)],
            first.cached_tokens,
            adapter,
        )


def _stop(client: Client, cluster: Cluster) -> None:
    client.close()
    cluster.close()


@contextmanager
def _progress(use_tqdm: Progress, total: int) -> Iterator[Callable[[int], object]]:
    """Shows a bar if it is asked for, and yields the function that counts finished prompts."""
    if not use_tqdm:
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    make_bar: Callable[..., Any] = use_tqdm if callable(use_tqdm) else tqdm
    with closing(make_bar(total=total, desc="Processed prompts", dynamic_ncols=True)) as bar:
        yield bar.update
