"""Times a model's steps on the GPU, and compares each with the time to read its bytes from memory.

python scripts/time_steps.py MODEL_FOLDER [OPTION...] [DECODESxCONTEXT[+PREFILL] ...]

The shape 31x768+640 is a step of 31 decodes, each with a context of 768 tokens, and one prefill of
640 tokens. The runner is in this process, so no time goes to scheduling or to sockets.
"""

import argparse
import re
import statistics
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch

from headrace.checkpoint.model_config import read_model_config
from headrace.config.limits import BLOCK_SIZE, blocks_for
from headrace.config.server_config import ServerConfig
from headrace.ipc.payloads import Sampling
from headrace.ipc.worker_messages import Admission, NewBlocks, Step
from headrace.kernels.state import MAX_PENDING_UPDATES, LatentWeights, Linear
from headrace.worker.grammar.compiler import GrammarCompiler
from headrace.worker.models.decoder import Decoder
from headrace.worker.runner import Runner
from headrace.worker.startup.build import start_runner

SHAPES = ["1x256", "4x256", "32x768", "128x512", "256x900", "31x768+640", "0x0+8192"]
# The kernels that read each kind of bytes. cuBLAS has many names for its own.
READERS = {
    "weights": re.compile(".*(matvec|head_matmul|nvjet|gemm|cutlass|cublas)"),
    "memory": re.compile(
        "_decode|_attend|.*_prefill|_merge|_delta|_solve|_convolve|_gate_outputs|_gated"
    ),
}


def milliseconds(work: Callable[[], object], repeats: int = 9) -> float:
    """Returns the median time that the GPU takes for `work`."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    work()
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])))


def read_bandwidth() -> float:
    """Returns how many bytes the GPU reads from its memory per millisecond."""
    data = torch.randn(1 << 29, device="cuda")
    return data.nbytes / milliseconds(data.sum)


def prepare_step(runner: Runner, decodes: int, context: int, prefill: int) -> Callable[[], None]:
    """Admits the requests of a shape, and returns a function that replays one step on them."""
    sampling = Sampling(max_tokens=1, temperature=0.7, top_p=0.9)
    # A hybrid's decode writes its state only at some positions, so the contexts differ a little.
    spans = [(context - index % MAX_PENDING_UPDATES, 1) for index in range(decodes)]
    spans += [(prefill, prefill)] * bool(prefill)
    rows, query_lens = list(range(1, len(spans) + 1)), [query_len for _, query_len in spans]
    groups = runner.memory.paging.groups
    # The pages after the rows' state are dealt out at random.
    pages = (torch.randperm(runner.memory.paging.pages - len(rows)) + len(rows) + 1).tolist()
    free: list[list[int]] = [[] for _ in groups]
    admissions, tables = [], []
    for row, (length, query_len) in zip(rows, spans, strict=True):
        tokens = torch.randint(runner.model.config.token_count, (length,)).tolist()
        admissions.append(Admission(row, tokens, length, length - query_len, sampling))
        for index, group in enumerate(groups):  # A window needs only its newest blocks.
            first = max(length - query_len - (group.window or length) + 1, 0) // BLOCK_SIZE
            while len(free[index]) < blocks_for(length) - first:
                free[index] += (
                    pages.pop() * group.per_page + torch.randperm(group.per_page)
                ).tolist()
            blocks = [free[index].pop() for _ in range(first, blocks_for(length))]
            tables.append(NewBlocks(row, index, first, blocks))
    step = Step(rows, query_lens, decodes, [decodes] * bool(prefill), admissions, tables)
    [*runner.run(step), *runner.flush()]
    lengths = runner.arena.rows.kv_length
    before = lengths.clone()
    before[rows] -= torch.tensor(query_lens, dtype=torch.int32, device=lengths.device)

    def replay() -> None:
        lengths.copy_(before)
        runner.forward.run(sum(query_lens), prefills=bool(prefill))
        runner.sampling.run(len(rows))

    return replay


def find_matrices(part: object) -> dict[int, Linear]:
    """Returns the matrices among the attributes of a part of a model, at any depth, by address."""
    if isinstance(part, Linear):
        return {part.weight.data_ptr(): part}
    if isinstance(part, LatentWeights):
        return find_matrices([Linear(each.flatten(0, 1)) for each in (part.keys, part.values)])
    members = part if isinstance(part, list | tuple) else ()
    if type(part).__module__.startswith(("headrace.worker.models", "headrace.kernels")):
        members = members or list(getattr(part, "__dict__", {}).values())
    return {address: each for member in members for address, each in find_matrices(member).items()}


def weight_bytes(runner: Runner, tokens: int) -> float:
    """Returns the bytes of the layers' matrices and the output head that a step reads."""
    model, total = runner.model, 0.0
    assert isinstance(model, Decoder)
    for matrix in find_matrices([model.layers, model.lm_head]).values():
        if len(matrix.weight) == model.config.vocab_size and matrix is not model.lm_head:
            continue  # This is a table of per-layer embeddings, of which a step reads little.
        size = sum(each.nbytes for each in vars(matrix).values() if isinstance(each, torch.Tensor))
        if matrix.weight.ndim == 3 and (experts := model.config.experts):
            # Count the experts that random routing is expected to reach.
            total += size * (1 - (1 - experts.top_k / experts.count) ** tokens)
        else:
            total += size
    return total


