"""Lists the readers, and finds the one for a stored matrix."""

from headrace.worker.loading.formats.awq import read_awq
from headrace.worker.loading.formats.compressed_tensors import read_compressed_tensors
from headrace.worker.loading.formats.floats import read_floats
from headrace.worker.loading.formats.fp4 import read_fp4, read_mxfp4_stack
from headrace.worker.loading.formats.gptq import read_gptq
from headrace.worker.loading.formats.stored import StoredMatrix, StoredModule

# Each returns None for a module that is not in its format.
_READERS = (read_compressed_tensors, read_awq, read_gptq, read_fp4, read_mxfp4_stack)

CODE_SUFFIXES = ("", ".weight", ".weight_packed", ".qweight", "_blocks")
"""In every format, a matrix's weights are in the tensor that has its name and one of these."""


def find_matrix(module: StoredModule) -> StoredMatrix:
    """Returns how to read a matrix, and tells the checkpoint to expect its tensors."""
    if module.checkpoint.quantization:
        for reader in _READERS:
            if matrix := reader(module):
                return matrix
    return read_floats(module)
