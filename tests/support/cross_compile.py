"""Compiles the CUDA kernels for a GPU that need not be present.

python -m tests.support.cross_compile DENSE WINDOWED HYBRID GEMMA GPT_OSS EAGLE3

The arguments are checkpoints, and each line of standard input is a compute capability such as 90.
The worker's own warm-up runs against a Triton driver that only names that target. Each answer is a
line of JSON that lists the kernels' variants, or is null after a failure.
"""

import json
import multiprocessing
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from headrace.checkpoint.model_config import read_model_config
from headrace.checkpoint.model_files import resolve_draft_model
from headrace.checkpoint.sharding import Shard
from headrace.config.server_config import ServerConfig
from headrace.kernels import cuda
from headrace.kernels.backends import ops_for
from headrace.kernels.cuda.encoder.layers import activate
from headrace.kernels.cuda.encoder.picture import attend_picture, can_attend
from headrace.kernels.cuda.launching import compiling
from headrace.kernels.cuda.matmul.expert_gemm import PairLists
from headrace.kernels.cuda.matmul.routing import route
from headrace.kernels.state import (
    Batch,
    DeltaNetState,
    Experts,
    GroupFormat,
    LatentWeights,
    LayerCache,
    LayerNorm,
    LoraWeights,
    MambaWeights,
    Norm,
    QueryScale,
    RowAdapters,
    SlotOrder,
)
from headrace.worker.drafting.heads.head import TargetTables
from headrace.worker.drafting.heads.table import HEADS
from headrace.worker.loading.weights import Weights
from headrace.worker.models.decoder import Decoder
from headrace.worker.runner import Runner
from headrace.worker.startup.warmup import compile_kernels
from headrace.worker.state.capacity import choose_capacity
from tests.support.lazy_compiler import LazyCompiler

# The most shared memory that a thread block may use, by compute capability.
SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


def pretend_gpu(arch):
    facts = {"multiprocessor_count": 132, "max_shared_mem": SHARED_BYTES[arch]}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        launcher_cls=lambda source, metadata: None,
        utils=SimpleNamespace(get_device_properties=lambda device: facts),
    )
    triton.runtime.driver.set_active(driver)


def triton_functions():
    modules = [module for name, module in sys.modules.items() if name.startswith(cuda.__name__)]
    return {
        f"{value.fn.__module__}.{value.__name__}": value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, triton.JITFunction)
    }


def compiled_variants():
    """Yields each kernel that Triton has compiled so far, with its function's full name."""
    for name, function in triton_functions().items():
        for kernels, *_ in function.device_caches.values():
            yield from ((name, kernel) for kernel in kernels.values())


def compile_model(folder, tokens, seqs=24, **flags):
    """Compiles the kernels that a server with these limits and flags would. No weight is read."""
    model, device = read_model_config(folder, processor_kwargs={}), torch.device("cpu")
    config = ServerConfig(
        dtype=model.dtype, max_num_seqs=seqs, max_num_batched_tokens=tokens, **flags
    )
    capacity = choose_capacity(config, model, device)
    ops = ops_for(torch.device("cuda"), capacity.dtype, config.deterministic)
    weights = Weights(Shard(model), ops, device, getattr(torch, model.dtype), config.rounding, True)
    decoder = Decoder(weights)
    draft = decoder if config.speculative == "itself" else None
    head = None
    if config.speculative not in (None, "ngram", "itself"):
        shard = Shard(resolve_draft_model(config, model))
        head = shard.model.head
        head_weights = Weights(shard, ops, device, weights.dtype, config.rounding, True)
        draft = HEADS[head.kind][0](head_weights, TargetTables(decoder))
    compile_kernels(Runner(decoder, capacity, LazyCompiler(model), config, draft, head))


