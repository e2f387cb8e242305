"""Defines what `headrace check` asks of the frontend's and the worker's code, and how it asks.

Each runs as a short-lived process, which reads a `Question` from stdin and writes an `Answer`. So
the command gets the server's own decisions, and loads neither torch nor transformers itself.
"""

import subprocess
import sys
from collections.abc import Callable

import msgspec
from msgspec import Struct

from headrace.bootstrap import python_command
from headrace.checkpoint.model_config import ModelConfig
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError

Facts = dict[str, str]
"""The lines of the report, each by its label."""


class Question(Struct):
    config: ServerConfig
    model: ModelConfig
    gpu_bytes: int | None
    """The memory of a GPU to assume, in place of this machine's device."""


class Answer(Struct):
    facts: Facts
    refusal: str | None = None
    """Why the server would not start, if it would not."""


def ask(module: str, question: Question) -> Answer:
    """Runs a module that calls `answer`, and returns what it found."""
    encoded = msgspec.json.encode(question)
    done = subprocess.run(python_command(module), input=encoded, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"{module} ended with code {done.returncode}: {reason}")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=Answer)


def answer(find_facts: Callable[[Question, Facts], None]) -> None:
    """Has `find_facts` add to the facts. Those that it found before a refusal are kept."""
    result = Answer({})
    try:
        find_facts(msgspec.json.decode(sys.stdin.buffer.read(), type=Question), result.facts)
    except StartupError as error:
        result.refusal = str(error)
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(result))
