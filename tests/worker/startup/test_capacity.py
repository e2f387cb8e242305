"""The default size of a step and the default dtype follow the device, and flags override them."""

import pytest
import torch

from headrace.checkpoint.model_config import read_model_config
from headrace.config.server_config import ServerConfig
from headrace.worker.state.capacity import choose_capacity
from tests.support.checkpoints import copy_model, smol_folder
from tests.support.families import family_checkpoint
from tests.support.quantized import FORMATS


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


@pytest.mark.parametrize(
    ("family", "flag", "dtype"),
    [
        ("gemma2", "auto", "bfloat16"),
        ("gemma3", "auto", "bfloat16"),
        ("gemma3", "float16", "float16"),
        ("granite", "auto", "bfloat16"),
        ("mixtral", "auto", "float16"),
    ],
)
def test_a_quantizers_float16_is_not_the_default_where_it_overflows(family, flag, dtype, tmp_path):
    changes = {"dtype": "float16", "quantization_config": FORMATS["awq"][1]}
    source = family_checkpoint(tmp_path / "source", family)
    model = read_model_config(copy_model(source, tmp_path / "quantized", config=changes))
    assert choose_capacity(ServerConfig(dtype=flag), model, torch.device("cuda")).dtype == dtype
