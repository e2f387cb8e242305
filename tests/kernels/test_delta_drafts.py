"""A recurrent layer's outputs depend neither on rejected drafts nor on how a sequence is cut."""

import random
from types import SimpleNamespace

import pytest
import torch

from headrace.checkpoint.model_config import DeltaNetConfig
from headrace.kernels.cuda import invariant
from headrace.kernels.state import REJECTED
from headrace.worker.state.arena import Arena
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.kv_cache import StatePool
from headrace.worker.state.layout import Layout
from headrace.worker.state.staging import Staging
from tests.kernels.test_delta import new_weights, split_inputs
from tests.support.twins import DEVICE, ON_GPU, assert_close, cpu, cuda, integers, randn, reference

# Key heads, value heads, key_dim, value_dim and conv size.
SHAPES = [(1, 2, 12, 24, 4)] + [(2, 2, 16, 16, 3), (4, 12, 128, 128, 4), (1, 3, 80, 96, 4)] * ON_GPU
MAMBA_SHAPES = [(1, 2, 24, 12, 4)] + [(8, 64, 128, 64, 4), (1, 6, 128, 80, 4)] * ON_GPU
LAYERS = [("delta", shape) for shape in SHAPES] + [("mamba", shape) for shape in MAMBA_SHAPES]
ROWS, LENGTH, DRAFT_SLOTS = (36, 48, 128) if ON_GPU else (2, 24, 16)
HALF = torch.bfloat16 if ON_GPU else torch.float16


