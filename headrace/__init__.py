"""Headrace is an LLM serving engine. The names exported here are its whole public Python API.

`launch` starts a server, and `Client` or `AsyncClient` talks to one. `LLM` does both, behind
vLLM's offline API. None of them imports torch. The package also holds the command line, the
launcher, and the code that the processes share.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace.client.sync_client import Client, Stream
from headrace.errors import (
    ControlError,
    GenerationError,
    HeadraceError,
    InvalidRequestError,
    ServerUnavailableError,
    StartupError,
)
from headrace.launcher.cluster import Cluster, launch
from headrace.params import Chat, PromptEmbeds, SamplingParams, StructuredOutputs
from headrace.pooling import Classification, Pooled, PoolingParams, Ranked
from headrace.results import Completion, Logprobs, ToolCall, WeightVersionSpan

StructuredOutputsParams = StructuredOutputs  # vLLM's name.

# Every server process imports this package as it starts, so these modules load on first use.
_LAZY_NAMES = {
    "headrace.client.async_client": ("AsyncClient", "AsyncStream"),
    "headrace.offline.adapters": ("LoRARequest",),
    "headrace.offline.inputs": ("TextPrompt", "TokensPrompt"),
    "headrace.offline.llm": ("LLM",),
    "headrace.offline.outputs": (
        "CompletionOutput",
        "Logprob",
        "PoolingRequestOutput",
        "RequestOutput",
    ),
}

if TYPE_CHECKING:
    from headrace.client.async_client import AsyncClient, AsyncStream
    from headrace.offline.adapters import LoRARequest
    from headrace.offline.inputs import TextPrompt, TokensPrompt
    from headrace.offline.llm import LLM
    from headrace.offline.outputs import (
        CompletionOutput,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
    )
else:

    def __getattr__(name: str) -> type:
        for module, names in _LAZY_NAMES.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncStream",
    "Chat",
    "Classification",
    "Client",
    "Cluster",
    "Completion",
    "CompletionOutput",
    "ControlError",
    "GenerationError",
    "HeadraceError",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "Logprobs",
    "Pooled",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptEmbeds",
    "Ranked",
    "RequestOutput",
    "SamplingParams",
    "ServerUnavailableError",
    "StartupError",
    "Stream",
    "StructuredOutputs",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "WeightVersionSpan",
    "launch",
]
