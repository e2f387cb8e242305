"""Defines the preset workloads of `headrace bench`, and builds their requests.

A seed fixes the requests' lengths and sampling parameters. The prompts' token ids differ on every
run, because otherwise a second run would find them in the server's prefix cache.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from headrace.bench.texts import random_texts

Body = dict[str, object]
Conversation = list[Body]
"""The requests that one stream sends in turn. Each prompt extends the one before it."""

# These ids are ordinary tokens in nearly any vocabulary, so prompts need no tokenizer.
TOKENS = range(300, 30000)
# The least and the most tokens that each later turn adds to a conversation's prompt.
_TURN_TOKENS = 200, 1500
# If a warm-up's prompts would have more tokens than this in all, it uses short prompts instead.
_MAX_WARM_UP_TOKENS = 50_000

# The schema of one item in the `json` workload's replies.
_FIELDS = {
    "name": {"type": "string", "maxLength": 24},
    "kind": {"enum": ["tool", "part", "spare"]},
    "count": {"type": "integer", "minimum": 0, "maximum": 999},
}
_RECORD = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
}


def _fixed_params(**fields: object) -> Callable[[random.Random], Body]:
    """Returns a function that gives every request the same sampling parameters."""
    return lambda _: {"ignore_eos": True, **fields}


def _varied_params(rng: random.Random) -> Body:
    """Returns sampling parameters that differ for each request, with many features turned on."""
    return {
        "ignore_eos": True,
        "temperature": rng.uniform(0.5, 1.2),
        "top_p": rng.uniform(0.7, 1),
        "top_k": rng.choice([20, 50, 200]),
        "min_p": 0.02,
        "seed": rng.randrange(2**31),
        "logit_bias": {str(rng.randrange(TOKENS.start, TOKENS.stop)): -5},
        "frequency_penalty": 0.3,
        "presence_penalty": 0.3,
        "repetition_penalty": 1.1,
        "logprobs": 5,
    }


def _json_schema_params(_: random.Random) -> Body:
    """Returns a schema that demands so many records that every reply reaches `max_tokens`."""
    schema = {"name": "stock", "schema": {"type": "array", "items": _RECORD, "minItems": 40}}
    return {"temperature": 0.7, "response_format": {"type": "json_schema", "json_schema": schema}}


@dataclass(frozen=True)
class Workload:
    """A pattern of load: how many requests, how many at once, and of what kind."""

    streams: int
    """The number of concurrent streams. Each sends its next request when its last one ends."""
    requests: int
    """The number of requests, or of conversations if there are several turns."""
    prompt_tokens: tuple[int, int]
    """The least and the most tokens in a prompt, after the shared prefix."""
    output_tokens: tuple[int, int]
    """The least and the most tokens in a reply."""
    sampling_params: Callable[[random.Random], Body]
    shared_tokens: int = 0
    """The length of a prefix that all the prompts share."""
    turns: int = 1
    """The number of requests in each conversation."""
    screenshots: Literal["new", "same"] | None = None
    """With this, the requests are chats. Each turn has a screenshot, and a question about it.

    That is a new one, or else the same one in every request. The prompt's tokens are then words.
    """
    stand_in_words: int = 0
    """With this, a text of so many words takes each screenshot's place, for comparison."""
    texts: int = 0
    """With this, each request asks for the embeddings of so many texts, and generates nothing."""

    def conversations(self, seed: str, models: Sequence[str]) -> list[Conversation]:
        """Returns the JSON bodies of one round's requests, spread evenly over `models`."""
        rng = random.Random(seed)
        if self.texts:
            return [[self._embedding_request(rng, models, i)] for i in range(self.requests)]
        prompts = self._chats(rng) if self.screenshots else self._token_prompts(rng)
        conversations = []
        for _ in range(self.requests):
            bodies = []
            for prompt in islice(prompts, self.turns):
                body = prompt | {"max_tokens": rng.randint(*self.output_tokens)}
                body |= {"stream": True, "stream_options": {"include_usage": True}}
                bodies.append(body | self.sampling_params(rng))
            conversations.append(bodies)
        # Shuffled, so that no model is tied to some of the streams.
        names = [models[index % len(models)] for index in range(self.requests)]
        rng.shuffle(names)
        return [
            [body | {"model": name} for body in bodies]
            for bodies, name in zip(conversations, names, strict=True)
        ]

    def warm_up(self) -> "Workload":
        """Returns a workload of one short request on each stream."""
        prompt_tokens = self.prompt_tokens
        if self.streams * prompt_tokens[0] > _MAX_WARM_UP_TOKENS:
            prompt_tokens = min(prompt_tokens, (1000, 2000))
        return replace(
            self, requests=self.streams, prompt_tokens=prompt_tokens, output_tokens=(8, 16), turns=1
        )

    def _embedding_request(self, rng: random.Random, models: Sequence[str], index: int) -> Body:
        return {
            "model": models[index % len(models)],
            "input": random_texts(rng, self.texts, self.prompt_tokens),
            "encoding_format": "base64",  # As OpenAI's client asks for.
            "truncate_prompt_tokens": -1,  # Some models take only 256 tokens.
        }

    def _token_prompts(self, rng: random.Random) -> Iterator[Body]:
        """Yields the prompt of each turn of one conversation after another."""
        tokens = random.sample(TOKENS, len(TOKENS))  # Unseeded, so that the prompts are new.
        shared = rng.choices(tokens, k=self.shared_tokens)
        while True:
            prompt = shared
            for new_tokens in [self.prompt_tokens] + [_TURN_TOKENS] * (self.turns - 1):
                prompt = prompt + rng.choices(tokens, k=rng.randint(*new_tokens))
                yield {"prompt": prompt}

    def _chats(self, rng: random.Random) -> Iterator[Body]:
        """Does the same with messages that hold screenshots."""
        from headrace.bench.screenshots import Screenshots, random_text  # This imports Pillow.

        def new_text() -> Body:
            [text] = random_texts(rng, 1, (self.stand_in_words, self.stand_in_words))
            return {"type": "text", "text": text}

        new_part = new_text if self.stand_in_words else Screenshots().new_part
        same = new_part() if self.screenshots == "same" else None
        while True:
            messages: list[Body] = []
            for _ in range(self.turns):
                question = {"type": "text", "text": random_text(rng.randint(*self.prompt_tokens))}
                parts = [same or new_part(), question]
                asked: Body = {"role": "user", "content": parts}
                yield {"messages": [*messages, asked]}
                messages += [asked, {"role": "assistant", "content": random_text(20)}]


