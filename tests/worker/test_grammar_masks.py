import math
import queue
import random

import numpy as np
import pytest
from llguidance import LLMatcher

from headrace import StructuredOutputs
from headrace.frontend.grammar import build_grammar
from headrace.model_config import read_model_config
from headrace.protocol import Admission, Sampling
from headrace.worker import grammar_compiler
from headrace.worker.grammar import Grammars
from tests.support.checkpoints import smol_folder


@pytest.mark.parametrize("quick", [True, False])
def test_rows_of_one_grammar_each_get_their_own_masks(monkeypatch, quick):
    monkeypatch.setattr(grammar_compiler, "QUICK_SECONDS", math.inf if quick else 0)
    model, rng = read_model_config(smol_folder()), random.Random(0)
    compiler, answers = grammar_compiler.GrammarCompiler(model), queue.Queue()
    grammars = Grammars(compiler)
    text = build_grammar(StructuredOutputs(regex="([a-z]{3}-[0-9]{2};){90}"), "field")
    masks = np.zeros((24, model.vocab_size // 32), np.int32)

    alone = {}  # By row: a matcher that shares nothing.
    for row in rng.sample(range(1, 99), len(masks)):
        grammars.admit(Admission(row, [5], 1, 0, Sampling(max_tokens=99, grammar=text)))
        alone[row] = LLMatcher(compiler.tokenizer(), text)
        compiler.compile_soon(text, answers.put)  # It answers after the thread's earlier work.
        assert answers.get(timeout=60).error is None

        rows = rng.sample(list(alone), len(alone))
        constraints = grammars.constraints(rows)
        assert grammars.fill_masks(constraints, {}, masks) == {}
        for index, each in enumerate(rows):
            assert masks[index].tobytes() == alone[each].compute_bitmask()[: masks[index].nbytes]
            bits = np.unpackbits(masks[index].view(np.uint8), bitorder="little")
            constraints[index].add(token := int(rng.choice(np.flatnonzero(bits))))
            assert alone[each].consume_token(token)

    lexers = set(map(id, compiler._compiled(text).by_lane))
    assert len(lexers) == (grammar_compiler.LANES if quick else 1)
