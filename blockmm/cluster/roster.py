"""Which of a cluster's workers can take part, and with which cards."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from blockmm import __version__
from blockmm.cluster import worker
from blockmm.cluster.worker import Share
from blockmm.errors import InputError, log, quoted


def share_cards(visible: dict[str, list[str]]) -> dict[str, Share]:
    """Divide one node's cards among its workers, each of which sees a list of them. None is given twice.

    A worker that sees cards but gets none is left out.
    """
    # dask-cuda shows every worker all the cards, rotated so that its own comes first.
    is_rotated = len({frozenset(cards) for cards in visible.values()}) < len(
        {tuple(cards) for cards in visible.values()}
    )
    given: dict[str, list[str]] = {address: [] for address in sorted(visible)}
    taken: set[str] = set()
    for _ in range(1 if is_rotated else max(map(len, visible.values()))):
        for address, cards in given.items():
            choices = visible[address][:1] if is_rotated else visible[address]
            if card := next((card for card in choices if card not in taken), None):
                cards.append(card)
                taken.add(card)
    return {
        address: Share(tuple(cards), len(visible))
        for address, cards in given.items()
        if cards or not visible[address]
    }


class Roster:
    def __init__(self, client: Any, paths: dict[Path, int | None], divides_cards: bool) -> None:
        """`paths` must be there for every worker; those that are files, with the size given."""
        self._client, self._paths, self._divides_cards = client, paths, divides_cards
        self._visible: dict[str, list[str] | None] = {}  # None for a worker that cannot take part
        self._present: set[str] = set()
        self.shares: dict[str, Share] = {}

    def refresh(self, *, strict: bool = False) -> None:
        """Look over any new workers. One that cannot take part is an error if `strict`, and else left out."""
        present = set(self._client.nthreads())
        if present == self._present:
            return
        self._present = present
        if not present:
            log.warning("the cluster has no workers left: waiting for some to join")
        for address, problem in self._problems(sorted(present - self._visible.keys())).items():
            if problem and strict:
                raise InputError(f"the worker {address} {problem}")
            if problem:
                log.warning("the worker %s is left out: it %s", address, problem)
            self._visible[address] = None if problem else []
            if not problem and self._divides_cards:
                self._visible[address] = self._ask(worker.visible_cards, [address]).get(address)
                if self._visible[address] == []:
                    self._explain_lack_of_cards(address)
        nodes: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for address in present:
            if (cards := self._visible.get(address)) is not None:
                nodes[address.rpartition(":")[0]][address] = cards
        self.shares = {
            address: share for node in nodes.values() for address, share in share_cards(node).items()
        }

    def _explain_lack_of_cards(self, address: str) -> None:
        if reason := self._ask(worker.why_no_card_is_usable, [address]).get(address):
            log.warning("the worker %s can use no GPU: %s", address, reason)

    def _ask(self, function: Any, addresses: list[str]) -> dict[str, Any]:
        """The answers of those that are still alive."""
        answers = self._client.run(function, workers=addresses, on_error="return") if addresses else {}
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return {address: answer for address, answer in answers.items() if not isinstance(answer, OSError)}

    def _problems(self, addresses: list[str]) -> dict[str, str | None]:
        sizes, version = {str(path): size for path, size in self._paths.items()}, __version__

        # Nested, so that it is sent by value and runs where blockmm is missing.
        def inspect() -> tuple[str | None, list[str]]:
            import importlib.util
            import os

            found = (
                importlib.import_module("blockmm").__version__
                if importlib.util.find_spec("blockmm")
                else None
            )
            unseen = [
                path
                for path, size in sizes.items()
                if not os.path.exists(path) or size not in (None, os.path.getsize(path))
            ]
            return found, unseen

        def problem(found: str | None, unseen: list[str]) -> str | None:
            if found != version:
                return f"has {f'blockmm {found}' if found else 'no blockmm'}: install {version} there"
            return (
                f"cannot see {quoted(unseen[0])}: use a shared file system or an object store"
                if unseen
                else None
            )

        return {address: problem(*answer) for address, answer in self._ask(inspect, addresses).items()}
