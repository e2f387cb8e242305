"""Launching kernels, overlapped where the GPU allows it.

From Hopper on, a kernel given to `launch_early` starts while those before it still run. Until it
has called `wait_for_inputs` it may only read what was complete before the last plain launch:
weights, and the step's plan. Every program must make that call, even one with nothing to do.
"""

import functools
import gc
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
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
    multiprocessors: int
    hopper: bool
    """Compute capability 9.0 or later."""
    shared_bytes: int
    """The most shared memory that one program can have."""


@functools.cache
def gpu() -> Gpu:
    if triton.knobs.runtime.interpret:
        return Gpu(multiprocessors=4, hopper=False, shared_bytes=1 << 18)
    driver = triton.runtime.driver.active
    facts = driver.utils.get_device_properties(driver.get_current_device())
    hopper = driver.get_current_target().arch >= 90
    return Gpu(facts["multiprocessor_count"], hopper, facts["max_shared_mem"])


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr, SETTLED: tl.constexpr = False):
    """After a SETTLED kernel, the next may at once read all that came before that kernel."""
    if not SETTLED:
        start_next(EARLY)
    if EARLY:
        gdc_wait()
    if SETTLED:
        start_next(EARLY)


@triton.jit
def start_next(EARLY: tl.constexpr):
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers, count):
    """Start `count` elements at each pointer on their way to L2. Only for EARLY kernels.

    Pointers and sizes must be multiples of 16 bytes. Give as many pointers as the program has
    threads, or some ask twice. It is safe before `wait_for_inputs`, since L2 sees every write.
    """
    size = count * (pointers.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r", [pointers, size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    kernel.run(*args, grid=grid, warmup=_compiling.get(), **options)


def launch_early(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    launch(kernel, grid, *args, EARLY=gpu().hopper, launch_pdl=gpu().hopper, **options)


@contextmanager
def compiling() -> Iterator[None]:
    token = _compiling.set(True)
    gc.disable()  # On Python 3.11, a collection inside one thread's `ast.parse` breaks another's.
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        gc.enable()
        _compiling.reset(token)
