"""Computes throughput and latency percentiles from the request timings of one benchmark round."""

from itertools import pairwise

from msgspec import Struct

from headrace.bench.load import Trace

PERCENTILES = (50, 90, 99)


class Figures(Struct, omit_defaults=True):
    """One round's results, as `--output` saves them. Each dict maps "p50" and so on to a time."""

    tokens_per_s: float
    """Output tokens per second, from the first request sent to the last token received."""
    first_token_ms: dict[str, float]
    """The time from sending a request to its first chunk."""
    gap_ms: dict[str, float]
    """The time between two consecutive chunks of a stream."""
    request_ms: dict[str, float]
    """The time from sending a request to its last chunk."""
    texts_per_s: float = 0
    """Only embedding workloads have this. Their `tokens_per_s` counts the texts' tokens."""


def summarize(traces: list[Trace]) -> Figures:
    seconds = max(trace.arrivals[-1] for trace in traces) - min(trace.sent for trace in traces)
    return Figures(
        tokens_per_s=round(sum(trace.tokens for trace in traces) / seconds, 1),
        first_token_ms=_percentiles([trace.arrivals[0] - trace.sent for trace in traces]),
        gap_ms=_percentiles([b - a for trace in traces for a, b in pairwise(trace.arrivals)]),
        request_ms=_percentiles([trace.arrivals[-1] - trace.sent for trace in traces]),
        texts_per_s=round(sum(trace.texts for trace in traces) / seconds, 1),
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    """Returns the percentiles of some durations in milliseconds, or zeros if there are none."""
    ranked = sorted(seconds) or [0.0]
    return {f"p{p}": round(1000 * ranked[len(ranked) * p // 100], 2) for p in PERCENTILES}
