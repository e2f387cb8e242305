"""Warms a runner up: compiles its kernels, measures its working memory and captures its graphs.

All of this runs on a step that holds nothing but padding, so it writes only to row 0 and block 0.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch

from headrace.kernels import reference
from headrace.kernels.interface import Ops
from headrace.worker.runner import Runner
from headrace.worker.state.layout import Layout
from headrace.worker.step.graphs import BucketedGraphs, time_sizes
from headrace.worker.step.prompts import LOGITS_BATCH_SIZE

logger = logging.getLogger(__name__)


def compile_kernels(runner: Runner) -> None:
    """Compiles every kernel variant that a step can launch. The weights need not be loaded yet."""
    with runner.model.ops.compiling():
        run_kernel_variants(runner.graphs)
        _run_ops_outside_graphs(runner)


def reserve_segment(nbytes: int) -> None:
    """Allocates and frees one large tensor, so that torch cuts later tensors from that segment.

    If they came from several segments instead, each segment would end in an unused gap.
    """
    torch.empty(nbytes, dtype=torch.uint8, device="cuda")[:1].zero_()


def profile_memory(runner: Runner) -> tuple[int, int]:
    """Returns the size of the segment to reserve for the graphs, and all working memory."""

    def run_largest(segment_bytes: int = 1) -> None:
        reserve_segment(segment_bytes)
        for graphs in runner.graphs:
            graphs.function(graphs.sizes[-1])

    run_kernel_variants(runner.graphs)  # cuBLAS allocates its workspace once, and keeps it.
    peak, _ = _peak_memory(run_largest)
    # Freed tensors leave holes, and a tensor that fits none of them takes a second segment. So try
    # segments about 3%, 14% and 33% above the peak, and keep the one that needs least in the end.
    candidates = (peak + peak // divisor for divisor in (32, 7, 3))
    graph_bytes, segment_bytes = min(
        (_peak_memory(partial(run_largest, size))[1], size) for size in candidates
    )
    _, eager_bytes = _peak_memory(lambda: _run_ops_outside_graphs(runner))
    return segment_bytes, graph_bytes + eager_bytes


def capture_cuda_graphs(runner: Runner, segment_bytes: int) -> None:
    """Captures all graphs into one memory pool, which starts as one segment of `segment_bytes`."""
    pool = torch.cuda.graph_pool_handle()
    # Only an allocation during a capture goes to the pool, so the segment gets a graph of its own.
    for graphs in (BucketedGraphs(reserve_segment, [segment_bytes]), *runner.graphs):
        graphs.capture_cuda(pool)
    _run_ops_outside_graphs(runner)
    torch.cuda.synchronize()


def start_threads(ops: Ops, count: int, model_uses_torch: bool) -> None:
    """Gives `count` threads to whatever computes on this CPU: the numba kernels, torch, or both."""
    logger.info("using %d threads", count)
    if ops is reference:
        torch.set_num_threads(count)
        return
    from headrace.kernels import cpu

    # Idle threads of torch would spin on the cores that the kernels' threads need.
    torch.set_num_threads(count if model_uses_torch else 1)
    cpu.use_threads(count)


def record_cpu_graphs(runner: Runner) -> None:
    """Does a CPU's whole warm-up. Its kernels compile when first launched, and serve every size."""
    if runner.model.ops is not reference:
        for graphs in runner.graphs:
            graphs.record_cpu()
        _run_ops_outside_graphs(runner, logits_batch=1)


def warm_up_eager(runner: Runner) -> None:
    """Runs each function once, where graphs are impossible: with gloo, or with the fallback."""
    for graphs in runner.graphs:
        graphs.function(graphs.sizes[0])
    _run_ops_outside_graphs(runner, logits_batch=1)


def calibrate_speculation(runner: Runner, max_tokens: int) -> None:
    """Times steps of up to `max_tokens`, so that the draft policy knows what drafts cost here."""
    # Every rank runs these steps, because of their collectives, but only rank 0 speculates.
    step_seconds = time_sizes(max_tokens, runner.forward.run, runner.sampling.run)
    if speculation := runner.speculation:
        speculation.step_seconds = step_seconds
        speculation.drafter.calibrate(step_seconds[1])
    elif runner.drafter:  # A sharded draft head has collectives too.
        runner.drafter.calibrate(step_seconds[1])


def run_kernel_variants(all_graphs: list[BucketedGraphs]) -> None:
    """Runs each graph's function at enough sizes to launch every variant of its kernels.

    Ops choose kernels by the power of two to which the batch size rounds up, so it is enough to
    run the largest size for each power.
    """
    for graphs in all_graphs:
        largest_by_power = {(size - 1).bit_length(): size for size in graphs.sizes}
        for size in reversed(largest_by_power.values()):
            graphs.function(size)


def _run_ops_outside_graphs(runner: Runner, logits_batch: int = LOGITS_BATCH_SIZE) -> None:
    """Runs what a step launches eagerly: arena writes, the copy of drafts, and prompt logprobs."""
    arena, buffers = runner.arena, runner.buffers[0]
    buffers.staging.begin()
    buffers.staging.write_step(Layout())
    runner.model.ops.apply_writes(arena.words, buffers.staging.finish())
    if runner.speculation:
        buffers.copy_decode_tokens(arena.rows.tokens[arena.decode_token_indices()])
    for halvings in range(logits_batch.bit_length()):
        count = min(logits_batch >> halvings, arena.rows.tokens.shape[1])
        states = runner.forward.hidden[:count]
        runner.prompts.launch_logprobs(states, row=0, first=0, num_logprobs=0)


def _peak_memory(work: Callable[[], None]) -> tuple[int, int]:
    """Returns how far `work` raises torch's allocated memory, and how far its reserved memory."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    work()
    return (
        torch.cuda.max_memory_allocated() - allocated,
        torch.cuda.max_memory_reserved() - reserved,
    )