def compile_packed():
    """Compiles each tiling of a dense grouped matrix, in the format that takes the most memory."""
    device, dtype = torch.device("cpu"), torch.bfloat16
    for codes, channels, sizes in (
        ("int8", 16, (8, 128, 512, 513)),
        ("int4", 16, (1, 64)),
        ("int4", 30000, (16, 512)),
        ("int8", 30000, (32,)),
    ):
        storage = GroupFormat(codes, 16, dtype, zero_points=True)
        matrix = cuda.new_grouped((channels, 256), dtype, device, False, storage)
        matrix = replace(matrix, order=torch.zeros(256, dtype=torch.int32))
        with compiling():
            for tokens in sizes:
                cuda.linear(torch.zeros(tokens, 256, dtype=dtype), matrix)


def compile_latent():
    """Compiles latent attention at GLM-4.7-Flash's sizes, which nearly fill shared memory."""
    ints, zeros = (
        partial(torch.zeros, dtype=torch.int32),
        partial(torch.zeros, dtype=torch.bfloat16),
    )
    batch = Batch(SlotOrder(ints(1), ints(1), ints(1)), True, ints(1), ints(2), ints(2), ints(2))
    keys, table, cos_sin = zeros(1, 1, 16, 576), ints(2, 16), torch.zeros(1, 64)
    cache = LayerCache(keys, keys[..., :512])
    weights = LatentWeights(zeros(20, 192, 512), zeros(20, 256, 512), scale=1.5)
    lora = RowAdapters(ints(2), LoraWeights(zeros(1, 256), ints(2, 2, 3), 16))
    with compiling():
        cuda.store_latents(torch.zeros(2, 576), Norm(zeros(512), 0.1), cos_sin, batch, table, cache)
        q = cuda.absorb_queries(zeros(2, 20 * 256), weights, cos_sin, batch, lora)
        cuda.expand_values(
            cuda.plan_attention(batch, table, None, 20, cache)(q, cache), weights, batch
        )
        norm, kv = Norm(zeros(512), 0.1), torch.zeros(1, 576)
        cuda.attend_one_latent(zeros(1, 20 * 256), kv, norm, weights, cos_sin, batch, table, cache)


def compile_mamba():
    """Compiles a Mamba-2 layer's prefills and decodes at Nemotron-3-Nano's sizes."""
    ints, zeros = partial(torch.zeros, dtype=torch.int32), torch.zeros
    batch = Batch(SlotOrder(ints(1), ints(1), ints(1)), True, ints(1), ints(2), ints(2), ints(2))
    weights = MambaWeights(zeros(4, 6144), zeros(6144), zeros(64), zeros(64), zeros(64))
    state = DeltaNetState(zeros(1, 3, 6144), zeros(1, 64, 128, 64), zeros(1, 64, 4, 196))
    x, z, dt = zeros(2, 10304, dtype=torch.bfloat16).split([6144, 4096, 64], 1)
    with compiling():
        x = cuda.plan_delta(batch, x.dtype)(x, dt, weights, state)
        cuda.gated_norm(x, z, Norm(zeros(4096), 1e-5, x.dtype), 8)


def compile_switches():
    """Compiles what only some families need, which costs far less than one more model would."""
    dtype, ones = torch.bfloat16, torch.ones(256)
    qkv = torch.zeros(4, 64 * 128, dtype=dtype)
    norms = [Norm(torch.ones(size, dtype=dtype), 1e-6) for size in (48 * 128, 8 * 128)]
    integers = torch.zeros(4, 4, dtype=torch.int32)
    batch = SimpleNamespace(positions=integers[0], token_rows=integers[0], rope_offsets=None)
    experts = Experts(None, None, 8, True, gains=ones, choice_bias=ones, groups=(8, 4))
    with compiling():
        cuda.joint_qk_norm(qkv, *norms, average=lambda squares: squares)
        scale = QueryScale(1.0, 0.1, 8192)
        cuda.rope_and_store(qkv, None, torch.ones(4, 128), batch, integers, None, scale)
        route(
            torch.zeros(4, 256),
            replace(experts, held=range(32, 64)),
            PairLists(integers[0], integers),
        )


