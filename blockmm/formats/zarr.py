"""Open a zarr array of format 2 or 3, in a folder, on an object store or in any other store of zarr's.

This module finds the array that is meant, its labels, and what its attributes say of its values.
`zarr_source.py` reads it.

Values are "packed" if the attributes give a scale and an offset by which to decode them, as xarray writes.
"""

import base64
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from blockmm.errors import InputError, log, quoted, storage_errors
from blockmm.formats import anndata, conventions
from blockmm.formats.request import Request, member_name, require_short_index
from blockmm.formats.sparse import missing_vector, open_sparse
from blockmm.formats.stored_array import stored_array
from blockmm.formats.zarr_source import METADATA_FILES, Location, ZarrSource, codec_names, is_http, open_store
from blockmm.matrix.array_labels import remembered_labels
from blockmm.matrix.labels import UNLABELLED, Labels, Sides, cut_into_parts
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.stored_labels import decode_labels
from blockmm.util import remote
from blockmm.util.dtypes import Array, native_numeric
from blockmm.util.quiet import ignoring_warnings

# NumPy copies rows of fewer entries than this at a fraction of its usual speed.
_MIN_FAST_ROW = 64


def open_location(location: Location, request: Request) -> Matrix:
    """Open the array at a folder or URL, or one array of the group there, with its packed values decoded."""
    name = quoted(location)
    if isinstance(location, Path):
        location = location.absolute()
        for file_name in METADATA_FILES:
            file = location / file_name
            require_short_index(name, file.stat().st_size if file.exists() else 0)
    # zarr warns of codecs outside its specification and of stray files, neither of which harms a reader.
    with ignoring_warnings():
        array, name = _choose_array(_open_node(location), name, request)
    if array.path:
        location = _join(location, array.path)
    if isinstance(array, zarr.Group):
        return _open_sparse(array, name, location)
    matrix = _open_array(array, name, location).labelled(*_find_labels(array, location))
    attributes = _attributes_with_fill(array)
    if _xarray_fill(array) == 0 and "_FillValue" not in attributes:
        log.warning(
            "%s has the fill value 0, and its zeros are read as zeros: if they are missing values, "
            "give missing=0 to standardize, or open it with xarray",
            name,
        )
    return _with_recorded_missing(conventions.decode_matrix(matrix, attributes), array)


def open_object(node: Any, request: Request) -> Matrix:
    """Open a `zarr.Array`, or one array of a `zarr.Group`. Its values are those that zarr itself shows."""
    is_local = type(node.store) is LocalStore
    name = quoted(node.store.root / node.path) if is_local else "the zarr array"
    array, name = _choose_array(node, name, request)
    if isinstance(array, zarr.Group):
        folder = (node.store.root / array.path).absolute() if is_local else None
        return _open_sparse(_open_node(folder) if folder else array, name, folder)
    if conventions.is_scaled(array.attrs):
        log.warning("%s is packed, and is used as stored: open it with xarray to have it unpacked", name)
    if not is_local:
        # Another store may carry credentials or state that no URL would bring back.
        matrix = _open_array(array, name, None)
        labels = remembered_labels(array)
        return matrix.labelled(*labels) if labels else matrix
    location = (array.store.root / array.path).absolute()
    # Open it anew and read-only, so that the metadata is what the folder holds now.
    array = zarr.open_array(open_store(location), mode="r", zarr_format=array.metadata.zarr_format)
    matrix = _open_array(array, name, location).labelled(*_find_labels(array, location))
    return _with_recorded_missing(matrix, array)


def _with_recorded_missing(matrix: Matrix, array: Any) -> Matrix:
    """Count NaN as missing in a copy that blockmm made of a matrix with declared missing values."""
    is_recorded = array.attrs.get("blockmm", {}).get("nan_is_missing")
    return conventions.count_nan_as_missing(matrix) if is_recorded else matrix


