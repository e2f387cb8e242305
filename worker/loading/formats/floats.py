"""Reads unquantized matrices, and FP8 ones from any library.

weight                            [N, K], which in a stack has no suffix
weight_scale or weight_scale_inv  for FP8: one multiplier, or one for each channel or block
"""

from torch import Tensor

from headrace.worker.loading.checkpoint import FLOATS, ReadFn
from headrace.worker.loading.formats.stored import FloatMatrix, StoredModule


def read_floats(module: StoredModule) -> FloatMatrix:
    suffix = "" if module.in_stack else ".weight"
    # Indexing by an empty tuple gives the whole tensor.
    index, stack = (module.in_stack[:1], module.in_stack[1:]) if module.in_stack else ((), ())
    fp8 = module.checkpoint.quantization is not None and module.dtype(suffix) == "F8_E4M3"
    if not fp8:
        sides = module.shape[::-1] if module.transposed else module.shape
        name = module.expect(suffix, FLOATS, (*stack, *sides))
        if module.transposed:
            return FloatMatrix(lambda read: (read(name)[index].T, None))
        return FloatMatrix(lambda read: (read(name)[index], None))

    name = module.expect(suffix, ("F8_E4M3",), (*stack, *module.shape))
    suffix += "_scale_inv" if module.dtype(f"{suffix}_scale_inv") else "_scale"
    channels, block = module.shape[0], module.config.fp8_block
    shapes: list[tuple[int, ...]] = [(channels, 1), (channels,), (1, 1), (1,), ()]
    if block:
        blocks = tuple(-(-side // unit) for side, unit in zip(module.shape, block, strict=True))
        shapes.insert(0, blocks)
        if module.shape_of(suffix) != (*stack, *blocks):
            block = None  # Other layers of the checkpoint have the blocks.
    scales_name = module.expect(suffix, FLOATS, *((*stack, *shape) for shape in shapes))

    def read_fp8(read: ReadFn) -> tuple[Tensor, Tensor]:
        scales = read(scales_name)[index].float()
        if block:
            return read(name)[index], scales.repeat_interleave(block[0], 0)[:channels]
        return read(name)[index], scales.reshape(-1, 1).expand(channels, 1)

    return FloatMatrix(read_fp8, True, block)
