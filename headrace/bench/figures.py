"""What a round's traces come to."""

from itertools import pairwise

from msgspec import Struct

from headrace.bench.load import Trace

PERCENTILES = (50, 90, 99)


class Figures(Struct):
    tokens_per_s: float
    """Output tokens, from the first request sent to the last token received."""
    first_token_ms: dict[str, float]
    gap_ms: dict[str, float]
    """Between two chunks of a stream."""
    request_ms: dict[str, float]


def summarize(traces: list[Trace]) -> Figures:
    seconds = max(trace.arrivals[-1] for trace in traces) - min(trace.sent for trace in traces)
    return Figures(
        tokens_per_s=round(sum(trace.tokens for trace in traces) / seconds, 1),
        first_token_ms=_percentiles([trace.arrivals[0] - trace.sent for trace in traces]),
        gap_ms=_percentiles([b - a for trace in traces for a, b in pairwise(trace.arrivals)]),
        request_ms=_percentiles([trace.arrivals[-1] - trace.sent for trace in traces]),
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ranked = sorted(seconds) or [0.0]
    return {f"p{p}": round(1000 * ranked[len(ranked) * p // 100], 2) for p in PERCENTILES}