def _open_node(location: Location) -> Any:
    """Return the array or the group at a location."""
    node = zarr.open(open_store(location), mode="r")
    # A group's consolidated copy of its arrays' metadata goes stale. But over HTTP nothing else lists them.
    if isinstance(node, zarr.Group) and not is_http(location):
        return zarr.open_group(
            node.store, mode="r", zarr_format=node.metadata.zarr_format, use_consolidated=False
        )
    return node


def _join(location: Location, key: str) -> Location:
    return location / key if isinstance(location, Path) else f"{location}/{key}"


def _choose_array(node: Any, name: str, request: Request) -> tuple[Any, str]:
    """Return the array, or the group of a sparse matrix, that is meant, and its name for messages."""
    if isinstance(node, zarr.Array):
        request.require_no_key(name)
        return node, name
    if request.key:
        named = node.get(request.key)
        if named is not None and _shape_of(named) is not None:
            return named, member_name(name, request.key)
    elif anndata.sparse_kind(node):
        return node, name
    members = dict(node.members(max_depth=None))
    shapes = {key: shape for key in sorted(members) if (shape := _shape_of(members[key])) is not None}
    key = request.choose(name, shapes)
    return members[key], member_name(name, key)


def _shape_of(node: Any) -> tuple[int, ...] | None:
    """Return the shape of an array or of a sparse matrix, or None for any other group."""
    if isinstance(node, zarr.Array):
        return node.shape
    return tuple(node.attrs.get("shape", ())) if anndata.sparse_kind(node) else None


def _open_sparse(group: Any, name: str, location: Location | None) -> Matrix:
    """Open a sparse matrix as AnnData stores one, with its labels."""

    def open_vector(key: str) -> Matrix:
        with ignoring_warnings():
            vector = group.get(key)
        if not isinstance(vector, zarr.Array):
            raise missing_vector(name, key)
        return _open_array(vector, name, location and _join(location, key))

    matrix = open_sparse(name, str(anndata.sparse_kind(group)), group.attrs.get("shape", ()), open_vector)
    return matrix.labelled(*_anndata_labels(location, matrix.shape)) if location else matrix


def _open_array(array: Any, name: str, location: Location | None) -> Matrix:
    """Return an array's values as they are stored, without labels."""
    native_numeric(array.dtype, name)
    if any("pickle" in codec for codec in codec_names(array)):
        raise InputError(f"{name} has pickled chunks, which are never loaded: write it with another codec")
    by_column = array.ndim == 2 and _copies_faster_by_column(array)
    order = "F" if by_column else "C"
    return stored_array(
        name, array.shape, order, lambda sides: ZarrSource(array, name, sides, by_column, location)
    )


def _copies_faster_by_column(array: Any) -> bool:
    """Tell whether a matrix's chunks are quicker to copy into column-major memory than into row-major.

    A thin chunk is copied along its long side, and any other in the order in which it is stored.
    """
    rows, columns = (min(pair) for pair in zip(array.chunks, array.shape, strict=True))
    if min(rows, columns) < _MIN_FAST_ROW <= max(rows, columns):
        return bool(rows > columns)
    if array.metadata.zarr_format == 2:
        return bool(array.metadata.order == "F")
    # Format 3 stores a chunk by column through a codec that swaps its two axes.
    return any(getattr(codec, "order", None) == (1, 0) for codec in array.filters)


def _attributes_with_fill(array: Any) -> dict[str, Any]:
    """Return an array's attributes, with `_FillValue` as a number, however xarray stored it."""
    attributes = dict(array.attrs)
    declared = attributes.get("_FillValue")
    if isinstance(declared, str) and array.dtype.kind == "f":
        # In format 3 xarray writes the eight bytes of a double in base64, which always ends in "=".
        is_base64 = "=" in declared
        fill = struct.unpack("<d", base64.b64decode(declared))[0] if is_base64 else float(declared)
        attributes["_FillValue"] = fill
    elif array.dtype.kind == "c":
        # Only real fill values can be decoded, so that of a complex array is ignored.
        attributes.pop("_FillValue", None)
    else:
        # A fill value of 0 is also what other writers leave by default, so it counts only for packed values.
        fill = _xarray_fill(array)
        if fill is not None and (fill or conventions.is_scaled(attributes)):
            attributes["_FillValue"] = fill
    return attributes


