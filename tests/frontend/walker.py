"""Plays the model under the worker's token masks: at random, or to see if they allow a text."""

import functools
import random

import numpy as np

from headrace.ipc.worker_messages import Admission
from headrace.worker.grammar.compiler import GrammarCompiler
from headrace.worker.grammar.mask_job import MaskJob
from headrace.worker.grammar.matchers import Grammars
from tests.frontend.pipeline import EOS

# What a walk tries to write, besides its reply's own tags: parts of tags, and what ends a value.
PHRASES = (*"<>\n \"':=}])🦜", '{"', "; ", ", ", "null", "<|im_start|>")


def _phrases(markup):
    """Returns the texts that are most likely to trip the parser of this markup."""
    phrases = list(PHRASES)
    if (think := markup.think) is not None:
        phrases += [think.start, think.opening + "\n", think.end[:4]]
        phrases += [think.end + after for after in ("", "\n\n", '"', "{")]
    if markup.calls is not None:
        call_format = markup.calls.format
        end = getattr(call_format, "value_end", "")
        phrases += [*call_format.tags, call_format.inner_start, end, end.lstrip(), "12", "True"]
    return tuple(filter(None, phrases))


class Walker:
    """Generates random replies under the worker's masks, favouring tags and other tricky text."""

    def __init__(self, pipeline):
        self.pipeline = pipeline
        self._compiler = GrammarCompiler(pipeline.model)
        self._grammars = Grammars(self._compiler)
        self._masks = np.zeros((1, pipeline.model.vocab_size // 32), np.int32)
        self._encoded = functools.cache(self._encode)

    def allowed(self, job, tokens):
        """Returns the mask that follows `tokens`, rebuilt from scratch as after a preemption."""
        self._grammars.admit(Admission(1, [1, *tokens], 1, 0, job.sampling))
        self._fill_mask()
        return self._unpacked()

    def accepts(self, job, text):
        """Returns whether the masks allow this whole reply, and its end."""
        self.allowed(job, [])
        for token in [*self.pipeline.encode(text), EOS]:
            if not self._allows(token):
                return False
            self._add(token)
        return True

    def walk(self, job, seed, tokens=(), limit=800):
        """Returns a random reply's tokens, and checks at times that a replay gives equal masks."""
        rng, tokens, phrase_left = random.Random(seed), list(tokens), []
        phrases = self._encoded(_phrases(job.markup))
        self.allowed(job, tokens)
        while tokens[-1:] != [EOS] and len(tokens) < limit:
            if not (phrase_left and self._allows(phrase_left[0])):
                fitting = [phrase for phrase in phrases if self._allows(phrase[0])]
                if fitting and rng.random() < 0.8:
                    phrase_left = list(rng.choice(fitting))
                else:
                    phrase_left = [int(rng.choice(np.flatnonzero(self._unpacked())))]
            tokens.append(phrase_left.pop(0))
            self._add(tokens[-1])
            if rng.random() < 2 / (40 + len(tokens)):  # A longer reply takes longer to replay.
                assert (self._unpacked() == self.allowed(job, tokens)).all()
        return tokens

    def replies(self, job, count=12, start=""):
        """Returns the parsed replies from `start` on that ended with EOS, as at least half must."""
        walks = [self.walk(job, seed, self.pipeline.encode(start)) for seed in range(count)]
        ended = [self.pipeline.complete(job, tokens) for tokens in walks if tokens[-1] == EOS]
        assert len(ended) >= count // 2
        return ended

    def _encode(self, phrases):
        """Returns each phrase's tokens, both as a whole and a character at a time, and EOS."""
        encode = self.pipeline.encode
        spelt = [[token for char in phrase for token in encode(char)] for phrase in phrases]
        return [*map(encode, phrases), *spelt, *[[EOS]] * 3]

    def _add(self, token):
        for constraint in self._grammars.constraints([1]).values():
            constraint.add(token)
        self._fill_mask()

    def _fill_mask(self):
        self._masks[:] = -1
        if constraints := self._grammars.constraints([1]):
            job = MaskJob(self._compiler, constraints, {}, self._masks)
            job.lexers_are_free = True
            assert job.run() == {}

    def _allows(self, token):
        return self._masks.item(token >> 5) >> (token & 31) & 1

    def _unpacked(self):
        bits = np.unpackbits(self._masks.view(np.uint8), bitorder="little")
        return bits[: self.pipeline.model.token_count].view(bool)
