"""Implements Llama 3's tool-call format, in which a call is a JSON object that needs no tag.

Without a tag, a call looks like any other JSON, so calls are recognized only at the start of the
answer, and only if they name a tool that the request offers.
"""

from headrace.frontend.chat.messages import Message, split_parallel_calls
from headrace.frontend.formats.json_based.calls import (
    json_call_rule,
    parse_json_call,
    write_json_call,
)
from headrace.frontend.parsing.call_format import Call, CallFormat, ParseState
from headrace.frontend.parsing.call_rules import CallRules
from headrace.frontend.parsing.cursor import Parser
from headrace.frontend.structured.schema_rules import SchemaRules


class Llama(CallFormat):
    """Calls are written as {"name": "f", "parameters": {}}, with semicolons between them."""

    tags = ("<|python_tag|>",)
    untagged_start = "{"

    def parse(self, state: ParseState) -> Parser[bool]:
        if not (yield from parse_json_call(state)):
            return False
        yield from state.cursor.accept_spaced(";")
        return True

    def write(self, calls: list[Call]) -> str:
        return "; ".join(write_json_call(call, "parameters") for call in calls)

    def call_rule(self, name: str, schema: SchemaRules, rules: CallRules) -> str:
        return json_call_rule(name, schema, "parameters")

    def block_rule(self, rules: CallRules, parallel: bool) -> str:
        return 'call ("; " call)*' if parallel else "call"

    def adapt_history(self, messages: list[Message]) -> list[Message]:
        """Splits parallel calls, because Llama's templates take only one call in each message."""
        return split_parallel_calls(messages)
