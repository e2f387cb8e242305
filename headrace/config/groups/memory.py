"""Defines the flags for how large the batches and the caches are."""

from typing import Annotated, Literal

from msgspec import Meta

from headrace.config.groups.flag import Flag, Group, Positive
from headrace.config.groups.network import NetworkFlags
from headrace.config.limits import BLOCK_SIZE


class MemoryFlags(NetworkFlags, frozen=True, kw_only=True):
    """A part of `ServerConfig`."""

    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Flag(
            Group.MEMORY,
            "The most tokens in a prompt and its reply together. It cannot exceed the model's "
            "context length. `auto` and `-1` are the default.",
            aliases=(("auto", None), (-1, None)),
            default="the model's context length, or as much of it as the KV cache holds",
        ),
    ] = None
    max_num_seqs: Annotated[
        int,
        Meta(ge=1, le=2048),
        Flag(
            Group.MEMORY,
            "The most requests in one step. It is lowered to `--max-num-batched-tokens` if that "
            "is smaller.",
        ),
    ] = 256
    max_num_batched_tokens: Annotated[
        Positive | None,
        Flag(
            Group.MEMORY,
            "The most tokens in one step. A longer prompt is prefilled in chunks.",
            default="8192 on a GPU, or 16384 for an encoder. On a CPU, 32 for each thread, from 64 "
            "to 512, or for a pooling model 128 for each, from 512 to 4096",
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float,
        Meta(gt=0, le=1),
        Flag(
            Group.MEMORY,
            "The fraction of the GPU's memory to use.",
            docs="serving.md#memory",
            scope="all",
        ),
    ] = 0.92
    kv_cache_tokens: Annotated[
        Annotated[int, Meta(ge=BLOCK_SIZE)] | None,
        Flag(
            Group.MEMORY,
            "The size of the KV cache, in tokens.",
            default="set from the available memory",
            docs="serving.md#memory",
        ),
    ] = None
    kv_cache_memory_bytes: Annotated[
        Positive | None,
        Flag(
            Group.MEMORY,
            "The size of each worker's KV cache, in bytes. It replaces `--gpu-memory-utilization`.",
            default="set from the available memory",
        ),
    ] = None
    kv_offloading_size: Annotated[
        Annotated[float, Meta(ge=0, le=2**20)] | None,
        Flag(
            Group.MEMORY,
            "The most host memory, in GiB, in which each replica keeps the KV cache that its "
            "devices evict. 0 turns that off.",
            default="a quarter of the available memory on a GPU, and 0 on a CPU",
            docs="serving.md#host-memory",
        ),
    ] = None
    enable_prefix_caching: Annotated[
        bool,
        Flag(
            Group.MEMORY,
            "Lets a request reuse the KV cache of an earlier one's prefix.",
            scope="all",
        ),
    ] = True
    responses_store_bytes: Annotated[
        int,
        Meta(ge=0),
        Flag(
            Group.MEMORY,
            "The memory in which each frontend keeps recent replies of the Responses API, for "
            "`previous_response_id` and `item_reference`. `0` stores nothing.",
            default="`256M`",
            scope="server",
        ),
    ] = 256 << 20
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"],
        Flag(
            Group.MEMORY,
            "The data type of the KV cache. `auto` follows `--dtype`. `fp8` and `fp8_e4m3` are "
            "the same 8-bit type, which fits twice as many tokens as a 16-bit one.",
            docs="quantization.md#the-kv-cache",
        ),
    ] = "auto"
