"""Compares a model's error in bfloat16 with that of transformers in bfloat16."""

import torch

from tests.support.engine import Engine
from tests.support.families import CRAMPED, mean_error, trial
from tests.support.oracle import load_oracle


def assert_as_close_as_transformers(folder):
    results, oracle = trial(Engine(folder, dtype="bfloat16", **CRAMPED)), load_oracle(folder)
    error = mean_error(results, oracle)
    baseline = mean_error(results, oracle, load_oracle(folder, torch.bfloat16))
    print(f"mean logprob error {error:.4f}, and {baseline:.4f} in transformers")
    assert error <= 1.5 * baseline
