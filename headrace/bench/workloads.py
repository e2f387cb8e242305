"""The preset workloads, and their requests.

A seed fixes their lengths and controls. The prompts' ids are new each time, or a second run would
find them in the server's prefix cache.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Body = dict[str, object]

# Ordinary tokens in nearly any vocabulary, so that no tokenizer is needed.
TOKENS = range(300, 30000)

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


def _fixed(**fields: object) -> Callable[[random.Random], Body]:
    return lambda _: {"ignore_eos": True, **fields}


def _own_controls(rng: random.Random) -> Body:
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


def _endless_json(_: random.Random) -> Body:
    """So many records that every reply runs to its length."""
    schema = {"name": "stock", "schema": {"type": "array", "items": _RECORD, "minItems": 40}}
    return {"temperature": 0.7, "response_format": {"type": "json_schema", "json_schema": schema}}


@dataclass(frozen=True)
class Workload:
    streams: int
    """Each sends its next request when its last one ends."""
    requests: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    controls: Callable[[random.Random], Body]
    shared_tokens: int = 0

    def bodies(self, seed: str, models: Sequence[str]) -> list[Body]:
        rng, tokens = random.Random(seed), random.sample(TOKENS, len(TOKENS))
        shared = rng.choices(tokens, k=self.shared_tokens)
        bodies = []
        for _ in range(self.requests):
            prompt = shared + rng.choices(tokens, k=rng.randint(*self.prompt_tokens))
            body: Body = {"prompt": prompt, "max_tokens": rng.randint(*self.output_tokens)}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            bodies.append(body | self.controls(rng))
        # Shuffled, so that no model is tied to some of the streams.
        names = [models[index % len(models)] for index in range(self.requests)]
        rng.shuffle(names)
        return [body | {"model": name} for body, name in zip(bodies, names, strict=True)]


_GREEDY, _WARM = _fixed(temperature=0), _fixed(temperature=0.6)
PRESETS = {
    "solo": Workload(1, 4, (128, 128), (256, 256), _GREEDY),
    "chat": Workload(32, 128, (256, 1024), (128, 384), _fixed(temperature=0.7, top_p=0.9)),
    "flood": Workload(256, 512, (100, 1024), (100, 1024), _WARM),
    "knobs": Workload(128, 256, (100, 512), (128, 384), _own_controls),
    "json": Workload(128, 256, (100, 512), (128, 384), _endless_json),
    "prefix": Workload(64, 256, (32, 128), (64, 128), _WARM, shared_tokens=4096),
    "long": Workload(1, 3, (16000, 16000), (64, 64), _GREEDY),
    "cpu-solo": Workload(1, 3, (128, 128), (128, 128), _GREEDY),
    "cpu-batch": Workload(16, 16, (128, 128), (128, 128), _GREEDY),
}
