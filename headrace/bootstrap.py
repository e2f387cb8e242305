"""Runs a module like `python -m`, but always from the copy of Headrace that holds this file.

`-m` would search the working directory, where a stray `random.py` or another checkout may lie, and
PYTHONPATH would put all of this package's neighbours ahead of the standard library.
"""

import importlib.util
import os
import runpy
import sys


def python_command(module: str) -> list[str]:
    return [sys.executable, "-P", os.path.abspath(__file__), module]


def _run(module: str) -> None:
    package = os.path.join(os.path.dirname(__file__), "__init__.py")
    spec = importlib.util.spec_from_file_location("headrace", package)
    assert spec is not None and spec.loader is not None
    sys.modules["headrace"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["headrace"])
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run(sys.argv.pop(1))