class Sequences:
    """Feeds fixed inputs for each row and position to the last of two layers, step by step."""

    def __init__(self, ops, dtype, kind, shape, inputs):
        self.ops, self.inputs = ops, inputs.to(dtype)
        torch.manual_seed(1)
        self.weights = new_weights(kind, *shape)
        fields = ("key_heads", "value_heads", "key_dim", "value_dim", "conv_size")
        delta = DeltaNetConfig(**dict(zip(fields, shape, strict=True)))
        model = SimpleNamespace(delta=delta, layers=[SimpleNamespace(recurrent=True)] * 2)
        self.states = StatePool(model, DEVICE, DRAFT_SLOTS)
        self.states.allocate(ROWS)
        for part in vars(self.states.stacked).values():
            part.fill_(torch.nan)
        self.arena = Arena(
            Capacity("float32", 2 * LENGTH, ROWS, 64, DRAFT_SLOTS + ROWS), 64, 1, DEVICE
        )
        self.outputs = torch.zeros(1 + ROWS, LENGTH, shape[1] * shape[3], dtype=dtype)

    def step(self, decodes, prefills, padding=1, first_depth=0):
        """`decodes` maps rows to their drafts and how many are right, and `prefills` to lengths."""
        slots = [(row, d) for row, (n, _) in decodes.items() for d in range(first_depth, 1 + n)]
        right = [depth <= decodes[row][1] for row, depth in slots]
        rows, depths = [row for row, _ in slots], [depth for _, depth in slots]
        query_lens = [1] * len(slots) + list(prefills.values())
        arena, staging = self.arena, Staging(self.arena)
        staging.write_step(
            Layout(rows + list(prefills), query_lens, len(slots), rows, (), (), depths, depths)
        )
        reference.apply_writes(arena.words, staging.finish())
        batch = reference.prepare_inputs(
            arena.rows, arena.order, sum(query_lens) + padding, bool(prefills)
        )
        kept = torch.tensor(right + [True] * sum(prefills.values()) + [False] * padding)
        x = self.inputs[batch.token_rows, batch.positions]
        x[~kept] = x[~kept].flip(1)
        delta_net = self.ops.plan_delta(batch, x.dtype)
        out = delta_net(*split_inputs(x, self.weights), self.weights, self.states.layers[1]).cpu()
        self.outputs[batch.token_rows.cpu()[kept], batch.positions.cpu()[kept]] = out[kept]
        if first_depth:
            return

        for row, (_, accepted) in decodes.items():
            arena.rows.kv_length[row] += accepted
        tokens = integers([5 if is_right else REJECTED for is_right in right] + [5])
        samples = arena.samples.first(min(len(tokens), len(arena.samples.rows)))
        self.ops.commit_drafts(
            tokens[: len(samples.rows)], arena.rows, samples.rows, samples.depths,
            self.states.stacked,
        )  # fmt: skip

    def in_one_prefill(self):
        self.step({}, dict.fromkeys(range(1, 1 + ROWS), LENGTH))
        return self.outputs[1:]

    def in_random_steps(self, rng):
        """Some steps are padded beyond the draft slots, where a backend may change its kernels."""
        prompts = {row: rng.randint(1, LENGTH // 4) for row in range(1, 1 + ROWS)}
        while min(lengths := self.arena.rows.kv_length[: 1 + ROWS].tolist()[1:]) < LENGTH:
            left = {row: LENGTH - length for row, length in enumerate(lengths, 1)}
            prefills = {
                row: rng.randint(0, prompts[row] - length)
                for row, length in enumerate(lengths, 1)
                if length < prompts[row]
            }
            decodes = {row: (0, 0) for row in left if left[row] and row not in prefills}
            spare = DRAFT_SLOTS - len(decodes) - 1
            if spare <= 0 or rng.random() < 0.3:
                self.step(decodes, prefills, padding=DRAFT_SLOTS + 1)
                continue
            for row in decodes:
                drafts = min(rng.choice([0, 1, 2, 3, 4, 7, 15]), spare)
                decodes[row] = drafts, min(rng.randint(0, drafts + 1), drafts, left[row] - 1)
                spare -= drafts
            self.step(decodes, prefills, rng.choice([1, 4 * DRAFT_SLOTS]) if prefills else 1)
        return self.outputs[1:]


def random_inputs(shape, dtype):
    key_heads, heads, key_dim, value_dim, _ = shape
    torch.manual_seed(0)
    width = 2 * key_heads * key_dim + 2 * heads * value_dim + 2 * heads
    return randn(1 + ROWS, 2 * LENGTH, width, dtype=dtype)


CASES = {
    "reference": (reference, torch.float32, False),
    "triton": (cuda, torch.float32, False),
    "invariant": (invariant, HALF, True),
}
if ON_GPU:
    CASES |= {"triton-16": (cuda, HALF, False), "invariant-32": (invariant, torch.float32, True)}
    del CASES["reference"]
else:
    CASES["cpu"] = cpu, torch.float32, True


@pytest.mark.parametrize(("kind", "shape"), LAYERS)
@pytest.mark.parametrize("case", CASES)
def test_random_drafts_and_cuts_give_the_outputs_of_one_prefill(case, kind, shape):
    ops, dtype, same_bits = CASES[case]
    inputs = random_inputs(shape, dtype)
    expected = Sequences(reference, torch.float32, kind, shape, inputs).in_one_prefill()
    whole = Sequences(ops, dtype, kind, shape, inputs).in_one_prefill() if same_bits else None
    for seed in range(1 if ops in (cuda, invariant) and not ON_GPU else 8):
        got = Sequences(ops, dtype, kind, shape, inputs).in_random_steps(random.Random(seed))
        assert_close(got, expected, slack=4)
        assert whole is None or torch.equal(got, whole)


@pytest.mark.parametrize("case", CASES)
def test_a_draft_model_computes_drafts_without_the_token_before_them(case):
    """Such a batch follows a prefill, and leaves the state ready for the next prefill."""
    ops, dtype, _ = CASES[case]
    inputs = random_inputs(SHAPES[0], dtype)
    expected = Sequences(reference, torch.float32, *LAYERS[0], inputs).in_one_prefill()[:1]
    sequences = Sequences(ops, dtype, *LAYERS[0], inputs)
    for length, end in ((1, 1), (3, 4), (2, 6)):
        sequences.step({}, {1: length})
        sequences.step({1: (4, 4)}, {}, first_depth=1)
        assert_close(sequences.outputs[1:2, : end + 4], expected[:, : end + 4], slack=4)
