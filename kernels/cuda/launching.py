"""Launches Triton kernels, overlapping them with programmatic dependent launch (PDL) if possible.

From Hopper on, a kernel given to `launch_early` starts while the kernels before it still run. Until
it has called `wait_for_inputs`, such a kernel may only read what was complete before the last plain
`launch`: weights, and the step's plan. Some program must make that call, even if none has any work,
because the next kernel takes this kernel's end to mean that all earlier ones have ended too.
"""

import functools
import gc
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_compiling = ContextVar("compiling", default=False)


@dataclass(frozen=True)
class Gpu:
    """The properties of the GPU from which tile sizes and grids are chosen."""

    num_sms: int
    """The number of streaming multiprocessors (SMs)."""
    has_pdl: bool
    """Whether the GPU has PDL, which needs compute capability 9.0 (Hopper) or later."""
    is_hopper: bool
    """Whether it has Hopper's own tensor-core instructions, which later GPUs have replaced."""
    has_tensor_memory: bool
    """Whether it has the tensor-core instructions of data-centre Blackwell GPUs, such as sm_100."""
    shared_bytes: int
    """The most shared memory that one program can have."""

    @property
    def has_large_shared_memory(self) -> bool:
        """Whether the largest tiles fit. They do in an H100's 227 KiB, but not in an A100's 163."""
        return self.shared_bytes >= 200_000


@functools.cache
def gpu() -> Gpu:
    """Describes the current GPU, or a small imaginary one under Triton's interpreter."""
    if triton.knobs.runtime.interpret:
        return Gpu(4, has_pdl=False, is_hopper=False, has_tensor_memory=False, shared_bytes=1 << 18)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    arch = driver.get_current_target().arch
    return Gpu(
        num_sms=properties["multiprocessor_count"],
        has_pdl=arch >= 90,
        is_hopper=arch == 90,
        has_tensor_memory=100 <= arch < 120,
        shared_bytes=properties["max_shared_mem"],
    )


@triton.jit
def wait_for_inputs(USE_PDL: tl.constexpr, WAIT_FIRST: tl.constexpr = False):
    """Lets the next kernel start, and waits until the kernels before this one have finished.

    With WAIT_FIRST, the next kernel starts only after the wait. It may then read the results of
    everything before this kernel at once, without a wait of its own.
    """
    if not WAIT_FIRST:
        launch_dependents(USE_PDL)
    if USE_PDL:
        gdc_wait()
    if WAIT_FIRST:
        launch_dependents(USE_PDL)


@triton.jit
def launch_dependents(USE_PDL: tl.constexpr):
    """Lets the next kernel start, once every program of this one has made the call."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers, count):
    """Starts to fetch `count` elements at each pointer into L2. Call it only under USE_PDL.

    Pointers and sizes must be multiples of 16 bytes, and a count of zero or less fetches nothing.
    Pass as many pointers as the program has threads, or some threads repeat another's request. The
    call is safe before `wait_for_inputs`, since L2 sees every write.
    """
    num_bytes = count * (pointers.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r", [pointers, num_bytes], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    """Runs a kernel after those before it have finished. Inside `compiling`, only compiles it."""
    kernel.run(*args, grid=grid, warmup=_compiling.get(), **options)


def launch_early(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    """Runs a kernel with PDL if the GPU has it, and fills in the kernel's USE_PDL argument."""
    launch(kernel, grid, *args, USE_PDL=gpu().has_pdl, launch_pdl=gpu().has_pdl, **options)


class _CompilePool(ThreadPoolExecutor):
    """Compiles kernels, and also their launchers.

    Triton 3.6 builds a launcher with the C compiler, at a kernel's first launch, one after another.
    """

    def submit(
        self, compile_kernel: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        def compile_both() -> Any:
            kernel = compile_kernel(*args, **kwargs)
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(compile_both)


def is_compiling() -> bool:
    """Returns whether the caller is inside `compiling`."""
    return _compiling.get()


@contextmanager
def compiling() -> Iterator[None]:
    """Makes each launch in this context compile its kernel on a thread pool, and run nothing."""
    token = _compiling.set(True)
    gc.disable()  # On Python 3.11, a collection inside one thread's `ast.parse` breaks another's.
    try:
        with _CompilePool(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        gc.enable()
        _compiling.reset(token)
