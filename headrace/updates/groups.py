"""Joins a trainer and a server's workers in a `torch.distributed` group, for broadcasts.

The group stands apart from the process's default group, which need not exist. It meets under the
same keys as the group that SGLang's trainers make, so either side can be one of theirs. Only the
trainer's store and raw tensors cross the network, and nothing is pickled.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from headrace.ipc.weight_messages import Group

_GPU_KEY, _BACKEND_KEY = "headrace/gpu{}", "headrace/backend"
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


class BroadcastGroup:
    """One member's end of a group. Creating it waits for the others, as may its first broadcast."""

    def __init__(self, group: Group, store: Store, rank: int, kind: str) -> None:
        self.uses_gpu = kind == "nccl"
        self._timeout = timedelta(seconds=group.timeout)
        # The last two prefixes are those that torch gives to a named group, and to its backend.
        for prefix in (group.name, f"{group.name}/", "cuda/" if self.uses_gpu else "cpu/"):
            store = PrefixStore(prefix, store)
        backend: Any = getattr(distributed, "ProcessGroup" + ("NCCL" if self.uses_gpu else "Gloo"))
        if self.uses_gpu:
            options = backend.Options()
        else:
            options = backend._Options()
            options._devices = [backend.create_device(hostname=_own_address(group))]
        options.group_name, options._timeout = group.name, self._timeout
        with _without_watchdog() if self.uses_gpu else nullcontext():
            self._backend = backend(store, rank, group.world_size, options)

    def broadcast(self, tensor: Tensor) -> None:
        """Sends a contiguous tensor if this is rank 0, and otherwise overwrites it with that."""
        if not self.uses_gpu:  # gloo knows few types, but moves the same bytes for any.
            tensor = tensor.view(-1).view(torch.uint8)
        self._backend.broadcast([tensor]).wait(self._timeout)

    def close(self) -> None:
        """Leaves the group without waiting for the others, who may be gone."""
        self._backend.abort()
        del self._backend  # gloo closes its connections only now.


def join_as_worker(group: Group, rank: int, device: torch.device) -> BroadcastGroup:
    """Connects to the store that the trainer hosts, and waits for the rest of the group."""
    timeout = timedelta(seconds=group.timeout)
    store = TCPStore(group.host, group.port, group.world_size, False, timeout)
    store.set(_GPU_KEY.format(rank), _gpu_id(device))
    return BroadcastGroup(group, store, rank, group.backend or store.get(_BACKEND_KEY).decode())


def have_workers_come(group: Group, store: Store) -> bool:
    """Returns whether every other rank has called `join_as_worker`."""
    return store.check([_GPU_KEY.format(rank) for rank in range(1, group.world_size)])


def join_as_trainer(group: Group, store: Store, device: torch.device) -> BroadcastGroup:
    """Joins as rank 0. By default it takes NCCL, unless that lacks a GPU for each rank."""
    gpus = [store.get(_GPU_KEY.format(rank)).decode() for rank in range(1, group.world_size)]
    gpus.append(_gpu_id(device))
    backend = group.backend or ("nccl" if all(gpus) and len(set(gpus)) == len(gpus) else "gloo")
    store.set(_BACKEND_KEY, backend)
    return BroadcastGroup(group, store, 0, backend)


def host_store(host: str, seconds: float) -> TCPStore:
    """Starts a trainer's store on a free port. It listens only on the address `host`."""
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address[:2], family=family)
    port, timeout = listener.getsockname()[1], timedelta(seconds=seconds)
    return TCPStore(
        host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


@contextmanager
def _without_watchdog() -> Iterator[None]:
    """Has the NCCL groups that are created here raise their errors from `wait`.

    Otherwise torch starts a watchdog thread, which ends the whole process if another member dies.
    """
    before = os.environ.get(_BLOCKING_WAIT)
    os.environ[_BLOCKING_WAIT] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_BLOCKING_WAIT]
        else:
            os.environ[_BLOCKING_WAIT] = before


def _gpu_id(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def _own_address(group: Group) -> str:
    """Returns the address from which this machine reaches the trainer, for gloo to listen on."""
    routes = socket.getaddrinfo(group.host, group.port, type=socket.SOCK_DGRAM)
    family, kind, *_, address = routes[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # For UDP this only chooses a route, and sends nothing.
        return str(probe.getsockname()[0])
