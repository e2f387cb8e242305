"""Declares `headrace chat`, which holds a conversation on a terminal or sends a single message."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from headrace.commands.options import (
    DEFAULT_URL,
    EXIT_INTERRUPTED,
    ApiKey,
    BaseUrl,
    MaxTokens,
    SystemPrompt,
    Temperature,
    one_line_errors,
    without_none,
)
from headrace.errors import InvalidRequestError


def chat(
    quick: Annotated[
        str | None, Option("--quick", "-q", help="Send this one message, print the reply and exit.")
    ] = None,
    images: Annotated[
        list[Path] | None,
        Option("--image", help="An image file to send with the first message. It can be repeated."),
    ] = None,
    system_prompt: SystemPrompt = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    model: Annotated[
        str | None,
        Option(
            "--model", "--model-name", help="The model or adapter. By default, the server's model."
        ),
    ] = None,
    base_url: BaseUrl = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply.

    Input from a pipe or a file is sent as one message.
    """
    from headrace.client.http_client import HttpClient
    from headrace.commands.conversation import Conversation

    with one_line_errors():
        request_fields = without_none(model=model, max_tokens=max_tokens, temperature=temperature)
        conversation = Conversation(HttpClient(base_url, api_key), request_fields, system_prompt)
        for path in images or ():
            conversation.attach(path)
        if quick is None and sys.stdin.isatty():
            conversation.run_interactively()
        elif not conversation.send(_single_message(quick)):
            raise typer.Exit(EXIT_INTERRUPTED)


def _single_message(quick: str | None) -> str:
    """Returns the message given with `--quick`, or else all of standard input."""
    from headrace.batch.text_files import read_lines

    if quick is None:
        lines = read_lines(sys.stdin.buffer.read(), "standard input", advice="send it as UTF-8")
        for line in lines:
            if line.error:
                raise InvalidRequestError(f"standard input, line {line.number}: {line.error}")
        quick = "\n".join(line.text for line in lines).strip("\n")
    if not quick.strip():
        raise InvalidRequestError("the message is empty")
    return quick
