"""Chooses the worker's device, dtype and batch limits from the flags and the model.

Combinations that the device cannot run are refused here, before any weights are loaded.
"""

from dataclasses import dataclass

import torch

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.server_config import Dtype, ServerConfig
from headrace.errors import StartupError


@dataclass(frozen=True)
class Capacity:
    """The dtype and the limits by which the worker sizes its buffers and graphs."""

    dtype: Dtype
    max_model_len: int
    slots: int
    """The most requests in one step: the effective `--max-num-seqs`."""
    step_tokens: int
    """The most tokens in one step: the effective `--max-num-batched-tokens`."""
    drafting_tokens: int = 0
    """A step's decodes and drafts are at most so many together. It is zero without speculation."""
    two_way_tokens: int = 0
    """A picture whose tokens attend both ways, and so must be in one step, has at most so many.

    The same goes for a text of an encoder.
    """
    pools: bool = False
    """Whether the model is a pooling model, whose requests end with their prefill."""

    @property
    def largest_step(self) -> int:
        """The most tokens in any step. One with a two-way picture may exceed `step_tokens`."""
        return max(self.step_tokens, self.slots + self.two_way_tokens)

    @property
    def batch_slots(self) -> int:
        """The most slots in a step on the device, where each draft takes a slot of its own."""
        return max(self.slots, self.drafting_tokens)

    @property
    def rows(self) -> int:
        """The number of rows, which is a few more than the number of slots.

        A finished request gives up its slot at once, but keeps its row until its steps in flight
        have been committed. In a pooling model, that happens to a whole step's requests.
        """
        return self.slots + (self.slots if self.pools else max(2, self.slots // 32))


def choose_device(config: ServerConfig, replica: int = 0, rank: int = 0) -> torch.device:
    """Returns this worker's device. A GPU is also made current, with a stream of its own."""
    name = config.device
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        if config.distributed_backend == "nccl":
            raise StartupError("--distributed-backend nccl needs a GPU")
        return torch.device("cpu")
    first_gpu, num_gpus = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    # With gloo, several workers may share a GPU.
    needed = 1 if config.distributed_backend == "gloo" else config.workers_per_machine
    if first_gpu + needed > num_gpus:
        workers = f" with {needed} workers" if needed > 1 else ""
        raise StartupError(
            f"--device {name}{workers}: torch {torch.__version__} finds {num_gpus} GPUs"
        )
    local_worker = (replica * config.tensor_parallel_size + rank) % config.workers_per_machine
    index = first_gpu + local_worker % (num_gpus - first_gpu)
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise StartupError(
            f"{torch.cuda.get_device_name(index)} is older than compute capability 8.0, "
            "which the kernels need; --device cpu still works"
        )
    torch.cuda.set_device(index)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    return torch.device("cuda", index)


def has_fp8_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether the Triton kernels can read FP8 on this device, in a model of `dtype`."""
    supports_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    return supports_fp8 and dtype.itemsize == 2


def choose_capacity(
    config: ServerConfig, model: ModelConfig, device: torch.device, cpu_threads: int = 1
) -> Capacity:
    """Returns the capacity that the flags ask for. `startup.memory` may still have to lower it."""
    on_gpu = device.type == "cuda"
    # Quantizers often write float16 whatever the model was trained in, and these may overflow it.
    is_prone = model.model_type.startswith(("gemma2", "gemma3", "granite"))
    overflows = is_prone and model.quantization is not None
    dtype: Dtype = "bfloat16"
    if on_gpu and model.dtype == "float16" and not overflows:
        dtype = "float16"
    if config.dtype != "auto":
        dtype = config.dtype
    elif model.encoder:
        dtype = _encoder_dtype(model, on_gpu)
    elif not (model.native or on_gpu):
        dtype = "float32"  # The fallback uses torch's matmuls, slow in bfloat16 on most CPUs.
    if config.quantization == "int8" and on_gpu:
        raise StartupError("--quantization int8 needs --device cpu")
    if config.rounding and dtype == "float16" and not on_gpu:
        raise StartupError(f"--quantization {config.quantization} cannot go with --dtype float16")
    uses_fp8 = config.quantization == "fp8" or config.kv_cache_dtype != "auto"
    if uses_fp8 and on_gpu and not has_fp8_kernels(device, getattr(torch, dtype)):
        flag = "--quantization" if config.quantization == "fp8" else "--kv-cache-dtype"
        raise StartupError(
            f"on a GPU, {flag} fp8 needs compute capability 8.9 or later, and a 16-bit --dtype"
        )
    if config.deterministic and dtype == "float16" and not on_gpu:
        raise StartupError("--deterministic cannot go with --dtype float16 on a CPU")
    # On a CPU a larger step gains little throughput, and every stream waits for all of it.
    default_tokens = 8192 if on_gpu else min(max(32 * cpu_threads, 64), 512)
    if model.pooling and not on_gpu:
        default_tokens = min(max(128 * cpu_threads, 512), 4096)
    elif model.encoder:
        default_tokens = 16384  # Its matrices are small, and its tokens need no KV cache.
    step_tokens = config.max_num_batched_tokens or default_tokens
    max_model_len = config.max_model_len or model.context_length
    two_way_tokens = model.vision.max_tokens if model.vision and model.vision.two_way else 0
    # In larger steps the matmuls are compute-bound, so a draft costs as much as any other token.
    memory_bound_tokens = 128 if on_gpu else 32
    return Capacity(
        dtype=dtype,
        max_model_len=max_model_len,
        slots=min(config.max_num_seqs, step_tokens),
        step_tokens=step_tokens,
        drafting_tokens=min(memory_bound_tokens, step_tokens) if config.speculates else 0,
        two_way_tokens=max_model_len if model.encoder else two_way_tokens,
        pools=model.pooling is not None,
    )


def _encoder_dtype(model: ModelConfig, on_gpu: bool) -> Dtype:
    """Most encoders are published in float32, and their vectors are compared with stored ones."""
    if not on_gpu:
        return "float32"
    # ModernBERT was trained in bfloat16, and its residual stream grows far beyond BERT's.
    is_prone = model.model_type == "modernbert" and model.dtype != "float16"
    return "bfloat16" if is_prone or model.dtype == "bfloat16" else "float16"
