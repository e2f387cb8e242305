"""Getting a GPU runner ready: every kernel compiled, working memory known, graphs captured.

All of this runs on an empty step, which touches only row 0 and block 0.
"""

from collections.abc import Callable

import torch

from headrace.worker.prompts import SCORED_AT_ONCE
from headrace.worker.runner import Runner


def compile_kernels(runner: Runner) -> None:
    with runner.model.ops.compiling():
        _run_extremes(runner)
        _run_uncaptured(runner)


def working_bytes(runner: Runner) -> int:
    """The most memory that serving takes beyond what is allocated now."""
    _run_extremes(runner)  # cuBLAS takes its workspace once, and keeps it.
    return _peak(lambda: _run_extremes(runner)) + _peak(lambda: _run_uncaptured(runner))


def capture_graphs(runner: Runner) -> None:
    pool = torch.cuda.graph_pool_handle()
    for graphs in (runner.prefilling, runner.sampling, runner.decoding):
        graphs.capture(pool)
    _run_uncaptured(runner)
    torch.cuda.synchronize()


def _run_extremes(runner: Runner) -> None:
    """Ops choose their kernels by whether a batch is one token, a few, or more."""
    for graphs in (runner.prefilling, runner.sampling, runner.decoding):
        for size in sorted({*graphs.sizes[:2], graphs.sizes[-1]}, reverse=True):
            graphs.function(size)


def _run_uncaptured(runner: Runner) -> None:
    staging = runner.buffers[0].staging
    staging.write_step([], [], 0, [], [], [])
    runner.model.ops.apply_writes(runner.arena.words, staging.finish())
    for count in (SCORED_AT_ONCE, 1):
        count = min(count, runner.arena.rows.tokens.shape[1])
        runner.prompts.report(runner.hidden[:count], row=0, first=0, wanted=0)


def _peak(work: Callable[[], None]) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    work()
    return torch.cuda.max_memory_reserved() - before
