"""Implements Harmony's tool calls, and the grammar of the messages that follow the reasoning."""

import json

from headrace.frontend.chat.messages import Message, split_parallel_calls
from headrace.frontend.formats.harmony.tags import MARKS, Tag
from headrace.frontend.parsing.call_format import Call, CallFormat, ParseState
from headrace.frontend.parsing.call_rules import CallRules
from headrace.frontend.parsing.cursor import Parser
from headrace.frontend.parsing.toolset import Toolset
from headrace.frontend.structured.schema_rules import SchemaRules
from headrace.frontend.text.stops import StopStrings

_END = StopStrings([MARKS[Tag.END]], False)


class Harmony(CallFormat):
    """A call is a message to functions.NAME, whose text is the arguments.

    The grammar describes the reply as the model writes it. The parser comes after
    `ChannelSplitter`, which reduces a call to CALL name MESSAGE arguments END, in `MARKS`.
    """

    tags = (MARKS[Tag.CALL], *(tag.value for tag in Tag))

    def parse(self, state: ParseState) -> Parser[bool]:
        cursor = state.cursor
        name = yield from state.read_name()
        yield from cursor.accept(MARKS[Tag.MESSAGE])
        state.begin_call(name)
        if (yield from cursor.accept_spaced(MARKS[Tag.END])):
            state.answer.add_arguments("{}")
        else:
            yield from cursor.until(_END, state.answer.add_arguments)
        state.end_call()
        return True

    def write(self, calls: list[Call]) -> str:
        return "".join(piece for call in calls for piece in call_message(call))

    def call_rule(self, name: str, schema: SchemaRules, rules: CallRules) -> str:
        # The recipient may come before or after the channel.
        recipient, channel = rules.literal(f" to=functions.{name}"), _channel("commentary", rules)
        header = f"({recipient} {channel} | {channel} {recipient}) {_header_end(rules)}"
        return f"{header} {schema.json()}"

    def block_rule(self, rules: CallRules, parallel: bool) -> str:
        return "call"  # The model never makes a second call before it has the first one's result.

    def start_rule(self, toolset: Toolset, has_answer: bool, rules: CallRules) -> str:
        """Allows a call or a final message. If that is free text, a preamble may come first."""
        if toolset.required:
            return "block"
        text = "@answer" if has_answer else "TEXT"
        final = f"{_channel('final', rules)} {_header_end(rules)} {text}"
        if not toolset.callable:
            return final
        if has_answer:
            return f"block | {final}"
        preamble = f"{_channel('commentary', rules)} {rules.literal(Tag.MESSAGE)} TEXT"
        next_message = rules.literal(f"{Tag.END}{Tag.START}assistant")
        return f"({preamble} {next_message})? (block | {final})"

    def adapt_history(self, messages: list[Message]) -> list[Message]:
        """Puts each call just before its result, and gives a Jinja template its `thinking`.

        gpt-oss's template raises an error on a call that has both `thinking` and text.
        """
        adapted = []
        for message in split_parallel_calls(messages):
            has_preamble = message["content"] and "tool_calls" in message
            thinking = "" if has_preamble else message.get("reasoning_content")
            adapted.append(message if thinking is None else message | {"thinking": thinking})
        return adapted


def call_message(call: Call) -> list[str]:
    """Returns the tags and texts of an earlier call. Its JSON is compact, as the model's is."""
    name, arguments = call
    header = [f"assistant to=functions.{name}", Tag.CHANNEL, "commentary json"]
    text = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    return [Tag.START, *header, Tag.MESSAGE, text, Tag.CALL]


def _channel(name: str, rules: CallRules) -> str:
    return rules.literal(Tag.CHANNEL + name)


def _header_end(rules: CallRules) -> str:
    """Returns the expression for a header's optional content type, and the tag that ends it."""
    content_type = f'" json" | " "? {rules.literal(Tag.CONSTRAIN + "json")}'
    return f"({content_type})? {rules.literal(Tag.MESSAGE)}"
