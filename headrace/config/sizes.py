"""Reads sizes as vLLM writes them, where `32k` is 32,000 and `32K` is 32,768, and writes them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])")


def parse_size(text: str) -> int | None:
    """Returns the number that a size with a suffix stands for, or None for any other text."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return int(Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1))


def format_size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"
