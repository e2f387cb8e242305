"""Runs two independent chains of kernels at the same time, on two CUDA streams.

A small kernel spends its time waiting for memory and for the kernel before it, and leaves most of
the GPU idle, so a second chain beside it costs little. In a CUDA graph the chains become branches.

The side stream starts after all earlier work, and all later work waits for it. Tensors can
therefore pass between the streams without `record_stream`, as long as the caller keeps the side
chain's inputs alive until both chains have been launched.
"""

import functools
from collections.abc import Callable

import torch

from headrace.kernels.interface import Main, Side

# With more tokens, one chain fills the GPU. The side stream's tensors would also need memory of
# their own, since torch does not reuse one stream's memory on another. Start-up does not
# measure that memory, which at this size fits in its allowance for the driver.
_MAX_TOKENS = 128


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream(priority=-1)  # Its short kernels should not queue behind long ones.


def run_branches(main: Callable[[], Main], side: Callable[[], Side]) -> tuple[Main, Side]:
    """Returns the results of `main` and `side`, whose kernels may overlap.

    Neither may write memory that the other uses. What `side` allocates must not grow with a large
    step's tokens.
    """
    if not torch.cuda.is_initialized():
        return main(), side()  # The kernels are only being interpreted or compiled.
    current, other = torch.cuda.current_stream(), _side_stream()
    other.wait_stream(current)
    main_result = main()
    with torch.cuda.stream(other):
        side_result = side()
    current.wait_stream(other)
    return main_result, side_result


def in_parallel(
    num_tokens: int, main: Callable[[], Main], side: Callable[[], Side]
) -> tuple[Main, Side]:
    """Overlaps `main` and `side` in a small step, and runs them in turn in a large one."""
    return run_branches(main, side) if num_tokens <= _MAX_TOKENS else (main(), side())
