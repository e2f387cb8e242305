"""Describes the CPU that kernels are compiled for, and chooses the folder that caches them.

The target is this machine, unless numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another.
The cache folder's name changes with any source that is compiled into a kernel, so a stale kernel is
never loaded.
"""

import functools
import hashlib
import inspect
import os
import tempfile
from pathlib import Path

import numba
from numba.core.codegen import get_host_cpu_features

from headrace.config import limits
from headrace.config.addresses import user_folder
from headrace.kernels import state

_configured = numba.config.CPU_FEATURES
FEATURES = (get_host_cpu_features() if _configured is None else _configured).split(",")

X86 = os.uname().machine in ("x86_64", "amd64")
# Whether the CPU has an instruction for dot products of bfloat16 pairs.
BF16_DOT = "+avx512bf16" in FEATURES
# The width of the x86 registers in which grouped matmuls multiply integers, or 0 for portable code.
INTEGER_BITS = 512 if "+avx512bw" in FEATURES else 256 if "+avx2" in FEATURES else 0
# ACCUMULATORS is how many vectors of 16 floats a loop can keep in registers as running sums, beside
# its operands. Tile sizes follow from it.
if "+avx512f" in FEATURES:
    NAME = "AVX-512 with bf16" if BF16_DOT else "AVX-512"
    ACCUMULATORS = 16
elif "+avx2" in FEATURES:
    NAME = "AVX2"
    ACCUMULATORS = 6
else:
    NAME = "portable vector code"
    ACCUMULATORS = 2 if X86 else 4

# The modules outside this backend whose constants numba compiles into kernels.
_COMPILED_IN = state, limits


@functools.cache
def cache_folder() -> Path:
    """Creates and returns the folder for compiled kernels, named after a hash of their sources.

    numba's own check for a stale kernel covers only the file that defines it, and not the helpers
    and constants that the kernel imports. If the usual cache folder cannot be written, this falls
    back to the user's temporary folder.
    """
    backend = Path(__file__).resolve().parents[1]
    sources = sorted(backend.rglob("*.py"))
    sources += [Path(inspect.getfile(module)) for module in _COMPILED_IN]
    version = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    try:
        return _writable(Path(os.environ.get("NUMBA_CACHE_DIR") or home, "headrace", version))
    except OSError:
        user_folder().mkdir(0o700, exist_ok=True)
        return _writable(user_folder() / "kernels" / version)


def _writable(folder: Path) -> Path:
    """Creates `folder` and returns it, or raises OSError if no file can be made there."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder
