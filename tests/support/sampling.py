"""Random mixes of sampling parameters, for tests that put many kinds of request in one batch."""

from msgspec.structs import replace

from headrace import SamplingParams, StructuredOutputs
from tests.support.oracle import PASSAGE


def random_params(rng):
    """Returns seeded parameters for up to 20 tokens, with each option set 60% of the time."""
    grammars = [{"regex": "[a-z ]{30,90}"}, {"json_object": True}, {"choice": [PASSAGE, "No."]}]
    filters = [
        {"allowed_token_ids": rng.sample(range(200, 3000), 300)},
        {"bad_words": ["the", "of the", "a"]},
        {"structured_outputs": StructuredOutputs(**rng.choice(grammars))},
    ]
    options = {
        "top_k": rng.choice([3, 40]),
        "top_p": rng.uniform(0.5, 1),
        "min_p": rng.uniform(0, 0.1),
        "frequency_penalty": rng.uniform(-1, 2),
        "presence_penalty": rng.uniform(-1, 2),
        "repetition_penalty": rng.uniform(0.8, 1.5),
        "logit_bias": {2: 6.0, rng.randrange(250, 300): 4.0},
        "min_tokens": rng.randint(1, 14),
        "logprobs": rng.randint(0, 5),
        "prompt_logprobs": rng.randint(0, 3),
        "priority": rng.randint(-1, 1),
        "cache_salt": rng.choice("ab"),
    } | rng.choice(filters)
    chosen = {name: value for name, value in options.items() if rng.random() < 0.6}
    temperature = rng.choice([0, 0.7, 1.2])
    return SamplingParams(
        max_tokens=20, temperature=temperature, seed=rng.getrandbits(63), **chosen
    )


def prolonged(params):
    """Returns a copy whose request is served first, and cannot end before it holds six blocks."""
    endless = params.structured_outputs and StructuredOutputs(regex="[a-z ]+")
    return replace(params, min_tokens=80, max_tokens=80, priority=-2, structured_outputs=endless)


def in_waves(engine, prompts, params):
    """Runs the first eight together, which forces preemption, then batches with room for drafts."""
    completions = engine.generate(prompts[:8], params[:8])
    for start in range(8, len(prompts), 4):
        completions += engine.generate(prompts[start : start + 4], params[start : start + 4])
    return completions
