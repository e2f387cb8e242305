"""Defines `LoRARequest`, and loads the adapters that `LLM`'s calls name.

An adapter is read once, and again only if `load_inplace` asks. The least recently used ones are
unloaded, so a training loop that names a new adapter at each step does not fill the memory.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from headrace.client.sync_client import Client
from headrace.errors import InvalidRequestError


@dataclass(frozen=True)
class LoRARequest:
    """Names the LoRA adapter for a prompt. `lora_path` is a folder or a repository on the hub."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False
    """Whether each call reads the adapter's files again."""


class Adapters:
    """The adapters that one `LLM` has loaded."""

    def __init__(self, client: Client, capacity: int) -> None:
        """`capacity` is how many adapters stay loaded between calls. It is 0 without LoRA."""
        self._client = client
        self._capacity = capacity
        self._loaded: dict[str, None] = {}  # The server's names, with the last used at the end.

    def load(self, requests: Iterable[LoRARequest | None]) -> dict[LoRARequest | None, str]:
        """Loads what one call needs, and returns the server's name for each of its adapters."""
        names: dict[LoRARequest | None, str] = {}
        for request in filter(None, dict.fromkeys(requests)):
            if not self._capacity:
                raise InvalidRequestError("lora_request needs enable_lora=True", "lora_request")
            path = os.fspath(request.lora_path)
            names[request] = name = f"{request.lora_name} ({request.lora_int_id}, {path})"
            if request.load_inplace or name not in self._loaded:
                # The server's working directory is the one that this program had at the start.
                source = os.path.abspath(path) if os.path.exists(path) else path
                self._client.load_adapter(name, source, replace=True)
            self._loaded.pop(name, None)
            self._loaded[name] = None
        while len(self._loaded) > max(self._capacity, len(names)):
            del self._loaded[oldest := next(iter(self._loaded))]
            self._client.unload_adapter(oldest)
        return names
