"""Stands in for libcuda's virtual memory calls, over host memory, and checks CUDA's rules for them.

The functions are real C callbacks, with the signatures of cuda.h, so the arguments cross ctypes as
they would on their way to the driver.
"""

import ctypes
import mmap
import struct
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from ctypes import c_uint64 as u64

GRANULARITY = 1 << 16
ORDINAL = 3
INVALID_VALUE, OUT_OF_MEMORY = 1, 2
_SIGNATURES = {
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuMemGetAllocationGranularity": (POINTER(c_size_t), c_void_p, c_int),
    "cuMemAddressReserve": (POINTER(u64), c_size_t, c_size_t, u64, u64),
    "cuMemCreate": (POINTER(u64), c_size_t, c_void_p, u64),
    "cuMemMap": (u64, c_size_t, c_size_t, u64, u64),
    "cuMemRelease": (u64,),
    "cuMemSetAccess": (u64, c_size_t, c_void_p, c_size_t),
    "cuMemUnmap": (u64, c_size_t),
    "cuMemsetD8_v2": (u64, c_ubyte, c_size_t),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemcpyDtoH_v2": (c_void_p, u64, c_size_t),
    "cuMemcpyHtoD_v2": (u64, c_void_p, c_size_t),
    "cuCtxSynchronize": (),
}


class FakeCuda:
    """A GPU of `capacity` bytes. A call fails if it breaks a rule, or if it is in `failing`."""

    def __init__(self, capacity):
        self.capacity, self.failing = capacity, set()
        self.pinned, self.handles, self.mappings = {}, {}, {}
        self._ranges, self._accessible, self._next_handle = {}, set(), 1 << 40
        self._reason = ctypes.create_string_buffer(b"the fake has refused")
        for name, arguments in _SIGNATURES.items():
            setattr(self, name, CFUNCTYPE(c_int, *arguments)(self._guarded(name)))

    @property
    def used(self):
        """The memory behind all mappings, and behind any handle that was never released."""
        return sum(self.mappings.values()) + sum(self.handles.values())

    def _guarded(self, name):
        def call(*arguments):
            try:
                assert name not in self.failing
                return getattr(self, f"_{name}")(*arguments) or 0
            except (AssertionError, KeyError):
                return INVALID_VALUE

        return call

    def _cuGetErrorString(self, code, text):
        ctypes.cast(text, POINTER(c_void_p))[0] = ctypes.addressof(self._reason)

    def _cuMemGetAllocationGranularity(self, size, properties, option):
        size[0] = GRANULARITY

    def _cuMemAddressReserve(self, address, nbytes, alignment, hint, flags):
        assert nbytes and not (nbytes % GRANULARITY or alignment or hint or flags)
        memory = mmap.mmap(-1, nbytes + GRANULARITY)
        start = ctypes.addressof(c_ubyte.from_buffer(memory))
        address[0] = start + -start % GRANULARITY
        self._ranges[address[0]] = nbytes, memory

    def _cuMemCreate(self, handle, nbytes, properties, flags):
        assert nbytes and not (nbytes % GRANULARITY or flags)
        assert ctypes.string_at(properties, 32) == struct.pack("4i16x", 1, 0, 1, ORDINAL)
        if self.used + nbytes > self.capacity:
            return OUT_OF_MEMORY
        handle[0] = self._next_handle = self._next_handle + 1
        self.handles[handle[0]] = nbytes
        return 0

    def _cuMemMap(self, address, nbytes, offset, handle, flags):
        assert self.handles[handle] == nbytes and not (address % GRANULARITY or offset or flags)
        ranges = self._ranges.items()
        assert any(start <= address <= start + size - nbytes for start, (size, _) in ranges)
        assert not any(at - nbytes < address < at + size for at, size in self.mappings.items())
        self.mappings[address] = nbytes
        ctypes.memset(address, 0xFF, nbytes)  # New memory holds anything, such as NaN.

    def _cuMemRelease(self, handle):
        del self.handles[handle]

    def _cuMemSetAccess(self, address, nbytes, access, count):
        assert self.mappings[address] == nbytes and count == 1
        assert ctypes.string_at(access, 12) == struct.pack("3i", 1, ORDINAL, 3)
        self._accessible.add(address)

    def _cuMemUnmap(self, address, nbytes):
        assert self.mappings[address] == nbytes
        del self.mappings[address]
        self._accessible.discard(address)
        ctypes.memset(address, 0xFF, nbytes)

    def _cuMemsetD8_v2(self, address, value, nbytes):
        ctypes.memset(self._usable(address, nbytes), value, nbytes)

    def _cuMemHostAlloc(self, pointer, nbytes, flags):
        memory = ctypes.create_string_buffer(nbytes)
        pointer[0] = ctypes.addressof(memory)
        self.pinned[pointer[0]] = memory

    def _cuMemFreeHost(self, pointer):
        del self.pinned[pointer]

    def _cuMemcpyDtoH_v2(self, pointer, address, nbytes):
        assert len(self.pinned[pointer]) >= nbytes
        ctypes.memmove(pointer, self._usable(address, nbytes), nbytes)

    def _cuMemcpyHtoD_v2(self, address, pointer, nbytes):
        assert len(self.pinned[pointer]) >= nbytes
        ctypes.memmove(self._usable(address, nbytes), pointer, nbytes)

    def _cuCtxSynchronize(self):
        pass

    def _usable(self, address, nbytes):
        end = max((start for start in self.mappings if start <= address), default=address)
        while end < address + nbytes:
            assert end in self._accessible
            end += self.mappings[end]
        return address
