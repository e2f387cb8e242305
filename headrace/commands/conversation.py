"""Runs the conversation of `headrace chat`.

Replies go to standard output, and reasoning and notes go to standard error. The history holds what
the user has seen: an interrupted reply stays as far as it got, and a message that got no reply is
left out.
"""

import asyncio
import base64
import mimetypes
import os
import re
import shlex
import sys
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import msgspec
import typer

from headrace.client.http_client import HttpClient
from headrace.errors import HeadraceError, InvalidRequestError

_HELP = (
    "Ctrl-C stops a reply. /image PATH attaches an image, /clear starts over, and /quit or Ctrl-D "
    "leaves."
)
# Every control character but tab and line feed.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    """The part of a streamed chat completion chunk that the chat reads."""

    choices: list[_Choice]


class _ReplyPrinter:
    """Prints a reply as it streams in, and keeps its text for the history."""

    def __init__(self) -> None:
        self.text = ""
        self.finish_reason: str | None = None
        self._in_reasoning = False

    def add(self, choice: _Choice) -> None:
        self.finish_reason = choice.finish_reason or self.finish_reason
        if reasoning := choice.delta.reasoning or choice.delta.reasoning_content:
            self._in_reasoning = True
            typer.secho(_CONTROL_CHARACTERS.sub("", reasoning), nl=False, err=True, dim=True)
        if text := choice.delta.content:
            self._end_reasoning()
            self.text += text
            # A model must not be able to drive the terminal; a pipe gets its text unchanged.
            shown = _CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text
            # Characters that standard output cannot encode become question marks.
            encoding = sys.stdout.encoding
            print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)

    def end(self) -> None:
        """Ends any line that the reply left open."""
        self._end_reasoning()
        if self.text and not self.text.endswith("\n"):
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self._in_reasoning:
            self._in_reasoning = False
            typer.echo(err=True)


class Conversation:
    """A chat with a server, and its history.

    `request_fields` go into every request. Without a `model` among them, the server's is used.
    """

    def __init__(
        self, client: HttpClient, request_fields: dict[str, object], system_prompt: str | None
    ) -> None:
        self._client = client
        self._request_fields = {"model": asyncio.run(self._served_model())} | request_fields
        self._images: list[dict[str, Any]] = []  # The content parts that the next message gets.
        self._initial_history: list[dict[str, Any]] = []
        if system_prompt is not None:
            self._initial_history = [{"role": "system", "content": system_prompt}]
        self._history = self._initial_history

    def run_interactively(self) -> None:
        """Reads messages from the terminal until the user leaves. A failed request is reported."""
        with suppress(ImportError):
            import readline  # Gives `input` line editing and a history.

            if "libedit" not in (readline.__doc__ or ""):
                readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one message.
        _print_note(f"Chatting with {self._request_fields['model']}. {_HELP}")
        while (message := _read_message()) not in ("/quit", "/exit"):
            if message == "/clear":
                self._history, self._images = self._initial_history, []
                _print_note("The conversation starts over.")
            elif message.startswith("/image "):
                self._attach_or_report(message.removeprefix("/image ").strip())
            elif re.fullmatch(r"/[a-z?]*", message):
                _print_note(_HELP)
            elif message:
                self._send_or_report(message)

    def attach(self, path: Path) -> None:
        """Adds an image file to the next message."""
        try:
            data = base64.b64encode(path.read_bytes()).decode()
        except OSError as error:
            raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
        url = f"data:{mimetypes.guess_type(path)[0] or 'image/png'};base64,{data}"
        self._images.append({"type": "image_url", "image_url": {"url": url}})

    def send(self, message: str) -> bool:
        """Sends a message and prints the reply. Returns False if Ctrl-C stopped it."""
        images, self._images = self._images, []
        content = [*images, {"type": "text", "text": message}] if images else message
        messages = [*self._history, {"role": "user", "content": content}]
        reply = _ReplyPrinter()
        stopped = False
        try:
            asyncio.run(self._stream(messages, reply))
        except KeyboardInterrupt:
            stopped = True
        finally:
            reply.end()
            if reply.text:
                self._history = [*messages, {"role": "assistant", "content": reply.text}]
        if stopped:
            _print_note("[stopped]")
        elif reply.finish_reason == "length":
            _print_note("[cut off by --max-tokens or the end of the context]")
        elif reply.finish_reason == "abort":
            _print_note("[aborted by the server]")
        return not stopped

    def _attach_or_report(self, typed: str) -> None:
        """Attaches the file whose path was typed, or was dropped on the terminal and so quoted."""
        if not os.path.exists(os.path.expanduser(typed)):
            with suppress(ValueError):
                [typed] = shlex.split(typed)
        try:
            self.attach(Path(os.path.expanduser(typed)))
        except HeadraceError as error:
            typer.secho(f"error: {error}", err=True, fg="red")
        else:
            _print_note("The image goes with your next message.")

    def _send_or_report(self, message: str) -> None:
        """Sends a message, and prints any error without ending the conversation."""
        try:
            self.send(message)
        except KeyboardInterrupt:
            pass
        except HeadraceError as error:
            typer.secho(f"error: {error}", err=True, fg="red")
            if isinstance(error, InvalidRequestError) and error.code == "context_length_exceeded":
                _print_note("/clear starts over.")

    async def _served_model(self) -> str:
        async with self._client:
            return await self._client.first_model()

    async def _stream(self, messages: list[dict[str, Any]], reply: _ReplyPrinter) -> None:
        chunks = self._client.stream(
            "/v1/chat/completions", {"messages": messages, **self._request_fields}, _Chunk
        )
        async with self._client, aclosing(chunks):
            async for chunk in chunks:
                for choice in chunk.choices:
                    reply.add(choice)


def _read_message() -> str:
    """Returns the user's next message, or "/quit" after Ctrl-D or a second Ctrl-C.

    A first Ctrl-C only drops the line, since it may have been meant for the reply that just ended.
    """
    for hint in ("Ctrl-C again, or Ctrl-D, leaves.", ""):
        try:
            return input("\n> ").strip()
        except KeyboardInterrupt:
            _print_note(f"\n{hint}" if hint else "")
        except UnicodeDecodeError as error:
            _print_note(f"That line was not sent: {error}")
            return ""
        except EOFError:
            print()
            break
    return "/quit"


def _print_note(text: str) -> None:
    typer.secho(text, err=True, dim=True)
