"""Defines what `headrace check` asks of the frontend's and the worker's code, and how it asks.

Each runs as a short-lived process, which reads a `Question` from stdin and writes an `Answer`. So
the command gets the server's own decisions, and loads neither torch nor transformers itself. The
launcher asks for a `Survey` of several models in the same way.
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
    draft: ModelConfig | None = None


class Answer(Struct):
    facts: Facts
    refusal: str | None = None
    """Why the server would not start, if it would not."""


class Device(Struct):
    """A GPU, or the host's memory, that several models may share. The sizes are in bytes."""

    is_gpu: bool
    total: int
    free: int
    process_bytes: int
    """What each worker takes here besides its tensors."""


class Need(Struct):
    """The estimated bytes that each worker of one model needs."""

    devices: list[str]
    """The name of each worker's device."""
    weights: int
    working: int
    least_cache: int = 0
    most_cache: int = 0
    token_bytes: int = 0
    """Between those two, the cache grows by this much for each token."""
    offloads: bool = False
    """Whether the model would take the default amount of host memory for its evicted KV cache."""

    @property
    def fixed(self) -> int:
        return self.weights + self.working


class Survey(Struct):
    """What the launcher needs to know to divide the memory between several models."""

    devices: dict[str, Device]
    needs: list[Need]
    offload_bytes: int = 0
    """The default size of the KV cache's tier in host memory, for all models together."""


def ask(module: str, question: Question) -> Answer:
    """Runs a module that calls `answer`, and returns what it found."""
    return msgspec.json.decode(_run(module, question), type=Answer)


def survey(questions: list[Question]) -> Survey:
    """Has the worker's code measure the devices and estimate each model, or raises its refusal."""
    output = _run("headrace.worker.startup.needs", questions)
    found: Survey | str = msgspec.json.decode(output, type=Survey | str)
    if isinstance(found, str):
        raise StartupError(found)
    return found


def _run(module: str, question: object) -> bytes:
    encoded = msgspec.json.encode(question)
    done = subprocess.run(python_command(module), input=encoded, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"{module} ended with code {done.returncode}: {reason}")
    return done.stdout.splitlines()[-1]


def answer(find_facts: Callable[[Question, Facts], None]) -> None:
    """Has `find_facts` add to the facts. Those that it found before a refusal are kept."""
    result = Answer({})
    try:
        find_facts(msgspec.json.decode(sys.stdin.buffer.read(), type=Question), result.facts)
    except StartupError as error:
        result.refusal = str(error)
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(result))
