"""The memory and cores that this process may really use."""

import math
import os
import sys
from functools import cache
from io import FileIO
from pathlib import Path

import psutil

from blockmm.util import system

_ROOT = Path("/")
_MIB = 1 << 20
_UNLIMITED = 1 << 62
_MIN_SHARE_WITHOUT_CONTENTION = 0.85


def _fields(folder: Path, name: str) -> list[str]:
    try:
        with FileIO(f"{folder}/{name}") as file:
            return os.fsdecode(file.read()).split()
    except OSError:
        return []


def _cgroups(root: Path, controller: str) -> list[Path]:
    lines = tuple(_fields(root, "proc/self/cgroup"))
    return _limiting_groups(root, controller, lines)


@cache
def _limiting_groups(root: Path, controller: str, lines: tuple[str, ...]) -> list[Path]:
    groups = (group for line in lines for group in _groups_of(root, controller, line))
    return [group for group in groups if any(group.glob(f"{controller}.*"))]


def _groups_of(root: Path, controller: str, line: str) -> list[Path]:
    """This process's cgroup and every ancestor, in versions 1 and 2: a limit on any of them binds."""
    _, controllers, group = [*line.split(":", 2), "", ""][:3]
    if controllers and controller not in controllers.split(","):
        return []
    mount, relative = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
    return [mount / part for part in (relative, *relative.parents) if (mount / part).is_dir()]


def _slurm(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isascii() and value.isdigit() else 0


def usable_memory(root: Path = _ROOT) -> int:
    """The bytes that could be taken now. Cached files count as free, since they are given up."""
    free = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        names = "memory.max", "memory.high", "memory.limit_in_bytes"
        limits = [int(field) for name in names for field in _fields(group, name) if field.isdigit()]
        if (limit := min(limits, default=_UNLIMITED)) < _UNLIMITED:
            fields = _fields(group, "memory.stat")
            statistics = dict(zip(fields[::2], fields[1::2], strict=False))
            taken = int(statistics.get("anon") or statistics.get("total_rss") or 0)
            free.append(limit - taken - int(statistics.get("shmem") or statistics.get("total_shmem") or 0))
    cpus = _slurm("SLURM_CPUS_PER_TASK") or _slurm("SLURM_CPUS_ON_NODE") or 1
    if granted := _slurm("SLURM_MEM_PER_NODE") or _slurm("SLURM_MEM_PER_CPU") * cpus:
        free.append(granted * _MIB - psutil.Process().memory_info().rss)
    return max(0, min(free + _left_by_ulimits()))


def _left_by_ulimits() -> list[int]:
    if sys.platform != "linux":
        return []
    import resource

    limits = {"vms": resource.RLIMIT_AS, "data": resource.RLIMIT_DATA}
    left = [
        limit - getattr(psutil.Process().memory_info(), taken)
        for taken, kind in limits.items()
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    # They count addresses that are never touched: each thread's stack and heap, and BLAS's buffers.
    return [nbytes // 3 for nbytes in left]


def usable_cores(root: Path = _ROOT) -> int:
    counts = [system.allowed_cores(), _slurm("SLURM_CPUS_PER_TASK") or _slurm("SLURM_CPUS_ON_NODE")]
    for group in _cgroups(root, "cpu"):
        quota = _fields(group, "cpu.max") or _fields(group, "cpu.cfs_quota_us") + _fields(
            group, "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdigit():
            counts.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(count for count in counts if count)


def had_cores(cpu_seconds: float, core_seconds: float) -> bool:
    """Tell whether threads that wanted to run for `core_seconds` did so, or had to share their cores."""
    return cpu_seconds >= _MIN_SHARE_WITHOUT_CONTENTION * core_seconds