_GREEDY = _fixed_params(temperature=0)
_SAMPLED = _fixed_params(temperature=0.6)
_TOP_P = _fixed_params(temperature=0.7, top_p=0.9)
# The arguments are streams, requests, prompt tokens, output tokens and sampling parameters.
PRESETS = {
    "solo": Workload(1, 4, (128, 128), (256, 256), _GREEDY),
    "chat": Workload(32, 128, (256, 1024), (128, 384), _TOP_P),
    "flood": Workload(256, 512, (100, 1024), (100, 1024), _SAMPLED),
    "knobs": Workload(128, 256, (100, 512), (128, 384), _varied_params),
    "json": Workload(128, 256, (100, 512), (128, 384), _json_schema_params),
    "prefix": Workload(64, 256, (32, 128), (64, 128), _SAMPLED, shared_tokens=4096),
    "long": Workload(1, 3, (16000, 16000), (64, 64), _GREEDY),
    "few": Workload(4, 16, (1024, 1024), (256, 256), _TOP_P),
    "rag": Workload(32, 64, (4000, 8000), (100, 200), _TOP_P),
    "agent": Workload(8, 8, (20000, 28000), (64, 128), _TOP_P, turns=8),
    "deep": Workload(1, 1, (100000, 100000), (128, 128), _GREEDY),
    "crowd": Workload(24, 24, (20000, 28000), (16, 32), _TOP_P, turns=4),
    "image": Workload(1, 8, (4, 4), (16, 16), _GREEDY, screenshots="new"),
    "reimage": Workload(1, 8, (4, 4), (16, 16), _GREEDY, screenshots="same"),
    "text": Workload(1, 8, (4, 4), (16, 16), _GREEDY, screenshots="new", stand_in_words=2040),
    "retext": Workload(1, 8, (4, 4), (16, 16), _GREEDY, screenshots="same", stand_in_words=2040),
    "screens": Workload(8, 8, (10, 40), (64, 128), _TOP_P, turns=8, screenshots="new"),
    "embed": Workload(8, 256, (20, 500), (0, 0), _GREEDY, texts=64),
    "cpu-solo": Workload(1, 3, (128, 128), (128, 128), _GREEDY),
    "cpu-batch": Workload(16, 16, (128, 128), (128, 128), _GREEDY),
    "cpu-embed": Workload(4, 32, (20, 500), (0, 0), _GREEDY, texts=16),
}
DEFAULT_PRESETS = ["solo", "chat", "flood", "knobs", "json", "prefix", "long"]
