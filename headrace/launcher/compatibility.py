"""Refuses flags that cannot go with the model or with each other, before any weights are loaded."""

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.flags import flag_name
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError

_LORA_FLAGS = ("lora_modules", "allow_runtime_lora_updating")


def check_combinations(config: ServerConfig, model: ModelConfig) -> None:
    """Raises StartupError for the first unsupported combination, and names both of its sides."""
    flags_in_use = {name for name in config.__struct_fields__ if getattr(config, name)}
    if config.tensor_parallel_size == 1:
        flags_in_use.remove("tensor_parallel_size")
    if not config.speculates:
        flags_in_use.discard("speculative")
    # Each entry has a condition, how the error names it, and the flags that it rules out.
    conflicts = (
        (
            not model.native,
            f"{model.model_type}, which runs through transformers' code",
            (*_LORA_FLAGS, "deterministic", "quantization", "tensor_parallel_size"),
        ),
        (
            model.pooling is not None,
            "a pooling model",
            (*_LORA_FLAGS, "kv_offloading_size", "speculative"),
        ),
        (
            model.encoder is not None,
            "an encoder; use --data-parallel-size for more GPUs",
            ("tensor_parallel_size",),
        ),
        (bool(config.kv_cache_tokens), flag_name("kv_cache_tokens"), ("kv_cache_memory_bytes",)),
        (
            config.api_server_count > 1,
            flag_name("api_server_count"),
            ("allow_runtime_lora_updating", "enable_control_routes", "enable_sleep_mode"),
        ),
    )
    for applies, subject, ruled_out in conflicts:
        for flag in ruled_out:
            if applies and flag in flags_in_use:
                raise StartupError(f"{flag_name(flag)} cannot go with {subject}")
    _check_quantization(config, model)
    _check_tensor_parallel_size(config.tensor_parallel_size, model)


def check_draft_model(config: ServerConfig, draft: ModelConfig | None) -> ModelConfig | None:
    """Returns `draft`, unless it is a head that the ranks would have to split and cannot."""
    if draft and draft.head and draft.head.sharded:
        _check_tensor_parallel_size(config.tensor_parallel_size, draft, "the draft head")
    return draft


def _check_quantization(config: ServerConfig, model: ModelConfig) -> None:
    names = model.quantization.names if model.quantization else ["not quantized"]
    if config.quantization and not config.rounding and config.quantization not in names:
        raise StartupError(
            f"--quantization is {config.quantization}, but the checkpoint is {names[0]}; leave the "
            "flag out, or give int4 or fp8 to round the weights as they load"
        )


def _check_tensor_parallel_size(ranks: int, model: ModelConfig, name: str = "this model") -> None:
    flag = flag_name("tensor_parallel_size")
    splits = [(group.heads, "heads", group.kv_heads, "KV heads") for group in model.groups]
    if model.delta and model.has_mamba:
        splits.append((model.delta.value_heads, "Mamba heads", model.delta.key_heads, "groups"))
    for heads, heads_name, shared, shared_name in splits:
        # Heads are split evenly. What they share is split evenly too, or else replicated evenly.
        valid_sizes = [
            size
            for size in range(1, heads + 1)
            if heads % size == 0 and (shared % size == 0 or size % shared == 0)
        ]
        if ranks not in valid_sizes:
            raise StartupError(
                f"{flag} is {ranks}, but {name}'s {heads} {heads_name} and {shared} {shared_name} "
                f"can only be shared between {', '.join(map(str, valid_sizes))} ranks"
            )
    if model.delta and not model.has_mamba and model.delta.key_heads % ranks:
        raise StartupError(
            f"{flag} is {ranks}, which does not divide this model's "
            f"{model.delta.key_heads} linear_num_key_heads"
        )
