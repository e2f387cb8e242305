"""Loads each distinct tokenizer only once for all the engines that run in the tests' process.

Most checkpoints have SmolLM2's tokenizer, and loading it takes longer than the rest of an engine's
start-up.
"""

import copy
import hashlib
import json
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from transformers import AutoTokenizer

from headrace.frontend.text import tokenizer as frontend
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.worker.grammar import compiler
from headrace.worker.grammar.tokenizer import load_tokenizer

_MODEL_FILES = ("config.json", "generation_config.json")
_LOADED = {}
_vocabulary = cache(Vocabulary)


def frontend_tokenizer(folder, vocab_size, config):
    """Returns a new `Tokenizer`, which may share its backend and its vocabulary with others."""
    auto = SimpleNamespace(from_pretrained=_from_pretrained)
    with patch.multiple(frontend, AutoTokenizer=auto, Vocabulary=_vocabulary):
        return frontend.Tokenizer(folder, vocab_size, config)


def grammar_compiler(model):
    """Returns a new `GrammarCompiler`, which may share llguidance's tokenizer with others."""
    with patch.object(compiler, "load_tokenizer", _for_llguidance):
        return compiler.GrammarCompiler(model)


def _from_pretrained(folder, **options):
    config = json.loads((folder / "config.json").read_text())
    files = [
        (path.name, _digest(path))
        for path in sorted(folder.iterdir())
        if path.is_file() and path.suffix != ".safetensors" and path.name not in _MODEL_FILES
    ]
    key = repr([config.get("model_type"), config.get("tokenizer_class"), files, options])
    if key not in _LOADED:
        _LOADED[key] = AutoTokenizer.from_pretrained(folder, **options)
    return copy.copy(_LOADED[key])  # The frontend may set its chat template.


def _for_llguidance(model):
    key = (
        _digest(Path(model.tokenizer_folder, "tokenizer.json")),
        model.vocab_size,
        *model.eos_token_ids,
    )
    if key not in _LOADED:
        _LOADED[key] = load_tokenizer(model)
    return _LOADED[key]


def _digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
