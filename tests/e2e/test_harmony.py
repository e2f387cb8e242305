"""Runs Harmony's grammars and budgets on a small gpt-oss, whose requests are preempted."""

import json
import shutil

from headrace import Chat, SamplingParams, StructuredOutputs
from tests.frontend.pipeline import HELLO, Pipeline
from tests.support.engine import Engine
from tests.support.families import family_checkpoint
from tests.support.harmony import VOCAB_SIZE, harmony_folder
from tests.support.templates import tool


def test_budgets_schemas_and_calls_hold_in_a_cramped_batch(tmp_path_factory):
    words = harmony_folder(tmp_path_factory.mktemp("tokenizer"))
    folder = family_checkpoint(tmp_path_factory.mktemp("model"), "gpt_oss", vocab_size=VOCAB_SIZE)
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        shutil.copyfile(words / name, folder / name)
    # The model opens the analysis channel, and closes it only when its budget makes it.
    channel, analysis, end = Pipeline(words).encode("<|channel|>analysis<|end|>")
    params = SamplingParams(
        n=4,
        seed=0,
        temperature=1,
        max_tokens=150,
        thinking_token_budget=40,
        logit_bias={channel: 50, analysis: 50, end: -50},
        structured_outputs=StructuredOutputs(json={"enum": ["yes", "no"]}),
    )
    note = tool("note", text={"enum": ["a", "b"]})
    chats = [Chat(HELLO), Chat(HELLO, tools=[note], tool_choice="required")]
    engine = Engine(folder, kv_cache_tokens=800)
    replies = engine.generate(chats, params)
    assert engine.stats().preemptions > 0
    assert {(each.reasoning, each.reasoning_tokens) for each in replies} == {("analysis" * 40, 40)}
    assert [each.finish_reason for each in replies] == ["stop"] * 4 + ["tool_calls"] * 4
    assert {json.loads(each.text) for each in replies[:4]} <= {"yes", "no"}
    for [call] in (each.tool_calls for each in replies[4:]):
        assert call.name == "note"
        assert json.loads(call.arguments) in ({"text": "a"}, {"text": "b"})