def compile_capped():
    """Compiles attention with a soft cap, at Gemma 2's sizes."""
    ints = partial(torch.zeros, dtype=torch.int32)
    batch = Batch(SlotOrder(ints(1), ints(1), ints(1)), True, ints(1), ints(2), ints(2), ints(2))
    cache = LayerCache(*torch.zeros(2, 1, 8, 16, 256, dtype=torch.bfloat16))
    with compiling():
        attend = cuda.plan_attention(batch, ints(2, 16), None, 16, cache, cap=50.0)
        attend(cache.keys[0, :2], cache)


def compile_encoder():
    """Compiles an encoder's ops at the sizes of BERT-large and ModernBERT, and in float32."""
    ints = partial(torch.zeros, dtype=torch.int32)
    batch = Batch(SlotOrder(ints(256), ints(256), ints(1)), True, ints(256), *ints(3, 16))
    with compiling():
        for dtype, reach in ((torch.float16, None), (torch.bfloat16, 64), (torch.float32, None)):
            q, k, v = torch.zeros(16, 3, 16, 64, dtype=dtype).unbind(1)
            x = cuda.plan_two_way(batch, 64, dtype)(q, k, v, reach)
            norm = LayerNorm(torch.ones(1024), torch.ones(1024), 1e-5, dtype)
            cuda.add_layer_norm(x, x, norm, keep_sum=bool(reach))
            activate(torch.zeros(2, 16, 2048), "geglu" if reach else "gelu", dtype)
        if can_attend(qkv := torch.zeros(4, 3 * 1152, dtype=torch.bfloat16), 72):  # Qwen's tower.
            attend_picture(qkv, 72)


def compile_all(arch, dense, windowed, hybrid, gemma, gpt_oss, eagle3):
    """Compiles for one generation of GPU, and yields the facts about each variant."""
    pretend_gpu(arch)
    compile_model(dense, 4400)
    compile_model(dense, 16, seqs=1, speculative="ngram", max_loras=3, max_lora_rank=20)
    compile_model(dense, 144, seqs=1, deterministic=True)
    compile_model(dense, 16, seqs=1, speculative="itself")
    compile_model(dense, 16, seqs=1, speculative=str(eagle3))
    of_dense = {kernel for _, kernel in compiled_variants()}
    compile_model(windowed, 48, logprobs_mode="processed_logprobs")
    fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"} if arch >= 89 else {}
    compile_model(hybrid, 144, seqs=1, **fp8)
    compile_model(hybrid, 16, seqs=1, speculative="ngram")
    compile_model(hybrid, 16, seqs=1, deterministic=True)
    compile_model(gemma, 16, seqs=1)
    compile_model(gpt_oss, 16, seqs=1, max_loras=1, max_lora_rank=8, max_expert_lora_rank=20)
    compile_packed()
    compile_latent()
    compile_mamba()
    compile_switches()
    compile_capped()
    compile_encoder()
    for name, kernel in compiled_variants():
        yield {
            "name": ".".join(name.split(".")[-2:]),
            "of_dense_model": kernel in of_dense,
            "shared": kernel.metadata.shared,
            "bytes": len(kernel.asm["cubin"]),
            "overlaps": "griddepcontrol.wait" in kernel.asm["ptx"],
            "uses_tensor_memory": "tcgen05.mma" in kernel.asm["ptx"],
        }


def print_variants(arch):
    print(json.dumps(list(compile_all(arch, *map(Path, sys.argv[1:])))), flush=True)


if __name__ == "__main__":
    # A process can pretend to have only one GPU. With a fork for each, they share the imports, and
    # the hash of Triton's own files that is a part of every cache key.
    triton_key()
    while line := sys.stdin.readline():
        child = multiprocessing.get_context("fork").Process(target=print_variants, args=[int(line)])
        child.start()
        child.join()
        if child.exitcode:
            print("null", flush=True)
