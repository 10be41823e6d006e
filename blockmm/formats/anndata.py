"""Find the names of the observations and variables of an array that AnnData stored, in HDF5 or in zarr.

AnnData keeps two tables beside its arrays: `obs`, usually of cells, and `var`, usually of genes. The index of
each holds the names, and an array's place says which tables its axes follow. h5py and zarr show groups and
arrays alike, so this module serves both, and needs neither anndata nor pandas.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from blockmm.matrix.labels import Labels, cut_into_parts
from blockmm.util.dtypes import Array

# Opens the group at a path, or gives None if there is none. It can be pickled.
GroupOpener = Callable[[str], AbstractContextManager[Any]]

# The table that each axis follows, for the arrays within each of AnnData's groups.
_TABLES_OF_AXES = {
    "layers": ("obs", "var"),
    "obs": ("obs",),
    "obsm": ("obs",),
    "obsp": ("obs", "obs"),
    "var": ("var",),
    "varm": ("var",),
    "varp": ("var", "var"),
}


def sparse_kind(node: Any) -> str | None:
    """Return "csr" or "csc" for a group that holds a sparse matrix, and None for any other node."""
    encoding = node.attrs.get("encoding-type", "")
    text = encoding.decode("latin-1") if isinstance(encoding, bytes) else str(encoding)
    return {"csr_matrix": "csr", "csc_matrix": "csc"}.get(text)


def find_labels(path: str, shape: tuple[int, ...], open_group: GroupOpener) -> list[Labels] | None:
    """Return the labels of each axis of the dense or sparse array at `path`, or None if AnnData has none."""
    parent, _, name = path.rpartition("/")
    root, _, group = parent.rpartition("/")
    if group in _TABLES_OF_AXES:
        tables = [_table_path(root, table) for table in _TABLES_OF_AXES[group]]
    elif name == "X":
        tables = [_table_path(parent, table) for table in ("obs", "var")]
    else:
        return None
    axes = [_index_labels(table, length, open_group) for table, length in zip(tables, shape, strict=False)]
    if not any(labels.has_values for labels in axes):
        return None
    return axes + [Labels()] * (len(shape) - len(axes))


def _table_path(root: str, table: str) -> str:
    """Return the path of the table "obs" or "var" that describes the arrays in the group `root`."""
    # The group "raw" has variables of its own, from before any were filtered out, but no observations.
    return f"{root.removesuffix('/raw') if table == 'obs' else root}/{table}"


def _index_labels(table_path: str, length: int, open_group: GroupOpener) -> Labels:
    """Return a table's index as lazy labels, if there is such a table and it has `length` rows."""
    with open_group(table_path) as table:
        key = None if table is None else table.attrs.get("_index")
        index = table.get(key) if isinstance(key, str) else None
        if index is None or getattr(_entries(index), "shape", None) != (length,):
            return Labels()
    return Labels(partial(_read_index, open_group, table_path))


def _entries(column: Any) -> Any:
    """Return the array that has an entry for each row. A categorical or a nullable column is a group."""
    return column if hasattr(column, "shape") else column.get("codes" if "codes" in column else "values")


def _read_index(open_group: GroupOpener, table_path: str) -> Iterator[Array]:
    with open_group(table_path) as table:
        yield from _read_column(table[table.attrs["_index"]])


def _read_column(column: Any) -> Iterator[Array]:
    """Yield a column in parts, with None for what is missing."""
    entries = _entries(column)
    is_group = not hasattr(column, "shape")
    categories = None
    if is_group and "categories" in column:
        # The code of a missing value is -1, which picks the last item.
        categories = np.concatenate([*_read_column(column["categories"]), [None]])
    mask = column.get("mask") if is_group else None
    # h5py gives bytes unless it is asked for text.
    is_hdf5_text = hasattr(entries, "asstr") and entries.dtype.kind in "OS"
    readable = entries.asstr(errors="replace") if is_hdf5_text else entries
    for part in cut_into_parts(entries):
        values = np.asarray(readable[part])
        if categories is not None:
            yield categories[values]
        elif mask is not None:
            yield np.where(mask[part], np.array(None), values.astype(object))
        else:
            yield values.astype(object) if values.dtype.kind in "TU" else values