def memory_bytes(runner: Runner, decodes: int, context: int, prefill: int) -> float:
    """Returns the bytes of KV cache and recurrent state that a step moves.

    KV counts once for each layer that reads it. State is read in every step, and written in one
    step out of MAX_PENDING_UPDATES.
    """
    total = decodes * runner.forward.states.entry_bytes * (1 + 1 / MAX_PENDING_UPDATES)
    for layer in runner.model.config.layers:
        if group := layer.attention:
            tokens = decodes * min(context, group.window or context) + prefill
            itemsize = runner.forward.cache.pools[0].itemsize
            total += tokens * group.cached_tensors * group.kv_heads * group.head_dim * itemsize
    return total


def print_share(name: str, spent: float, floor: float) -> None:
    print(f"{name:>12}: {spent:7.3f} ms, reading alone {floor:7.3f} ms ({floor / spent:.0%})")


def print_kernels(replay: Callable[[], None], floors: dict[str, float]) -> None:
    """Profiles one step, and prints the time of each kernel.

    Kernels overlap, so each is charged from the end of the one before it to its own end.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type.name == "CUDA"]
    kernels.sort(key=lambda kernel: kernel.time_range.end)
    spent: dict[str, list[float]] = {}
    for previous, kernel in pairwise(kernels[1:]):
        elapsed = kernel.time_range.end - previous.time_range.end
        spent.setdefault(kernel.name[:44], []).append(elapsed)
    for kind, readers in READERS.items():
        total = sum(sum(times) for name, times in spent.items() if readers.match(name))
        print_share(kind, total / 1000, floors[kind])
    for name, times in sorted(spent.items(), key=lambda item: -sum(item[1])):
        print(
            f"    {name:44} {len(times):4} x {statistics.mean(times):7.1f} = {sum(times):8.0f} us"
        )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--kernels", action="store_true", help="also time each kernel")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--quantization", choices=["fp8", "int4"])
    parser.add_argument("--kv-cache-tokens", type=int)
    args = parser.parse_intermixed_args()

    bandwidth, model = read_bandwidth(), read_model_config(args.folder)
    config = ServerConfig(
        device="cuda",
        deterministic=args.deterministic,
        quantization=args.quantization,
        kv_cache_tokens=args.kv_cache_tokens,
        speculative="none",
    )
    runner, _ = start_runner(config, model, GrammarCompiler(model))
    runner.memory.buffer.view(runner.model.dtype).normal_()  # Zeros would run faster than data.
    print(f"{torch.cuda.get_device_name()} reads {bandwidth / 1e9:.2f} TB/s")
    for shape in args.shapes:
        decodes, context, prefill = map(int, [*re.split("[x+]", shape), "0"][:3])
        replay = prepare_step(runner, decodes, context, prefill)
        floors = {
            "weights": weight_bytes(runner, decodes + prefill) / bandwidth,
            "memory": memory_bytes(runner, decodes, context, prefill) / bandwidth,
        }
        print_share(shape, milliseconds(replay), sum(floors.values()))
        if args.kernels:
            print_kernels(replay, floors)


if __name__ == "__main__":
    main()
