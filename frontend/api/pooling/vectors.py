"""Writes embeddings as JSON, in base64 or as lists of numbers.

The numbers are written by numpy, because making and printing a Python float for each would take
more of the event loop than all else that is done for a text. Each is four words of four bytes, as
in `,-1.` `2345` `6789` `e-02`, which come from tables. Nine digits read back as the same float32.
"""

from base64 import b64encode
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.frontend.pooling.run import Rows

Encoding = Literal["float", "base64"]

_EXPONENTS = range(-45, 39)  # Those of the finite float32 numbers, as powers of ten.


class _Tables(NamedTuple):
    starts: NDArray[np.uint32]
    """By the first digit, plus 10 for a negative number."""
    digits: NDArray[np.uint32]
    exponents: NDArray[np.uint32]
    scales: NDArray[np.float64]
    """For each exponent, the factor that puts nine digits before the point."""


def encode_vectors(rows: Rows, encoding: Encoding) -> list[msgspec.Raw]:
    """Returns each row's JSON. The numbers must be finite."""
    if encoding == "base64":
        return [msgspec.Raw(b'"%b"' % b64encode(row.tobytes())) for row in rows]
    tables = _tables()
    sizes = np.abs(rows).astype(np.float64)
    powers = np.floor(np.log10(np.where(sizes, sizes, 1))).astype(np.intp) - _EXPONENTS.start
    # A number just below a power of ten would round up to ten digits.
    nine = np.minimum(np.rint(sizes * tables.scales[powers]), 10**9 - 1).astype(np.uint32)
    five = nine // 10_000
    first = five // 10_000
    words = (
        tables.starts[first + 10 * np.signbit(rows)],
        tables.digits[five - first * 10_000],
        tables.digits[nine - five * 10_000],
        tables.exponents[powers],
    )
    return [msgspec.Raw(b"[%b]" % row.tobytes()[1:]) for row in np.stack(words, axis=-1)]


@cache
def _tables() -> _Tables:
    def words(texts: Iterable[str]) -> NDArray[np.uint32]:
        return np.frombuffer("".join(texts).encode(), np.uint32)

    return _Tables(
        words(f",{sign}{digit}." for sign in " -" for digit in range(10)),
        words(f"{number:04}" for number in range(10_000)),
        words(f"e{exponent:+03}" for exponent in _EXPONENTS),
        10.0 ** (8 - np.array(_EXPONENTS)),
    )
