"""Implements `headrace check`, which says how a model would be served, without its weights.

It takes the arguments of `headrace serve`, and makes the checks that the launcher makes. The
frontend's and the worker's code then each add their lines to the report.
"""

import os
import re
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import typer
from typer import Context

from headrace.checkpoint.model_config import LayerConfig, ModelConfig
from headrace.checkpoint.model_files import preview_model, resolve_draft_model
from headrace.commands.options import one_line_errors
from headrace.commands.serve import ServeCommand
from headrace.config.command_line import parse_command_line
from headrace.errors import StartupError, UsageError
from headrace.ipc.check_messages import Facts, Question, ask
from headrace.ipc.process import configure_logging
from headrace.launcher.compatibility import check_combinations, check_draft_model

_GPU_SIZE = "--gpu-size"
_GIBIBYTES = re.compile(r"(\d{1,5}(?:\.\d+)?) ?(?:G|GB|GiB)?", re.IGNORECASE)
_PARTS = ("headrace.frontend.check", "headrace.worker.startup.estimate")


class CheckCommand(ServeCommand):
    """Lists only the flag that `headrace serve` lacks."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        meaning = "Assumes GPUs with this many GiB each, such as 80, in place of this machine's."
        with formatter.section("Options"):
            formatter.write_dl(
                [(f"{_GPU_SIZE} GIB", meaning), ("-h, --help", "Show this message.")]
            )


def check(ctx: Context) -> None:
    """Say whether and how a model would be served, without downloading its weights.

    It takes every flag of `headrace serve`. The exit status is 1 if the server would not start.
    """
    configure_logging("launcher")
    with one_line_errors(), tempfile.TemporaryDirectory() as scratch:
        words, gpu_bytes = _take_gpu_size(ctx.args)
        config = parse_command_line(words, os.environ)
        model, missing = preview_model(config, Path(scratch))
        check_combinations(config, model)
        if config.speculative in (None, "ngram", "mtp"):  # Any other would be downloaded.
            check_draft_model(config, resolve_draft_model(config, model))
        question = Question(config, model, gpu_bytes)
        with ThreadPoolExecutor() as threads:
            answers = list(threads.map(lambda part: ask(part, question), _PARTS))
        facts = {"Model": config.model} | _describe_model(model)
        for answer in answers:
            facts |= answer.facts
        if missing:
            facts["Missing"] = f"{' and '.join(missing)}, without which it cannot be served"
        for label, text in facts.items():
            typer.echo(f"{label:12}{text}")
        for answer in answers:
            if answer.refusal:
                raise StartupError(answer.refusal)


def _take_gpu_size(arguments: list[str]) -> tuple[list[str], int | None]:
    """Returns the arguments for `headrace serve`, and the value of --gpu-size in bytes."""
    words, size, rest = [], None, iter(arguments)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") != _GPU_SIZE:
            words.append(word)
            continue
        value = value if equals else next(rest, "")
        if not (match := _GIBIBYTES.fullmatch(value)) or not (size := int(float(match[1]) * 2**30)):
            raise UsageError(f"{_GPU_SIZE} cannot be {value!r}: give a number of GiB, such as 80")
    return words, size


def _describe_model(model: ModelConfig) -> Facts:
    if not model.native:
        return {"Runs": f"as {model.model_type}, through transformers' code, which is slower"}
    mixers = Counter(filter(None, map(_mixer_name, model.layers)))
    layers = ", ".join(f"{count} of {name}" for name, count in mixers.items())
    if experts := model.experts:
        sparse = sum(layer.sparse for layer in model.layers)
        layers += f"; {sparse} choose {experts.top_k} of {experts.count} experts"
    return {"Runs": f"natively, as {model.model_type}", "Layers": layers}


def _mixer_name(layer: LayerConfig) -> str | None:
    if layer.attention and layer.attention.window:
        return f"attention over a window of {layer.attention.window:,}"
    names = {"delta_net": "Gated DeltaNet", "mamba": "Mamba-2"}
    return layer.mixer and names.get(layer.mixer, layer.mixer.replace("_", " "))
