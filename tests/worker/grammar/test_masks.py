"""Tests the masks of requests that share a grammar, and their recovery when its lexer fails."""

import math
import random
from concurrent.futures import CancelledError

import numpy as np
import pytest
from llguidance import LLExecutor, LLMatcher
from tokenizers import Tokenizer

from headrace import StructuredOutputs
from headrace.checkpoint.model_config import read_model_config
from headrace.frontend.parsing.think_tags import build_thinking, find_think_tags
from headrace.frontend.structured.grammar import compile_grammar
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.ipc.payloads import Sampling
from headrace.ipc.worker_messages import Admission
from headrace.worker.grammar import compiler as grammar_compiler
from headrace.worker.grammar.bitmask import is_allowed
from headrace.worker.grammar.mask_job import MaskJob
from headrace.worker.grammar.matchers import FilledMasks, Grammars
from tests.support.checkpoints import smol_folder


@pytest.mark.parametrize("quick", [True, False])
def test_rows_of_one_grammar_each_get_their_own_masks(monkeypatch, quick):
    monkeypatch.setattr(grammar_compiler, "MAX_COPY_SECONDS", math.inf if quick else 0)
    model, rng = read_model_config(smol_folder()), random.Random(0)
    compiler = grammar_compiler.GrammarCompiler(model)
    grammars = Grammars(compiler)
    grammars.wait_seconds = 60
    text = compile_grammar(StructuredOutputs(regex="([a-z]{3}-[0-9]{2};){90}"), "field").text
    masks = np.zeros((24, model.vocab_size // 32), np.int32)

    alone = {}  # By row: a matcher that shares nothing.
    for row in rng.sample(range(1, 99), len(masks)):
        grammars.admit(Admission(row, [5], 1, 0, Sampling(max_tokens=99, grammar=text)))
        alone[row] = LLMatcher(compiler.tokenizer(), text)
        compiler._long_thread.submit(int).result()  # It answers after the thread's earlier work.

        rows = rng.sample(list(alone), len(alone))
        constraints = grammars.constraints(rows)
        assert grammars.fill_masks(constraints, {}, masks) == FilledMasks()
        for index, each in enumerate(rows):
            assert masks[index].tobytes() == alone[each].compute_bitmask()[: masks[index].nbytes]
            bits = np.unpackbits(masks[index].view(np.uint8), bitorder="little")
            constraints[index].add(token := int(rng.choice(np.flatnonzero(bits))))
            assert alone[each].consume_token(token)

    lexers = set(map(id, compiler._compiled(text).by_lane))
    assert len(lexers) == (grammar_compiler.LANES if quick else 1)


class SharedLexer:
    """Rows that share one lexer: row 1 writes a long reply, and the others have just begun."""

    def __init__(self, regex):
        model = read_model_config(smol_folder())
        self.compiler = grammar_compiler.GrammarCompiler(model)
        self.grammars, self.tokenizer = Grammars(self.compiler), self.compiler.tokenizer()
        self.text = compile_grammar(StructuredOutputs(regex=regex), "field").text
        self.words = self.tokenizer.tokenize_str("Once upon a time nobody in an odd village slept")
        self.masks = np.zeros((4, model.vocab_size // 32), np.int32)
        self.executor = LLExecutor(2)
        self.writer, self.rng = self.admit(1), random.Random(0)

    def admit(self, row, thinking=None, output=None):
        sampling = Sampling(max_tokens=9999, grammar=self.text, thinking=thinking)
        self.grammars.admit(Admission(row, [5, output or self.words[0]], 1, 0, sampling))
        return self.grammars.constraints([row])[0]

    def fill(self, constraints, drafts=None):
        return MaskJob(self.compiler, constraints, drafts or {}, self.masks, self.executor).run()

    def step(self):
        """Fills one step's masks. Row 1 has a draft token, so it owns masks 0 and 1."""
        others = {index: self.admit(index) for index in (2, 3)}
        draft = self.rng.choice(self.words)
        errors = self.fill({0: self.writer} | others, {0: draft})
        assert 0 in errors or is_allowed(self.masks[0], draft)
        self.writer.add(draft)
        return errors

    def masks_are_right(self, *indices):
        """Returns whether these masks equal those of a matcher that shares nothing."""
        outputs = [self.writer.output[:-1], self.writer.output, self.words[:1], self.words[:1]]
        for index in indices:
            alone = LLMatcher(self.tokenizer, self.text)
            assert alone.consume_tokens(outputs[index])
            if not alone.compute_bitmask().startswith(self.masks[index].tobytes()):
                return False
        return True


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(grammar_compiler, "MAX_COPY_SECONDS", 0)


def test_a_reply_that_is_too_much_for_a_lexer_fails_alone():
    shared = SharedLexer(r"(\w+\W*){1,300}")
    errors = next(filter(None, (shared.step() for _ in range(250))))
    assert errors.keys() <= {0, 1} and all("lexer error" in each for each in errors.values())
    assert shared.masks_are_right(2, 3)

    shared.writer = shared.admit(1)
    assert shared.step() == {} and shared.masks_are_right(0, 1, 2, 3)


def test_a_lexer_that_has_filled_up_is_replaced():
    shared = SharedLexer(".*[aeiou].{30}")
    first = shared.compiler.matcher(shared.text)
    while not first.is_error():
        assert shared.step() == {} and len(shared.writer.output) < 9999
        first.compute_bitmask()
    assert shared.masks_are_right(0, 1, 2, 3)


def test_a_job_that_is_stopped_compiles_no_more():
    shared = SharedLexer("Once [a-z ]+")
    job = MaskJob(shared.compiler, {0: shared.writer}, {}, shared.masks)
    job.stop()
    with pytest.raises(CancelledError):
        job.run()
    assert shared.compiler.cache.bytes == 0
    assert shared.step() == {} and shared.masks_are_right(0, 1, 2, 3)


def test_a_failed_lexer_does_not_force_a_reply_to_think():
    shared = SharedLexer(r"\s*(\w+\W*){1,300}")
    assert any(shared.step() for _ in range(250))
    tokenizer = Tokenizer.from_file(str(smol_folder() / "tokenizer.json"))
    vocabulary = Vocabulary(tokenizer, tokenizer.get_vocab_size())
    thinking = build_thinking(find_think_tags("qwen3", ""), vocabulary)
    constraint = shared.admit(1, thinking, *tokenizer.encode("\n").ids)
    assert shared.fill({0: constraint}) == {}
    assert is_allowed(shared.masks[0], shared.words[0])


@pytest.mark.parametrize("admitted", [8000, 0])
def test_a_lexer_that_fails_on_consuming_a_token_fails_nobody(admitted):
    shared = SharedLexer(".*[aeiou].{30}")
    first, sampling = shared.compiler.matcher(shared.text), shared.writer.sampling
    words = [t for t in range(1000, 9000) if shared.tokenizer.decode_str([t]).strip(" ").isalpha()]
    while not first.is_error():
        output = shared.rng.choices(words, k=8000)
        shared.grammars.admit(Admission(1, [5, *output[:admitted]], 1, 0, sampling))
        constraints = shared.grammars.constraints([1])
        for token in output[admitted:]:
            constraints[0].add(token)
        assert shared.fill(constraints) == {}
        first.compute_bitmask()


def test_a_wrong_token_compiles_nothing():
    shared = SharedLexer("Once [0-9]+")
    before = shared.compiler._compiled(shared.text).by_lane[:]
    shared.writer.add(shared.words[1])
    assert "doesn't satisfy" in shared.fill({0: shared.writer})[0]
    assert shared.compiler._compiled(shared.text).by_lane == before
