"""Draws docs/throughput.svg from the figures in docs/results."""

import json
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
SHAPES = {"qwen3.5-27b-fp8": "Qwen3.5-27B shape in FP8", "llama-3.1-8b": "Llama 3.1 8B shape"}
ENGINES = {"headrace": ("Headrace", "#1a73c7"), "vllm": ("vLLM", "#a9b1ba")}
WORKLOADS = {
    "qwen3.5-27b-fp8": ("solo", "few", "chat", "agent"),
    "llama-3.1-8b": ("solo", "chat", "flood", "knobs", "json", "prefix", "rag", "agent"),
}
# In pixels: a panel's width, the longest bar's length, a bar's height, the height of one
# workload's group of bars, and the space above the first group.
PANEL, LONGEST_BAR, BAR, GROUP, TOP = 430, 235, 15, 42, 74


def speeds(engine: str, shape: str) -> list[float]:
    """Returns an engine's tokens per second on each workload."""
    figures = json.loads((DOCS / "results" / f"{engine}-{shape}.json").read_text())
    return [figures[name]["tokens_per_s"] for name in WORKLOADS[shape]]


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{content}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>'


def panel(left: int, shape: str) -> list[str]:
    """Returns the SVG elements of one model shape's chart, with a pair of bars per workload."""
    by_engine = {engine: speeds(engine, shape) for engine in ENGINES}
    scale = LONGEST_BAR / max(map(max, by_engine.values()))
    parts = [text(left, TOP - 14, SHAPES[shape], 'font-weight="bold"')]
    for index, name in enumerate(WORKLOADS[shape]):
        x, y = left + 52, TOP + index * GROUP
        parts.append(text(left, y + BAR + 4, name))
        speedup = by_engine["headrace"][index] / by_engine["vllm"][index]
        for position, (engine, (_, colour)) in enumerate(ENGINES.items()):
            speed, top = by_engine[engine][index], y + position * (BAR + 1)
            label = f"{speed:,.0f}" + ("" if position else f" ({speedup:.2f}&#215;)")
            parts += [
                bar(x, top, speed * scale, colour),
                text(x + speed * scale + 6, top + 12, label),
            ]
    return parts


def main() -> None:
    width, height = PANEL * len(SHAPES), TOP + GROUP * max(map(len, WORKLOADS.values())) + 6
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        text(16, 28, "Output tokens a second on one H100", 'font-size="16" font-weight="bold"'),
    ]
    for position, (label, colour) in enumerate(ENGINES.values()):
        x = width - 190 + 105 * position
        parts += [bar(x, 16, BAR, colour), text(x + BAR + 6, 28, label)]
    for position, shape in enumerate(SHAPES):
        parts += panel(16 + position * PANEL, shape)
    (DOCS / "throughput.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
