"""Runs transformers as the oracle for Headrace's results, in float32 unless told otherwise."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.image_utils import load_image

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # By default, convolutions round float32 to 10 bits.

PASSAGE = (
    "A headrace is the channel that carries water from a river or a pond to a mill wheel. The "
    "miller opens a gate, the water runs along the channel, and its weight turns the wheel, which "
    "turns the stones that grind the grain. Afterwards the water goes back to the river. "
)
COUNTING = " one two three four five six seven" * 12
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
    """Returns distinct prompts of a few tokens to a few hundred. Many of them share a prefix."""
    return [
        PASSAGE[: 37 * (i // 8) * (i % 3)] * (1 + i % 2) + "\n" * (i // 8) + OPENINGS[i % 8]
        for i in range(count)
    ]


def load_oracle(folder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default, SDPA, leaves the cap out.
    return model.to(DEVICE).eval()


@torch.inference_mode()
def logprobs_of(oracle, tokens, last=0):
    """Returns [tokens, vocab] logprobs, where entry i is the distribution of token i + 1.

    A `last` other than zero keeps only that many entries, from the end.
    """
    logits = oracle(torch.tensor([tokens], device=DEVICE), logits_to_keep=last).logits
    return logits[0].float().log_softmax(-1).cpu()


def shortfalls(oracle, prompt, output):
    """Returns how far each output token's logprob is below the best. Greedy output gives zeros."""
    values = logprobs_of(oracle, prompt + output[:-1], last=len(output))
    return values.max(-1).values - values[range(len(output)), output]


def assert_logprobs_agree(reported, expected, tolerance=1e-3):
    """Checks each reported token's logprob, top logprobs and rank against a whole distribution."""
    for entry, values in zip(reported, expected, strict=True):
        best = values.topk(len(entry.top_token_ids)).values.tolist()
        values = values.detach().float().cpu().numpy()  # numpy indexes and counts far more quickly.
        assert abs(entry.logprob - values[entry.token_id]) < tolerance, _error(entry, values)
        for token, logprob, nth_best in zip(
            entry.top_token_ids, entry.top_logprobs, best, strict=True
        ):
            assert abs(logprob - values[token]) < tolerance, _error(entry, values)
            assert abs(logprob - nth_best) < tolerance, _error(entry, values)
        surely_above = np.count_nonzero(values > entry.logprob + tolerance)
        maybe_above = np.count_nonzero(values > entry.logprob - tolerance)
        assert surely_above < entry.rank <= maybe_above


def _error(entry, values):
    reported = np.array([entry.logprob, *entry.top_logprobs])
    errors = reported - values[[entry.token_id, *entry.top_token_ids]]
    return f"the logprobs are off by {errors.tolist()}"


def assert_completion_agrees(done, oracle):
    """Checks a completion's logprobs, and its prompt's if it has them, against the oracle's."""
    expected = logprobs_of(oracle, done.prompt_token_ids + done.token_ids[:-1])
    assert_logprobs_agree(done.logprobs, expected[done.prompt_tokens - 1 :])
    if done.prompt_logprobs:
        assert_logprobs_agree(done.prompt_logprobs[1:], expected[: done.prompt_tokens - 1])


@torch.inference_mode()
def greedy_tokens(folder, prompts, count):
    """Returns the next `count` tokens of each text, from transformers' own generation loop."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    tokens = load_oracle(folder).generate(
        **inputs, do_sample=False, max_new_tokens=count, eos_token_id=None
    )
    return tokens[:, -count:].tolist()


@torch.inference_mode()
def greedy_chats(folder, chats, count, image_options):
    """Returns the prompt and the greedy reply of each chat, whose images are data URLs."""
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    results = []
    for chat in chats:
        parts = (part for message in chat for part in message["content"])
        images = [load_image(part["image"]) for part in parts if part["type"] == "image"]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(images or None, text, return_tensors="pt", **image_options).to(DEVICE)
        [tokens] = model.to(DEVICE).generate(**inputs, do_sample=False, max_new_tokens=count)
        [prompt] = inputs["input_ids"].tolist()
        results.append([prompt, tokens[len(prompt) :].tolist()])
    return results


def score_tokens(oracle, sequences):
    """Returns, as one list, the logprob of every token of each sequence but its first."""
    scores = []
    for tokens in sequences:
        scores += logprobs_of(oracle, tokens[:-1])[range(len(tokens) - 1), tokens[1:]].tolist()
    return scores


def score_tokens_in(folder, dtype, sequences):
    """Is `score_tokens` for a checkpoint and a dtype's name, in a form that `cached` can keep."""
    return score_tokens(load_oracle(folder, getattr(torch, dtype)), sequences)


def cached(cache, function, folder, *arguments):
    """Returns `function(folder, *arguments)`, and keeps the result in pytest's `cache` fixture.

    The function must be one of this module's. The key covers all that its result depends on: this
    file, the checkpoint's files, the arguments, the libraries and the hardware. An entry that
    another process is still writing is not valid JSON, which pytest treats as a miss.
    """
    assert function.__module__ == __name__
    hardware = torch.backends.cpu.get_cpu_capability()
    if DEVICE == "cuda":
        hardware = torch.cuda.get_device_name()
    inputs = [function.__name__, arguments, torch.__version__, transformers.__version__, hardware]
    for path in [Path(__file__), *sorted(filter(Path.is_file, folder.iterdir()))]:
        with path.open("rb") as file:
            inputs += [path.name, hashlib.file_digest(file, "sha256").hexdigest()]
    key = f"oracle/{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()}"
    result = cache.get(key, None)
    if result is None:
        result = function(folder, *arguments)
        cache.set(key, result)
    return result
