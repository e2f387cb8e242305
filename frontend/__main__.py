"""Starts the frontend process. The launcher runs this as `python -m headrace.frontend`.

The server is imported only after torch has been hidden, so that torch never loads in this process.
"""

import gc
import os

from headrace.frontend.hidden_packages import hide_packages
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.ipc.process import run_child


def main(process_config: ProcessConfig) -> None:
    hide_packages()
    gc.disable()  # Imports make many objects and little garbage, so collections only slow them.
    from headrace.frontend.server import run

    gc.freeze()
    gc.enable()
    run(process_config)
    os._exit(0)  # A plain exit would wait for a thread that is still tokenizing a huge prompt.


if __name__ == "__main__":
    run_child("frontend", main)
