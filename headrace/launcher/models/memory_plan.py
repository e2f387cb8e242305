"""Divides each device's memory between several models, before any of them loads its weights.

A model's share is written into its own memory flags. Its workers keep to those whenever they start,
so no worker's size depends on which others are running at the time.
"""

import logging
import math
from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from headrace.config.server_config import ServerConfig
from headrace.config.sizes import format_size
from headrace.errors import StartupError
from headrace.ipc.check_messages import Device, Need, Question, Survey, survey
from headrace.ipc.launcher_messages import ProcessConfig

logger = logging.getLogger(__name__)

_MOST = 1 << 50  # More bytes or tokens than any device holds.
_HOST_FRACTION = 0.9  # Of the host's free memory. The rest is for the frontends and other programs.
_FRACTION_STEPS = 10**5  # A share of a GPU is rounded down to five decimals, for messages.


class Plan(NamedTuple):
    """Each model's flags with its share in them, and a line that describes that share."""

    configs: list[ServerConfig]
    lines: list[str]


class _Claim(NamedTuple):
    """The bytes that each worker of one model takes, as a function of a level common to all."""

    least: int
    most: int
    per_level: int
    base: int
    load: dict[str, float]
    """By device, how many times over the model takes those bytes there."""

    def at(self, level: int) -> int:
        return min(max(self.base + self.per_level * level, self.least), self.most)


def share_memory(server: ServerConfig, models: list[ProcessConfig]) -> list[ProcessConfig]:
    """Returns the models with their shares, and logs those. Raises if the models cannot fit."""
    if server.distributed_executor_backend == "ray":  # Ray gives each replica GPUs of its own.
        return models
    questions = [Question(each.config, each.model, None, each.draft_model) for each in models]
    plan = plan_memory(server, [each.config for each in models], survey(questions))
    for each, line in zip(models, plan.lines, strict=True):
        logger.info("%s gets %s", each.label, line)
    return [replace(each, config=it) for each, it in zip(models, plan.configs, strict=True)]


def plan_memory(server: ServerConfig, configs: list[ServerConfig], found: Survey) -> Plan:
    """Gives each model its weights and working memory, and all caches as many tokens as fit."""
    models = list(zip(configs, found.needs, strict=True))
    claims = [_claim(server, config, need, found.devices) for config, need in models]
    rooms = {}
    for name, device in found.devices.items():
        sharing = [(config, need) for config, need in models if name in need.devices]
        rooms[name] = _room(server, name, device, sharing)
        if sum(each.least * each.load.get(name, 0) for each in claims) > rooms[name]:
            raise StartupError(_explain_shortage(name, device, rooms[name], models, claims))
    shares = _fill(claims, rooms)
    # What no cache wants of a GPU allows for a model that needs more than its estimate.
    spare = [
        _Claim(share, _MOST if found.devices[need.devices[0]].is_gpu else share, 1, 0, claim.load)
        for share, claim, need in zip(shares, claims, found.needs, strict=True)
    ]
    plan = Plan([], [])
    replicas = sum(config.data_parallel_size for config, need in models if need.offloads)
    for (config, need), share, limit in zip(models, shares, _fill(spare, rooms), strict=True):
        cache = min(max(share - need.fixed, 0), need.most_cache)
        if found.devices[need.devices[0]].is_gpu:
            if not _is_pinned(server, config):
                total = min(found.devices[name].total for name in need.devices)
                steps = limit * _FRACTION_STEPS * _workers_per_gpu(need) // total
                config = replace(config, gpu_memory_utilization=steps / _FRACTION_STEPS)
        elif cache < need.most_cache:
            config = replace(config, kv_cache_memory_bytes=cache)
        if need.offloads:
            config = replace(config, kv_offloading_size=found.offload_bytes / replicas / 2**30)
        plan.configs.append(config)
        plan.lines.append(f"{format_size(share)} of {_places(need)}: {_parts(need, cache)}")
    return plan


def _is_pinned(server: ServerConfig, config: ServerConfig) -> bool:
    """Whether the model's entry has a `--gpu-memory-utilization` of its own."""
    return config.gpu_memory_utilization != server.gpu_memory_utilization


