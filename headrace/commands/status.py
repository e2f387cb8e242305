"""Implements `headrace status`, which prints a running server's `/status` as a summary or JSON."""

from typing import Annotated

import msgspec
import typer
from typer import Option

from headrace.commands.options import DEFAULT_URL, ApiKey, BaseUrl, one_line_errors
from headrace.errors import ServerUnavailableError
from headrace.ipc.scheduler_messages import Process, Slot


class _Replica(msgspec.Struct):
    ready: bool


class _Status(msgspec.Struct):
    """The fields of `/status` that the summary shows."""

    model: str
    device: str
    dtype: str
    max_model_len: int
    kv_cache_tokens: int
    socket: str
    processes: list[Process]
    running: int
    waiting: int
    slots: list[Slot]
    kv_blocks_used: int
    kv_blocks_total: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    failed_requests: int
    replicas: list[_Replica] = []
    host_cached_tokens: int = 0
    host_bytes_used: int = 0
    host_bytes_total: int = 0
    paused_because: list[str] = []
    error: str | None = None
    models: list["_Status"] = []


def status(
    base_url: BaseUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: Annotated[bool, Option("--json", help="Print all of /status as JSON.")] = False,
) -> None:
    """Show a running server's models, load and totals."""
    import asyncio

    from headrace.client.http_client import HttpClient

    client = HttpClient(base_url, api_key)

    async def fetch() -> dict[str, object]:
        async with client:
            return await client.get("/status", dict[str, object])

    with one_line_errors():
        body = asyncio.run(fetch())
        try:
            state = msgspec.convert(body, _Status)
        except msgspec.ValidationError as error:
            raise ServerUnavailableError(f"{client.url} is not Headrace: {error}") from None
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(body)))
    else:
        summaries = (_summary(each, client.url).items() for each in state.models or [state])
        blocks = ("\n".join(f"{name:11}{value}" for name, value in each) for each in summaries)
        typer.echo("\n\n".join(blocks))


def _summary(state: _Status, url: str) -> dict[str, str]:
    """Returns the lines of the summary, by their labels."""
    prefilling = sum(not slot.decoding for slot in state.slots)
    used = state.kv_blocks_used / max(state.kv_blocks_total, 1)
    cached = state.cached_tokens / max(state.prompt_tokens, 1)
    ready = sum(replica.ready for replica in state.replicas)
    host = (
        f"{state.host_bytes_used / 2**30:.1f} of {state.host_bytes_total / 2**30:.1f} GiB in use, "
        f"{state.host_cached_tokens:,} prompt tokens loaded"
    )
    model = f"{state.model} on {state.device} in {state.dtype}"
    if state.error:
        return {"Model": model, "Down": state.error}
    cache = f"{used:.1%} of {state.kv_cache_tokens:,} tokens in use"
    return {
        "Model": model,
        **({"Paused": "; ".join(state.paused_because)} if state.paused_because else {}),
        "Context": f"{state.max_model_len:,} tokens",
        "HTTP": url,
        "Socket": state.socket,
        "Processes": ", ".join(f"{process.role} {process.pid}" for process in state.processes),
        **({"Replicas": f"{ready} of {len(state.replicas)} up"} if len(state.replicas) > 1 else {}),
        "Requests": f"{state.running:,} running ({prefilling:,} in prefill), "
        f"{state.waiting:,} waiting",
        "KV cache": cache if state.kv_cache_tokens else "none",
        **({"Host cache": host} if state.host_bytes_total else {}),
        "So far": f"{state.prompt_tokens:,} prompt tokens ({cached:.0%} cached), "
        f"{state.generated_tokens:,} generated",
        "Setbacks": f"{state.preemptions:,} preempted, {state.failed_requests:,} failed",
    }
