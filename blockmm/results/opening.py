"""Reopen a stored result as the kind of object that its run returned.

A provenance is the record that blockmm stores with a result, of how it was made.
"""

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
from blockmm.store import old_formats
from blockmm.store.destination import WHOLE
from blockmm.store.opening import is_table, result_store_at
from blockmm.store.zarr import members_of


def open_result(path: str | os.PathLike[str]) -> Any:
    """Open a result that was stored earlier, as the kind of object that its run returned.

    Parameters
    ----------
    path : path
        The path or URL that was the `out` of `matmul`, `chain`, `topk`, `threshold`, `svd` or `Matrix.save`.

    Returns
    -------
    Result, TopK, Entries or Factors
        The result, with its labels. Its `plan` and `stats` are None.

    Examples
    --------
    >>> import blockmm
    >>> _ = blockmm.topk(np.array([[1.0, 5.0, 3.0]]), out="best.zarr", k=2)
    >>> blockmm.open_result("best.zarr").indices[:].tolist()
    [[1, 2]]
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is {path!r:.60}: give the path or URL that was a run's out")
    result_store = result_store_at(path)
    location = result_store.location
    with opening_errors(result_store.name):
        provenance = result_store.provenance()
        if isinstance(location, Path) and location.is_file():
            # If another program has rewritten the file, its provenance no longer describes it.
            if provenance and provenance.get("stored") not in (None, file_fingerprint(location)):
                provenance = None
            if location.suffix.lower() == ".npy":
                return _npy_result(location, provenance or {})
            if is_table(location):
                return read_table(location, provenance)
        elif provenance:
            return _zarr_result(location, provenance)
        if not os.path.exists(location) and not provenance:
            open_matrix(location)  # raises the error that says whether it is missing or unfinished
    raise InputError(f"{result_store.name} is not a result as blockmm wrote it: open_matrix opens any matrix")


def _kept_axes(array: Any, provenance: dict[str, Any]) -> tuple[bool, bool]:
    """Tell whether a stored product has its row axis, and whether it has its column axis."""
    if array.ndim != 1:
        return bool(array.ndim), bool(array.ndim)
    # "sides" is the product's shape as a matrix. A vector is a column if it is as long as that has rows, or
    # if no shape was recorded.
    is_row = provenance.get("sides", array.shape)[0] != array.shape[0]
    return not is_row, is_row


def _npy_result(path: Path, provenance: dict[str, Any]) -> Result:
    """Open a .npy result.

    `provenance` may be empty, since not every file system can store it with the file.
    """
    array = np.load(path, mmap_mode="r")
    kept = _kept_axes(array, provenance)
    labels = open_matrix(path).labels if array.ndim else (Labels(), Labels())
    if kept == (True, False):
        labels = labels[::-1]  # `open_matrix` takes a vector for a row, but this one is a column
    no_stats: Any = None
    return Result(
        plan=None, stats=no_stats, location=path, provenance=provenance, labels=labels, array=array, kept=kept
    )


def _zarr_result(location: Path | str, provenance: dict[str, Any]) -> Outcome:
    """Open a zarr result. The names of its arrays tell which kind it is."""
    import zarr

    from blockmm.formats.zarr import stored_labels
    from blockmm.formats.zarr_source import open_store

    arrays = members_of(zarr.open(open_store(location), mode="r"))
    common: dict[str, Any] = {"plan": None, "stats": None, "location": location, "provenance": provenance}
    common["labels"] = stored_labels(provenance, location)
    # WHOLE names a lone array, which is a dense product. The other kinds of result are groups.
    if WHOLE in arrays:
        return Result(**common, array=arrays[WHOLE], kept=_kept_axes(arrays[WHOLE], provenance))
    if "u" in arrays:
        return Factors.of(Outcome(**common), arrays)
    rows, columns = provenance.get("sides") or old_formats.least_sides_of_selection(arrays)
    selection = TopK if "indices" in arrays else Entries
    return selection(**common, **arrays, shape=(rows, columns))
