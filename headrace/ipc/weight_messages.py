"""Defines the control commands that replace a model's weights. Every rank does each of them.

A command whose `Failure` is a refusal has changed no weight that was fit to serve.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Backend = Literal["gloo", "nccl"]
Text = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Size = Annotated[int, Meta(ge=0, lt=1 << 31)]
Port = Annotated[int, Meta(gt=0, lt=1 << 16)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]

BROADCAST_SECONDS = 120.0
"""The default of `Group.timeout`."""

TENSOR_TYPES = {
    "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64",
    "float8_e4m3fn": "F8_E4M3", "uint8": "U8", "int8": "I8", "int32": "I32", "int64": "I64",
    "bool": "BOOL",
}  # fmt: skip
"""The types that a trainer may broadcast, by their names in torch, with those in safetensors."""

Extras = frozenset[Literal["tower", "buffers"]]
"""Weights that an update may leave out: a vision tower, and what transformers holds as buffers."""


class TensorInfo(Struct, frozen=True, array_like=True):
    """Announces a tensor that a trainer is going to broadcast."""

    name: str
    dtype: str
    """This is a key of `TENSOR_TYPES`."""
    shape: tuple[Size, ...]


class Group(Struct, frozen=True, kw_only=True):
    """Describes a `torch.distributed` group whose rank 0 is a trainer, which hosts its store."""

    name: str
    host: str
    port: Port
    world_size: Size
    rank_offset: Size = 1
    """The workers take the ranks from this one on. Each replica is sent its own offset."""
    backend: Backend | None
    """If this is None, the trainer chooses, once the workers have told its store their GPUs."""
    timeout: Seconds
    """A worker waits this many seconds for the trainer, to join and for each tensor."""


class CheckFolder(Struct, tag=True):
    """Refuses a folder that `LoadFolder` would refuse."""

    folder: str
    stamp: str
    """This is `stamp_weights(folder)`, so that all ranks are sure to read the same files."""
    needs: Extras = frozenset()


class LoadFolder(CheckFolder, tag=True):
    """Replaces the weights by those in a folder."""


class RestoreWeights(Struct, tag=True):
    """Loads what a sleep has discarded from the files that it came from, or else refuses."""


class CheckTensors(Struct, tag=True):
    """Refuses tensors that do not fit the model, and with `whole` those that are not all of it."""

    tensors: list[TensorInfo]
    whole: bool
    needs: Extras = frozenset()


class JoinGroup(Struct, tag=True):
    """Joins a trainer's group, in place of any that has the same name."""

    group: Group


class LeaveGroup(Struct, tag=True):
    """Leaves the group of this name, if there is one."""

    name: str


class ReceiveTensors(Struct, tag=True):
    """Takes one broadcast for each of these tensors, in order, and loads it."""

    group: str
    update: int | None
    """All the buckets of one update have the same number, which no other update has.

    With None the tensors are thrown away. That frees a trainer whose bucket has been refused.
    """
    tensors: list[TensorInfo]


class CheckWhole(Struct, tag=True):
    """Refuses, naming what is missing, unless this update has brought every weight."""

    update: int
    needs: Extras = frozenset()


WeightCommand = (
    CheckFolder | LoadFolder | RestoreWeights | CheckTensors | JoinGroup | LeaveGroup
    | ReceiveTensors | CheckWhole
)  # fmt: skip
