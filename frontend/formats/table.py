"""Lists the tool-call formats, and chooses one from `--tool-call-parser` or the chat template."""

from typing import NamedTuple

from headrace.config.reply_formats import ToolCallParser
from headrace.frontend.formats.harmony.calls import Harmony
from headrace.frontend.formats.json_based.deepseek import DeepSeekV3, DeepSeekV31
from headrace.frontend.formats.json_based.functionary import Functionary
from headrace.frontend.formats.json_based.hermes import Hermes
from headrace.frontend.formats.json_based.kimi import Kimi
from headrace.frontend.formats.json_based.llama import Llama
from headrace.frontend.formats.json_based.mistral import Mistral, MistralList
from headrace.frontend.formats.json_based.nemotron import Nemotron
from headrace.frontend.formats.literal.gemma import Gemma
from headrace.frontend.formats.literal.pythonic import Pythonic
from headrace.frontend.formats.xml.deepseek import DeepSeekV4, DeepSeekV32
from headrace.frontend.formats.xml.glm import Glm
from headrace.frontend.formats.xml.minimax import MiniMax
from headrace.frontend.formats.xml.qwen import QwenXml
from headrace.frontend.parsing.call_format import CallFormat


class Entry(NamedTuple):
    """A format, with the ways to choose it."""

    format: CallFormat
    names: tuple[ToolCallParser, ...]
    """The values of `--tool-call-parser` that choose the format."""
    marks: tuple[str, ...]
    """The format is detected if the template's source holds all of these."""


# The first match wins, so a format comes before any whose marks its templates also hold.
FORMATS = (
    Entry(Harmony(), ("openai",), ("<|start|>", "<|channel|>", "<|message|>")),
    Entry(Mistral(), ("mistral",), ("[TOOL_CALLS]", "[ARGS]")),
    Entry(MistralList(), ("mistral",), ("[TOOL_CALLS]",)),
    Entry(Gemma(), ("gemma4",), ("<|tool_call>",)),
    Entry(MiniMax(), ("minimax_m2",), ("<minimax:tool_call>",)),
    Entry(Kimi(restarts_count=True), ("kimi_k2",), (Kimi.tags[0], "loop.index0")),
    Entry(Kimi(restarts_count=False), ("kimi_k2",), (Kimi.tags[0],)),
    Entry(DeepSeekV32(), ("deepseek_v32",), ("DSML", "function_calls")),
    Entry(DeepSeekV4(), ("deepseek_v4",), ("DSML",)),
    Entry(DeepSeekV3(), ("deepseek_v3",), (DeepSeekV3.tags[0], "```json")),
    Entry(DeepSeekV31(), ("deepseek_v31",), (DeepSeekV31.tags[0],)),
    Entry(Nemotron(), ("nemotron_json",), ("<TOOLCALL>",)),
    Entry(Glm(), ("glm45", "glm47"), ("<tool_call>", "<arg_key>")),
    Entry(QwenXml(), ("qwen3_xml", "qwen3_coder", "step3p5"), ("<tool_call>", "<function=")),
    Entry(Hermes(), ("hermes", "qwen3_json", "granite4"), ("<tool_call>",)),
    Entry(Functionary(), ("functionary",), (">>>all",)),
    Entry(Pythonic(), ("pythonic", "llama4_pythonic"), ("[func_name1(",)),
    Entry(Llama(), ("llama3_json", "llama4_json"), ("ipython",)),
    Entry(Llama(), (), ("<|python_tag|>",)),
)


def find_format(parser: ToolCallParser, template: str) -> CallFormat | None:
    """Returns the format that `parser` names, or for "auto" the one that the template uses.

    `template` is the chat template's source. It also chooses among formats that share a name, of
    which the last is the default. The result is None if no known format applies.
    """
    entries = [entry for entry in FORMATS if parser in ("auto", *entry.names)]
    for entry in entries:
        if all(mark in template for mark in entry.marks):
            return entry.format
    return None if parser == "auto" else entries[-1].format
