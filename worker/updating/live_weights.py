"""Updates all of a rank's weights in place, from a folder or from tensors that come one by one.

A method that raises `InvalidRequestError` has changed no weight. After any other error the weights
may be a mix, and the frontend keeps the server paused. No step may run during an update.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from headrace.checkpoint.model_config import ModelConfig
from headrace.errors import InvalidRequestError, StartupError
from headrace.ipc.weight_messages import TENSOR_TYPES, Extras, TensorInfo
from headrace.updates.folders import stamp_weights
from headrace.worker.loading.checkpoint import Header, read_headers, reading
from headrace.worker.loading.kv_scales import check_kv_scales
from headrace.worker.loading.weights import Weights
from headrace.worker.updating.refill import Announced, ModelPart, Refill
from headrace.worker.vision.tower import Tower

logger = logging.getLogger(__name__)


class LiveWeights:
    """The loaded parts of a model and of its drafter, and where their weights last came from."""

    def __init__(self, model: ModelConfig, device: torch.device, fp8_cache: bool) -> None:
        """`model` is the whole model. Start-up then calls `add` for all that it loads."""
        self.tower: Tower | None = None
        self._model, self._device, self._fp8_cache = model, device, fp8_cache
        self._loaded: list[Weights] = []
        self._own_parts: list[ModelPart] = []  # Those that the model's own checkpoint fills.
        # The folder that each part can be loaded from again, with its stamp. A broadcast has none.
        self._origins: dict[ModelPart, tuple[str, str] | None] = {}
        self._tower_part: ModelPart | None = None

    def add(self, weights: Weights, is_own: bool, is_copy: bool = False) -> None:
        """Registers a part. Updates change only those that come from the model's own checkpoint.

        A copy holds some of the tensors of another part.
        """
        config = weights.config
        part = ModelPart(weights.checkpoint, config, config.head is not None, is_copy)
        self._loaded.append(weights)
        self._origins[part] = config.folder, stamp_weights(config.folder)
        if is_own:
            self._own_parts.append(part)

    @property
    def matrices(self) -> list[Tensor]:
        """The large tensors. If they are set to zero, `restore` can still bring back the model."""
        return [matrix for weights in self._loaded for matrix in weights.matrices]

    def check_folder(self, folder: str, stamp: str, needs: Extras) -> None:
        """Raises `InvalidRequestError` unless `load_folder` would take the folder."""
        self._plan_folder(self._parts, folder, stamp, needs)

    def load_folder(self, folder: str, stamp: str, needs: Extras) -> None:
        """Loads the files of which `stamp` is the `stamp_weights`."""
        self._load_files(self._plan_folder(self._parts, folder, stamp, needs), folder, stamp)

    def restore(self) -> None:
        """Loads `matrices` again, or raises `InvalidRequestError` if the model's are gone."""
        lost = None
        for part, origin in list(self._origins.items()):
            try:
                if origin is None:
                    raise InvalidRequestError("they came by broadcast")
                self._load_files(self._plan_folder([part], *origin, frozenset()), *origin)
            except InvalidRequestError as error:
                if part in self._own_parts and not part.optional:
                    lost = error
                else:  # That costs speed, but changes no reply.
                    logger.warning("the drafter's weights cannot be loaded again: %s", error)
        if lost:
            raise lost

    def begin(self) -> list[Refill]:
        """Returns the state of a new update, for `load_tensor` and `check_whole`."""
        return [Refill(part) for part in self._parts]

    def check_tensors(self, tensors: list[TensorInfo], whole: bool, needs: Extras) -> None:
        """Raises `InvalidRequestError` unless the tensors fit, and with `whole` are all there."""
        with _refusing("the update"):
            for refill in self.begin():
                own: dict[str, Announced] = {}
                for tensor in tensors:
                    if name := refill.part.checkpoint.rename(tensor.name):
                        if name in own:
                            raise StartupError(f"it has the tensor {name} twice")
                        own[name] = Announced(tensor.shape, TENSOR_TYPES[tensor.dtype])
                refill.check(own)
                if whole:
                    for name, each in own.items():
                        refill.note(name, each.shape)
                    self._require_whole(refill, needs)

    @torch.inference_mode()
    def load_tensor(self, update: list[Refill], name: str, tensor: Tensor) -> None:
        """Loads a tensor that `check_tensors` has passed."""
        if tensor.ndim < 2:  # What is derived from these must be rounded as it is from a file.
            tensor = tensor.cpu()
        if self._fp8_cache:
            check_kv_scales([name], lambda _: tensor)
        for refill in update:
            if known := refill.part.checkpoint.rename(name):
                refill.load_tensor(known, tensor)
                if refill.begun:
                    self._note_origin(refill.part, None)

    def check_whole(self, update: list[Refill], needs: Extras) -> None:
        """Raises `InvalidRequestError`, naming what is missing, unless the update is complete."""
        try:
            for refill in update:
                self._require_whole(refill, needs)
        except StartupError as error:
            raise InvalidRequestError(str(error)) from None

    def synchronize(self) -> None:
        """Waits until the device has done all copies, on whichever streams they were made."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    @cached_property
    def _parts(self) -> list[ModelPart]:
        """The parts that an update changes. This waits for a tower that is still loading."""
        if not any(part.checkpoint.requests for part in self._own_parts):
            raise InvalidRequestError("the worker has kept no loaders, so it cannot be updated")
        if self.tower:
            with suppress(Exception):  # The server has said so, and goes on without a tower.
                self.tower.load()
                self._tower_part = ModelPart(self.tower.checkpoint, self._model, optional=True)
                return [*self._own_parts, self._tower_part]
        return self._own_parts

    def _require_whole(self, refill: Refill, needs: Extras) -> None:
        if "tower" in needs and refill.part is self._tower_part and not refill.begun:
            raise StartupError("missing tensors: the vision tower's, as those have changed before")
        refill.check_whole(with_buffers="buffers" in needs)

    def _plan_folder(
        self, parts: list[ModelPart], folder: str, stamp: str, needs: Extras
    ) -> list[tuple[Refill, dict[str, Header]]]:
        """Checks a folder, and returns what to load for each part that it has."""
        if stamp_weights(folder) != stamp:
            raise InvalidRequestError(
                f"the weights in {folder} have been deleted or changed, or a worker cannot see them"
            )
        plans = []
        with _refusing(folder):
            for part in parts:
                refill, headers = Refill(part), read_headers(Path(folder), part.checkpoint.rename)
                refill.check(headers)
                for name, header in headers.items():
                    refill.note(name, header.shape)
                self._require_whole(refill, needs | {"buffers"})
                with reading(headers) as read:
                    tables = headers.keys() & part.tied  # A lone one need not be compared.
                    refill.check_values(headers.keys() - (tables if len(tables) < 2 else ()), read)
                    if self._fp8_cache:
                        check_kv_scales(headers, read)
                if refill.begun:
                    plans.append((refill, headers))
        return plans

    def _load_files(
        self, plans: list[tuple[Refill, dict[str, Header]]], folder: str, stamp: str
    ) -> None:
        self.synchronize()  # The loading threads write through another stream than the steps.
        for refill, headers in plans:
            self._note_origin(refill.part, None)
            refill.load_files(headers)
        self.synchronize()
        if stamp_weights(folder) != stamp:
            raise StartupError(f"the weights in {folder} changed while they were being read")
        for refill, _ in plans:
            self._note_origin(refill.part, (folder, stamp))

    def _note_origin(self, part: ModelPart, origin: tuple[str, str] | None) -> None:
        if part is not self._tower_part:  # No sleep discards a tower.
            self._origins[part] = origin


@contextmanager
def _refusing(source: str) -> Iterator[None]:
    """Turns the errors with which loading refuses a checkpoint into those of a bad request."""
    try:
        yield
    except StartupError as error:
        raise InvalidRequestError(f"{source} does not fit the served model: {error}") from None
