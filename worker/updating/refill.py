"""Matches one update's tensors to one part of the model, and runs that part's loaders on them.

An update may come all at once from a folder, or tensor by tensor. In the second case a loader runs
as soon as its tensors are there, and they are then let go, so no second model piles up.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.tensor_names import is_buffer
from headrace.errors import StartupError
from headrace.worker.loading.checkpoint import (
    FLOATS,
    Checkpoint,
    Header,
    LoadRequest,
    ReadFn,
    describe_names,
    run_requests,
)
from headrace.worker.updating.sources import Source, list_sources

_TABLES = ("model.embed_tokens.weight", "lm_head.weight")


class Announced(NamedTuple):
    """What is known of an update's tensor before its values are."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(eq=False)
class ModelPart:
    """The text model, its MTP head, its vision tower, or a draft head's copy of its tables."""

    checkpoint: Checkpoint
    model: ModelConfig
    optional: bool = False
    """Whether an update may leave out all of it."""
    shares_names: bool = False
    """Whether the tensors that it does not know are another part's."""

    @cached_property
    def tied(self) -> tuple[str, ...]:
        return _TABLES if self.model.tied_embeddings and not self.optional else ()

    @property
    def has_both_tables(self) -> bool:
        """Whether the embedding and the LM head are separate tensors, even if they are tied."""
        return self.sources.keys() >= set(_TABLES)

    @cached_property
    def sources(self) -> dict[str, list[Source]]:
        stored = {name: self.checkpoint.headers[name] for name in self.checkpoint.expected}
        return list_sources(stored, self.model, self.tied)

    @cached_property
    def users(self) -> dict[str, list[str]]:
        """By the name of an update's tensor, the stored tensors that it can be a source of."""
        users: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for name, sources in self.sources.items():
            for source in sources:
                for each in source.inputs:
                    users[each][name] = None
        return {name: list(each) for name, each in users.items()}

    @cached_property
    def readers(self) -> dict[str, list[LoadRequest]]:
        """By the name of a stored tensor, the loaders that read it."""
        readers = defaultdict(list)
        for request in self.checkpoint.requests:
            for name in request.names:
                readers[name].append(request)
        return dict(readers)


class Refill:
    """The state of one update of one part. Names are those that `Checkpoint.rename` gives."""

    def __init__(self, part: ModelPart) -> None:
        self.part = part
        self._shapes: dict[str, tuple[int, ...]] = {}  # Of the tensors that have come.
        self._chosen: dict[str, Source] = {}  # By stored name.
        self._held: dict[str, Tensor] = {}
        self._table_sums: Tensor | None = None

    @property
    def begun(self) -> bool:
        return bool(self._shapes)

    def check(self, tensors: Mapping[str, Announced | Header]) -> None:
        """Raises `StartupError` unless the part can take these tensors' names, shapes and types."""
        part = self.part
        known = [name for name in tensors if name in part.users]
        for name in known:
            self._check_type(name, tensors[name].dtype)
            sources = part.sources[part.users[name][0]]
            shapes = [source.inputs[name] for source in sources if name in source.inputs]
            if (shape := tensors[name].shape) not in shapes:
                raise StartupError(
                    f"tensor {name} has shape {list(shape)}, but the model has {list(shapes[0])}"
                )
        unknown = [name for name in tensors if name not in part.users]
        if not part.shares_names and (
            unexpected := [name for name in unknown if not part.checkpoint.ignores(name)]
        ):
            raise StartupError(describe_names([], unexpected) + self._advice())

    def note(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """Records that a tensor is there, and returns the stored tensors that have a new source."""
        if name not in self.part.users:
            return []
        self._shapes[name] = shape
        changed = []
        for stored in self.part.users[name]:
            for source in self.part.sources[stored]:
                if source is self._chosen.get(stored):
                    break
                if source.inputs.items() <= self._shapes.items():
                    self._chosen[stored] = source
                    changed.append(stored)
                    break
        return changed

    def check_whole(self, with_buffers: bool) -> None:
        """Raises `StartupError` if the update lacks tensors that it needs."""
        if self.part.optional and not self.begun:
            return
        missing = [name for name in self.part.sources if name not in self._chosen]
        if parameters := [name for name in missing if not is_buffer(name)]:
            raise StartupError(describe_names(parameters, []) + self._advice())
        if missing and with_buffers:
            raise StartupError(
                f"{describe_names(missing, [])}; these are buffers, which a model's state_dict() "
                "has and its named_parameters() do not"
            )

    def check_values(self, names: Iterable[str], read: ReadFn) -> None:
        """Raises `StartupError` if any of these would need tensors that the model has not got."""
        part = self.part
        for name in names:
            if name in part.checkpoint.fixed and name in part.sources:
                if not torch.equal(read(name).cpu(), part.checkpoint.fixed[name]):
                    raise StartupError(
                        f"tensor {name} decides how the weights are laid out in memory, so it "
                        "cannot change without a restart"
                    )
            elif name in part.tied and not (part.shares_names or part.has_both_tables):
                sums = read(name).sum(1).cpu()
                if self._table_sums is not None and not torch.equal(sums, self._table_sums):
                    raise StartupError(f"{' and '.join(part.tied)} differ, but the model ties them")
                self._table_sums = sums

    def load_files(self, headers: Mapping[str, Header]) -> None:
        """Runs every loader on the files of a whole update, whose tensors have been noted."""
        requests = [
            LoadRequest(partial(self._run, request), request.nbytes)
            for request in self.part.checkpoint.requests
        ]
        with run_requests(requests, headers, quiet=True):
            pass

    def load_tensor(self, name: str, tensor: Tensor) -> None:
        """Takes one tensor, and runs the loaders that have been waiting only for it."""
        part = self.part
        if name not in part.users:
            return
        self.check_values([name], lambda _: tensor)
        self._held[name] = tensor
        changed = self.note(name, tuple(tensor.shape))
        requests = {each: None for stored in changed for each in part.readers.get(stored, ())}
        used = {name}
        for request in filter(self._is_ready, requests):
            self._run(request, self._held.__getitem__)
        for stored in {*changed, *(stored for each in requests for stored in each.names)}:
            used.update(self._chosen[stored].inputs if stored in self._chosen else ())
        for each in used & self._held.keys():
            if all(map(self._is_loaded, part.users[each])):
                del self._held[each]
        if name in self._held:  # There is more room for it on the host than on the device.
            self._held[name] = tensor.cpu()

    def _run(self, request: LoadRequest, read: ReadFn) -> None:
        request.loader(lambda name: self._chosen[name].make(read))

    def _is_ready(self, request: LoadRequest) -> bool:
        return request.names <= self._chosen.keys()

    def _is_loaded(self, stored: str) -> bool:
        readers = self.part.readers.get(stored, ())
        return stored in self._chosen and all(map(self._is_ready, readers))

    def _check_type(self, name: str, dtype: str) -> None:
        checkpoint = self.part.checkpoint
        served = checkpoint.headers[self.part.users[name][0]].dtype
        # The type of a grouped matrix's scales is part of its format.
        is_scale = checkpoint.quantization and name.endswith((".scales", ".weight_scale"))
        if dtype != served and (is_scale or not {dtype, served} <= set(FLOATS)):
            raise StartupError(
                f"tensor {name} is {dtype}, but the model was loaded from {served}{self._advice()}"
            )

    def _advice(self) -> str:
        if not self.part.checkpoint.quantization:
            return ""
        return (
            "; the served checkpoint is quantized, so an update must be in the same format. To "
            "send unquantized weights, serve an unquantized checkpoint with --quantization"
        )