def _xarray_fill(array: Any) -> Any:
    """Return zarr's own fill value if xarray would take it to mean missing, as it does in format 2."""
    is_from_xarray = "_ARRAY_DIMENSIONS" in array.attrs and array.metadata.zarr_format == 2
    return array.metadata.fill_value if is_from_xarray else None


def _find_labels(array: Any, location: Location) -> list[Labels]:
    """Return each axis's labels: those that blockmm or AnnData stored, or the coordinates beside it."""
    dimensions = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)
    if not dimensions or len(dimensions) != array.ndim:
        return _anndata_labels(location, array.shape)
    parent = location.parent if isinstance(location, Path) else location.rpartition("/")[0]
    # A result of blockmm's records how it was made on the array itself, or on its group if it has several.
    group = None if "blockmm" in array.attrs else _open_group_if_any(parent)
    provenance = (array if group is None else group).attrs.get("blockmm")
    if provenance:
        rows, columns = stored_labels(provenance, location if group is None else parent)
        by_dimension = {"row": rows, "column": columns}
        return [by_dimension.get(dimension, Labels()) for dimension in dimensions]
    axes = []
    for dimension, length in zip(dimensions, array.shape, strict=True):
        coordinate = group.get(dimension) if dimension and group is not None else None
        has_one_for_each = getattr(coordinate, "shape", None) == (length,)
        load = partial(_read_coordinate, _join(parent, dimension)) if has_one_for_each else None
        axes.append(Labels(load, dimension))
    return axes


def _anndata_labels(location: Location, shape: tuple[int, ...]) -> list[Labels]:
    path = location.as_posix() if isinstance(location, Path) else location
    open_group = partial(_opened_group, isinstance(location, Path))
    return anndata.find_labels(path, shape, open_group) or [Labels()] * len(shape)


def _open_group_if_any(location: Location) -> Any:
    try:
        with ignoring_warnings():
            return zarr.open_group(open_store(location), mode="r", use_consolidated=False)
    except (OSError, ValueError):
        return None


@contextmanager
def _opened_group(is_local: bool, path: str) -> Iterator[Any]:
    """Give the group at a folder or a URL, or None if there is none."""
    with storage_errors(f"read {quoted(path)}"):
        yield _open_group_if_any(Path(path) if is_local else path)


def _read_coordinate(location: Location) -> Iterator[Array]:
    """Yield the one-dimensional array that labels an axis in parts, decoded as xarray would decode it."""
    with storage_errors(f"read {quoted(location)}"):
        with ignoring_warnings():
            array = zarr.open_array(open_store(location), mode="r")
        for part in cut_into_parts(array):
            with ignoring_warnings():
                values = np.asarray(array[part])
                if values.dtype.kind == "T":  # NumPy's strings of variable width
                    values = values.astype(object)
                values = conventions.decode_coordinate(values, _attributes_with_fill(array))
            yield values


def stored_labels(provenance: dict[str, Any], location: Location) -> Sides:
    """Return the lazy labels of the result at `location`, given its "blockmm" attribute.

    The attribute's "labels" outline says which sides have labels, and names the file that holds them.
    """
    outline = provenance.get("labels")
    if not outline:
        return UNLABELLED
    return decode_labels(outline, partial(_opened, _join(location, outline["file"])))


@contextmanager
def _opened(location: Location) -> Iterator[IO[bytes]]:
    with storage_errors(f"read {quoted(location)}"):
        if isinstance(location, Path):
            opened = location.open("rb")
        else:
            files, path = remote.filesystem(location)
            opened = files.open(path, "rb", block_size=remote.STREAM_BLOCK_BYTES)
        with opened as file:
            yield file