def _workers_per_gpu(need: Need) -> int:
    """Returns the number by which a worker divides `--gpu-memory-utilization`."""
    return max(Counter(need.devices).values())


def _claim(
    server: ServerConfig, config: ServerConfig, need: Need, devices: dict[str, Device]
) -> _Claim:
    total = min(devices[name].total for name in need.devices)
    # The flag is a fraction, so a worker on a larger GPU takes more.
    load = {name: n * devices[name].total / total for name, n in Counter(need.devices).items()}
    least, most = need.fixed + need.least_cache, need.fixed + min(need.most_cache, _MOST)
    if devices[need.devices[0]].is_gpu and _is_pinned(server, config):
        share = int(config.gpu_memory_utilization * total) // _workers_per_gpu(need)
        # A worker keeps to the fraction only by shrinking its KV cache, which these two cannot.
        if not need.most_cache or config.kv_cache_memory_bytes:
            share = max(share, least)
        return _Claim(share, share, 0, 0, load)
    return _Claim(least, most, need.token_bytes, need.fixed, load)


def _room(
    server: ServerConfig, name: str, device: Device, sharing: list[tuple[ServerConfig, Need]]
) -> int:
    """Returns the bytes of a device that its workers may allocate between them."""
    overhead = device.process_bytes * sum(need.devices.count(name) for _, need in sharing)
    if not device.is_gpu:
        return max(int(device.free * _HOST_FRACTION) - overhead, 0)
    if all(_is_pinned(server, config) for config, _ in sharing):
        return max(device.free - overhead, 0)
    # As with one model, the first process's overhead comes out of what the flag leaves unused.
    allowed = int(device.total * server.gpu_memory_utilization) + device.process_bytes
    return max(min(allowed, device.free) - overhead, 0)


def _fill(claims: list[_Claim], rooms: dict[str, int]) -> list[int]:
    """Raises all claims together. When a device is full, the models on it stop growing."""
    shares: dict[int, int] = {}

    def highest_level(name: str) -> int:
        def overflows(level: int) -> bool:
            sizes = (shares.get(index) or claim.at(level) for index, claim in enumerate(claims))
            loads = (claim.load.get(name, 0) for claim in claims)
            return sum(size * load for size, load in zip(sizes, loads, strict=True)) > rooms[name]

        return bisect_left(range(1, _MOST), True, key=overflows)

    unfilled = set(rooms)
    while unfilled:
        level, name = min((highest_level(name), name) for name in unfilled)
        unfilled.remove(name)
        for index, claim in enumerate(claims):
            if name in claim.load:
                shares.setdefault(index, claim.at(level))
    return [shares[index] for index in range(len(claims))]


def _places(need: Need) -> str:
    places = ", ".join(dict.fromkeys(need.devices))
    return places + (f" for each of {len(need.devices)} workers" if len(need.devices) > 1 else "")


def _parts(need: Need, cache: int) -> str:
    parts = {"weights": need.weights, "steps": need.working, "KV cache": cache}
    return ", ".join(f"{format_size(size)} for {name}" for name, size in parts.items() if size)


def _explain_shortage(
    name: str,
    device: Device,
    room: int,
    models: list[tuple[ServerConfig, Need]],
    claims: list[_Claim],
) -> str:
    lines, needed = [], 0
    for (config, need), claim in zip(models, claims, strict=True):
        if size := math.ceil(claim.least * claim.load.get(name, 0)):
            needed += size
            count = need.devices.count(name)
            workers = f" for {count} workers, each with" if count > 1 else ", with"
            parts = _parts(need, max(claim.least - need.fixed, 0))
            lines.append(f"\n  {config.served_names[0]}: {format_size(size)}{workers} {parts}")
    limit = f"It has {format_size(device.free)} free"
    advice = "quantize a model, or lower --max-model-len, --max-num-batched-tokens or a KV cache"
    if device.is_gpu:
        limit += f" of {format_size(device.total)}, --gpu-memory-utilization limits all together"
        advice = f"give a model another --device, {advice}"
    return (
        f"the models need about {format_size(needed)} of {name}, which has room for "
        f"{format_size(room)}:{''.join(lines)}\n{limit}, and each worker's process takes "
        f"{format_size(device.process_bytes)} more. To make them fit, {advice}"
    )
