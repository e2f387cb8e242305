"""Sends new weights to a server, for `Client.update_weights`. It imports torch only for tensors.

The server first checks the tensors' names and shapes. Its workers then join a group that this
process hosts for the one update, so nothing is left to go stale when a worker is replaced.
"""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeAlias, TypedDict

from headrace.client.connection import Connection, Reply, expect
from headrace.errors import InvalidRequestError
from headrace.ipc.client_messages import AskWeights, UpdateWeights, WeightState
from headrace.ipc.weight_messages import BROADCAST_SECONDS, Backend, Group, TensorInfo

if TYPE_CHECKING:
    from torch import Tensor
    from torch._C._distributed_c10d import Store
    from torch.nn import Module

Source: TypeAlias = (
    "str | os.PathLike[str] | Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"
)

_POLL_SECONDS = 0.002


class UpdateOptions(TypedDict, total=False):
    """The keywords of `Client.update_weights`."""

    version: str | int | None
    """The name of the new weights. By default, updates are numbered from 1."""
    keep_cache: bool | None
    """Whether cached prefixes and running requests keep the KV that the old weights computed.

    By default they do so only in a pause with `clear_cache=False`.
    """
    model: str | None
    host: str
    """The address at which the server's workers reach this process. The default is loopback."""
    backend: Backend | None
    """By default this is NCCL if the tensors and each worker have a GPU of their own, else gloo."""
    timeout: float
    """How many seconds either side waits for the other, to join and for each tensor."""


def update_weights(connection: Connection, source: Source, options: UpdateOptions) -> str:
    """Blocks until every worker has the weights, and returns their version."""
    if unknown := options.keys() - UpdateOptions.__annotations__.keys():
        raise TypeError(f"update_weights() got an unexpected keyword argument {min(unknown)!r}")
    version, model = options.get("version"), options.get("model")
    version = None if version is None else str(version)
    request = UpdateWeights(0, version, options.get("keep_cache"), model)
    replies: SimpleQueue[Reply] = SimpleQueue()
    if isinstance(source, str | os.PathLike):
        request.folder = os.path.abspath(os.path.expanduser(source))
        connection.start_call(request, replies.put)
        return expect(replies.get(), WeightState).version

    from headrace.updates.groups import host_store

    if hasattr(source, "state_dict"):
        source = source.state_dict()
    pairs = list(source.items() if isinstance(source, Mapping) else source)
    request.tensors = list(map(_announce, pairs))
    connection.start_call(AskWeights(0, model), replies.put)
    workers = expect(replies.get(), WeightState).workers
    host, timeout = options.get("host", "127.0.0.1"), options.get("timeout", BROADCAST_SECONDS)
    if not timeout > 0:
        raise ValueError(f"timeout must be above zero, not {timeout}")
    if options.get("backend") == "nccl" and not any(tensor.is_cuda for _, tensor in pairs):
        raise InvalidRequestError("NCCL needs tensors on a GPU; use the backend gloo", "backend")
    store = host_store(host, timeout)
    request.group = group = Group(
        name=f"client-{store.port}", host=host, port=store.port, world_size=1 + workers,
        backend=options.get("backend"), timeout=timeout,
    )  # fmt: skip
    connection.start_call(request, replies.put)
    try:
        _broadcast([tensor for _, tensor in pairs], group, store, replies)
    except RuntimeError as error:
        del store  # Any worker that still waits then gives up, and the server's error says more.
        error.__traceback__ = None
        try:
            expect(replies.get(), WeightState)
        except Exception as refusal:
            raise refusal from error
        raise
    return expect(replies.get(), WeightState).version


def _announce(pair: object) -> TensorInfo:
    import torch

    match pair:
        case (str(name), torch.Tensor() as tensor):
            if hasattr(tensor, "full_tensor"):
                raise InvalidRequestError(
                    f"{name} is sharded; send its full_tensor() from one rank"
                )
            if tensor.is_meta:
                raise InvalidRequestError(f"{name} is on the meta device, so it has no values")
            return TensorInfo(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    raise InvalidRequestError(
        "update_weights takes a folder, a model, or pairs of a name and a tensor such as a model's "
        f"named_parameters(), but not {type(pair).__name__}"
    )


def _broadcast(
    tensors: "list[Tensor]", group: Group, store: "Store", replies: SimpleQueue[Reply]
) -> None:
    """Sends the tensors once the workers have come. It returns early if the server refuses."""
    import torch

    from headrace.updates.groups import have_workers_come, join_as_trainer

    while not have_workers_come(group, store):
        if not replies.empty():
            return
        time.sleep(_POLL_SECONDS)
    device = next((each.device for each in tensors if each.is_cuda), torch.device("cpu"))
    with closing(join_as_trainer(group, store, device)) as members:
        for tensor in tensors:
            members.broadcast(
                tensor.detach().to(device if members.uses_gpu else "cpu").contiguous()
            )
        while replies.empty():  # To leave sooner could cut off the last tensor.
            time.sleep(_POLL_SECONDS)
