"""Writes docs/flags.md and docs/vllm-flags.md from the flags. Run it after changing one."""

from pathlib import Path

from headrace.config.flag_specs import FlagSpec, flag_specs, option_name
from headrace.config.server_config import Group
from headrace.config.vllm.rule import VLLM_VERSION, Outcome, Rule
from headrace.config.vllm.table import RULES, SHORT_FORMS

DOCS = Path(__file__).resolve().parents[1] / "docs"
INTRODUCTION = """\
# Server flags

To change how the server runs, put flags after the model's name:

```sh
headrace serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8001 --max-model-len 2048
```

`headrace serve --help` lists the same flags. In Python, `headrace.launch` takes them as keywords
with underscores, such as `max_model_len=2048`. [Serving](serving.md#writing-flags) shows the ways
to write a flag, and [vLLM's flags](vllm-flags.md) has the other flags of `vllm serve`.

<!-- scripts/write_flags_page.py writes this page from the fields in headrace/config/groups/. -->
"""
VLLM_INTRODUCTION = f"""\
# vLLM's flags

`headrace serve` reads every flag of `vllm serve` {VLLM_VERSION}. Those that Headrace shares are in
[Server flags](flags.md), and this page has the rest, with vLLM's environment variables. `launch`
takes the same flags as keywords, but not the variables.

<!-- scripts/write_flags_page.py writes this page from the tables in headrace/config/vllm/. -->
"""
SECTION_TEXTS = {
    Outcome.APPLIED: "These stand for flags of Headrace's own, or are checked against them.",
    Outcome.NO_EFFECT: """\
These change neither an answer, beyond rounding, nor who has access. The log names them once, as the
server starts. It also names any other variable that starts with `VLLM_`.""",
    Outcome.REFUSED: """\
These stop the server from starting. Each is accepted when it is off, `0` or empty, unless its row
lists the values that are.""",
}


def render_pages() -> dict[str, str]:
    """Returns each page's text by its name in docs/."""
    return {"flags.md": _render_flags(), "vllm-flags.md": _render_vllm_flags()}


def _render_flags() -> str:
    specs = flag_specs().values()
    lines = [INTRODUCTION]
    for group in Group:
        lines += [f"## {group}", "", "| Flag | Values | Default | Meaning |", "|---|---|---|---|"]
        lines += [_render_spec(spec) for spec in specs if spec.flag.group is group]
        lines.append("")
    return "\n".join(lines)


def _render_vllm_flags() -> str:
    lines = [VLLM_INTRODUCTION]
    for outcome, text in SECTION_TEXTS.items():
        lines += [f"## {outcome}", "", text, "", "| In vLLM | In Headrace |", "|---|---|"]
        lines += [_render_rule(rule) for rule in RULES if rule.outcome is outcome]
        lines.append("")
    return "\n".join(lines)


def _render_spec(spec: FlagSpec) -> str:
    meaning = spec.flag.help
    if docs := spec.flag.docs:
        meaning += f" See [{docs.partition('#')[0]}]({docs})."
    return _row(_code_list(spec.spellings), spec.accepts or "", spec.default_text, meaning)


def _render_rule(rule: Rule) -> str:
    shorts = [short for short, name in SHORT_FORMS.items() if name in rule.flags]
    names = [*sorted(map(option_name, rule.flags)), *shorts, *rule.variables.split()]
    accepted = f". Accepted: {_code_list(list(rule.unless))}" if rule.unless else ""
    return _row(_code_list(names), rule.note + accepted)


def _code_list(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    for page_name, page in render_pages().items():
        (DOCS / page_name).write_text(page)
