"""Keeps the model names that requests may ask for: the base model's, and each LoRA adapter's.

Only this module knows an adapter by its name. Everything after it uses the digest of the adapter's
contents, so unloading or replacing a name does not affect a request that was already accepted.
"""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from headrace.checkpoint.adapter_files import find_adapter
from headrace.checkpoint.model_config import ModelConfig
from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError, StartupError
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.inputs.adapter_reader import read_adapter
from headrace.ipc.payloads import Adapter
from headrace.params import SamplingParams

_NAMES_SHOWN = 10


@dataclass(frozen=True)
class LoadedAdapter:
    """An adapter, and the path or repository that it was loaded from."""

    source: str
    adapter: Adapter


class ModelCatalog:
    """Looks up, loads and unloads adapters by name. It starts with those of `--lora-modules`."""

    def __init__(self, config: ServerConfig, model: ModelConfig, engine: EngineClient) -> None:
        self.base_names = config.served_names
        """Every name under which the base model is served."""
        self.base = self.base_names[0]
        """The base model's name in replies."""
        self.entries: dict[str, LoadedAdapter] = {}
        self.loading: list[str] = []
        """The names whose loads have begun, which no other model may take meanwhile."""
        self._config, self._model = config, model
        self._max_ranks = config.max_lora_rank or 0, config.max_expert_lora_rank or 0
        self._engine = engine
        self._load_lock = asyncio.Lock()
        for name, folder in config.lora_modules.items():
            try:
                self._check_name_free(name)
                self._register(name, folder, read_adapter(Path(folder), model, *self._max_ranks))
            except (StartupError, InvalidRequestError) as error:
                raise StartupError(f"the adapter {name!r} cannot be loaded: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self.base_names or name in self.entries

    def choose(self, model: str | None, params: SamplingParams | None = None) -> str:
        """Checks an HTTP request's `model`, and returns the model name to put in the reply.

        If `model` names an adapter, `params.adapter` is set to it.
        """
        if params is not None and params.adapter is not None:
            raise InvalidRequestError(
                "adapter is not a field here; name it as the model", "adapter"
            )
        if model is None or model in self.base_names:
            return self.base
        self.find(model, "model")
        if params is not None:
            params.adapter = model
        return model

    def find(self, name: str, field: str) -> Adapter:
        """Returns the adapter called `name`. `field` is the request field that an error names."""
        if name not in self.entries:
            base_names = self.base_names if field == "model" else []
            raise unknown_name_error(name, [*base_names, *self.entries], field)
        return self.entries[name].adapter

    async def load(self, name: str, source: str, replace: bool) -> None:
        """Reads an adapter on another thread and serves it as `name` once the workers have it.

        With `replace`, the name may be that of a loaded adapter, which stays if the load fails. The
        load goes on if its caller is cancelled.
        """
        self.loading.append(name)
        task = asyncio.create_task(self._load(name, source, replace))
        task.add_done_callback(lambda _: self.loading.remove(name))
        await asyncio.shield(task)

    async def _load(self, name: str, source: str, replace: bool) -> None:
        def read() -> Adapter:
            return read_adapter(find_adapter(source, self._config), self._model, *self._max_ranks)

        async with self._load_lock:
            if not (replace and name in self.entries):
                self._check_name_free(name)
            try:
                adapter = await asyncio.to_thread(read)
            except (StartupError, ValueError, RecursionError) as error:
                message = f"the adapter {name!r} cannot be loaded: {error}"
                raise InvalidRequestError(message, "lora_path") from None
            self._engine.adapters.hold(adapter)
            try:
                await self._engine.confirm_adapter(adapter.digest)
                self._register(name, source, adapter)
            finally:
                self._engine.adapters.release(adapter.digest)

    def unload(self, name: str) -> None:
        """Frees the name. Requests that are using the adapter keep it until they end."""
        self._engine.adapters.release(self.find(name, "lora_name").digest)
        del self.entries[name]

    def _check_name_free(self, name: str) -> None:
        if name in self:
            raise InvalidRequestError(f"the name {name!r} is in use", "lora_name")

    def _register(self, name: str, source: str, adapter: Adapter) -> None:
        # The new reference is taken first, so that replacing an adapter by itself never drops it.
        adapter = self._engine.adapters.hold(adapter)
        if name in self.entries:
            self.unload(name)
        self.entries[name] = LoadedAdapter(source, adapter)


def unknown_name_error(name: str, known: list[str], field: str) -> InvalidRequestError:
    """Returns the error for a model's or an adapter's name in `field` that is not `known`."""
    kind = "model" if field == "model" else "adapter"
    shown = ", ".join(map(repr, known[:_NAMES_SHOWN])) or "none"
    if len(known) > _NAMES_SHOWN:
        shown += " and more"
    message = f"the {kind} {name!r} does not exist; this server has {shown}"
    return InvalidRequestError(message, field, "model_not_found")
