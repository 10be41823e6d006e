"""What earlier runs have left at `out`: a result, or unfinished work. None of it is taken on trust."""

from enum import Enum, auto
from typing import Any

import numpy as np

from blockmm.errors import BlockmmError, ResultExistsError, StorageError, log
from blockmm.geometry import Box
from blockmm.product import Product, Recipe, differences, recipe_digest
from blockmm.sources.matrix import Matrix
from blockmm.sources.opening import open_matrix
from blockmm.storage import version1
from blockmm.storage.destination import WHOLE, Destination
from blockmm.storage.journal import History, parse_journal
from blockmm.storage.place import Place, Provenance
from blockmm.storage.receipts import Receipt


class Stored(Enum):
    """The result of this very product."""

    ABSENT = auto()
    DAMAGED = auto()
    INTACT = auto()


def _provenance_if_ours(place: Place | None, recipe: Recipe) -> Provenance | None:
    made = place.provenance() if place else None
    digest = recipe_digest(recipe, 1 if made and made.get("version") == 1 else 2)
    return made if made and digest and made.get("recipe") == digest else None


def has_begun(place: Place, recipe: Recipe) -> bool:
    """Whether a result or a journal at least claims this recipe."""
    begun = parse_journal(place.journal.read(), place.name).recipe
    return bool(_provenance_if_ours(place, recipe) or (begun and not differences(begun, recipe)))


def find_result(product: Product, recipe: Recipe) -> Stored:
    destination, sums = product.form.destination, product.form.sums
    if not (made := _provenance_if_ours(destination.place, recipe)):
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
        return Matrix(matrix.source, transposed=is_column) if matrix.is_vector else matrix

    return {name: as_matrix(name, array) for name, array in product.form.destination.open({}).items()}


def unfinished_work(journal: bytes, recipe: Recipe, name: str, overwrite: bool) -> History:
    """What the journal claims, if that is work on this product. Other work is kept unless `overwrite`."""
    history = parse_journal(journal, name)
    if not history.has_work:
        return History()
    changes = differences(history.recipe, recipe) if history.recipe else ["its journal is damaged"]
    if changes and not overwrite:
        raise ResultExistsError(
            f"{name} has unfinished work from another job: {'; '.join(changes)}. "
            "Pass overwrite (--overwrite) to discard that work, or choose another out"
        )
    return History() if changes else history


def audit(history: History, product: Product) -> list[Box]:
    """Drop from a history whatever is missing or damaged. Returns the rectangles to be recorded as wrong."""
    destination = product.form.destination
    version1.add_receipts(history, destination, product.form.sums.shape)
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


def lost_boxes(destination: Destination, finished: dict[Box, list[Receipt]], is_thorough: bool) -> list[Box]:
    damaged = destination.damaged((receipt for files in finished.values() for receipt in files), is_thorough)
    return [box for box, files in finished.items() if damaged and not damaged.isdisjoint(files)]


def require_same_inputs(product: Product, recipe: Recipe) -> None:
    now = {name: matrix.fingerprint() for name, matrix in product.operands.items() if recipe[name]}
    if changes := differences({name: recipe[name] for name in now}, now):
        raise StorageError(f"an input was changed during the run: {'; '.join(changes)}")
