"""Makes the processes that the tests start quicker to import their libraries.

They collect garbage less often, and share transformers' index of its own source files.

Importing transformers reads thousands of files, twice, to learn which names they export. That is
half of a frontend's start-up. `tests/conftest.py` puts this folder on PYTHONPATH, so Python runs
this file in each process, and names a folder for the index that lasts for one session of pytest.
"""

import gc
import os
import sys
from importlib.machinery import PathFinder


class _Finder:
    """Wraps `define_import_structure` as soon as the module that defines it has run."""

    def find_spec(self, name, path, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_wrap(module):
            run(module)
            module.define_import_structure = _shared(module.define_import_structure)

        spec.loader.exec_module = run_and_wrap
        return spec


def _shared(function):
    import hashlib
    import pickle
    from pathlib import Path

    def lookup(module_path, prefix=None):
        key = hashlib.sha256(f"{module_path} {prefix}".encode()).hexdigest()
        saved = Path(os.environ["HEADRACE_TEST_INDEX"], key)
        if not saved.exists():
            draft = saved.with_suffix(f".{os.getpid()}")  # No process may read half of a file.
            draft.write_bytes(pickle.dumps(function(module_path, prefix)))
            draft.replace(saved)
        return pickle.loads(saved.read_bytes())

    return lookup


if "HEADRACE_TEST_INDEX" in os.environ:
    gc.set_threshold(50_000)
    sys.meta_path.insert(0, _Finder())
