"""Does the control commands that update the weights, on one rank.

A broadcast is received one tensor at a time, and each is loaded before the next comes. So a rank
needs spare memory only for the largest tensor.
"""

import torch

from headrace.ipc.weight_messages import (
    CheckFolder,
    CheckTensors,
    CheckWhole,
    Group,
    JoinGroup,
    LeaveGroup,
    LoadFolder,
    ReceiveTensors,
    RestoreWeights,
    TensorInfo,
    WeightCommand,
)
from headrace.updates.groups import BroadcastGroup, join_as_worker
from headrace.worker.updating.live_weights import LiveWeights
from headrace.worker.updating.refill import Refill


class Receiver:
    """Holds the trainers' groups that this rank has joined, and the update that is under way."""

    def __init__(self, weights: LiveWeights, device: torch.device, rank: int) -> None:
        self._weights, self._device, self._rank = weights, device, rank
        self._groups: dict[str, BroadcastGroup] = {}
        self._update: tuple[int, list[Refill]] | None = None

    def run(self, command: WeightCommand) -> None:
        weights = self._weights
        match command:
            case LoadFolder(folder, stamp, needs):
                self._update = None
                weights.load_folder(folder, stamp, needs)
                self._free_scratch()
            case CheckFolder(folder, stamp, needs):
                weights.check_folder(folder, stamp, needs)
            case RestoreWeights():
                self._update = None
                weights.restore()
                self._free_scratch()
            case CheckTensors(tensors, whole, needs):
                weights.check_tensors(tensors, whole, needs)
            case JoinGroup(group):
                self._join(group)
            case LeaveGroup(name):
                self._leave(name)
            case ReceiveTensors(name, number, tensors):
                self._receive(name, number, tensors)
            case CheckWhole(number, needs):
                weights.check_whole(self._refills(number), needs)
                self._free_scratch()

    def _join(self, group: Group) -> None:
        self._leave(group.name)
        rank = group.rank_offset + self._rank
        self._groups[group.name] = join_as_worker(group, rank, self._device)

    def _leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _refills(self, number: int) -> list[Refill]:
        if self._update is None or self._update[0] != number:
            self._update = number, self._weights.begin()
        return self._update[1]

    def _receive(self, name: str, number: int | None, tensors: list[TensorInfo]) -> None:
        """Loads the tensors. After an error it receives the rest, or the trainer would hang."""
        group = self._groups[name]
        device = self._device if group.uses_gpu else torch.device("cpu")
        error: Exception | None = None
        for info in tensors:
            try:
                tensor = torch.empty(info.shape, dtype=getattr(torch, info.dtype), device=device)
                group.broadcast(tensor)
            except RuntimeError as cause:
                self._leave(name)  # Its members no longer agree on which broadcast is next.
                reason = str(cause).partition(". ")[0]  # The rest is the library's advice.
                raise ConnectionError(f"{info.name} has not arrived: {reason}") from None
            try:
                if number is not None and error is None:
                    self._weights.load_tensor(self._refills(number), info.name, tensor)
            except Exception as failure:
                error = failure
            del tensor
        self._weights.synchronize()
        if error is not None:
            raise error

    def _free_scratch(self) -> None:
        """Gives back the device memory that torch has kept from an update's temporary tensors."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
