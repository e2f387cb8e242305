"""Hands out memory that can be given back and taken again, while its addresses stay valid.

CUDA graphs and the CPU's recordings hold addresses, so they survive a sleep. torch sees a region's
memory only as tensors that it does not own, and its allocator is not involved. Between `release`
and `reclaim`, nothing may read or write a region's tensors.
"""

import mmap
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from headrace.worker.sleep.cuda_driver import CudaDriver

_ALIGNMENT = 512  # As that of torch's CUDA allocator, which kernels may count on.
_SLAB_BYTES = 256 << 20
_LEFT_FREE_BYTES = 1 << 30  # A copy on the host must leave this much.
_PINNED_CHUNK_BYTES = 64 << 20  # Even eight ranks together then overdraw that by less than half.


class CudaRegion:
    """One reserved range of a GPU's addresses, which is mapped as far as it is in use."""

    def __init__(self, driver: CudaDriver, capacity: int, available: Callable[[], int]) -> None:
        """`available` returns the bytes of host memory that the process could still take."""
        self.nbytes = 0
        """The memory that the region takes while it is not released."""
        self._driver, self._available = driver, available
        self._capacity = _round_up(capacity, driver.granularity)
        self._start = driver.reserve(self._capacity)
        self._used = 0
        self._mappings: list[tuple[int, int]] = []  # Each has an address and a size.
        # The chunks of the copy on the host: each one's pointer, device address and size. Pinning
        # takes seconds, and so would freeing, so they are kept from one sleep to the next.
        self._pinned: list[tuple[int, int, int]] = []
        self._is_saved = False

    def zeros(self, nbytes: int) -> Tensor:
        """Returns new bytes. It may only be called before the first `release`."""
        address, end = self._start + self._used, self._used + _round_up(nbytes, _ALIGNMENT)
        if end > self._capacity:
            raise torch.OutOfMemoryError(f"{end} bytes are more than the GPU has")
        if end > self.nbytes:
            size = _round_up(end - self.nbytes, self._driver.granularity)
            self._driver.map(self._start + self.nbytes, size)
            self._mappings.append((self._start + self.nbytes, size))
            self._driver.zero(self._start + self.nbytes, size)
            self._driver.synchronize()  # Other streams will write here.
            self.nbytes += size
        self._used = end
        return self._driver.wrap(address, nbytes)

    def release(self, keep: bool) -> None:
        """Frees the GPU's memory. With `keep`, it first saves the contents on the host."""
        self._driver.synchronize()
        if keep and self._mappings and not self._is_saved:
            if not self._pinned:
                self._pin()
            for pointer, address, size in self._pinned:
                self._driver.copy_to_host(pointer, address, size)
            self._is_saved = True
        while self._mappings:
            self._driver.unmap(*self._mappings.pop())
        if not keep:
            self._unpin()

    def reclaim(self) -> None:
        """Takes the memory again, with the contents that were kept, or else with zeros."""
        if self._mappings or not self.nbytes:
            return
        self._driver.map(self._start, self.nbytes)
        try:
            if self._is_saved:
                for pointer, address, size in self._pinned:
                    self._driver.copy_to_device(address, pointer, size)
            else:  # A matrix's padding must be zero, and so must a windowed drafter's KV.
                self._driver.zero(self._start, self.nbytes)
            self._driver.synchronize()
        except RuntimeError:  # A second try must not take the memory for filled.
            self._driver.unmap(self._start, self.nbytes)
            raise
        self._mappings, self._is_saved = [(self._start, self.nbytes)], False

    def _pin(self) -> None:
        """Takes host memory for the whole region, or else none.

        Linux would rather kill a process than refuse it memory. The machine's other ranks are
        pinning theirs at the same moment, so what is left is checked again before each chunk.
        """
        try:
            for offset in range(0, self.nbytes, _PINNED_CHUNK_BYTES):
                rest = self.nbytes - offset
                if (available := self._available()) < rest + _LEFT_FREE_BYTES:
                    raise MemoryError(
                        f"the weights need {self.nbytes / 2**30:.1f} GiB of the host's memory and "
                        f"{_LEFT_FREE_BYTES >> 30} GiB to spare, but only "
                        f"{(available + offset) / 2**30:.1f} GiB is left; sleep at level 2 instead"
                    )
                size = min(rest, _PINNED_CHUNK_BYTES)
                pointer = self._driver.allocate_pinned(size)
                self._pinned.append((pointer, self._start + offset, size))
        except (MemoryError, RuntimeError):
            self._unpin()
            raise

    def _unpin(self) -> None:
        self._is_saved = False
        while self._pinned:
            self._driver.free_pinned(self._pinned.pop()[0])


class HostRegion:
    """Anonymous mappings for a model on a CPU. A page takes memory only once it is written."""

    def __init__(self, huge_pages: bool) -> None:
        self._huge_pages = huge_pages
        self._slabs: list[mmap.mmap] = []
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, nbytes: int) -> Tensor:
        if nbytes > len(self._rest):
            self._slabs.append(slab := mmap.mmap(-1, max(nbytes, _SLAB_BYTES), mmap.MAP_PRIVATE))
            if self._huge_pages:
                with suppress(AttributeError, OSError):  # Not every system has them.
                    slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(slab, dtype=torch.uint8)
        taken, self._rest = self._rest[:nbytes], self._rest[_round_up(nbytes, _ALIGNMENT) :]
        return taken

    def release(self, keep: bool) -> None:
        """Contents that are to be kept are on the host already, so they stay where they are."""
        if not keep:
            for slab in self._slabs:
                slab.madvise(mmap.MADV_DONTNEED)

    def reclaim(self) -> None:
        """Does nothing, since a page that was freed comes back as zeros when it is next used."""


Region = CudaRegion | HostRegion


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit
