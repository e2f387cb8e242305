"""Allocates, loads and quantizes weight matrices. The CUDA backend uses these functions too.

Weights keep the layout of checkpoints, [out_features, in_features]. Quantized ones have float32
scales [out_features, blocks], where `blocks` is 1 unless the format has blocks. In "fp8_tiles",
each row of scales serves SCALE_COLUMNS channels.
"""

import torch
from torch import Tensor

from headrace.kernels.reference.grouped import dequantize_groups, unpack
from headrace.kernels.state import FP8, FP8_MAX, SCALE_COLUMNS, Linear, WeightFormat

# FP8 quantization tries these multiples of a channel's smallest scale. Doubling a scale would only
# change the exponents, so they span one octave.
_SCALE_FACTORS = [2 ** (step / 4) for step in range(4)]
# How many weights are quantized at once. The search for scales takes 13 bytes for each.
_QUANTIZED_AT_ONCE = 1 << 24
_PINNED_BYTES = 16 << 20  # For each thread that loads.


def new_linear(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    biased: bool = False,
    storage: WeightFormat | None = None,
) -> Linear:
    assert storage != "int8"
    return Linear(
        torch.empty(shape, dtype=FP8 if storage else dtype, device=device),
        torch.empty(shape[:-1], dtype=dtype, device=device) if biased else None,
        _new_scales(shape, device, storage) if storage else None,
        format=storage,
        shape=shape,
    )


def _new_scales(shape: tuple[int, ...], device: torch.device, storage: WeightFormat) -> Tensor:
    """Allocates the scales of a weight of this shape, in the memory order that cuBLAS needs."""
    *stack, channels, in_features = shape
    blocks = 1 if storage == "fp8" else -(-in_features // SCALE_COLUMNS)
    if storage == "fp8_tiles":
        return torch.empty(*stack, channels // SCALE_COLUMNS, blocks, device=device)
    if storage == "fp8_blocks" and not stack:
        return torch.empty(blocks, channels, device=device).T
    return torch.empty(*stack, channels, blocks, device=device)


def load_channels(
    linear: Linear, first: int, lines: Tensor, gated: bool = False, scales: Tensor | None = None
) -> None:
    if linear.scales is None:
        _copy(lines, linear.weight[first : first + len(lines)])
    elif scales is not None:
        _copy(lines, linear.weight[first : first + len(lines)])
        step = len(linear.weight) // len(linear.scales)  # The channels of a tile have equal scales.
        linear.scales[first // step : (first + len(lines)) // step].copy_(scales[::step])
    else:
        for chunk in lines.split(max(_QUANTIZED_AT_ONCE // lines.shape[1], 1)):
            quantized, chunk_scales = quantize(chunk.to(linear.weight.device), FP8)
            linear.weight[first : first + len(chunk)].copy_(quantized)
            linear.scales[first : first + len(chunk)].copy_(chunk_scales)
            first += len(chunk)


def _copy(lines: Tensor, into: Tensor) -> None:
    """Copies from the host to a GPU through pinned memory, which threads can fill side by side.

    CUDA would otherwise read the file's pages itself, while other copies in the stream wait.
    """
    if not (lines.is_cpu and into.is_cuda and lines.numel()):
        into.copy_(lines)
        return
    count = max(_PINNED_BYTES // lines[0].nbytes, 1)
    pinned = torch.empty(lines[:count].shape, dtype=lines.dtype, pin_memory=True)
    for source, target in zip(lines.split(count), into.split(count), strict=True):
        target.copy_(pinned[: len(source)].copy_(source))


def quantize(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns `weight` [channels, in_features] in FP8 or int8, and its scales [channels, 1]."""
    scaled = weight.to(torch.float32, copy=True)
    scales = scaled.abs().amax(1, keepdim=True).div_(FP8_MAX if dtype == FP8 else 127)
    scaled.div_(scales.clamp_(min=1e-30))
    if dtype != FP8:
        return scaled.round_().to(dtype), scales
    # A slightly larger scale costs a floating-point format no precision, but shifts the values that
    # weights round to. Each channel takes the scale with the least error.
    errors = [_fp8_error(scaled / factor) * factor for factor in _SCALE_FACTORS]
    best = scaled.new_tensor(_SCALE_FACTORS)[torch.stack(errors, 1).argmin(1, keepdim=True)]
    return scaled.div_(best).to(dtype), scales * best


def _fp8_error(scaled: Tensor) -> Tensor:
    """Returns the L2 norm of each channel's error when `scaled` is rounded to FP8."""
    return scaled.to(FP8).float().sub_(scaled).square_().sum(1).sqrt_()


def dequantize(weight: Tensor, scales: Tensor, columns: int = SCALE_COLUMNS) -> Tensor:
    """Returns `weight` [channels, in_features] times `scales` [channels, blocks], in float32.

    If a channel has more than one scale, each covers `columns` input features.
    """
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(columns, 1)[:, : weight.shape[1]]
    return weight.float() * scales


def dense(linear: Linear, dtype: torch.dtype) -> Tensor:
    """Returns the matrix's weights, dequantized to `dtype` if they are quantized."""
    if linear.grouped:
        return dequantize_groups(unpack(linear)).to(dtype)
    if linear.scales is None:
        return linear.weight
    scales = linear.scales.repeat_interleave(len(linear.weight) // len(linear.scales), 0)
    return dequantize(linear.weight, scales).to(dtype)
