"""Stores weight matrices packed in the order that the matmul kernel reads them.

As in BLAS libraries, a matrix is cut into panels, here of PANEL (32) output channels. The packed
shape is [panels, words, PANEL, inputs per word], where a word is 32 bits of one channel's adjacent
weights: one float32, two bfloat16 or four 8-bit numbers. One vector of words thus serves 16 output
channels, and no sum crosses lanes. In a gated matrix, each panel has 16 gate channels and then the
16 channels that they gate. Padding is zero.

Every matrix has a float32 scale and bias for each output channel, even if they are 1 and 0. The
embedding lookup is here too, because it reads a packed table.
"""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import float_arg, launch
from headrace.kernels.cpu.runtime.vectors import LANES, at, load_scalar, store_scalar
from headrace.kernels.reference.matrices import quantize
from headrace.kernels.state import FP8, Linear, WeightFormat

PANEL = 2 * LANES
# `in_features` is padded to a multiple of this, which fills whole words in every weight type.
INPUT_MULTIPLE = 4
_SLAB_BYTES = 256 << 20
_CONVERTED_AT_ONCE = 1 << 22  # Weights. This bounds the temporary memory of loading.


class Slab:
    """Allocates matrices end to end in huge pages, without which reading them is much slower."""

    rest = torch.empty(0, dtype=torch.uint8)

    @classmethod
    def zeros(cls, size: int) -> Tensor:
        """Returns `size` zeroed bytes, which start on a cache line."""
        if size > len(cls.rest):
            pages = mmap.mmap(-1, max(size, _SLAB_BYTES), mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # Not every system has huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
            cls.rest = torch.frombuffer(pages, dtype=torch.uint8)
        taken, cls.rest = cls.rest[:size], cls.rest[size + -size % 64 :]
        return taken


def new_linear(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    biased: bool = False,
    storage: WeightFormat | None = None,
) -> Linear:
    dtype = {None: dtype, "int8": torch.int8, "fp8": FP8}[storage]
    *stack, out_features, in_features = shape
    words = math.ceil(in_features / INPUT_MULTIPLE) * INPUT_MULTIPLE * dtype.itemsize // 4
    packed_shape = *stack, math.ceil(out_features / PANEL), words, PANEL, 4 // dtype.itemsize
    weight = Slab.zeros(math.prod(packed_shape) * dtype.itemsize).view(dtype).view(packed_shape)
    bias, scales = torch.zeros(*stack, out_features), torch.ones(*stack, out_features)
    return Linear(weight, bias, scales, format=storage, shape=shape)


@jit
def _first_word(channel, out_features, words, gated):
    """Returns the index of an output channel's first word. Its other words follow PANEL apart."""
    if gated:
        half, channel = divmod(channel, out_features // 2)
        return channel // LANES * words * PANEL + half * LANES + channel % LANES
    return channel // PANEL * words * PANEL + channel % PANEL


def _pack(
    task,
    count,
    source,  # [count, words]
    packed,  # [panels, words, PANEL]
    first,  # the output channel that source[0] becomes
    out_features,
    words,
    gated,
):
    """One task copies PANEL output channels into the packed matrix."""
    for channel in range(task * PANEL, min((task + 1) * PANEL, count)):
        target = at(packed, _first_word(first + channel, out_features, words, gated))
        for word in range(words):
            target[word * PANEL] = source[channel * words + word]


def load_channels(
    linear: Linear, first: int, lines: Tensor, gated: bool = False, scales: Tensor | None = None
) -> None:
    assert linear.scales is not None
    weight, words = linear.weight, linear.weight.shape[1]
    if scales is not None:
        linear.scales[first : first + len(lines)] = scales[:, 0]
    for chunk in lines.split(max(_CONVERTED_AT_ONCE // lines.shape[1], 1)):
        if weight.itemsize == 1 and chunk.itemsize > 1:
            chunk, chunk_scales = quantize(chunk, weight.dtype)
            linear.scales[first : first + len(chunk)] = chunk_scales[:, 0]
        source = chunk.to(weight.dtype).contiguous().view(torch.uint8)
        if padding := 4 * words - source.shape[1]:
            source = functional.pad(source, (0, padding))
        source = source.view(torch.int32)
        launch(
            _pack, len(chunk), 1, PANEL, source, weight.view(torch.int32), first,
            len(linear.scales), words, gated,
        )  # fmt: skip
        first += len(chunk)


def _embed(
    token,
    tokens,
    token_ids,  # [tokens]
    table,  # packed, with an output channel for each token id
    scales,  # [vocab]
    scale,  # [1]
    out,  # [tokens, hidden_size]
    hidden_size,
    words,
    per_word,
    default_id,  # what an id of -1 stands for
):
    """One task unpacks one token's embedding, unless its id is -1."""
    token_id = token_ids[token] if token_ids[token] >= 0 else default_id
    if token_id >= 0:
        first = _first_word(token_id, 0, words, False)
        for column in range(hidden_size):
            word, offset = divmod(column, per_word)
            value = load_scalar(table, (first + word * PANEL) * per_word + offset)
            store_scalar(out, token * hidden_size + column, value * scales[token_id] * scale[0])


def embed(
    token_ids: Tensor, table: Linear, out: Tensor, scale: float = 1.0, default_id: int = -1
) -> None:
    tokens, hidden_size = out.shape
    _, words, _, per_word = table.weight.shape
    launch(
        _embed, tokens, 1, 1, token_ids, table.weight, table.scales, float_arg(scale), out,
        hidden_size, words, per_word, default_id,
    )  # fmt: skip
