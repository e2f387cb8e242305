"""Replays a function of the batch size without running its Python, and times such functions.

On a GPU the function is captured as one CUDA graph for each size in a list, and a batch is padded
to the next size up. On a CPU its kernel launches are recorded once, for all sizes. Either way the
function must read all that varies between steps from tensors whose addresses stay fixed.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch


class BucketedGraphs:
    """A function and its graphs. Until it is captured or recorded, `run` calls it eagerly."""

    def __init__(self, function: Callable[[int], None], sizes: list[int]) -> None:
        self.function = function
        self.sizes = sizes
        """The batch sizes to capture, in ascending order."""
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture_cuda(self, pool: "torch.cuda._POOL_HANDLE") -> None:
        """Captures a graph for each size. Graphs that share a memory `pool` must not overlap."""
        for size in reversed(self.sizes):  # Smaller graphs then reuse the largest one's memory.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="relaxed")
            self.function(size)
            graph.capture_end()
            self._graphs.insert(0, graph)

    def record_cpu(self) -> None:
        """Replaces the function by a replay of the CPU kernels that it launches."""
        from headrace.kernels import cpu  # It imports numba, which a GPU worker never needs.

        self.function = cpu.record(self.function, self.sizes[-1])

    def run(self, size: int) -> None:
        if self._graphs:
            self._graphs[bisect_left(self.sizes, size)].replay()
        else:
            self.function(size)


def bucket_sizes(smallest: int, largest: int, step: int) -> list[int]:
    """Returns batch sizes from `smallest` to `largest`, for which to capture graphs.

    They double up to `step`, and then grow by `step` or by about a sixteenth, whichever is more.
    """
    sizes, size = [], smallest
    while size < largest:
        sizes.append(size)
        sixteenth = (1 << size.bit_length()) // 32  # Of the power of two at or below the size.
        size += min(size, max(step, sixteenth))
    return [*sizes, largest]


def prefill_sizes(largest: int) -> list[int]:
    """Returns the token counts at which to capture the graphs for steps with prefills."""
    small = bucket_sizes(16, min(largest, 384), step=16)
    # Larger matmuls run in tiles of 128 tokens, and are often slower at the sizes in between.
    large = [size for size in bucket_sizes(512, largest, step=128) if size > 384]
    return small + large


def time_sizes(largest: int, *runs: Callable[[int], None]) -> list[float]:
    """Returns the seconds that the runs take together, for each batch size from 0 to `largest`.

    Only the powers of two and `largest` are measured, and the sizes between are interpolated.
    """
    sizes = bucket_sizes(1, largest, step=largest)
    best = dict.fromkeys(sizes, math.inf)
    for size in sizes + sizes + sizes[:3]:  # The best of two, or of three for the smallest sizes.
        started = _synchronized_time()
        for run in runs:
            run(size)
        best[size] = min(best[size], _synchronized_time() - started)
    # Noise only ever adds time, so no size is taken to be slower than a larger one.
    monotonic = np.minimum.accumulate(list(best.values())[::-1])[::-1]
    return list(map(float, np.interp(range(largest + 1), sizes, monotonic)))


def _synchronized_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
