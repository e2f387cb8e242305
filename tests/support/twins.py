"""Helps compare each backend's ops with the reference backend's, which are in plain torch.

The CUDA backend runs on the GPU if there is one, and otherwise in Triton's interpreter.
"""

import pytest
import torch

from headrace.ipc.worker_messages import Admission
from headrace.worker.state.admission import admit
from headrace.worker.state.arena import Arena
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.layout import Layout
from headrace.worker.state.staging import Staging

pytest.importorskip("triton", reason="Triton is only built for Linux")

from headrace.kernels import cpu, cuda, reference
from tests.support.interpreter import skip_idle_work

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    skip_idle_work()

DEVICE = torch.device("cuda" if ON_GPU else "cpu")
BACK_ENDS = (cuda, reference) if ON_GPU else (cuda, cpu, reference)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
# The interpreter computes bfloat16 wrongly.
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16 if ON_GPU else torch.float16], ids=str
)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(got, expected, slack=1):
    """Checks each row's relative error, so that one wrong row cannot hide. NaN never passes."""
    assert got.shape == expected.shape
    error = (got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert error.max() < slack * TOLERANCES[got.dtype]


def make_arena(vocab=64, max_model_len=128, slots=12):
    return Arena(Capacity("float32", max_model_len, slots, 64), vocab, 1, DEVICE)


def admitted(requests, vocab):
    """Admits each (prompt, output, sampling) into rows 1 and up, ready for its next token.

    Returns the rows' state, and the indices of the rows to sample.
    """
    longest = max(len(prompt + output) for prompt, output, _ in requests)
    arena = make_arena(vocab, longest + 128, slots=len(requests))
    staging = Staging(arena)
    staging.write_step(Layout(sample_rows=range(1, len(requests) + 1)))
    for row, (prompt, output, sampling) in enumerate(requests, 1):
        tokens = prompt + output
        admit(Admission(row, tokens, len(prompt), len(tokens), sampling), arena.rows, staging)
    reference.apply_writes(arena.words, staging.finish())
    return arena.rows, arena.samples.rows
