"""FP8 checkpoints in their published formats, and an oracle that quantizes as the FP8 flags do."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AttentionMaskInterface

from headrace.kernels.state import FP8
from tests.support.checkpoints import copy_model
from tests.support.oracle import load_oracle

FP8_MAX = torch.finfo(FP8).max


def in_fp8(source, folder, block):
    """Saves an FP8 copy of `source`, and a float32 copy of the same numbers. Returns both folders.

    `block` is the shape of the tile that shares a scale, or None for a scale per output channel.
    """
    quantized, dequantized = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        quantized[name] = dequantized[name] = tensor
        if name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight", "_mqa.weight")):
            block_rows, block_columns = block or (1, tensor.shape[1])
            largest = torch.max_pool2d(
                tensor.abs()[None], (block_rows, block_columns), ceil_mode=True
            )[0]
            scales = largest / FP8_MAX * (1 + torch.rand_like(largest))
            spread = torch.kron(scales, torch.ones(block_rows, block_columns))[
                : len(tensor), : tensor.shape[1]
            ]
            quantized[name] = (tensor / spread).to(FP8)
            quantized[name + ("_scale_inv" if block else "_scale")] = scales
            dequantized[name] = quantized[name].float() * spread
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings["config_groups"] = {"0": {"weights": weights, "input_activations": {"dynamic": True}}}
    if block:
        settings = {"quant_method": "fp8", "weight_block_size": block}
    for name, tensors, config in (
        ("fp8", quantized, {"quantization_config": settings}),
        ("float32", dequantized, {}),
    ):
        (copy_model(source, folder / name, config=config) / "model.safetensors").unlink()
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    return folder / "fp8", folder / "float32"


def _attend_over_an_fp8_cache(module, query, *others, **options):
    keys, values = (each.to(FP8).to(each.dtype) for each in others[:2])
    return AttentionInterface()["sdpa"](module, query, keys, values, *others[2:], **options)


def rounded_oracle(folder, weights_too):
    """Returns a bfloat16 oracle whose keys and values, and optionally weights, pass through FP8."""
    AttentionInterface.register("rounded", _attend_over_an_fp8_cache)
    AttentionMaskInterface.register("rounded", AttentionMaskInterface()["sdpa"])
    oracle = load_oracle(folder, torch.bfloat16)
    oracle.set_attn_implementation("rounded")
    for name, weight in oracle.named_parameters():
        if weights_too and name.removesuffix(".weight").endswith(("_proj", "_qkv", "_z")):
            scales = weight.data.float().abs().amax(-1, keepdim=True) / FP8_MAX
            weight.data.copy_((weight.data / scales).to(FP8).float() * scales)
    return oracle
