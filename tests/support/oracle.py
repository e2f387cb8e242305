"""What transformers says, in float32 unless told otherwise."""

import torch
from transformers import AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

PASSAGE = (
    "A headrace is the channel that carries water from a river or a pond to a mill wheel. The "
    "miller opens a gate, the water runs along the channel, and its weight turns the wheel, which "
    "turns the stones that grind the grain. Afterwards the water goes back to the river. "
)
OPENINGS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "Q: What is 12 times 12?\nA:",
    "To make bread, first",
    "Der schnelle braune Fuchs",
    "The three laws of motion are",
    "Dear Sir or Madam,\n\nI am writing to",
]


def real_prompts(count):
    """Distinct prompts from a few tokens to a few hundred, many of which share a prefix."""
    return [
        PASSAGE[: 37 * (i // 8) * (i % 3)] * (1 + i % 2) + "\n" * (i // 8) + OPENINGS[i % 8]
        for i in range(count)
    ]


def load_oracle(folder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )
    return model.to(DEVICE).eval()


@torch.inference_mode()
def logprobs_of(oracle, tokens, last=0):
    """[tokens, vocab]: line i is the distribution of token i + 1. `last` keeps that many lines."""
    logits = oracle(torch.tensor([tokens], device=DEVICE), logits_to_keep=last).logits
    return logits[0].float().log_softmax(-1).cpu()


def shortfalls(oracle, prompt, output):
    """How far each output token's logprob is below the best one's: all zero if it is greedy."""
    values = logprobs_of(oracle, prompt + output[:-1], last=len(output))
    return values.max(-1).values - values[range(len(output)), output]


def assert_logprobs_agree(reported, expected, tolerance=1e-3):
    for entry, values in zip(reported, expected, strict=True):
        assert abs(entry.logprob - values[entry.token_id]) < tolerance
        best = values.topk(len(entry.top_token_ids)).values.tolist()
        for token, logprob, rival in zip(
            entry.top_token_ids, entry.top_logprobs, best, strict=True
        ):
            assert abs(logprob - values[token]) < tolerance and abs(logprob - rival) < tolerance
        surely, maybe = (int((values > entry.logprob + d).sum()) for d in (tolerance, -tolerance))
        assert surely < entry.rank <= maybe
