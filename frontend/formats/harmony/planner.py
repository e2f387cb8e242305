"""Works out how a Harmony reply is constrained in the worker and parsed in the frontend.

`ChatPlanner` hands gpt-oss's chats to this module. A reply is left alone unless the request asks
for a guarantee. Then the worker follows a first message of reasoning as a think block, and a
grammar gives the messages after it, so that the model cannot begin to reason again.
"""

import functools

from msgspec.structs import replace

from headrace.errors import InvalidRequestError
from headrace.frontend.chat.messages import ROLES, read_message
from headrace.frontend.chat.tool_grammar import build_tool_grammar
from headrace.frontend.formats.harmony.calls import Harmony
from headrace.frontend.formats.harmony.channels import ChannelSplitter
from headrace.frontend.formats.harmony.tags import STOP_TAGS, Tag, analysis_tables, marked_tokens
from headrace.frontend.limits.offload import offload
from headrace.frontend.parsing.budgets import EFFORT_BUDGETS, check_closers
from headrace.frontend.parsing.call_parser import CallPlan
from headrace.frontend.parsing.markup import Markup
from headrace.frontend.parsing.toolset import Toolset, read_toolset
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.ipc.payloads import Sampling
from headrace.params import Chat, SamplingParams


class HarmonyPlanner:
    """Plans chats for one model, whose token tables it builds once."""

    def __init__(self, vocabulary: Vocabulary, eos_ids: list[int]) -> None:
        self._control_tokens = vocabulary.control_tokens
        self._has_eos = bool(eos_ids)
        # Some copies of the checkpoint do not list <|call|> among their EOS tokens.
        self._stop_ids = [*eos_ids, *(self._control_tokens[tag] for tag in STOP_TAGS)]
        self._thinking = analysis_tables(vocabulary)
        self._special_texts = {skip: marked_tokens(vocabulary, skip) for skip in (False, True)}

    async def plan(
        self, chat: Chat, prompt: str, effort: object, params: SamplingParams, sampling: Sampling
    ) -> tuple[Sampling, Markup]:
        """Does what `ChatPlanner.plan` does. `effort` is the template's `reasoning_effort`."""
        toolset = await offload(read_toolset, chat) or Toolset([], {}, False, False)
        budget = params.thinking_token_budget
        if budget is None and effort in ("none", "minimal"):  # These are below the lowest level.
            budget = EFFORT_BUDGETS[str(effort)]
        continued = chat.continue_final_message and await offload(_has_begun, chat, prompt)
        if continued and toolset.required:
            message = "tool_choice cannot require a call while gpt-oss continues an answer"
            raise InvalidRequestError(message, "tool_choice")
        enforced = not continued and (
            toolset.needs_grammar
            or sampling.grammar is not None
            or budget is not None
            # A call would be no answer at all, so `tool_choice: "none"` has to rule it out.
            or (bool(chat.tools) and not toolset.callable)
        )
        unenforced: tuple[str, ...] = ()
        if enforced:
            sampling, unenforced = await self._enforce(toolset, budget, sampling)
        if enforced or not params.ignore_eos:
            stop_ids = dict.fromkeys([*self._stop_ids, *sampling.stop_token_ids])
            sampling = replace(sampling, stop_token_ids=tuple(stop_ids))
        may_call = bool(toolset.callable) and not continued
        return sampling, Markup(
            new_splitter=functools.partial(ChannelSplitter, may_call, continued),
            calls=CallPlan(Harmony(), toolset, enforced, False, unenforced) if may_call else None,
            special_texts=self._special_texts[params.skip_special_tokens],
        )

    async def _enforce(
        self, toolset: Toolset, budget: int | None, sampling: Sampling
    ) -> tuple[Sampling, tuple[str, ...]]:
        """Adds the think block and the grammar. Also returns the keywords that it leaves out."""
        if not self._has_eos:
            message = "a constrained reply needs an EOS token to end on, and this model has none"
            raise InvalidRequestError(message, "messages")
        check_closers(set(self._thinking.closers), sampling)
        grammar = await build_tool_grammar(
            Harmony(), toolset, sampling.grammar, self._control_tokens, all_schemas=toolset.required
        )
        thinking = replace(self._thinking, budget=budget)
        return replace(sampling, grammar=grammar.text, thinking=thinking), grammar.unenforced


def _has_begun(chat: Chat, prompt: str) -> bool:
    """Returns whether the prompt ends inside the last message, so that only its text is left."""
    last = read_message(chat.messages[-1] | {"role": "assistant"}, "the last message", ROLES)
    # `write_prompt` does not begin an empty message, but a Jinja template does.
    return bool(last["content"]) or prompt.endswith(Tag.MESSAGE)
