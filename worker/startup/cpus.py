"""Counts the CPUs that this process may use, which gives a CPU worker its number of threads.

In a container the machine's core count misleads, so cgroup quotas (v1 and v2) are read as well.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    """Returns the CPUs in the process's affinity mask, capped by every cgroup quota above it."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Quotas are rounded down, as a cgroup that exceeds one is paused until its next period.
    return max(min([allowed or 1, *map(math.floor, _cgroup_quotas(root))]), 1)


def _cgroup_quotas(root: Path) -> Iterator[float]:
    """Yields the quota, in CPUs, of the process's cgroup and of each ancestor that has one."""
    for folder, is_v1 in cgroup_folders("cpu", root):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with suppress(OSError, ValueError):  # There is no such cgroup, or its quota is "max".
            quota, period = map(
                int, " ".join((folder / name).read_text() for name in names).split()
            )
            if quota > 0:
                yield quota / period


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """Yields where the process's cgroup and its ancestors may be, and whether each is of v1."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)  # cgroup v2 lists no controllers.
        if controllers and controller not in controllers.split(","):
            continue
        # In a container the mount's root is the process's own cgroup, whatever the path says.
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            yield root / "sys/fs/cgroup" / controllers / folder, bool(controllers)
