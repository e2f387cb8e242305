"""Reads GPTQ's matrices, which AutoGPTQ, GPTQModel and AutoRound write.

qweight  int32 [K / P, N], packed along K
qzeros   int32 [G, N / P], packed along N
scales   [G, N]
g_idx    [K], which may be absent
"""

from headrace.errors import StartupError
from headrace.kernels.state import GroupedWeights, GroupFormat
from headrace.worker.loading.checkpoint import FLOATS, ReadFn
from headrace.worker.loading.formats.stored import (
    FetchFn,
    GroupedMatrix,
    StoredModule,
    is_plain_order,
    unpack_words,
    word_count,
    words_of,
)

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


def read_gptq(module: StoredModule) -> GroupedMatrix | None:
    if not module.dtype(".qweight"):
        return None
    (channels, in_features), config = module.shape, module.config
    bits = 8 if module.shape_of(".qweight")[:1] == (word_count(in_features, 8),) else 4
    groups = (*module.shape_of(".scales"), 1)[0]
    weight = module.expect(".qweight", ("I32",), (word_count(in_features, bits), channels))
    zero_points = module.expect(".qzeros", ("I32",), (groups, word_count(channels, bits)))
    scales = module.expect(".scales", FLOATS, (groups, channels))
    storage = GroupFormat(
        "int4" if bits == 4 else "int8",
        module.group_size(groups),
        module.scale_dtype(".scales"),
        zero_points=not config.symmetric,
    )
    group_index = None
    if config.activation_order:
        group_index = module.group_index(".g_idx", storage)
    elif module.dtype(".g_idx"):
        _require_plain_order(module, storage.group_size)

    def read(fetch: FetchFn, rows: slice) -> GroupedWeights:
        zeros = None
        if storage.zero_points:
            words = fetch(zero_points, (..., words_of(rows, bits)))
            if config.zeros_minus_one:  # The writer subtracted from whole words, with borrows.
                words = words + _ONE_IN_EACH_CODE[bits]
            zeros = unpack_words(words, bits).T
        codes = unpack_words(fetch(weight, (..., rows)).T, bits)
        return GroupedWeights(storage, codes, fetch(scales, (..., rows)).T, zeros)

    return GroupedMatrix(storage, read, group_index)


def _require_plain_order(module: StoredModule, group_size: int) -> None:
    """Checks `g_idx` during loading, as reading every expert's now would slow down start-up."""
    name = module.expect(".g_idx", ("I32", "I64"), module.shape[1:])

    def check(read: ReadFn) -> None:
        if not is_plain_order(read(name), group_size):
            raise StartupError(f"tensor {name} is out of order, but desc_act is false")

    module.checkpoint.schedule(check, 0)
