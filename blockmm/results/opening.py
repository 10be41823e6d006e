"""Reopen what a run stored."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError
from blockmm.formats.opening import open_matrix
from blockmm.formats.raw import file_fingerprint
from blockmm.formats.request import opening_errors
from blockmm.matrix.labels import Labels
from blockmm.results.base import Outcome
from blockmm.results.dense import Result
from blockmm.results.factors import Factors
from blockmm.results.selections import Entries, TopK
from blockmm.results.tables import read_table
from blockmm.store.destination import WHOLE
from blockmm.store.opening import is_table, result_store_at
from blockmm.store.zarr import members_of


def open_result(path: str | os.PathLike[str]) -> Any:
    """The result that a product, a selection or `svd` stored there. It has no plan or stats."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is {path!r:.60}: give the path or URL that was a run's out")
    result_store = result_store_at(path)
    location = result_store.location
    with opening_errors(result_store.name):
        made = result_store.provenance()
        if isinstance(location, Path) and location.is_file():
            is_ours = made is not None and made.get("stored") in (None, file_fingerprint(location))
            if location.suffix.lower() == ".npy":
                return _npy_result(location, made if made and is_ours else {})
            if made and is_ours and is_table(location):
                return read_table(location, made)
        elif made:
            return _zarr_result(location, made)
        if not os.path.exists(location) and not made:
            open_matrix(location)  # which says that it is missing, or unfinished
    raise InputError(f"{result_store.name} is not a result as blockmm wrote it: open_matrix opens any matrix")


def _kept(array: Any, made: dict[str, Any]) -> tuple[bool, bool]:
    if array.ndim != 1:
        return bool(array.ndim), bool(array.ndim)
    is_row = made.get("sides", array.shape)[0] != array.shape[0]
    return not is_row, is_row


def _npy_result(path: Path, made: dict[str, Any]) -> Result:
    """A file system may not have kept how it was made."""
    array = np.load(path, mmap_mode="r")
    labels, kept = open_matrix(path).labels if array.ndim else (Labels(), Labels()), _kept(array, made)
    none: Any = None
    return Result(none, none, path, made, labels[::-1] if kept == (True, False) else labels, array, kept)


def _zarr_result(location: Path | str, made: dict[str, Any]) -> Outcome:
    import zarr

    from blockmm.formats.zarr import open_store, stored_labels

    arrays = members_of(zarr.open(open_store(location), mode="r"))
    common: dict[str, Any] = {"plan": None, "stats": None, "location": location, "provenance": made}
    common["labels"] = stored_labels(made, location)
    if WHOLE in arrays:
        return Result(**common, array=arrays[WHOLE], kept=_kept(arrays[WHOLE], made))
    if "u" in arrays:
        arrays |= {name: np.asarray(arrays[name]) for name in ("s", "residuals")}
        return Factors(**common, **arrays, passes=made["passes"])
    if "indices" in arrays:
        rows, columns = made.get("sides") or (len(arrays["indices"]), _extent(arrays["indices"]))
        return TopK(**common, **arrays, shape=(rows, columns))
    rows, columns = made.get("sides") or (_extent(arrays["rows"]), _extent(arrays["columns"]))
    return Entries(**common, **arrays, shape=(rows, columns))


def _extent(positions: Any) -> int:
    """The least that a side can be, for a result that did not record it."""
    blocks = (positions.blocks[index] for index in range(positions.cdata_shape[0]))
    return max((int(block.max(initial=-1)) + 1 for block in blocks), default=0)
