"""Hides the packages that transformers would import if it could find them.

torch costs seconds and hundreds of megabytes. With mistral_common, transformers picks a tokenizer
that has no Rust backend.
"""

import os
import sys


def hide_packages() -> None:
    """Call this before anything imports transformers."""
    for package in ("torch", "mistral_common"):
        sys.modules[package] = None  # type: ignore[assignment]  # This marks it as absent.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
