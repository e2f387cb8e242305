"""Reads NVFP4 and MXFP4 matrices. All hold two codes in a byte, the earlier in its low half.

Format  Writer              Codes          Scales               One global scale
NVFP4   ModelOpt            weight         weight_scale, FP8    weight_scale_2, to multiply by
NVFP4   compressed-tensors  weight_packed  weight_scale, FP8    weight_global_scale, to divide by
MXFP4   compressed-tensors  weight_packed  weight_scale, uint8
MXFP4   gpt-oss's experts   NAME_blocks    NAME_scales, uint8
"""

import torch

from headrace.kernels.reference.grouped import split_nibbles
from headrace.kernels.state import FP8, GroupedWeights, GroupFormat
from headrace.worker.loading.checkpoint import FLOATS
from headrace.worker.loading.formats.stored import FetchFn, GroupedMatrix, StoredModule

_NVFP4 = GroupFormat("nvfp4", 16, FP8)
_MXFP4 = GroupFormat("mxfp4", 32, torch.uint8)


def read_fp4(module: StoredModule) -> GroupedMatrix | None:
    channels, in_features = module.shape
    modelopt = module.dtype(".weight") == "U8"
    if not modelopt and module.dtype(".weight_packed") != "U8":
        return None
    suffix = ".weight" if modelopt else ".weight_packed"
    weight = module.expect(suffix, ("U8",), (channels, -(-in_features // 2)))
    storage = _MXFP4 if module.dtype(".weight_scale") == "U8" else _NVFP4
    groups = -(-in_features // storage.group_size)
    scales = module.expect(".weight_scale", ("U8", "F8_E4M3"), (channels, groups))
    global_scale = None
    if storage is _NVFP4:
        suffix = ".weight_scale_2" if modelopt else ".weight_global_scale"
        global_scale = module.expect(suffix, FLOATS, (1,), ())

    def read(fetch: FetchFn, rows: slice) -> GroupedWeights:
        codes, factors = split_nibbles(fetch(weight, rows)), None
        if global_scale:
            factor = fetch(global_scale, ()).float().reshape(1)
            factors = (factor if modelopt else 1 / factor).expand(len(codes))
        return GroupedWeights(storage, codes, fetch(scales, rows), factors=factors)

    return GroupedMatrix(storage, read)


def read_mxfp4_stack(module: StoredModule) -> GroupedMatrix | None:
    if not (module.in_stack and module.dtype("_blocks")):
        return None
    (index, count), (channels, in_features) = module.in_stack, module.shape
    shape = count, channels, in_features // _MXFP4.group_size
    blocks = module.expect("_blocks", ("U8",), (*shape, _MXFP4.group_size // 2))
    scales = module.expect("_scales", ("U8",), shape)

    def read(fetch: FetchFn, rows: slice) -> GroupedWeights:
        codes = split_nibbles(fetch(blocks, (index, rows)).flatten(1))
        return GroupedWeights(_MXFP4, codes, fetch(scales, (index, rows)))

    return GroupedMatrix(_MXFP4, read)
