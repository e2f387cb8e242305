"""Measures the devices, and estimates what each of several models needs. It runs as a process.

The launcher divides the memory by this `Survey`, after the process has ended and freed its own.
"""

import math
import sys
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from headrace.checkpoint.model_config import Attention, LayerConfig, ModelConfig
from headrace.config.limits import BLOCK_SIZE, blocks_for
from headrace.config.model_list import naming_model
from headrace.errors import StartupError
from headrace.ipc.check_messages import Device, Need, Question, Survey
from headrace.worker.pooling.sizes import choose_cache
from headrace.worker.startup import host_memory
from headrace.worker.startup.footprint import Footprint
from headrace.worker.startup.memory import CPU_CACHE_BYTES, DRIVER_BYTES, gpu_memory
from headrace.worker.startup.weight_sizes import weight_bytes
from headrace.worker.state.capacity import choose_device
from headrace.worker.state.host_cache import CHUNK_BYTES
from headrace.worker.state.paging import Sizes, divide_memory, pages_for_tokens

LEAST_TOKENS = 2048  # Without --max-model-len, a model that cannot have this context is refused.
_CPU_PROCESS_BYTES = 512 << 20  # A worker's interpreter, torch and kernels, and its scheduler.
_UNLIMITED = 1 << 50


def take_survey(questions: list[Question]) -> Survey:
    found = Survey({}, [], host_memory.default_bytes())
    for question in questions:
        with naming_model(question.config.served_names[0]):
            if not question.model.native:
                question = replace(question, model=_with_plain_layers(question.model))
            footprint = Footprint(question)
            names = _place_workers(question, found.devices)
            need = _estimate(question, footprint, names)
            if footprint.on_gpu and question.draft and question.draft.head:
                # This counts a copy of the LM head even for a head that turns out to have its own.
                need.working += footprint.draft_buffers(found.devices[names[0]].total)
        found.needs.append(need)
    return found


def _with_plain_layers(model: ModelConfig) -> ModelConfig:
    """Describes a fallback model's layers as a Llama's, since only running it would show them."""
    from transformers import AutoConfig  # This import takes seconds.

    config = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
    text = config.get_text_config(decoder=True)
    heads, size = text.num_attention_heads, model.hidden_size
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    attention = Attention(heads, kv_heads, getattr(text, "head_dim", None) or size // heads, None)
    layer = LayerConfig(attention, intermediate_size=4 * size)
    return replace(model, layers=[layer] * text.num_hidden_layers)


def _place_workers(question: Question, devices: dict[str, Device]) -> list[str]:
    """Returns the name of each worker's device, and adds any new one to `devices`."""
    config, names = question.config, []
    for worker in range(config.workers_per_machine):
        if total := question.gpu_bytes:
            name = f"cuda:{int(config.device.partition(':')[2] or 0) + worker}"
            devices[name] = Device(True, total, total, DRIVER_BYTES)
        else:
            device = choose_device(config, *divmod(worker, config.tensor_parallel_size))
            name = str(device)
            devices[name] = devices.get(name) or _measure(device)
        names.append(name)
    return names


def _measure(device: torch.device) -> Device:
    if device.type == "cuda":
        free, total = gpu_memory(device)
        return Device(True, total, free, DRIVER_BYTES)
    free = host_memory.available_bytes()
    return Device(False, free, free, _CPU_PROCESS_BYTES)


def _estimate(question: Question, footprint: Footprint, devices: list[str]) -> Need:
    config, model = question.config, question.model
    weights = footprint.weights() if model.native else _stored_bytes(model, footprint.dtype)
    weights += footprint.tower() + _draft_bytes(question, footprint) + footprint.adapters()
    need = Need(devices, weights, footprint.working_upper_bound() + weights // 64)
    if model.encoder:
        return need
    sizes = footprint.cache_sizes()
    draft = footprint.cache_sizes(question.draft) if question.draft else None
    _add_cache(need, question, footprint, sizes, sum(draft.blocks) if draft else 0)
    if draft:
        need.working += draft.state * footprint.capacity.rows
    if not model.pooling and question.gpu_bytes is None and config.kv_offloading_size is None:
        need.offloads = host_memory.wanted_bytes(config, footprint.device) > 0
    return need


def _add_cache(
    need: Need, question: Question, footprint: Footprint, sizes: Sizes, draft_block: int
) -> None:
    """Sets the least and the most that the model's caches take."""
    config, capacity, device = question.config, footprint.capacity, footprint.device
    block = sum(sizes.blocks) + draft_block
    need.token_bytes = max(block // BLOCK_SIZE, sizes.state // LEAST_TOKENS, 1)
    if config.kv_cache_memory_bytes:
        need.least_cache = need.most_cache = config.kv_cache_memory_bytes
        return
    need.working += CHUNK_BYTES * footprint.on_gpu  # Copies to the host pass through it.
    if tokens := config.kv_cache_tokens:
        paging = pages_for_tokens(tokens, 0, capacity.rows, sizes)
        extra = paging.page_bytes + blocks_for(tokens) * draft_block
        need.least_cache = need.most_cache = paging.nbytes + extra
        return
    tokens = config.max_model_len or min(capacity.max_model_len, LEAST_TOKENS)
    least = max(sizes.blocks)
    while divide_memory(least, sizes).longest_context(tokens) < tokens:
        least += least // 32 + 1
    # On a GPU, one more page is kept for moving blocks.
    least += divide_memory(least, sizes).page_bytes
    most = _UNLIMITED if footprint.on_gpu else CPU_CACHE_BYTES
    need.least_cache = min(least + (blocks_for(tokens) + 2) * draft_block, most)
    if question.model.pooling:
        paging = choose_cache(config, device, capacity, most, sizes)
        most = paging.nbytes + paging.page_bytes
    need.most_cache = max(most, need.least_cache)


def _stored_bytes(model: ModelConfig, dtype: torch.dtype) -> int:
    """Counts all the tensors in a model's folder as `dtype`. One that has none yet takes none."""
    count = 0
    for path in Path(model.folder).glob("*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                count += sum(math.prod(file.get_slice(name).get_shape()) for name in names)
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None
    return count * dtype.itemsize


def _draft_bytes(question: Question, footprint: Footprint) -> int:
    """Counts a whole draft model or head, which at most one rank holds."""
    draft, dtype = question.draft, footprint.dtype
    if draft is None:
        return 0
    if draft.head:
        is_own = draft.folder == question.model.folder
        return footprint.mtp_head(draft) if is_own else _stored_bytes(draft, dtype)
    return weight_bytes(draft, None, dtype.itemsize, None, footprint.on_gpu, False)


if __name__ == "__main__":
    result: Survey | str
    try:
        result = take_survey(msgspec.json.decode(sys.stdin.buffer.read(), type=list[Question]))
    except StartupError as error:
        result = str(error)
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(result))
