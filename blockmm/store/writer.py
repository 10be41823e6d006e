"""The one life cycle of anything that blockmm stores: a product, an SVD, a table, a conversion or a chain.

A result is built out of sight, and published by putting it at `out` once it is whole. Its provenance is the
stored record of how it was made. Until then a journal records the finished work under a job key, the inputs'
fingerprints and the options, and a later run reads that back as a `History`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto

from blockmm.errors import BlockmmError, ResultExistsError, log
from blockmm.store.job_key import JobKey
from blockmm.store.journal import Checkpoint, History, Journal, parse_journal
from blockmm.store.result_store import Provenance, ResultStore
from blockmm.util.geometry import Box


class Stored(Enum):
    """Whether the result of a job is published already. Another job's result counts as absent."""

    ABSENT = auto()
    DAMAGED = auto()
    INTACT = auto()


class Job(ABC):
    """What a `ResultWriter` must know of the work whose result it stores."""

    result_store: ResultStore | None  # None for a result in memory
    is_resumable: bool  # whether a later run could tell that unfinished work is this job's

    @abstractmethod
    def inspect(self, provenance: Provenance) -> Stored:
        """Tell whether the published result with this provenance is this job's, and whether it is whole."""

    @abstractmethod
    def conflict_with(self, begun: JobKey | None) -> str | None:
        """Tell the user why this job cannot resume work with the job key `begun`, or give None if it can."""

    @abstractmethod
    def require_same_inputs(self) -> None:
        """Raise a `StorageError` if an input has changed since the job began."""

    def require_repairable(self) -> None:  # noqa: B027
        """Refuse if this job's own published result may not be replaced without `overwrite`."""

    def forget_damaged_work(self, history: History) -> list[Box]:
        """Drop from `history` the work whose files are missing or damaged, and return its rectangles."""
        return []


class ResultWriter:
    """Takes a job's result from whatever earlier runs left at `out` to its publication.

    Nothing stored is taken on trust, nothing of the user's is destroyed without `overwrite`, and nothing is
    written before `claim`, so that a refusal leaves no trace. For a result in memory, every step does
    nothing. The steps come in this order:

        writer = ResultWriter(job, overwrite)
        if writer.inspect() is Stored.INTACT:
            writer.keep_published()
        else:
            history = writer.resume()  # or `require_writable`, if the job has no tiles or passes to resume
            with writer.claim(), writer.checkpoint() as checkpoint:
                ...  # compute, store and finalize whatever `history` lacks
                writer.publish()
    """

    def __init__(self, job: Job, overwrite: bool) -> None:
        self._job = job
        self._store = job.result_store
        self._overwrite = overwrite
        self._may_replace = overwrite  # whether `publish` may replace a published result
        self._is_repairing = False  # whether computing would replace this job's own result
        self._journal = b""  # as it was read before the lock was taken
        self._history = History()
        self._lost_boxes: list[Box] = []  # in the stored journal still, but dropped from `_history`

    def inspect(self) -> Stored:
        """Look for this job's published result. With `overwrite`, none counts."""
        provenance = self._store.provenance() if self._store and not self._overwrite else None
        stored = self._job.inspect(provenance) if provenance else Stored.ABSENT
        if stored is not Stored.ABSENT:
            self._may_replace = self._is_repairing = True
        return stored

    def keep_published(self, inputs: str = "inputs") -> None:
        """Tell the user that the result is complete already, and clear away what its run left behind.

        `inputs` is the word that the notice uses for the job's operands.
        """
        assert self._store
        log.warning("%s is already complete, from the same %s and options", self._store.name, inputs)
        self._store.tidy()

    def require_writable(self) -> None:
        """Refuse if the job would destroy a result or unfinished work that the user has not given up."""
        if self._store is None:
            return
        if self._is_repairing:
            self._job.require_repairable()
        self._store.require_replaceable(self._may_replace)
        self._journal = self._store.journal.read()
        self._history = History()
        history = parse_journal(self._journal, self._store.name)
        if not history.has_work:
            return
        conflict = self._job.conflict_with(history.job_key)
        if conflict is None:
            self._history = history
        elif not self._overwrite:
            raise ResultExistsError(f"{self._store.name} has unfinished work from another job: {conflict}")

    def resume(self) -> History:
        """Refuse as `require_writable` does, and return the job's unfinished work whose files are whole."""
        if self._store is None:
            return self._history
        self.require_writable()
        if self._is_repairing:
            log.warning("%s is damaged, and is computed again", self._store.name)
            self._is_repairing = False  # A run that tries again does not repeat the notice.
        self._lost_boxes = self._job.forget_damaged_work(self._history) if self._history.has_work else []
        if self._lost_boxes:
            log.warning(
                "some of the unfinished work on %s is missing or damaged, and is computed again",
                self._store.name,
            )
        if not self._history.has_work:
            self._history = History()
        return self._history

    @contextmanager
    def claim(self, *, has_steps: bool = False) -> Iterator[None]:
        """Keep other runs away from the result.

        A job that stores intermediate results among its unfinished work passes `has_steps`. Those outlive
        an error only if a later run could resume from them.
        """
        if self._store is None:
            yield
            return
        with self._store.claimed():
            try:
                yield
            except BaseException as error:
                if has_steps and not self._job.is_resumable:
                    with _noting_failure_to_clear(error):
                        self._store.discard_steps()
                raise

    @contextmanager
    def checkpoint(self) -> Iterator[Checkpoint]:
        """Open the journal, within `claim`, after clearing away all work that the job does not resume.

        After an error, finished work is kept, and the error gets a note on how to go on. Where nothing was
        achieved, nothing is left behind.
        """
        store = self._store
        if store is None:
            yield Checkpoint(self._history)
            return
        if store.journal.read() != self._journal:
            raise ResultExistsError(f"another run was writing {store.name} a moment ago: try again")
        journal = Journal(self._history, store, self._job.require_same_inputs)
        try:
            if self._history.has_work:
                for box in self._lost_boxes:
                    journal.record_wrong(box)
                self._remove_unrecorded_scratch_files(store)
            else:
                store.discard_work()
            yield journal
        except BaseException as error:
            with suppress(BlockmmError):
                journal.flush(at_any_cost=True)
            with _noting_failure_to_clear(error):
                self._keep_or_discard_work(store, error)
            raise

    def publish(self) -> None:
        """Put the finalized result at `out`, and remove all unfinished work."""
        if self._store:
            self._store.publish(self._may_replace)

    def _remove_unrecorded_scratch_files(self, store: ResultStore) -> None:
        """Remove the scratch files that no record names, which are left over from unfinished tiles."""
        recorded = {entry.name for manifest in self._history.manifests.values() for entry in manifest}
        if self._history.sums:
            recorded.add(self._history.sums.name)
        for name in set(store.scratch.names()) - recorded:
            store.scratch.remove(name)

    def _keep_or_discard_work(self, store: ResultStore, error: BaseException) -> None:
        """After an error, keep the work if a later run could resume from it, and say so. Else remove it."""
        if self._job.is_resumable and parse_journal(store.journal.read(), store.name).has_work:
            error.add_note(f"Finished work is kept beside {store.name}: run the same command again to go on.")
        else:
            store.discard_work()


@contextmanager
def _noting_failure_to_clear(error: BaseException) -> Iterator[None]:
    """Turn a failure to clear up after `error` into a note on it, so that the first cause is not hidden."""
    try:
        yield
    except BlockmmError as cause:
        error.add_note(f"What was written could not be cleared away: {cause}")
