"""Holds a rank's tier in host memory, and copies blocks to and from it beside the steps.

The scheduler decides what goes where; see `scheduler/cache/host.py`. One thread does the copies, in
order and on a CUDA stream of its own. Another takes memory from the host a chunk at a time and pins
it, so that neither a step nor a copy waits for that.

A block is scattered over all layers' tensors. So a batch of blocks is gathered in a buffer on the
device, and crosses the bus in one transfer for each run of adjacent units.
"""

import ctypes
import logging
import mmap
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

from headrace.ipc.worker_messages import Copied, Copy, Grow, Grown, HostMemory
from headrace.worker.state.cache_memory import CacheMemory

# Memory is taken, and copied, in pieces of about this size. A step's own small transfers may have
# to wait for one piece, which takes about a millisecond.
CHUNK_BYTES = 64 << 20
_LEFT_FREE_BYTES = 1 << 30  # The tier stops growing before the host has less than this to spare.

Answer = Callable[[Copied | Grown], None]

logger = logging.getLogger(__name__)


class HostCache:
    """The chunks of host memory, and the two threads. Either thread may call an `Answer`."""

    def __init__(
        self, memory: CacheMemory, spec: HostMemory, rank: int, available: Callable[[], int]
    ) -> None:
        """`available` returns the bytes of host memory that the process could still take."""
        self.spec = spec
        self._memory, self._rank, self._available = memory, rank, available
        self._chunk_units = min(max(CHUNK_BYTES // spec.unit_bytes, 1), spec.units)
        self._chunks: list[Tensor] = []  # Each is [units, words].
        self._units = 0
        self._refused = False
        self._staging = memory.granules.new_empty(self._chunk_units, spec.unit_bytes // 8)
        self._device = memory.buffer.device
        # With its priority, a gather runs as soon as any of a step's thread blocks ends.
        self._stream = torch.cuda.Stream(priority=-1) if memory.buffer.is_cuda else None
        self._copier = ThreadPoolExecutor(1, "copy")
        self._grower = ThreadPoolExecutor(1, "grow")

    def start(self, transfer: Copy | Grow, answer: Answer) -> Future[None]:
        """Queues a transfer on its thread, and returns at once."""
        if isinstance(transfer, Grow):
            future = self._grower.submit(self._grow, transfer.units, answer)
        else:
            launched = None
            if self._stream:
                launched = torch.cuda.Event(blocking=True)
                launched.record()
            future = self._copier.submit(self._copy, transfer, launched, answer)
        future.add_done_callback(_exit_on_error)
        return future

    def wait(self) -> None:
        """Returns once every copy so far is done."""
        self._copier.submit(lambda: None).result()

    def _on_own_stream(self) -> AbstractContextManager[object]:
        if not self._stream:
            return nullcontext()
        torch.cuda.set_device(self._device)  # A new thread would otherwise use the first GPU.
        return torch.cuda.stream(self._stream)

    @torch.inference_mode()
    def _copy(self, copy: Copy, launched: torch.cuda.Event | None, answer: Answer) -> None:
        units, found = self._find_granules(copy)
        with self._on_own_stream():
            if launched:  # The steps before the copy may still use its blocks.
                launched.synchronize()
            indices = torch.from_numpy(found).to(self._device)
            for start in range(0, len(units), self._chunk_units):
                batch = slice(start, start + self._chunk_units)
                self._copy_batch(units[batch], indices[batch].flatten(), copy.to_host)
                if self._stream:
                    self._stream.synchronize()
        answer(Copied(copy.number))

    def _find_granules(self, copy: Copy) -> tuple[np.ndarray, np.ndarray]:
        """Returns a copy's units in ascending order, and each one's granules, [units, granules]."""
        per_unit = self.spec.unit_bytes // self._memory.granule_bytes
        units: list[int] = []
        found = []
        for pool in set(copy.pools):
            blocks = [index for index, each in enumerate(copy.pools) if each == pool]
            units += chain.from_iterable(copy.units[index] for index in blocks)
            granules = self._memory.find_granules(pool, [copy.places[index] for index in blocks])
            # Padding's granule stands in for what a block leaves unused of its last unit.
            unused = self.spec.block_units[pool] * per_unit - granules.shape[1]
            found.append(np.pad(granules, ((0, 0), (0, unused))).reshape(-1, per_unit))
        order = np.argsort(units)
        return np.array(units)[order], np.vstack(found)[order]

    def _copy_batch(self, units: np.ndarray, indices: Tensor, to_host: bool) -> None:
        granules, staged = self._memory.granules, self._staging[: len(units)]
        if to_host:
            torch.index_select(granules, 0, indices, out=staged.view(len(indices), -1))
        starts_run = (np.diff(units, prepend=-2) != 1) | (units % self._chunk_units == 0)
        for start, end in pairwise([*np.flatnonzero(starts_run).tolist(), len(units)]):
            chunk, first = divmod(int(units[start]), self._chunk_units)
            on_host, on_device = self._chunks[chunk][first : first + end - start], staged[start:end]
            target, source = (on_host, on_device) if to_host else (on_device, on_host)
            target.copy_(source, non_blocking=True)
        if not to_host:
            granules.index_copy_(0, indices, staged.view(len(indices), -1))

    def _grow(self, wanted: int, answer: Answer) -> None:
        while self._units < wanted and not self._refused:
            units = min(self._chunk_units, self.spec.units - self._units)
            try:
                with self._on_own_stream():
                    self._chunks.append(self._take(units * self.spec.unit_bytes).view(units, -1))
                self._units += units
            except OSError as error:
                self._refused = True
                logger.warning(
                    "the KV cache in host memory stops at %.2f GiB, short of its limit: %s",
                    self._units * self.spec.unit_bytes / 2**30,
                    error,
                )
            if self._units < wanted and not self._refused:
                answer(Grown(self._rank, self._units))
        answer(Grown(self._rank, self._units, self._refused))

    def _take(self, nbytes: int) -> Tensor:
        """Returns new host memory, which is pinned if there is a GPU."""
        # Linux promises more memory than it has, and would rather kill a process than refuse it.
        if (available := self._available()) < nbytes + _LEFT_FREE_BYTES:
            raise OSError(f"only {available / 2**30:.2f} GiB of the host's memory is left")
        mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        with suppress(OSError, AttributeError):  # Any huge pages are quicker to fill and pin.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        chunk = torch.frombuffer(mapping, dtype=torch.int64)
        # Touching the pages first takes no lock, while pinning takes one that launches need too.
        ctypes.memset(chunk.data_ptr(), 0, nbytes)
        if self._stream:
            cuda = torch.cuda.cudart()
            if code := int(cuda.cudaHostRegister(chunk.data_ptr(), nbytes, 0)):
                raise OSError(f"CUDA cannot pin more memory (error {code})")
            weakref.finalize(self, lambda: cuda.cudaHostUnregister(chunk.data_ptr())).atexit = False
        return chunk


def _exit_on_error(future: Future[None]) -> None:
    """Ends the worker if a thread has failed, since requests would wait for it forever."""
    if error := future.exception():
        logger.critical("a copy of the KV cache has failed", exc_info=error)
        os._exit(1)
