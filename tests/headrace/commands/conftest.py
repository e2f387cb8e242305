"""Provides fixtures that run commands as processes, against a frontend that the test drives."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
from tokenizers import Tokenizer

from headrace.ipc.scheduler_messages import Output, Submit
from tests.frontend.scripted import ScriptedFrontend
from tests.support.checkpoints import smol_folder
from tests.support.image_files import SEEING
from tests.support.paths import ROOT

EOS = 2


class Server(ScriptedFrontend):
    """A frontend for the commands to talk to, with methods that play the model's part."""

    def __init__(self, **flags):
        super().__init__(smol_folder(), SEEING, **flags)
        self.url = f"http://127.0.0.1:{self.port}"
        self._tokenizer = Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))

    def command(self, *arguments):
        return [sys.executable, "-m", "headrace", *map(str, arguments), "--base-url", self.url]

    def next_request(self):
        """Returns the next request that reaches the scheduler, and its prompt as text."""
        request = self.expect(Submit)
        return request, self._tokenizer.decode(request.prompt, skip_special_tokens=False)

    def write(self, request, text, finish=True):
        """Sends `text` as the model's output for a request."""
        tokens = self._tokenizer.encode(text).ids
        ending = ([*tokens, EOS], "stop") if finish else (tokens,)
        self.emit(Output(request.id, 0, *ending))

    def echo(self):
        """Answers a request with its last user message or its whole prompt, and returns that."""
        request, prompt = self.next_request()
        asked = prompt.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        self.write(request, asked)
        return asked


@pytest.fixture(scope="session")
def _server():
    with Server() as server:
        yield server.become_ready()


@pytest.fixture
def server(_server):
    yield _server
    while _server.pending():
        _server.receive()


@pytest.fixture
def start(server):
    """Starts a command, which does not outlive the test."""
    with ExitStack() as stack:

        def start(*arguments, stdin=subprocess.DEVNULL, command=None):
            process = subprocess.Popen(
                command or server.command(*arguments),
                cwd=ROOT,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def run(server, start):
    """Runs a command to its end, echoing its requests. The result's `asked` lists them."""

    def run(*arguments, **options):
        process, asked = start(*arguments, **options), []
        while process.poll() is None:
            if server.pending(10):
                asked.append(server.echo())
        done = subprocess.CompletedProcess(arguments, process.returncode, *process.communicate())
        done.asked = asked
        assert "Traceback" not in done.stderr
        return done

    return run
