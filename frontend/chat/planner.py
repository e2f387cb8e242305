"""Works out how one chat's reply is constrained in the worker and parsed in the frontend.

`InputProcessor` calls `ChatPlanner.plan` for each chat. Tools may add a grammar to the sampling
parameters, and a think block may add a token budget or delay a grammar. The sampling parameters and
the `Markup` are made together, so the parser expects exactly what the worker enforces.
"""

import functools
from contextlib import suppress

from msgspec.structs import replace

from headrace.config.reply_formats import ReasoningParser
from headrace.errors import GenerationError, InvalidRequestError
from headrace.frontend.chat.messages import ROLES, read_message
from headrace.frontend.chat.template import ChatTemplate
from headrace.frontend.chat.tool_grammar import build_tool_grammar
from headrace.frontend.formats.harmony.calls import Harmony
from headrace.frontend.formats.harmony.planner import HarmonyPlanner
from headrace.frontend.limits.offload import offload
from headrace.frontend.parsing.budgets import EFFORT_BUDGETS, check_closers
from headrace.frontend.parsing.call_parser import CallPlan
from headrace.frontend.parsing.markup import Markup
from headrace.frontend.parsing.think_splitter import SKIPPED
from headrace.frontend.parsing.think_tags import ThinkTags, build_thinking, find_think_tags
from headrace.frontend.parsing.toolset import Toolset, read_toolset
from headrace.frontend.structured.helpers import Grammar
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.ipc.payloads import Sampling, Thinking
from headrace.params import Chat, SamplingParams


