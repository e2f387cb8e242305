"""Teaches a small chat model to answer sums correctly and briefly, by policy gradient.

Headrace samples the replies, PyTorch takes a step towards the better ones, and the new weights go
back to the running server. Each step prints the share of its replies that were right and ended
within 12 tokens, and one of them. It takes about a minute on two CPU cores.

python examples/policy_gradient.py [STEPS] [MODEL]
"""

import random
import re
import sys

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, DynamicCache

from headrace import LLM, CompletionOutput, SamplingParams

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 8
name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = 3  # In each step.
params = SamplingParams(n=8, max_tokens=12)


def ask(a: int, b: int) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"What is {a} + {b}?"},
    ]


def reward(reply: CompletionOutput, answer: int) -> float:
    """Returns 1 if the reply was not cut off and its last number is the answer, and otherwise 0."""
    numbers = re.findall(r"\d+", reply.text)
    return float(reply.finish_reason == "stop" and numbers[-1:] == [str(answer)])


def logprob(prompt: list[int], replies: list[list[int]]) -> torch.Tensor:
    """Returns each reply's logprob under the policy, with gradients."""
    longest = max(map(len, replies))
    targets = torch.tensor([reply + [-100] * (longest - len(reply)) for reply in replies])
    cache = DynamicCache()  # It goes by position, since transformers has renamed its keyword.
    policy.model(torch.tensor([prompt[:-1]]), None, None, cache)
    cache.batch_repeat_interleave(len(replies))  # The replies share one pass over the prompt.
    tokens = torch.cat([torch.full((len(replies), 1), prompt[-1]), targets[:, :-1]], dim=1)
    logits = policy(tokens.clamp(min=0), None, None, cache).logits
    losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return -losses.view_as(targets).sum(dim=1)  # The padding, -100, has no loss.


llm = LLM(name, dtype="float32", max_model_len=64, kv_cache_tokens=4096)
policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
optimizer = torch.optim.Adam(policy.parameters(), lr=2e-5, fused=True)
random.seed(0)

for step in range(1, steps + 1):
    sums = [(random.randint(1, 4), random.randint(1, 5)) for _ in range(QUESTIONS)]
    results = llm.chat([ask(a, b) for a, b in sums], params, use_tqdm=False)
    total = 0.0
    for (a, b), result in zip(sums, results, strict=True):
        rewards = torch.tensor([reward(reply, a + b) for reply in result.outputs])
        # As in GRPO, a reply is compared with the others to the same question.
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        replies = [reply.token_ids for reply in result.outputs]
        (-advantages * logprob(result.prompt_token_ids, replies)).mean().backward()
        total += rewards.mean().item()
    optimizer.step()
    optimizer.zero_grad()
    llm.client.update_weights(policy.named_parameters())
    print(f"step {step:2}  reward {total / QUESTIONS:.2f}  {a} + {b}: {result.outputs[0].text!r}")
