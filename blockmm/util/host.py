"""Find how much memory and how many cores this process may really use.

The machine's totals mislead in a container or a batch job, so cgroups, Slurm and ulimits are consulted too.
`root` stands for "/" in the paths of /proc and /sys, so that tests can supply those files.
"""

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
_UNLIMITED = 1 << 62  # Version 1 of cgroups gives "no limit" as a number near 2**63.
_MIN_SHARE_WITHOUT_CONTENTION = 0.85  # a heuristic, which allows for short waits


def usable_memory(root: Path = _ROOT) -> int:
    """Return the bytes that could be allocated now.

    The page cache counts as free, since it can be evicted.
    """
    free_bytes = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        limit = _cgroup_memory_limit(group)
        if limit < _UNLIMITED:
            free_bytes.append(limit - _cgroup_unevictable_bytes(group))
    granted_mib = _slurm_number("SLURM_MEM_PER_NODE")
    if not granted_mib:
        granted_mib = _slurm_number("SLURM_MEM_PER_CPU") * (_slurm_cores() or 1)
    if granted_mib:
        free_bytes.append(granted_mib * _MIB - psutil.Process().memory_info().rss)
    if (address_space := free_address_space()) is not None:
        # Ulimits also count addresses that are never touched: each thread's stack and heap, and the BLAS's
        # buffers. Two thirds are left for those.
        free_bytes.append(address_space // 3)
    return max(0, min(free_bytes))


def free_address_space() -> int | None:
    """Return the bytes that `ulimit -v` and `ulimit -d` leave this process, or None if neither is set."""
    if sys.platform != "linux":
        return None
    import resource

    bytes_left = []
    for kind, usage_name in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        soft_limit, _ = resource.getrlimit(kind)
        if soft_limit != resource.RLIM_INFINITY:
            bytes_left.append(soft_limit - getattr(psutil.Process().memory_info(), usage_name))
    return min(bytes_left, default=None)


def usable_cores(root: Path = _ROOT) -> int:
    """Return the number of cores that the affinity mask, Slurm and the cgroups' CPU quotas all allow."""
    counts = [system.allowed_cores(), _slurm_cores()]
    for group in _cgroups(root, "cpu"):
        words = _read_words(group, "cpu.max")
        if not words:  # cgroups version 1
            words = _read_words(group, "cpu.cfs_quota_us") + _read_words(group, "cpu.cfs_period_us")
        # A group without a quota says "max" or "-1".
        if len(words) == 2 and words[0].isdigit():
            quota, period = map(int, words)
            counts.append(math.ceil(quota / period))
    return min(count for count in counts if count)


def had_cores(cpu_seconds: float, core_seconds: float) -> bool:
    """Tell whether threads that wanted to run for `core_seconds` did so, or had to share their cores.

    `core_seconds` is their number times the time on the clock, and `cpu_seconds` the CPU time that they got.
    """
    return cpu_seconds >= _MIN_SHARE_WITHOUT_CONTENTION * core_seconds


def _read_text(folder: Path, name: str) -> str:
    """Return a file's text, which is empty if it cannot be read."""
    try:
        with FileIO(f"{folder}/{name}") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _read_words(folder: Path, name: str) -> list[str]:
    return _read_text(folder, name).split()


def _cgroups(root: Path, controller: str) -> list[Path]:
    """Return the folders of the cgroups that can limit this process's "memory" or "cpu"."""
    # The process may be moved to another group, so its memberships are read anew each time.
    memberships = tuple(_read_text(root, "proc/self/cgroup").splitlines())
    return _groups_with_controller(root, controller, memberships)


@cache
def _groups_with_controller(root: Path, controller: str, memberships: tuple[str, ...]) -> list[Path]:
    """Return the groups in which the controller is enabled, which shows in their having its files."""
    groups = (group for line in memberships for group in _group_and_ancestors(root, controller, line))
    return [group for group in groups if any(group.glob(f"{controller}.*"))]


def _group_and_ancestors(root: Path, controller: str, membership: str) -> list[Path]:
    """Return the folder of a cgroup and of each ancestor, since a limit on any of them binds.

    `membership` is a line of /proc/self/cgroup: "5:memory:/job" in version 1, or "0::/job" in version 2.
    """
    _, _, rest = membership.partition(":")
    controllers, _, group_name = rest.partition(":")
    if controllers and controller not in controllers.split(","):
        return []
    mount = root / "sys/fs/cgroup" / controllers
    group = Path(group_name.lstrip("/"))
    return [mount / folder for folder in (group, *group.parents) if (mount / folder).is_dir()]


def _cgroup_memory_limit(group: Path) -> int:
    """Return the lowest of a cgroup's limits. It is throttled above "high", and killed above "max"."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"  # the last is version 1's
    limits = [int(word) for name in names for word in _read_words(group, name) if word.isdigit()]
    return min(limits, default=_UNLIMITED)


def _cgroup_unevictable_bytes(group: Path) -> int:
    """Return the memory that a cgroup uses, not counting its cached files."""
    words = _read_words(group, "memory.stat")
    statistics = dict(zip(words[::2], words[1::2], strict=False))
    # The names that begin with "total" are version 1's.
    private = int(statistics.get("anon") or statistics.get("total_rss") or 0)
    shared = int(statistics.get("shmem") or statistics.get("total_shmem") or 0)
    return private + shared


def _slurm_number(variable: str) -> int:
    """Return the number in an environment variable, or 0 if it has none."""
    value = os.environ.get(variable, "")
    return int(value) if value.isascii() and value.isdigit() else 0


def _slurm_cores() -> int:
    """Return the cores that Slurm granted to this task, or else on this node, or 0 outside a job."""
    return _slurm_number("SLURM_CPUS_PER_TASK") or _slurm_number("SLURM_CPUS_ON_NODE")
