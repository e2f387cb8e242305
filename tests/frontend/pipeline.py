"""Runs a chat through the frontend's planning and parsing, in process, with a real tokenizer."""

import asyncio
import copy

from msgspec.structs import replace
from transformers import AutoTokenizer

from headrace import Completion, SamplingParams
from headrace.checkpoint.model_config import read_model_config
from headrace.config.server_config import ServerConfig
from headrace.frontend.chat.planner import ChatPlanner
from headrace.frontend.chat.template import ChatTemplate
from headrace.frontend.inputs.job import Job
from headrace.frontend.inputs.sampling import resolve_stops
from headrace.frontend.outputs.choice import Choice
from headrace.frontend.outputs.parsed_choice import ParsedChoice
from headrace.frontend.parsing.markup import MarkupParser
from headrace.frontend.structured.grammar import compile_grammar
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.ipc.payloads import Sampling
from headrace.ipc.scheduler_messages import Output

EOS = 2
HELLO = [{"role": "user", "content": "Hello"}]


class Pipeline:
    """Makes jobs for chats under any chat template, and parses given tokens as their replies."""

    def __init__(self, folder):
        self.model = read_model_config(folder)
        self._loaded = AutoTokenizer.from_pretrained(folder)
        self.vocabulary = Vocabulary(self._loaded.backend_tokenizer, self.model.vocab_size)
        self._planners = {}

    def encode(self, text):
        return self._loaded.encode(text, add_special_tokens=False)

    def template(self, source, **flags):
        """Returns a `ChatTemplate` for this Jinja source, or for the model's own if it is None."""
        return ChatTemplate(copy.copy(self._loaded), ServerConfig(chat_template=source, **flags))

    def job(self, source, chat, reasoning_parser="auto", **fields):
        """Returns the job for a chat under the template `source`, with these `SamplingParams`."""
        if (key := (source, reasoning_parser)) not in self._planners:
            template = self.template(source)
            planner = ChatPlanner(template, self.vocabulary, [EOS], reasoning_parser)
            self._planners[key] = template, planner
        template, planner = self._planners[key]
        params = SamplingParams(**fields)
        sampling = Sampling(max_tokens=1000, stop_token_ids=(EOS,), min_tokens=params.min_tokens)
        if params.structured_outputs is not None:
            grammar = compile_grammar(params.structured_outputs, "field")
            sampling = replace(sampling, grammar=grammar.text)
        sampling, markup = asyncio.run(planner.plan(chat, template.render(chat), params, sampling))
        return Job(
            params=params,
            sampling=sampling,
            stops=resolve_stops(params),
            prompt=[1],
            spans=[],
            context=None,
            echo="",
            markup=markup,
        )

    def complete(self, job, tokens):
        """Returns the completion for these tokens, which stopped by itself if they end in EOS."""
        choice = (Choice if job.markup is None else ParsedChoice)(0, job, self.vocabulary)
        choice.receive(Output(1, 0, tokens, "stop" if tokens[-1] == EOS else "length"))
        return choice.take()


def parse(job, pieces, truncated=False):
    """Returns the reasoning, text and calls, collected after each piece as a stream would."""
    parser, taken = MarkupParser(job.markup, job.stops), []
    for text in [*pieces, None]:
        parser.finish("", truncated) if text is None else parser.push(text)
        taken.append(Completion(0, "", []))
        parser.fill(taken[-1])
    calls = []
    for call in (call for piece in taken for call in piece.tool_calls):
        if call.id is None:
            assert (call.name, call.index) == (None, len(calls) - 1)
            calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
        else:
            assert call.index == len(calls)
            calls.append((call.name, call.arguments))
    return "".join(p.reasoning for p in taken), "".join(p.text for p in taken), calls


def parse_with_every_cut(job, text, truncated=False):
    """Returns the parsed text, after checking that cutting it anywhere changes nothing."""
    whole = parse(job, [text], truncated)
    assert parse(job, text, truncated) == whole
    for index in range(1, len(text)):
        assert parse(job, [text[:index], text[index:]], truncated) == whole, index
    return whole
