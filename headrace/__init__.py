"""Headrace is an LLM serving engine. The names exported here are its whole public Python API.

`launch` starts a server, and `Client` or `AsyncClient` talks to one. None of them imports torch.
The package also holds the command line, the launcher, and the code that the processes share.
"""

from typing import TYPE_CHECKING

from headrace.client.sync_client import Client, Stream
from headrace.errors import (
    GenerationError,
    HeadraceError,
    InvalidRequestError,
    ServerUnavailableError,
    StartupError,
)
from headrace.launcher.cluster import Cluster, launch
from headrace.params import Chat, PromptEmbeds, SamplingParams, StructuredOutputs
from headrace.pooling import Classification, Pooled, Ranked
from headrace.results import Completion, Logprobs, ToolCall

if TYPE_CHECKING:
    from headrace.client.async_client import AsyncClient, AsyncStream
else:

    def __getattr__(name: str) -> type:
        """Imports the asyncio client on first use.

        Every server process imports this package as it starts, and asyncio would slow each down.
        """
        if name not in ("AsyncClient", "AsyncStream"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from headrace.client import async_client

        return getattr(async_client, name)


__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Chat",
    "Classification",
    "Client",
    "Cluster",
    "Completion",
    "GenerationError",
    "HeadraceError",
    "InvalidRequestError",
    "Logprobs",
    "Pooled",
    "PromptEmbeds",
    "Ranked",
    "SamplingParams",
    "ServerUnavailableError",
    "StartupError",
    "Stream",
    "StructuredOutputs",
    "ToolCall",
    "launch",
]
