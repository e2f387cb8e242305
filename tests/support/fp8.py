"""FP8 checkpoints as they are published, and an oracle that rounds as the FP8 flags do."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AttentionMaskInterface

from headrace.kernels.state import FP8
from tests.support.checkpoints import copy_model
from tests.support.oracle import load_oracle


def in_fp8(source, folder, block):
    """A quantized copy, and one that holds the same numbers in float32."""
    narrow, wide = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        narrow[name] = wide[name] = tensor
        if name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            lines, columns = block or (1, tensor.shape[1])
            largest = torch.max_pool2d(tensor.abs()[None], (lines, columns), ceil_mode=True)[0]
            scales = largest / 448 * (1 + torch.rand_like(largest))
            spread = torch.kron(scales, torch.ones(lines, columns))[
                : len(tensor), : tensor.shape[1]
            ]
            narrow[name] = (tensor / spread).to(FP8)
            narrow[name + ("_scale_inv" if block else "_scale")] = scales
            wide[name] = narrow[name].float() * spread
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings["config_groups"] = {"0": {"weights": weights, "input_activations": {"dynamic": True}}}
    if block:
        settings = {"quant_method": "fp8", "weight_block_size": block}
    for name, tensors, config in (
        ("fp8", narrow, {"quantization_config": settings}),
        ("wide", wide, {}),
    ):
        (copy_model(source, folder / name, config=config) / "model.safetensors").unlink()
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    return folder / "fp8", folder / "wide"


def _over_a_rounded_cache(module, query, *others, **options):
    keys, values = (each.to(FP8).to(each.dtype) for each in others[:2])
    return AttentionInterface()["sdpa"](module, query, keys, values, *others[2:], **options)


def rounded_oracle(folder, weights_too):
    AttentionInterface.register("rounded", _over_a_rounded_cache)
    AttentionMaskInterface.register("rounded", AttentionMaskInterface()["sdpa"])
    oracle = load_oracle(folder, torch.bfloat16)
    oracle.set_attn_implementation("rounded")
    for name, weight in oracle.named_parameters():
        if weights_too and name.removesuffix(".weight").endswith(("_proj", "_qkv", "_z")):
            scales = weight.data.float().abs().amax(-1, keepdim=True) / 448
            weight.data.copy_((weight.data / scales).to(FP8).float() * scales)
    return oracle
