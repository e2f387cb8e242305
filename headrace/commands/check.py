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
from msgspec.structs import replace
from typer import Context

from headrace.checkpoint.model_config import LayerConfig, ModelConfig
from headrace.checkpoint.model_files import preview_model, resolve_draft_model
from headrace.commands.options import one_line_errors
from headrace.commands.serve import ServeCommand
from headrace.config.command_line import parse_command_line
from headrace.config.model_list import naming_model
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError, UsageError
from headrace.ipc.check_messages import Facts, Question, ask, survey
from headrace.ipc.process import configure_logging
from headrace.launcher.compatibility import check_combinations, check_draft_model
from headrace.launcher.models.memory_plan import Plan, plan_memory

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
    """Say whether and how models would be served, without downloading their weights.

    It takes every flag of `headrace serve`. The exit status is 1 if the server would not start.
    """
    configure_logging("launcher")
    with one_line_errors(), tempfile.TemporaryDirectory() as scratch:
        words, gpu_bytes = _take_gpu_size(ctx.args)
        config = parse_command_line(words, os.environ)
        previews = []
        for index, each in enumerate(config.each_model):
            (folder := Path(scratch, str(index))).mkdir()
            with naming_model(each.served_names[0] if config.models else ""):
                previews.append(_preview(each, folder, gpu_bytes, alone=not config.models))
        if not config.models:
            return _report(*previews[0], share=None)
        questions = [question for question, _ in previews]
        plan = Plan(config.models, ["GPUs of its own, which Ray picks"] * len(questions))
        if config.distributed_executor_backend != "ray":
            plan = plan_memory(config, config.models, survey(questions))
        for (question, missing), each, share in zip(previews, *plan, strict=True):
            with naming_model(each.served_names[0]):
                _report(replace(question, config=each), missing, share)
            typer.echo()


def _preview(
    config: ServerConfig, scratch: Path, gpu_bytes: int | None, alone: bool
) -> tuple[Question, list[str]]:
    """Makes the launcher's checks of one model. It also returns what the model's folder lacks."""
    model, missing = preview_model(config, scratch, alone)
    check_combinations(config, model)
    draft = None
    if config.speculative in (None, "none", "ngram", "mtp"):  # Any other would be downloaded.
        draft = check_draft_model(config, resolve_draft_model(config, model))
    return Question(config, model, gpu_bytes, draft), missing


def _report(question: Question, missing: list[str], share: str | None) -> None:
    """Prints one model's facts, and then raises if it would not start."""
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda part: ask(part, question), _PARTS))
    facts = {"Model": question.config.model} | _describe_model(question.model)
    for answer in answers:
        facts |= answer.facts
    if share:
        facts["Share"] = share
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
    if model.encoder:
        layers = f"{len(model.encoder.layers)} of two-way attention"
    facts = {"Runs": f"natively, as {model.model_type}", "Layers": layers}
    if pooling := model.pooling or model.also_pools:
        size = f"{pooling.size} numbers" if pooling.size > 1 else "one score"
        task = f"generate, and {pooling.task}" if model.also_pools else pooling.task
        facts["Task"] = f"{task}, with {pooling.mode} pooling, into {size}"
    return facts


def _mixer_name(layer: LayerConfig) -> str | None:
    if layer.attention and layer.attention.window:
        return f"attention over a window of {layer.attention.window:,}"
    names = {"delta_net": "Gated DeltaNet", "mamba": "Mamba-2"}
    return layer.mixer and names.get(layer.mixer, layer.mixer.replace("_", " "))
