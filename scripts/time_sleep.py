"""Measures how much GPU memory a sleep frees, and how long waking and a weight update take.

python scripts/time_sleep.py MODEL_FOLDER [--rounds N] [--update-from FOLDER]

The server has the default flags, and should have the GPU to itself. For the update, a folder in
/dev/shm keeps the disk out of the figure. Each wake is timed until the first token after it.
"""

import argparse
import subprocess
import time
from collections.abc import Callable
from functools import partial

from headrace import Client, SamplingParams, launch

PROMPT = list(range(100, 400))
GREEDY = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True, logprobs=0)


def used_bytes() -> int:
    """Returns the memory in use on all GPUs, without taking any for a CUDA context."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split())) << 20


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--update-from", help="the same weights; the default is MODEL_FOLDER")
    arguments = parser.parse_args()

    others = used_bytes()
    with (
        launch(arguments.model, enable_control_routes=True) as cluster,
        Client(cluster.socket) as client,
    ):
        [expected] = client.generate([PROMPT], GREEDY)

        def check() -> None:
            [done] = client.generate([PROMPT], GREEDY, progress=False)
            assert done.logprobs == expected.logprobs, "the model's output has changed"

        def wake() -> None:
            client.wake_up()
            client.generate([[1]], SamplingParams(max_tokens=1))

        for level in [1] * arguments.rounds + [2] * arguments.rounds:
            held = used_bytes() - others
            sleeping = seconds(partial(client.sleep, level))
            left = used_bytes() - others
            waking = seconds(wake)
            check()
            print(
                f"level {level}: {held / 2**30:.1f} GiB to {left / 2**30:.1f} GiB, "
                f"{1 - left / held:.1%} freed in {sleeping:.2f} s; awake in {waking:.2f} s",
                flush=True,
            )
        for _ in range(arguments.rounds):
            update = partial(client.update_weights, arguments.update_from or arguments.model)
            print(f"update from a folder: {seconds(update):.2f} s", flush=True)
            check()


if __name__ == "__main__":
    main()
