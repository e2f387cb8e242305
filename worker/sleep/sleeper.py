"""Holds a rank's large matrices and its KV cache in two regions, and frees or retakes them.

Start-up makes a `Sleeper` only for a server that may be put to sleep. Any other takes all of its
memory from torch. What is in neither region stays where it is, such as norms, scales, adapters, a
vision tower, the rows and the graphs' working memory.
"""

import ctypes
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from headrace.ipc.control_messages import Residency
from headrace.worker.sleep.cuda_driver import CudaDriver
from headrace.worker.sleep.regions import CudaRegion, HostRegion, Region


class Sleeper:
    """The two regions. Start-up fills them, and `worker/commands.py` calls `apply`."""

    def __init__(self, weights: Region, cache: Region) -> None:
        self.weights, self.cache = weights, cache

    @classmethod
    def for_device(cls, device: torch.device, available: Callable[[], int]) -> Self:
        """`available` returns the bytes of host memory that the process could still take."""
        if device.type != "cuda":
            return cls(HostRegion(huge_pages=True), HostRegion(huge_pages=False))
        _, total = torch.cuda.mem_get_info(device)
        torch.cuda.synchronize(device)  # This makes the device's context current.
        driver = CudaDriver(device, ctypes.CDLL("libcuda.so.1"))
        return cls(CudaRegion(driver, total, available), CudaRegion(driver, total, available))

    @property
    def gpu_bytes(self) -> int:
        """The GPU memory that the regions take, of which torch's statistics know nothing."""
        regions = self.weights, self.cache
        return sum(region.nbytes for region in regions if isinstance(region, CudaRegion))

    def place(self, matrix: Tensor) -> Tensor:
        """Returns zeros in the weights' region, to replace a new, dense matrix of any layout."""
        if not matrix.numel():
            return matrix
        memory = self.weights.zeros(matrix.nbytes).view(matrix.dtype)
        return memory.as_strided(matrix.shape, matrix.stride())

    def apply(self, residency: Residency) -> None:
        """Frees and takes memory as the command says, whatever the regions' state was."""
        if not residency.kv_cache:
            self.cache.release(keep=False)
        if residency.weights != "device":
            self.weights.release(keep=residency.weights == "host")
        torch.cuda.empty_cache()  # This does nothing on a CPU.
        if residency.weights == "device":
            self.weights.reclaim()
        if residency.kv_cache:
            self.cache.reclaim()
