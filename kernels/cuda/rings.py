"""Holds what the Gluon kernels share, whose producer warps fill a ring of buffers for consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

# Triton 3.6 has only the second name of each, and Triton 3.9 only the first.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
# How the tensor cores and TMA want a tile of 16-bit floats in shared memory.
SHARED_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.jit
def new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr):
    """Returns a barrier for each buffer of a ring, which completes after this many arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def wait_until_full(barriers, n):
    """Waits until tile number `n` has been copied into its buffer."""
    STAGES: gl.constexpr = barriers.shape[0]
    mbarrier.wait(barriers.index(n % STAGES), n // STAGES % 2)


@gluon.jit
def wait_until_free(barriers, n):
    """Waits until the consumers have finished with the buffer that tile number `n` goes into."""
    STAGES: gl.constexpr = barriers.shape[0]
    # In the first lap, this is the phase before the first, which counts as complete.
    mbarrier.wait(barriers.index(n % STAGES), (n // STAGES + 1) % 2)
