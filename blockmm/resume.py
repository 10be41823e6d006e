"""Tells a `ResultWriter` which of the things at `out` belong to a product, and which of those are whole.

*Provenance* is the record of its making that a published result carries, in which "recipe" is the digest of
its job key. The *journal* logs an unfinished run's work, and a *manifest* lists the files that hold a
finished rectangle. `old_formats` translates for what earlier versions of blockmm wrote.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from blockmm.errors import BlockmmError, StorageError, log
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.queries import stored_source
from blockmm.product import Product
from blockmm.runtime.notices import count_nan_rows
from blockmm.store import old_formats
from blockmm.store.destination import ArraySpec
from blockmm.store.job_key import JobKey, differences, job_key_digest
from blockmm.store.journal import History, parse_journal, sum_key
from blockmm.store.result_store import Provenance
from blockmm.store.writer import Job, Stored
from blockmm.util.geometry import Box

_MEMORY_TO_LOOK_FOR_NAN = 4 << 20


class ProductJob(Job):
    """A product as a job whose result is stored.

    It is identified by its job key: the fingerprints of the inputs, and the options that change the numbers.
    The key is taken once, so that an input which changes afterwards is noticed.
    """

    def __init__(self, product: Product, more_options: dict[str, Any] | None = None) -> None:
        """Take the job key. An algorithm whose result depends on more than `product` adds `more_options`."""
        self._product = product
        self._destination = product.form.destination
        self.key = product.job_key()
        self.key["options"] |= more_options or {}
        self.result_store = self._destination.result_store
        # An operand in memory has no fingerprint, and then the key has no digest.
        self.is_resumable = job_key_digest(self.key) is not None

    def has_made(self, provenance: Provenance) -> bool:
        """Tell whether a published result claims to be this job's."""

        def is_recorded(key: JobKey) -> bool:
            digest = job_key_digest(old_formats.job_key_as_in_result(key, provenance))
            return digest is not None and provenance.get("recipe") == digest

        return self._is_same_job(is_recorded)

    def _is_same_job(self, is_recorded: Callable[[JobKey], bool]) -> bool:
        """Tell whether stored work has this job's key, or an earlier form of it that gave the same numbers.

        Work that did not count a declared NaN as missing is right only if the operand holds no NaN.
        """
        if is_recorded(self.key):
            return True
        operands = self._product.operands
        earlier = {
            name: old_formats.without_declared_nan(self.key[name]) for name in operands if self.key[name]
        }
        if not is_recorded(self.key | earlier):
            return False
        changed = {stored_source(operands[name].view) for name in earlier if earlier[name] != self.key[name]}
        return not any(count_nan_rows(Matrix(source), _MEMORY_TO_LOOK_FOR_NAN) for source in changed)

    def has_begun(self) -> bool:
        """Tell whether a published result or a journal claims to be this job's. No file is checked."""
        store = self.result_store
        if store is None:
            return False
        begun = parse_journal(store.journal.read(), store.name).job_key
        return self.has_made(store.provenance() or {}) or self.conflict_with(begun) is None

    def inspect(self, provenance: Provenance) -> Stored:
        """Tell whether the published result is this job's, and if so, whether it is whole.

        One that another job made counts as absent.
        """
        if not self.has_made(provenance):
            return Stored.ABSENT
        try:
            if not self._has_intact_files(provenance):
                return Stored.DAMAGED
            arrays = self._destination.open({})
            # zarr passes over a member whose metadata it cannot read.
            if sorted(arrays) != sorted(provenance.get("arrays", arrays)):
                return Stored.DAMAGED
        except BlockmmError:
            raise
        except Exception as error:
            log.debug("%s does not open: %r", self._destination.name, error)
            return Stored.DAMAGED
        sums = self._product.form.sums
        # Version 1 left the shape out of its job key, so another job's result may have matched until here.
        if old_formats.has_other_shape(provenance, arrays, sums.shape, sums.result_dtype):
            return Stored.ABSENT
        return Stored.INTACT

    def _has_intact_files(self, provenance: Provenance) -> bool:
        """Compare the files with the result's digest. An older result has none, and needs only its chunks."""
        if old_formats.lacks_digest(provenance):
            return old_formats.has_every_chunk(self._destination)
        return self._destination.is_intact(provenance)

    def conflict_with(self, begun: JobKey | None) -> str | None:
        """Say why work begun under the journal's job key cannot be resumed, or return None if it can."""

        def changes_to(key: JobKey) -> list[str]:
            if not begun:
                return ["its journal is damaged"]
            return differences(begun, old_formats.job_key_as_in_journal(key, begun))

        if self._is_same_job(lambda key: not changes_to(key)):
            return None
        changes = changes_to(self.key)
        return (
            f"{'; '.join(changes)}. Pass overwrite (--overwrite) to discard that work, or choose another out"
        )

    def require_same_inputs(self) -> None:
        """Raise if an operand's fingerprint has changed since the key was taken. One in memory has none."""
        operands = {name: matrix for name, matrix in self._product.operands.items() if self.key[name]}
        before = {name: self.key[name] for name in operands}
        now = {name: matrix.fingerprint() for name, matrix in operands.items()}
        if changes := differences(before, now):
            raise StorageError(f"an input was changed during the run: {'; '.join(changes)}")

    def require_repairable(self) -> None:
        """Raise if a damaged result cannot be replaced where it is, as one in a bucket cannot."""
        self._destination.require_repairable()

    def forget_damaged_work(self, history: History) -> list[Box]:
        """Take the rectangles whose files are lost or changed out of `history`, and return them.

        The *sums* are the saved partial result of a run that adds up the inner dimension k in ranges.
        """
        self._add_missing_manifests(history)
        lost = self._destination.damaged_boxes(history.manifests, is_thorough=True)
        if not lost and history.sums and self._destination.damaged([history.sums], is_thorough=True):
            # The saved sums of a split k are damaged. The journal has no record for that alone. But any lost
            # rectangle voids the sums too, since they cover only the part of C that was unfinished. So an
            # empty rectangle is reported.
            lost = [Box.of((0, 0))]
        for box in lost:
            history.forget(box)
        return lost

    def _add_missing_manifests(self, history: History) -> None:
        """Say which files to expect for the work of an older journal, which lists none."""
        options = self.key["options"]
        shape = self._product.form.sums.shape
        if history.summed_depth and not history.sums:
            history.sums = old_formats.expected_sums(sum_key(history.summed_depth), options, shape)
        if boxes := [box for box, manifest in history.finished.items() if manifest is None]:
            assert history.chunks
            spec = ArraySpec(shape, np.dtype(options["dtype"]), history.chunks)
            history.finished.update(
                old_formats.expected_manifests(
                    boxes, options, spec, bool(history.triangle), self._destination
                )
            )
