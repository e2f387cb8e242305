"""Tests that the compiled-kernel cache is keyed by every source that a kernel is built from."""

import ast
import importlib
import inspect
from pathlib import Path

from headrace.config import limits
from headrace.kernels import cpu
from headrace.kernels.cpu.runtime.target import cache_folder

# Imports that only Python code uses, so that they cannot end up in a compiled kernel.
NOT_COMPILED_IN = {
    "headrace.config.addresses.user_folder",
    "headrace.kernels.interface.AttentionFn",
    "headrace.kernels.interface.AverageFn",
    "headrace.kernels.interface.DeltaNetFn",
    "headrace.kernels.interface.LoraFn",
    "headrace.kernels.interface.MoeFn",
    "headrace.kernels.interface.TwoWayFn",
    "headrace.kernels.reference.layers.in_parallel",
    "headrace.kernels.reference.matrices.quantize",
}


def source_of(module):
    return Path(inspect.getfile(module)).resolve()


def imported_modules(path):
    """Yields the project's modules that a file imports, or imports names from."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names if alias.name.startswith("headrace")]
            yield from map(importlib.import_module, names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test cannot follow"
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                if name.startswith("headrace.") and name not in NOT_COMPILED_IN:
                    try:
                        yield importlib.import_module(name)
                    except ModuleNotFoundError:  # The name is not a submodule.
                        yield importlib.import_module(node.module)


def kernel_sources():
    """Returns every file of the CPU backend, and all that they import, however indirectly."""
    sources = set(source_of(cpu).parent.rglob("*.py"))
    unread = list(sources)
    while unread:
        found = set(map(source_of, imported_modules(unread.pop()))) - sources
        sources |= found
        unread += found
    return sources


def test_editing_any_source_of_a_kernel_changes_the_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    read_bytes = Path.read_bytes

    def folder_after_editing(edited):
        def read_edited(path):
            return read_bytes(path) + (b"# An edit.\n" if path.resolve() == edited else b"")

        monkeypatch.setattr(Path, "read_bytes", read_edited)
        return cache_folder.__wrapped__()

    sources = kernel_sources()
    assert source_of(limits) in sources  # BLOCK_SIZE is compiled into attention.
    unedited = folder_after_editing(None)
    assert folder_after_editing(None) == unedited
    assert [path for path in sources if folder_after_editing(path) == unedited] == []
