"""Reads the integer matrices of compressed-tensors, which llm-compressor writes.

    weight_packed      int32 [N, K / P]; or `weight`, int8 [N, K]
    weight_scale       [N, G], or a single one
    weight_zero_point  if asymmetric: int32 [N / P, G], packed along N; or int8 [N, G]
    weight_g_idx       with activation order: [K]

Packed numbers are unsigned, and int8 ones are signed.
"""

import torch
from torch import Tensor

from headrace.kernels.state import GroupedWeights, GroupFormat
from headrace.worker.loading.checkpoint import FLOATS
from headrace.worker.loading.formats.stored import (
    FetchFn,
    GroupedMatrix,
    StoredModule,
    unpack_words,
    word_count,
    words_of,
)


def read_compressed_tensors(module: StoredModule) -> GroupedMatrix | None:
    channels, in_features = module.shape
    packed = module.dtype(".weight_packed") == "I32"
    if packed:
        bits = 8 if module.shape_of(".weight_packed")[1:] == (word_count(in_features, 8),) else 4
        weight = module.expect(
            ".weight_packed", ("I32",), (channels, word_count(in_features, bits))
        )
    elif module.dtype(".weight") == "I8":
        bits, weight = 8, module.expect(".weight", ("I8",), module.shape)
    else:
        return None
    groups = (*module.shape_of(".weight_scale")[1:], 1)[0]
    shapes = [(channels, groups), (channels,), (1, 1), (1,), ()]
    scales = module.expect(".weight_scale", FLOATS, *shapes)
    zero_points, zeros_dtype = None, module.dtype(".weight_zero_point")
    if zeros_dtype == "I32":
        shape = word_count(channels, bits), groups
        zero_points = module.expect(".weight_zero_point", ("I32",), shape)
    elif zeros_dtype:
        zero_points = module.expect(".weight_zero_point", ("I8",), *shapes)
    storage = GroupFormat(
        "int4" if bits == 4 else "int8",
        module.group_size(groups),
        module.scale_dtype(".weight_scale"),
        zero_points is not None,
    )

    def unsigned(numbers: Tensor) -> Tensor:
        return numbers.view(torch.uint8) + (1 << bits - 1)  # Negative numbers wrap around.

    def read(fetch: FetchFn, rows: slice) -> GroupedWeights:
        def by_group(name: str) -> Tensor:
            if module.checkpoint.header(name).shape[:1] == (channels,):
                return fetch(name, rows).reshape(-1, groups)
            return fetch(name, ()).reshape(1, 1).expand(rows.stop - rows.start, 1)

        zeros = None
        if zero_points and zeros_dtype == "I32":
            zeros = unpack_words(fetch(zero_points, words_of(rows, bits)).T, bits).T
        elif zero_points:
            zeros = unsigned(by_group(zero_points))
        codes = unpack_words(fetch(weight, rows), bits) if packed else unsigned(fetch(weight, rows))
        return GroupedWeights(storage, codes, by_group(scales), zeros)

    return GroupedMatrix(storage, read, module.group_index(".weight_g_idx", storage))
