"""Declares `headrace bench`, which runs workloads against a server and prints a line for each.

`headrace.bench` builds, sends and times the requests.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

from headrace.bench.workloads import DEFAULT_PRESETS, PRESETS, Workload
from headrace.commands.options import DEFAULT_URL, ApiKey, one_line_errors


def bench(
    workloads: Annotated[
        list[str] | None,
        Argument(help=f"Any of {', '.join(PRESETS)}; by default the first seven."),
    ] = None,
    base_url: Annotated[str, Option(help="The server's URL.")] = DEFAULT_URL,
    model: Annotated[
        list[str] | None,
        Option(help="The model; by default, the first that fits. Repeat it to use several evenly."),
    ] = None,
    api_key: ApiKey = None,
    streams: Annotated[
        int | None, Option(min=1, help="Overrides each workload's concurrency.")
    ] = None,
    requests: Annotated[
        int | None, Option(min=1, help="Overrides each workload's number of requests.")
    ] = None,
    rounds: Annotated[
        int, Option(min=1, help="How often to run each workload; the best is reported.")
    ] = 1,
    seed: Annotated[int, Option(help="Picks the requests' lengths and sampling parameters.")] = 0,
    timeout: Annotated[
        float, Option(min=0.1, help="How many seconds the server may stay silent.")
    ] = 600,
    output: Annotated[
        Path | None, Option(dir_okay=False, help="Also save figures as JSON.")
    ] = None,
) -> None:
    """Measure any OpenAI-compatible server's throughput and latency."""
    from headrace.bench import figures, load
    from headrace.client.http_client import HttpClient

    if unknown := [name for name in workloads or () if name not in PRESETS]:
        raise typer.BadParameter(f"no workload is named {unknown[0]}; try {', '.join(PRESETS)}")
    if output and not output.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {output.parent}", param_hint="--output")
    server = load.Server(HttpClient(base_url, api_key), timeout)
    results: dict[str, figures.Figures] = {}
    with one_line_errors(OSError):
        served = None if model else load.served_models(server)
        with load.start_readers() as readers:

            def measure(workload: Workload, round_seed: str) -> figures.Figures:
                task = "embed" if workload.texts else "generate"
                models = [served.first(task)] if served else model or []
                conversations = workload.conversations(round_seed, models)
                traces = load.send_all(readers, server, conversations, workload.streams)
                return figures.summarize(traces)

            typer.echo(_line("", "tokens/s", "first token, ms", "gap, ms", "request, ms"))
            percentiles = _cells(*(f"p{p}" for p in figures.PERCENTILES))
            typer.echo(_line("", "", percentiles, percentiles, percentiles))
            for name in workloads or DEFAULT_PRESETS:
                preset = PRESETS[name]
                workload = replace(
                    preset, streams=streams or preset.streams, requests=requests or preset.requests
                )
                first_seed = seed * rounds
                measure(workload.warm_up(), f"{name} {first_seed - 1}")
                measured = [measure(workload, f"{name} {first_seed + i}") for i in range(rounds)]
                best = max(measured, key=lambda result: result.tokens_per_s)
                results[name] = best

                latencies = (best.first_token_ms, best.gap_ms, best.request_ms)
                groups = [_cells(*(f"{ms:.1f}" for ms in times.values())) for times in latencies]
                texts = f"  {best.texts_per_s:,.1f} texts/s" if workload.texts else ""
                typer.echo(_line(name, f"{best.tokens_per_s:,.0f}", *groups) + texts)
                if output:  # Saved after each workload, so that a later failure loses nothing.
                    output.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")


def _cells(*values: str) -> str:
    """Aligns one latency's percentiles in columns."""
    return "".join(f"{value:>9}" for value in values)


def _line(name: str, speed: str, *groups: str) -> str:
    """Returns one line of the table: a workload, its throughput, and a group for each latency."""
    return f"{name:10}{speed:>9}" + "".join(f"{group:>29}" for group in groups)
