"""The default size of a step follows the device, and a flag overrides it."""

import pytest
import torch

from headrace.checkpoint.model_config import read_model_config
from headrace.config.server_config import ServerConfig
from headrace.worker.state.capacity import choose_capacity
from tests.support.checkpoints import smol_folder


@pytest.mark.parametrize(
    ("device", "threads", "flag", "tokens", "slots"),
    [
        ("cpu", 1, None, 64, 64),
        ("cpu", 6, None, 192, 192),
        ("cpu", 64, None, 512, 256),
        ("cpu", 1, 1000, 1000, 256),
        ("cuda", 1, None, 8192, 256),
    ],
)
def test_a_cpu_with_few_threads_takes_smaller_steps(device, threads, flag, tokens, slots):
    config, model = ServerConfig(max_num_batched_tokens=flag), read_model_config(smol_folder())
    capacity = choose_capacity(config, model, torch.device(device), threads)
    assert (capacity.step_tokens, capacity.slots) == (tokens, slots)