class ChatPlanner:
    """Plans chats for one model, and caches the token tables that they need."""

    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        eos_ids: list[int],
        reasoning_parser: ReasoningParser,
    ) -> None:
        self._template = template
        self._vocabulary = vocabulary
        self._eos_ids = eos_ids
        self._think_tags = find_think_tags(reasoning_parser, template.source)
        self._parser_was_named = reasoning_parser != "auto"
        self._thinking_tables = functools.cache(self._build_thinking_tables)
        self._special_texts = functools.cache(self._find_special_texts)
        is_harmony = isinstance(template.call_format, Harmony)
        self._harmony = HarmonyPlanner(vocabulary, eos_ids) if is_harmony else None

    async def plan(
        self, chat: Chat, prompt: str, params: SamplingParams, sampling: Sampling
    ) -> tuple[Sampling, Markup | None]:
        """Returns the chat's final sampling parameters, and the markup of its reply, if any.

        `prompt` is the rendered chat, and `sampling` is what `resolve_sampling` made of `params`.
        """
        if self._harmony is not None:
            effort = self._template.variables(chat).get("reasoning_effort")
            return await self._harmony.plan(chat, prompt, effort, params, sampling)
        sampling, calls = await self._plan_calls(chat, sampling)
        tags = [] if calls is None else list(calls.format.tags)
        opened = None
        if self._think_tags is not None:
            opened = self._think_block_state(self._think_tags, chat, prompt)
        think = None if opened is None else self._think_tags
        if think is not None:
            tags += think.start, think.end
            sampling = self._add_thinking(chat, params, sampling, bool(opened), calls)
        if not tags:
            return sampling, None
        special_texts, hidden = (
            self._special_texts(*tags) if params.skip_special_tokens else ({}, ())
        )
        markup = Markup(
            think=think,
            opened=bool(opened),
            calls=calls,
            special_texts=special_texts,
            hidden=hidden,
        )
        return sampling, markup

    async def plan_raw(
        self, chat: Chat, prompt: str, params: SamplingParams, sampling: Sampling
    ) -> Sampling:
        """Plans a `raw_reply`, whose tools are not enforced.

        As in vLLM, a grammar waits for the think block only if a reasoning parser was named, or
        the block has a budget. Otherwise the whole text follows the grammar.
        """
        waits = sampling.grammar is not None and self._parser_was_named
        if params.thinking_token_budget is None and not waits:
            return sampling
        without_tools = replace(chat, tools=None, tool_choice="auto")
        return (await self.plan(without_tools, prompt, params, sampling))[0]

    async def _plan_calls(self, chat: Chat, sampling: Sampling) -> tuple[Sampling, CallPlan | None]:
        """Returns how the reply's calls are parsed, and `sampling` with any grammar for them."""
        call_format = self._template.call_format
        if (toolset := await offload(read_toolset, chat)) is None:
            # The parser also removes the header that some formats put before plain text.
            no_calls = CallPlan(call_format, Toolset([], {}, False, True), False, True)
            return sampling, no_calls if call_format.text_header else None
        has_grammar = sampling.grammar is not None
        only_at_start = bool(call_format.untagged_start) or toolset.required or has_grammar
        # If the template does not support tools, the model only reads of them in its system
        # prompt, and without a grammar it makes up names and arguments.
        if not (toolset.needs_grammar or has_grammar or not self._template.supports_tools):
            return sampling, CallPlan(call_format, toolset, False, only_at_start)
        if not self._eos_ids:
            raise InvalidRequestError(
                "enforced tools need an EOS token to end on, and this model has none", "tools"
            )
        grammar = await self._call_grammar(toolset, sampling.grammar)
        stop_ids = tuple(dict.fromkeys([*self._eos_ids, *sampling.stop_token_ids]))
        return (
            replace(sampling, grammar=grammar.text, stop_token_ids=stop_ids),
            CallPlan(call_format, toolset, True, only_at_start, grammar.unenforced),
        )

    async def _call_grammar(self, toolset: Toolset, answer_grammar: str | None) -> Grammar:
        """Builds the grammar. If the template lacks tool support, it tries every tool's schema."""
        build = functools.partial(
            build_tool_grammar,
            self._template.call_format,
            toolset,
            answer_grammar,
            self._vocabulary.control_tokens,
        )
        if not (toolset.required or self._template.supports_tools):
            # The request did not ask for this, so it is not told what is left out or what fails.
            with suppress(InvalidRequestError, GenerationError):
                return (await build(all_schemas=True))._replace(unenforced=())
        return await build(all_schemas=toolset.required)

    def _think_block_state(self, tags: ThinkTags, chat: Chat, prompt: str) -> bool | None:
        """Returns whether the prompt has opened a think block, or None if the reply has none.

        False means that the model may still open a block itself.
        """
        trimmed_prompt = prompt.rstrip()
        if trimmed_prompt.endswith(tags.opening):
            return True
        if chat.continue_final_message:
            last = chat.messages[-1] | {"role": "assistant"}
            content = read_message(last, "the last message", ROLES)["content"]
            if content.strip():  # The message has begun, so it is too late to open a block.
                return True if content.rfind(tags.opening) > content.rfind(tags.end) else None
        template = self._template
        # If `enable_thinking` makes this template open the block, then thinking is off here.
        has_switch = "enable_thinking" in template.source
        if has_switch and template.thinking_prompt.rstrip().endswith(tags.opening):
            return None
        switched_off = has_switch and template.variables(chat).get("enable_thinking") is False
        return None if switched_off or trimmed_prompt.endswith(tags.end) else False

    def _add_thinking(
        self,
        chat: Chat,
        params: SamplingParams,
        sampling: Sampling,
        opened: bool,
        calls: CallPlan | None,
    ) -> Sampling:
        """Returns `sampling` with the think block's tables, if a budget or a grammar needs them."""
        budget, effort = params.thinking_token_budget, chat.reasoning_effort
        if budget is None and effort is not None:
            applied = effort != "none" and self._template.supports_effort(effort)
            budget = None if applied else EFFORT_BUDGETS.get(effort)
        if budget is None and sampling.grammar is None:
            return sampling
        required = calls is not None and calls.toolset.required
        among_text = calls is not None and calls.enforced and not calls.only_at_start
        # Models differ in the line breaks after the block, and these grammars allow for any.
        thinking = replace(self._thinking_tables(not (required or among_text)), budget=budget)
        if among_text:
            # A call in the block would escape the grammar, and so be lost. Without the token that
            # starts it, the model has to close the block first.
            overruns = [tokens + self._call_start_tokens for tokens in thinking.overruns]
            thinking = replace(thinking, overruns=overruns)
        check_closers(set(thinking.closers), sampling)
        return replace(sampling, thinking=replace(thinking, start=b"") if opened else thinking)

    def _build_thinking_tables(self, with_gap: bool) -> Thinking:
        """Returns the worker's token tables for this model's think tags."""
        tags = self._think_tags
        assert tags is not None
        return build_thinking(tags if with_gap else replace(tags, gap=""), self._vocabulary)

    @functools.cached_property
    def _call_start_tokens(self) -> list[int]:
        """The tokens whose text is the whole tag that starts a block of calls."""
        tag = self._template.call_format.tags[0]
        return [token for token, text in enumerate(self._vocabulary.texts) if text == tag]

    def _find_special_texts(self, *tags: str) -> tuple[dict[int, str], tuple[str, ...]]:
        """Returns `Markup.special_texts` and `Markup.hidden` for a reply that may use `tags`."""
        special_tokens = self._vocabulary.special_tokens
        special_texts = {
            token: text if text in tags else SKIPPED for text, token in special_tokens.items()
        }
        return special_texts, tuple(tag for tag in tags if tag in special_tokens)
