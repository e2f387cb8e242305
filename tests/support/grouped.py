"""Makes random matrices in the grouped formats, and loads them into a backend."""

from dataclasses import replace

import torch

from headrace.kernels.state import FP8, GroupedWeights, GroupFormat

FORMATS = {
    "int4": GroupFormat("int4", 128, torch.bfloat16),
    "int4-zero-points": GroupFormat("int4", 32, torch.float16, zero_points=True),
    "int4-reordered": GroupFormat("int4", 64, torch.float16, reordered=True),
    "int8": GroupFormat("int8", 128, torch.float32),
    "int8-zero-points": GroupFormat("int8", 16, torch.float16, zero_points=True),
    "nvfp4": GroupFormat("nvfp4", 16, FP8),
    "mxfp4": GroupFormat("mxfp4", 32, torch.uint8),
}


def random_lines(storage, channels, in_features, device="cpu"):
    """Returns weights with every code in use, sized so that a product is about 1."""
    groups = channels, in_features // storage.group_size
    codes = torch.randint(2**storage.bits, (channels, in_features), device=device).byte()
    size = 4 / 2**storage.bits / in_features**0.5
    spread = 0.5 + torch.rand(groups, device=device)
    zero_points = factors = None
    if storage.codes == "nvfp4":
        scales, factors = spread * 200, (0.5 + torch.rand(channels, device=device)) * size / 200
    elif storage.codes == "mxfp4":
        scales = (spread * size).log2().round() + 127
    else:
        scales = spread * size * torch.randn_like(spread).sign()
    if storage.zero_points:
        zero_points = torch.randint(2**storage.bits, groups, device=device).byte()
    return GroupedWeights(storage, codes, scales.to(storage.scale_dtype), zero_points, factors)


def load_twins(backends, storage, shape, dtype, device, biased=False, gated=False):
    """Returns the same random matrix, or stack of them, as each of the backends holds it."""
    *stack, channels, in_features = shape
    linears = [ops.new_grouped(shape, dtype, device, biased, storage) for ops in backends]
    for index in range(stack[0]) if stack else [None]:
        # The first piece ends off every tile's edge, as a part of a fused matrix may.
        for first, end in (0, 3), (3, channels):
            lines = random_lines(storage, end - first, in_features, device)
            for ops, linear in zip(backends, linears, strict=True):
                ops.load_grouped(linear.member(index) if stack else linear, first, lines, gated)
    if biased:
        bias = torch.randn(shape[:-1], device=device).to(dtype)
        for linear in linears:
            linear.bias.copy_(bias)
    if storage.reordered:
        order = torch.rand(*stack, in_features, device=device).argsort().int()
        linears = [replace(linear, order=order) for linear in linears]
    return linears
