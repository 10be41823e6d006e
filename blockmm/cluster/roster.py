"""Find out which of a cluster's workers can take part in a call, and give each its GPUs."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from blockmm import __version__
from blockmm.cluster import worker
from blockmm.cluster.tenants import Share
from blockmm.errors import InputError, log, quoted


def share_gpus(visible: dict[str, list[str]]) -> dict[str, Share]:
    """Divide one node's GPUs among its workers, each of which sees a list of them. None is given twice.

    A worker that sees GPUs but gets none is left out.
    """
    # dask-cuda shows every worker all the GPUs, rotated so that its own comes first. It gets only that one.
    distinct_sets = {frozenset(gpus) for gpus in visible.values()}
    distinct_orders = {tuple(gpus) for gpus in visible.values()}
    is_rotated = len(distinct_sets) < len(distinct_orders)
    # The GPUs are dealt in rounds. In each, every worker takes its first that is still free.
    rounds = 1 if is_rotated else max(map(len, visible.values()))
    given: dict[str, list[str]] = {address: [] for address in sorted(visible)}
    taken: set[str] = set()
    for _ in range(rounds):
        for address, gpus in given.items():
            choices = visible[address][:1] if is_rotated else visible[address]
            if gpu := next((gpu for gpu in choices if gpu not in taken), None):
                gpus.append(gpu)
                taken.add(gpu)
    return {
        address: Share(tuple(gpus), len(visible))
        for address, gpus in given.items()
        if gpus or not visible[address]
    }


class Roster:
    """The workers that take part in a call, with the `shares` of their nodes. Workers may come and go."""

    def __init__(self, client: Any, paths: dict[Path, int | None], divides_gpus: bool) -> None:
        """Every worker must see all `paths`, and those that are files must have the size given.

        Unless it `divides_gpus`, the workers' GPUs are not looked at, since the user has named the devices.
        """
        self._client = client
        self._paths = paths
        self._divides_gpus = divides_gpus
        self._visible_gpus: dict[str, list[str] | None] = {}  # None for a worker that cannot take part
        self._present: set[str] = set()
        self.shares: dict[str, Share] = {}

    def refresh(self, *, strict: bool = False) -> None:
        """Examine any new workers. One that cannot take part is an error if `strict`, and else left out."""
        present = set(self._client.nthreads())
        if present == self._present:
            return
        self._present = present
        if not present:
            log.warning("the cluster has no workers left: waiting for some to join")
        newcomers = sorted(present - self._visible_gpus.keys())
        for address, problem in self._problems(newcomers).items():
            if not problem:
                self._visible_gpus[address] = self._gpus_of(address) if self._divides_gpus else []
            elif strict:
                raise InputError(f"the worker {address} {problem}")
            else:
                log.warning("the worker %s is left out: it %s", address, problem)
                self._visible_gpus[address] = None
        self.shares = self._divide_nodes()

    def _divide_nodes(self) -> dict[str, Share]:
        """Group the workers that can take part by the host in their address, and share out each host."""
        by_node: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for address in self._present:
            if (gpus := self._visible_gpus.get(address)) is not None:
                node, _, _port = address.rpartition(":")
                by_node[node][address] = gpus
        return {address: share for node in by_node.values() for address, share in share_gpus(node).items()}

    def _gpus_of(self, address: str) -> list[str] | None:
        """Return a worker's usable GPUs, or None if it has died. If it can use none, tell the user why."""
        gpus: list[str] | None = self._ask(worker.usable_gpus, [address]).get(address)
        if gpus == [] and (reason := self._ask(worker.why_no_gpu_is_usable, [address]).get(address)):
            log.warning("the worker %s can use no GPU: %s", address, reason)
        return gpus

    def _ask(self, function: Any, addresses: list[str]) -> dict[str, Any]:
        """Call a function on some workers, and return the answers of those that are still alive."""
        answers = self._client.run(function, workers=addresses, on_error="return") if addresses else {}
        # Dask gives the broken connection to a dead worker as an OSError.
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return {address: answer for address, answer in answers.items() if not isinstance(answer, OSError)}

    def _problems(self, addresses: list[str]) -> dict[str, str | None]:
        """Return, for each of these workers, why it cannot take part, or None if it can."""
        sizes = {str(path): size for path, size in self._paths.items()}

        # It is nested so that it is sent by value, and runs even where blockmm is missing.
        def version_and_unseen_paths() -> tuple[str | None, list[str]]:
            import importlib.util
            import os

            version = None
            if importlib.util.find_spec("blockmm"):
                version = importlib.import_module("blockmm").__version__
            unseen = [
                path
                for path, size in sizes.items()
                if not os.path.exists(path) or size not in (None, os.path.getsize(path))
            ]
            return version, unseen

        answers = self._ask(version_and_unseen_paths, addresses)
        return {address: _problem(*answer) for address, answer in answers.items()}


def _problem(version: str | None, unseen_paths: list[str]) -> str | None:
    """Return the rest of a sentence about a worker that says why it cannot take part, if it cannot."""
    if version != __version__:
        installed = f"blockmm {version}" if version else "no blockmm"
        return f"has {installed}: install {__version__} there"
    if unseen_paths:
        return f"cannot see {quoted(unseen_paths[0])}: use a shared file system or an object store"
    return None
