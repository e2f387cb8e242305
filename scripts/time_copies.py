"""Times the KV cache's tier in host memory on a GPU: pinning, stores and loads. It needs no model.

python scripts/time_copies.py [--tokens 24000]

The blocks have the sizes of an 8B model's. Each job runs once on an idle GPU, and once beside a
stand-in for decode steps, whose median and longest times show how far the job holds them up.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch

from headrace.config.limits import BLOCK_SIZE
from headrace.ipc.worker_messages import Copy, Grow, HostMemory
from headrace.worker.startup.host_memory import available_bytes
from headrace.worker.state.cache_memory import CacheMemory, Part
from headrace.worker.state.host_cache import HostCache
from headrace.worker.state.paging import Sizes, divide_memory


def make_step() -> Callable[[], float]:
    """Returns a function that times a graph which reads 16 GB, and the copy of a small result."""
    weights = torch.zeros(1 << 26, dtype=torch.bfloat16, device="cuda")
    result = torch.empty(1, dtype=weights.dtype, pin_memory=True)
    weights.sum()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sums = [weights.sum() for _ in range(120)]

    def step() -> float:
        started = time.perf_counter()
        graph.replay()
        result.copy_(sums[-1], non_blocking=True)
        torch.cuda.current_stream().synchronize()
        return time.perf_counter() - started

    return step


def report(
    name: str, nbytes: int, start: Callable[[], Future[None]], step: Callable[[], float] | None
) -> None:
    """Runs a job, beside steps if there is a `step`, and prints its time and theirs."""
    torch.cuda.synchronize()
    started, steps = time.perf_counter(), []
    job = start()
    while step and not job.done():
        steps.append(1000 * step())
    job.result()
    seconds = time.perf_counter() - started
    line = f"{name:24}{1000 * seconds:8.0f} ms{nbytes / seconds / 1e9:7.1f} GB/s"
    if steps:
        line += f"   steps {statistics.median(steps):.2f} ms, at most {max(steps):.2f} ms"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=24000)
    count = parser.parse_args().tokens // BLOCK_SIZE

    torch.cuda.set_stream(torch.cuda.Stream())
    like = torch.empty(32, 2, 1, 8, BLOCK_SIZE, 128, dtype=torch.bfloat16, device="cuda")
    part, nbytes = Part(0, like, torch.empty(0)), count * like.nbytes
    sizes = Sizes([like.nbytes], [None], 0, part.block_bytes)
    memory = CacheMemory(divide_memory(nbytes + like.nbytes, sizes), sizes, [part])
    host = HostCache(memory, HostMemory(count, like.nbytes, [1], 0), 0, available_bytes)
    print(f"{torch.cuda.get_device_name()}, {available_bytes() / 2**30:.0f} GiB free on the host")
    step = make_step()
    print(f"a step alone takes {1000 * statistics.median(step() for _ in range(30)):.2f} ms")

    def job(transfer: Copy | Grow) -> Callable[[], Future[None]]:
        return partial(host.start, transfer, lambda _: None)

    report("pin", nbytes // 2, job(Grow(count // 2)), None)
    report("pin", nbytes // 2, job(Grow(count)), step)
    places = random.sample(range(1, count + 1), count)
    store, load = (
        Copy(1, to_host, [0] * count, places, [[unit] for unit in range(count)])
        for to_host in (True, False)
    )
    blocks = memory.pools[0][:, :, 1:].view(torch.int64)
    expected = blocks.random_(1 << 40).sum((3, 4, 5))
    report("first store", nbytes, job(store), None)
    for beside in (None, step):
        report("store", nbytes, job(store), beside)
        blocks.zero_()
        report("load", nbytes, job(load), beside)
        assert blocks.sum((3, 4, 5)).equal(expected), "the blocks have changed"
    half = count // 2
    scattered = Copy(1, False, [0] * half, places[:half], load.units[: 2 * half : 2])
    report("load of scattered units", nbytes // 2, job(scattered), None)


if __name__ == "__main__":
    main()
