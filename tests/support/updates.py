"""Makes new weights for a checkpoint as a trainer would, and updates an in-process engine."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from headrace.ipc.payloads import Sampling
from headrace.ipc.weight_messages import TensorInfo
from headrace.updates.folders import stamp_weights
from tests.support.quantized import save_copy


def nudged(tensors, seed=1):
    """Returns the tensors with noise on every floating-point number."""
    noise = torch.Generator().manual_seed(seed)
    return {
        name: each + 0.05 * torch.randn(each.shape, generator=noise).to(each.dtype)
        if each.is_floating_point()
        else each
        for name, each in tensors.items()
    }


def nudged_copy(source, folder, seed=1):
    """Saves a checkpoint that is like `source`, but in which every weight differs."""
    return save_copy(source, folder, nudged(load_file(source / "model.safetensors"), seed))


def trained_model(source, seed=1, auto_class=AutoModelForCausalLM):
    """Returns the transformers model in `source`, after a change to every parameter."""
    model = auto_class.from_pretrained(source, dtype=torch.float32)
    parameters = dict(model.named_parameters())
    for name, tensor in nudged(
        {name: each.data for name, each in parameters.items()}, seed
    ).items():
        parameters[name].data = tensor
    return model


def announce(tensors):
    return [
        TensorInfo(name, str(each.dtype).removeprefix("torch."), tuple(each.shape))
        for name, each in tensors.items()
    ]


def load_folder(engine, folder, needs=()):
    engine.runner.weights.load_folder(str(folder), stamp_weights(str(folder)), frozenset(needs))


def load_tensors(engine, tensors, needs=()):
    """Gives a rank the tensors one by one, as a broadcast does. Returns the update's state."""
    weights, device = engine.runner.weights, engine.runner.model.device
    update = weights.begin()
    weights.check_tensors(announce(tensors), whole=True, needs=frozenset(needs))
    for name, tensor in tensors.items():
        weights.load_tensor(update, name, tensor.detach().to(device))
    weights.check_whole(update, frozenset(needs))
    weights.synchronize()
    return update


def bits(engine):
    """Returns what an engine samples for two prompts, with logprobs. It uses no cached prefix."""
    sampling = Sampling(max_tokens=6, temperature=2.0, seed=3, logprobs=3, prompt_logprobs=1)
    outputs = engine.run([list(range(3, 40)), [7, 8, 9]], sampling)
    return [[(each.prompt_logprobs, each.logprobs) for each in own] for own in outputs]
