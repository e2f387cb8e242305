"""Estimates how a worker would divide its memory, for `headrace check`. It runs as a process."""

import torch

from headrace.checkpoint.heads.mtp import describe_default_head
from headrace.config.limits import BLOCK_SIZE
from headrace.config.sizes import format_size
from headrace.errors import StartupError
from headrace.ipc.check_messages import Facts, Question, answer
from headrace.worker.pooling.sizes import choose_cache
from headrace.worker.startup.default_head import HeadCost, describe_refusal, refuse_fixed_drafts
from headrace.worker.startup.footprint import Footprint
from headrace.worker.startup.memory import CPU_CACHE_BYTES, DRIVER_BYTES, choose_paging
from headrace.worker.state.paging import Sizes


def estimate(question: Question, facts: Facts) -> None:
    config, model, total = question.config, question.model, question.gpu_bytes
    footprint = Footprint(question)
    device, capacity = footprint.device, footprint.capacity
    name = f"a GPU with {format_size(total)}" if total else "the CPU"
    if footprint.on_gpu and total is None:
        total = torch.cuda.get_device_properties(device).total_memory
        name = f"{torch.cuda.get_device_name(device)} with {format_size(total)}"
    ranks = config.tensor_parallel_size
    each = f" on each of {ranks} ranks" if ranks > 1 else ""
    facts["Device"] = f"{name}, in {capacity.dtype}"
    if not model.native:
        facts["Memory"] = "is not estimated for a model that runs through transformers' code"
        return

    used, working = footprint.weights(), footprint.working()
    stored = model.quantization.names[0] if model.quantization else None
    formats = " and ".join(dict.fromkeys(filter(None, (stored, config.rounding))))
    facts["Weights"] = f"about {format_size(used)}{each}" + (f", as {formats}" if formats else "")
    if tower := footprint.tower():
        facts["Tower"] = (
            f"about {format_size(tower)} at its peak, which --language-model-only saves"
        )
        used += tower
    if config.speculates or config.lora_modules or config.allow_runtime_lora_updating:
        facts["Unchecked"] = "drafts and adapters, which take memory too"

    available, head = config.kv_cache_memory_bytes or CPU_CACHE_BYTES, None
    if total:
        share = min(int(total * config.gpu_memory_utilization), total - DRIVER_BYTES)
        if head := _describe_default_head(question, total, share - used, facts):
            used += head.nbytes
        left = (total - DRIVER_BYTES if config.kv_cache_memory_bytes else share) - used - working
        available = config.kv_cache_memory_bytes or left
        if not 0 < available <= left:
            raise StartupError(
                f"the model needs about {format_size(max(available, 0) - left)} more on each GPU; "
                "try --tensor-parallel-size, or a quantized checkpoint or --quantization"
            )
    else:
        refuse_fixed_drafts(config)
    cache = 0
    if model.encoder:
        facts["KV cache"] = "none, as the model is an encoder"
        facts["Context"] = f"{capacity.max_model_len:,} tokens"
    else:
        sizes = head.sizes if head else footprint.cache_sizes()
        cache = _describe_cache(question, footprint, sizes, available, facts)
    if model.pooling:
        facts["Memory"] = f"about {format_size(used + working + cache)}{each} in all"


def _describe_default_head(
    question: Question, gpu_bytes: int, left: int, facts: Facts
) -> HeadCost | None:
    """Says whether a worker would use the checkpoint's head unasked, and if so returns its cost."""
    config, model = question.config, question.model
    if (head := describe_default_head(config, model)) is None:
        return None
    cost = HeadCost(config, model, head, gpu_bytes)
    try:
        cost.check(left)
    except StartupError as reason:
        refuse_fixed_drafts(config, reason)
        facts["MTP head"] = describe_refusal(reason)
        return None
    facts["MTP head"] = (
        f"used if the weights include it, and takes about {format_size(cost.nbytes)}"
    )
    return cost


def _describe_cache(
    question: Question, footprint: Footprint, sizes: Sizes, available: int, facts: Facts
) -> int:
    """Adds the cache's size and the context to `facts`, and returns the cache's bytes."""
    config, capacity = question.config, footprint.capacity
    choose = choose_cache if question.model.pooling else choose_paging
    paging = choose(config, footprint.device, capacity, available, sizes)
    full = [group for group in paging.groups if group.window is None]
    tokens = min(group.blocks for group in full or paging.groups) * BLOCK_SIZE
    facts["KV cache"] = f"about {tokens:,} tokens in {format_size(paging.nbytes)}"
    if sizes.state:
        facts["KV cache"] += f", of which each request's state takes {format_size(sizes.state)}"
    context = paging.longest_context(capacity.max_model_len)
    facts["Context"] = f"{context:,} tokens"
    if context < capacity.max_model_len:
        facts["Context"] += f", lowered from {capacity.max_model_len:,} to fit the KV cache"
    return paging.nbytes


if __name__ == "__main__":
    answer(estimate)
