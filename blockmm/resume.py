"""What earlier runs have left at `out`: a result, or unfinished work. None of it is taken on trust."""

from enum import Enum, auto
from typing import Any

import numpy as np

from blockmm.errors import BlockmmError, ResultExistsError, StorageError, log
from blockmm.formats.opening import open_matrix
from blockmm.matrix.matrix import Matrix
from blockmm.product import JobKey, Product, differences, job_key_digest
from blockmm.store import old_formats
from blockmm.store.destination import WHOLE, Destination
from blockmm.store.journal import History, parse_journal
from blockmm.store.manifest import ManifestEntry
from blockmm.store.result_store import Provenance, ResultStore
from blockmm.util.geometry import Box


class Stored(Enum):
    """The result of this very product."""

    ABSENT = auto()
    DAMAGED = auto()
    INTACT = auto()


def _provenance_if_ours(result_store: ResultStore | None, job_key: JobKey) -> Provenance | None:
    made = result_store.provenance() if result_store else None
    digest = job_key_digest(job_key, 1 if made and made.get("version") == 1 else 2)
    return made if made and digest and made.get("recipe") == digest else None


def has_begun(result_store: ResultStore, job_key: JobKey) -> bool:
    """Whether a result or a journal at least claims this recipe."""
    begun = parse_journal(result_store.journal.read(), result_store.name).job_key
    return bool(_provenance_if_ours(result_store, job_key) or (begun and not differences(begun, job_key)))


def find_result(product: Product, job_key: JobKey) -> Stored:
    destination, sums = product.form.destination, product.form.sums
    if not (made := _provenance_if_ours(destination.result_store, job_key)):
        return Stored.ABSENT
    try:
        if not destination.is_intact(made):
            return Stored.DAMAGED
        # zarr passes over a member whose metadata it cannot read.
        if sorted(arrays := destination.open({})) != sorted(made.get("arrays", arrays)):
            return Stored.DAMAGED
    except BlockmmError:
        raise
    except Exception as error:
        log.debug("%s does not open: %r", destination.name, error)
        return Stored.DAMAGED
    # Version 1 recorded neither the result's shape nor its bytes.
    if made["version"] == 1 and (whole := arrays.get(WHOLE)) is not None:
        return (
            Stored.INTACT
            if (whole.shape, whole.dtype) == (sums.shape.shape, sums.result_dtype)
            else Stored.ABSENT
        )
    return Stored.INTACT


def published_matrices(product: Product) -> dict[str, Matrix]:
    def as_matrix(name: str, array: Any) -> Matrix:
        matrix = open_matrix(array if array.ndim else np.reshape(array[...], 1))
        is_column = product.form.sums.shape.kept[0] or name != WHOLE
        return matrix.two_dimensional(as_column=is_column)

    return {name: as_matrix(name, array) for name, array in product.form.destination.open({}).items()}


def unfinished_work(journal: bytes, job_key: JobKey, name: str, overwrite: bool) -> History:
    """What the journal claims, if that is work on this product. Other work is kept unless `overwrite`."""
    history = parse_journal(journal, name)
    if not history.has_work:
        return History()
    changes = differences(history.job_key, job_key) if history.job_key else ["its journal is damaged"]
    if changes and not overwrite:
        raise ResultExistsError(
            f"{name} has unfinished work from another job: {'; '.join(changes)}. "
            "Pass overwrite (--overwrite) to discard that work, or choose another out"
        )
    return History() if changes else history


def audit(history: History, product: Product) -> list[Box]:
    """Drop from a history whatever is missing or damaged. Returns the rectangles to be recorded as wrong."""
    destination = product.form.destination
    old_formats.add_manifest(history, destination, product.form.sums.shape)
    lost = lost_boxes(
        destination, {box: files or [] for box, files in history.finished.items()}, is_thorough=True
    )
    if not lost and history.sums and destination.damaged([history.sums], is_thorough=True):
        lost = [Box.of((0, 0))]
    for box in lost:
        history.forget(box)
    if lost:
        log.warning(
            "some of the unfinished work on %s is missing or damaged, and is computed again", destination.name
        )
    return lost


def lost_boxes(
    destination: Destination, finished: dict[Box, list[ManifestEntry]], is_thorough: bool
) -> list[Box]:
    damaged = destination.damaged(
        (manifest_entry for files in finished.values() for manifest_entry in files), is_thorough
    )
    return [box for box, files in finished.items() if damaged and not damaged.isdisjoint(files)]


def require_same_inputs(product: Product, job_key: JobKey) -> None:
    now = {name: matrix.fingerprint() for name, matrix in product.operands.items() if job_key[name]}
    if changes := differences({name: job_key[name] for name in now}, now):
        raise StorageError(f"an input was changed during the run: {'; '.join(changes)}")
