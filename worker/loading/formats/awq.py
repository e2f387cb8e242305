"""Reads AWQ's matrices, in the "gemm" layout that AutoAWQ and AutoRound write.

    qweight  int32 [K, N / 8]
    qzeros   int32 [G, N / 8]
    scales   [G, N]

A word holds the channels 0, 2, 4, 6, 1, 3, 5 and 7 of its eight, from its lowest bits up.
"""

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


def read_awq(module: StoredModule) -> GroupedMatrix | None:
    channels, in_features = module.shape
    # GPTQ has the same names, but fewer rows.
    if not module.dtype(".qweight") or module.shape_of(".qweight")[:1] != (in_features,):
        return None
    groups = (*module.shape_of(".scales"), 1)[0]
    weight = module.expect(".qweight", ("I32",), (in_features, word_count(channels, 4)))
    zero_points = module.expect(".qzeros", ("I32",), (groups, word_count(channels, 4)))
    scales = module.expect(".scales", FLOATS, (groups, channels))
    storage = GroupFormat("int4", module.group_size(groups), module.scale_dtype(".scales"), True)

    def read(fetch: FetchFn, rows: slice) -> GroupedWeights:
        def by_channel(name: str) -> Tensor:
            codes = unpack_words(fetch(name, (..., words_of(rows, 4))), 4)
            return codes.view(len(codes), -1, 2, 4).mT.flatten(1).T

        stored_scales = fetch(scales, (..., rows)).T
        return GroupedWeights(storage, by_channel(weight), stored_scales, by_channel(zero_points))

    return GroupedMatrix(storage, read)
