"""Defines `Job`, a validated prompt with all that is needed to generate and decode its replies.

`InputProcessor` makes jobs for every API, and `Generation` runs them.
"""

from msgspec import Struct

from headrace.frontend.parsing.markup import Markup
from headrace.frontend.text.stops import StopStrings
from headrace.ipc.payloads import Adapter, Sampling, Span
from headrace.params import SamplingParams


class Job(Struct, frozen=True, kw_only=True):
    """One prompt of a request. It yields `params.n` choices, which differ only in their seeds."""

    params: SamplingParams
    """The sampling parameters as the caller gave them."""
    sampling: Sampling
    """The same parameters resolved for the worker, with the seed of the first choice."""
    stops: StopStrings | None
    prompt: list[int]
    """The prompt's token ids, which are all -1 if the prompt is given as embeddings."""
    spans: list[Span]
    context: list[int] | None
    """The tokens that the reply's text continues, as `Detokenizer` takes them."""
    echo: str
    """The text to put before the reply: the prompt under `params.echo`, and otherwise empty."""
    markup: Markup | None = None
    """How to parse the reply, if it may contain a think block or tool calls."""
    adapter: Adapter | None = None
    unenforced: tuple[str, ...] = ()
    """The keywords of the request's JSON schemas that its grammar leaves out, as JSON pointers.

    The pointer into a tool's schema starts with the tool's name. All of this is the client's text.
    """
