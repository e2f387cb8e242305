"""Calls the virtual memory functions of CUDA's driver library, through ctypes.

Every call needs the device's context to be current, as it is on a thread on which torch has used
the device. All sizes and addresses are in bytes.
"""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_ushort, c_void_p
from types import SimpleNamespace

import torch
from torch import Tensor

# These are from cuda.h.
_OUT_OF_MEMORY = 2
_ALLOCATION_TYPE_PINNED = 1
_LOCATION_TYPE_DEVICE = 1
_ACCESS_READ_WRITE = 3
_GRANULARITY_MINIMUM = 0


class _Location(ctypes.Structure):
    """CUmemLocation"""

    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    """CUmemAllocationProp"""

    _fields_ = (
        ("type", c_int),
        ("requested_handle_types", c_int),
        ("location", _Location),
        ("win32_handle_meta_data", c_void_p),
        ("compression_type", c_ubyte),
        ("gpu_direct_rdma_capable", c_ubyte),
        ("usage", c_ushort),
        ("reserved", c_ubyte * 4),
    )


class _Access(ctypes.Structure):
    """CUmemAccessDesc"""

    _fields_ = (("location", _Location), ("flags", c_int))


class CudaDriver:
    """One GPU's address space. A call raises torch's `OutOfMemoryError`, or `RuntimeError`."""

    def __init__(self, device: torch.device, library: ctypes.CDLL) -> None:
        self._device, self._library = device, library
        index = torch.cuda.current_device() if device.index is None else device.index
        self._location = _Location(_LOCATION_TYPE_DEVICE, index)
        self._properties = _Properties(_ALLOCATION_TYPE_PINNED, 0, self._location)
        size, minimum = c_size_t(), c_int(_GRANULARITY_MINIMUM)
        self._call("cuMemGetAllocationGranularity", byref(size), byref(self._properties), minimum)
        self.granularity = size.value
        """Ranges are reserved and mapped in multiples of this."""

    def reserve(self, nbytes: int) -> int:
        """Returns the start of a range of addresses that has no memory behind it."""
        address, anywhere = c_uint64(), (c_size_t(0), c_uint64(0))  # No alignment, and no hint.
        self._call("cuMemAddressReserve", byref(address), c_size_t(nbytes), *anywhere, c_uint64(0))
        return address.value

    def map(self, address: int, nbytes: int) -> None:
        """Puts new memory behind a part of a reserved range. If that fails, it leaves none."""
        handle, span, zero = c_uint64(), (c_uint64(address), c_size_t(nbytes)), c_uint64(0)
        self._call("cuMemCreate", byref(handle), span[1], byref(self._properties), zero)
        try:
            self._call("cuMemMap", *span, c_size_t(0), handle, zero)
        finally:
            self._call("cuMemRelease", handle)  # The memory now lasts as long as its mapping.
        access = _Access(self._location, _ACCESS_READ_WRITE)
        try:
            self._call("cuMemSetAccess", *span, byref(access), c_size_t(1))
        except RuntimeError:
            self.unmap(address, nbytes)
            raise

    def unmap(self, address: int, nbytes: int) -> None:
        """Frees exactly what one `map` took. No kernel may be using it."""
        self._call("cuMemUnmap", c_uint64(address), c_size_t(nbytes))

    def zero(self, address: int, nbytes: int) -> None:
        self._call("cuMemsetD8_v2", c_uint64(address), c_ubyte(0), c_size_t(nbytes))

    def allocate_pinned(self, nbytes: int) -> int:
        """Returns host memory. torch's allocator would round it up to a power of two."""
        pointer = c_void_p()
        self._call("cuMemHostAlloc", byref(pointer), c_size_t(nbytes), c_uint(0))
        return pointer.value or 0

    def free_pinned(self, pointer: int) -> None:
        self._call("cuMemFreeHost", c_void_p(pointer))

    def copy_to_host(self, pointer: int, address: int, nbytes: int) -> None:
        self._call("cuMemcpyDtoH_v2", c_void_p(pointer), c_uint64(address), c_size_t(nbytes))

    def copy_to_device(self, address: int, pointer: int, nbytes: int) -> None:
        self._call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(pointer), c_size_t(nbytes))

    def synchronize(self) -> None:
        """Waits for the work of all streams."""
        self._call("cuCtxSynchronize")

    def wrap(self, address: int, nbytes: int) -> Tensor:
        """Returns mapped memory as a tensor of bytes, which torch will never try to free."""
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        array = SimpleNamespace(__cuda_array_interface__=interface)
        tensor = torch.as_tensor(array, device=self._device)
        if tensor.data_ptr() != address:
            raise RuntimeError(
                f"torch has copied memory that it should have used on {self._device}"
            )
        return tensor

    def _call(self, name: str, *arguments: object) -> None:
        """Each argument must be a ctypes value, as a plain integer would be cut to 32 bits."""
        if code := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(c_int(code), byref(text))
            error = torch.OutOfMemoryError if code == _OUT_OF_MEMORY else RuntimeError
            reason = text.value.decode() if text.value else f"error {code}"
            raise error(f"{name} has failed on {self._device}: {reason}")
