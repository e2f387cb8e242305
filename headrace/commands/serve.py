"""Implements `headrace serve`, which runs the server and prints its addresses once it is ready.

Typer cannot read vLLM's spellings, or report several mistakes at once. So it hands the arguments
over untouched, and only prints the help, which is generated from `ServerConfig`.
"""

import json
import os
import shlex
import time
from typing import Any

from typer import Context
from typer.core import TyperCommand

from headrace.checkpoint.model_config import ModelConfig
from headrace.commands.options import one_line_errors
from headrace.config.addresses import default_socket, http_url
from headrace.config.command_line import parse_command_line
from headrace.config.flag_specs import FlagSpec, flag_specs, plain_text
from headrace.config.server_config import KEY_VARIABLE, KEY_VARIABLES, Group, ServerConfig
from headrace.ipc.process import configure_logging
from headrace.ipc.scheduler_messages import EngineInfo
from headrace.launcher.server import serve as run_server

_METAVARS = {int: "INTEGER", float: "NUMBER", str: "TEXT"}
_OTHER_OPTIONS = [
    ("--config FILE", "A YAML file with more flags, in lines such as `port: 8000`."),
    ("-h, --help", "Show this message and exit."),
]


class ServeCommand(TyperCommand):
    """Leaves the arguments in the context's `args`, and lists the flags in groups."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any(arg == "-h" or arg.partition("=")[0] == "--help" for arg in args):
            super().parse_args(ctx, ["--help"])  # This exits.
        ctx.args = args
        return args

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[MODEL...]", "[FLAG...]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        specs = flag_specs().values()
        for group in Group:
            with formatter.section(group):
                formatter.write_dl([_help_row(spec) for spec in specs if spec.flag.group is group])
        with formatter.section("Other"):
            formatter.write_dl(_OTHER_OPTIONS)


def _help_row(spec: FlagSpec) -> tuple[str, str]:
    names = ", ".join(spec.spellings)
    if spec.value_type is not bool:
        names += f" {spec.flag.metavar or _METAVARS[spec.value_type]}"
    text = spec.flag.help
    if spec.accepts:
        text += f" Takes {spec.accepts}."
    return names, plain_text(f"{text}  [default: {spec.default_text}]")


def serve(ctx: Context) -> None:
    """Serve one or more models over HTTP and ZeroMQ, until Ctrl-C.

    Besides the flags below, it reads every flag of `vllm serve`. Each of those is applied, logged
    as having no effect, or refused with the reason. An integer may be a size, such as 32k or 4G.
    """
    started = time.monotonic()
    configure_logging("launcher")

    def on_ready(
        config: ServerConfig, models: list[ModelConfig], engines: list[EngineInfo]
    ) -> None:
        print(_ready_message(config, models, engines, time.monotonic() - started), flush=True)

    with one_line_errors():
        run_server(parse_command_line(ctx.args, os.environ), on_ready, use_default_socket=True)


def _ready_message(
    config: ServerConfig, models: list[ModelConfig], engines: list[EngineInfo], seconds: float
) -> str:
    """Returns what is being served and where, with two requests that the user can paste."""
    ready = f"ready in {seconds:.1f} s"
    described = [
        _describe_engine(each, engine, "." if config.models else f", {ready}.")
        for each, engine in zip(config.each_model, engines, strict=True)
    ]
    if config.models:
        described.append(f"All {len(models)} models are {ready}.")
    shown = next((index for index, model in enumerate(models) if not model.pooling), 0)
    route, fields, call = _example(models[shown])
    body = json.dumps({"model": config.each_model[shown].served_names[0], **fields})
    url, summary = http_url(config), "\n".join(described)
    address = "" if config.socket == default_socket() else repr(config.socket)
    variable = next(filter(os.getenv, KEY_VARIABLES), KEY_VARIABLE)
    key = f' -H "Authorization: Bearer ${variable}"' if config.api_key else ""
    return f"""
{summary}

  HTTP    {url}
  Socket  {config.socket}

Try one of these; Ctrl-C stops the server.

  curl {url}{route} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}
  import headrace; print(headrace.Client({address}).{call})
"""


def _describe_engine(config: ServerConfig, engine: EngineInfo, ending: str) -> str:
    cache = f" KV cache: {engine.kv_cache_tokens:,} tokens." if engine.kv_cache_tokens else ""
    adapters = f"\nAdapters: {', '.join(config.lora_modules)}." if config.lora_modules else ""
    return (
        f"Serving {config.served_names[0]} on {engine.device} in {engine.dtype}{ending}\n"
        f"Context: {engine.max_model_len:,} tokens.{cache}{adapters}"
    )


def _example(model: ModelConfig) -> tuple[str, dict[str, object], str]:
    """Returns a route that suits the model, a body for it, and the same as a call of `Client`."""
    text = "Once upon a time"
    if model.pooling is None:
        return "/v1/completions", {"prompt": text, "max_tokens": 32}, f'generate("{text}")[0].text'
    if model.pooling.task == "embed":
        return "/v1/embeddings", {"input": text}, f'embed("{text}")'
    if model.pooling.size > 1:
        return "/classify", {"input": text}, f'classify("{text}")'
    pair: dict[str, object] = {"query": "A tale", "documents": [text]}
    return "/rerank", pair, f'rerank("A tale", ["{text}"])'
