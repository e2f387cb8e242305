"""Assembles the `headrace` command from the subcommands in `headrace.commands`.

Every run imports all the subcommands, so each one delays its slow imports until it is called.
"""

from typing import Annotated

import typer

from headrace.commands.batch import batch
from headrace.commands.bench import bench
from headrace.commands.chat import chat
from headrace.commands.check import CheckCommand, check
from headrace.commands.serve import ServeCommand, serve
from headrace.commands.status import status
from headrace.version import VERSION

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=ServeCommand)(serve)
app.command(cls=CheckCommand)(check)
for command in (chat, status, batch, bench):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"headrace {VERSION}")
        raise typer.Exit


@app.callback()
def _headrace(
    version: Annotated[
        bool,
        typer.Option("--version", "-v", callback=_print_version, help="Show the version and exit."),
    ] = False,
) -> None:
    """Headrace, an LLM serving engine."""


def main() -> None:
    app(prog_name="headrace")
