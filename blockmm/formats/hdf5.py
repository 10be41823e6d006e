"""Open datasets in HDF5 files, including NetCDF-4 and MATLAB v7.3, which are built on HDF5.

This module finds the dataset that is meant, and its labels. One that lies in its file as NumPy would hold it
is read by offset, without the HDF5 library, and `hdf5_source.py` reads any other.

A dimension scale is a dataset that is attached to an axis of another, and holds its coordinates.
"""

import os
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, log, quoted, storage_errors
from blockmm.formats import anndata, conventions, netcdf
from blockmm.formats.files import open_raw
from blockmm.formats.hdf5_source import DatasetSource, is_dataset, open_hdf5, require_filters, storage_layout
from blockmm.formats.hdf5_vector import ChunkedVector, plain_chunk_offsets
from blockmm.formats.request import Request, member_name, sparse_refusal
from blockmm.formats.sliced import open_sliced
from blockmm.formats.sparse import missing_vector, open_sparse
from blockmm.formats.stored_array import stored_array
from blockmm.matrix.labels import Labels, cut_into_parts
from blockmm.matrix.matrix import Matrix
from blockmm.util.dtypes import Array, DType, native_numeric

_MAGIC = b"\x89HDF\r\n\x1a\n"
_MATLAB_NUMERIC_CLASSES = ("double", "single", "int", "uint", "logical")


def recognizes(path: Path, head: bytes) -> bool:
    """Look for the signature at 0, 512, 1024, 2048 and so on. It may follow a user block, as in MATLAB."""
    with path.open("rb", buffering=0) as file:
        for offset in (0, *(1 << bits for bits in range(9, path.stat().st_size.bit_length()))):
            file.seek(offset)
            if file.read(len(_MAGIC)) == _MAGIC:
                return True
    return False


def open_file(path: Path, request: Request) -> Matrix:
    """Open the dataset that `request` means, as MATLAB or NetCDF would show it: labelled and unpacked."""
    with open_hdf5(path) as file:
        dataset, name = _choose_dataset(file, quoted(path), request)
        if anndata.sparse_kind(dataset):
            return _open_sparse(dataset, name, can_reopen=True)
        if "MATLAB_class" in dataset.attrs:
            # MATLAB stores arrays by column, so the dataset has the axes in the opposite order.
            if dataset.ndim < 3:
                return _open_stored(dataset, name, request, dataset.shape).T
            return _open_stored(dataset, name, request, dataset.shape[::-1], is_reversed=True)
        shape = netcdf.full_shape(dataset)
        matrix = _open_stored(dataset, name, request, shape)
        axis_labels = _anndata_labels(dataset, dataset.shape) or [
            _scale_labels(netcdf.scale_of(dataset, axis), side) for axis, side in enumerate(shape)
        ]
        return conventions.decode_matrix(
            matrix.labelled(*axis_labels), dataset.attrs, netcdf.default_fill(dataset)
        )


def _open_sparse(group: Any, name: str, can_reopen: bool) -> Matrix:
    """Open a sparse matrix as AnnData stores one, with its labels."""

    def open_vector(key: str) -> Matrix:
        if not is_dataset(group.get(key)):
            raise missing_vector(name, key)
        vector = group[key]
        if not can_reopen:
            return _open_held(vector, name)
        if (offsets := plain_chunk_offsets(vector)) is not None:
            return Matrix(ChunkedVector(vector, name, offsets), is_vector=True)
        return _open_stored(vector, name, Request(), vector.shape)

    matrix = open_sparse(name, str(anndata.sparse_kind(group)), group.attrs.get("shape", ()), open_vector)
    labels = _anndata_labels(group, matrix.shape) if can_reopen else None
    return matrix.labelled(*labels) if labels else matrix


def _anndata_labels(node: Any, shape: tuple[int, ...]) -> list[Labels] | None:
    open_group = partial(_opened_group, Path(node.file.filename).absolute())
    return anndata.find_labels(node.name, shape, open_group)


@contextmanager
def _opened_group(path: Path, key: str) -> Iterator[Any]:
    """Give the group at `key` in a file, or None if there is none."""
    with storage_errors(f"read {member_name(quoted(path), key)}"), open_hdf5(path) as file:
        node = file.get(key)
        yield None if is_dataset(node) else node


def _scale_labels(scale: Any, side: int) -> Labels:
    """Return the labels that a dimension scale gives to an axis of length `side`.

    A scale of another shape, such as the edges of bins or a grid, gives none.
    """
    if scale is None:
        return Labels()
    dimension = scale.name.rpartition("/")[2]
    if netcdf.is_only_a_dimension(scale):
        return Labels(None, dimension)
    # Only numbers and strings can be labels.
    is_plain = scale.dtype.kind in "biuf" or sys.modules["h5py"].check_string_dtype(scale.dtype)
    shape = scale.shape[:1] if _is_characters(scale) else scale.shape
    if not is_plain or shape != (side,):
        return Labels()
    return Labels(partial(_read_coordinate, Path(scale.file.filename).absolute(), scale.name), dimension)


def _is_characters(dataset: Any) -> bool:
    """Tell whether a dataset has each string as a row of characters, as classic NetCDF must."""
    return bool(dataset.ndim == 2 and dataset.dtype == "S1")


def _read_coordinate(path: Path, key: str) -> Iterator[Array]:
    """Yield a dimension scale in parts, with text decoded, packed numbers unpacked and times as dates."""
    with storage_errors(f"read {member_name(quoted(path), key)}"), open_hdf5(path) as file:
        dataset = file[key]
        packing = {name: dataset.attrs[name] for name in conventions.PACKING if name in dataset.attrs}
        time_units = {name: _text_attribute(dataset, name) for name in ("units", "calendar")}
        readable = dataset.asstr(errors="replace") if dataset.dtype.kind in "OS" else dataset
        for part in cut_into_parts(dataset):
            if _is_characters(dataset):
                yield np.array([b"".join(row) for row in dataset[part].tolist()], bytes)
            else:
                yield conventions.decode_coordinate(readable[part], packing | time_units)


def open_object(node: Any, request: Request) -> Matrix:
    """Open an h5py dataset, or one from a group, with the shape and the values that slicing it would give."""
    if not node.id.valid:
        raise InputError("the h5py object's file is closed: keep it open, or give 'path:name' instead")
    name = quoted(node.file.filename)
    if is_dataset(node) or (anndata.sparse_kind(node) and request.key is None):
        dataset = node
        name = member_name(name, node.name or "")
        request.require_no_key(name)
    else:
        dataset, name = _choose_dataset(node, name, request)
    if anndata.sparse_kind(dataset):
        return _open_sparse(dataset, name, _can_reopen(dataset))
    if conventions.is_scaled(dataset.attrs):
        log.warning("%s is packed, and is used as stored: give 'path:name' to have it unpacked", name)
    # Reading by path needs no open handle. Failing that, the caller's own object is sliced.
    if not _can_reopen(dataset):
        return _open_held(dataset, name)
    matrix = _open_stored(dataset, name, request, tuple(dataset.shape or ()))
    labels = _anndata_labels(dataset, dataset.shape)
    return matrix.labelled(*labels) if labels else matrix


def _open_held(dataset: Any, name: str) -> Matrix:
    """Open a dataset that is read through the caller's own handle, which must stay open."""
    require_filters(dataset, name)
    identity: Hashable = (dataset.id.fileno, hash(dataset))
    return open_sliced(dataset, name, storage_layout(dataset), identity)


def _can_reopen(dataset: Any) -> bool:
    """Tell whether opening the dataset's file by name would give the same content, now and later."""
    file = dataset.file
    with suppress(OSError):
        # "sec2" is HDF5's driver for an ordinary file on disk.
        if file.driver == "sec2" and file.mode == "r" and dataset.name:
            return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename))
    return False


def _text_attribute(node: Any, attribute: str) -> str:
    value = node.attrs.get(attribute, "")
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _is_sparse(node: Any) -> bool:
    """Tell whether a group is a sparse matrix of MATLAB's or of AnnData's."""
    return "MATLAB_sparse" in node.attrs or anndata.sparse_kind(node) is not None


def _listed_shape(node: Any) -> tuple[int, ...] | None:
    """Return the shape to show in a list of the file's arrays, or None if the node is no array of numbers."""
    if _is_sparse(node):
        if "jc" in node:  # MATLAB's pointers to the start of each column
            return int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
        return tuple(int(side) for side in node.attrs.get("shape", ()))
    if (
        not is_dataset(node)
        or node.shape is None
        or node.dtype.kind in "OSU"
        or netcdf.is_only_a_dimension(node)
    ):
        return None
    if matlab_class := _text_attribute(node, "MATLAB_class"):
        is_numeric = matlab_class.startswith(_MATLAB_NUMERIC_CLASSES) and "MATLAB_empty" not in node.attrs
        return tuple(node.shape[::-1]) if is_numeric else None
    return tuple(node.shape)


def _choose_dataset(group: Any, container: str, request: Request) -> tuple[Any, str]:
    """Return the dataset that `request` means within a file or a group, and its name for messages."""
    shapes: dict[str, tuple[int, ...]] = {}
    stored_keys: dict[str, str] = {}  # NetCDF stores some variables under another name than the user's

    def add_candidate(stored_key: str, node: Any) -> None:
        # MATLAB keeps the contents of cell arrays and objects in these groups.
        is_internal_to_matlab = stored_key.startswith(("#refs#", "#subsystem#"))
        if not is_internal_to_matlab and (shape := _listed_shape(node)) is not None:
            key = netcdf.plain_name(stored_key)
            shapes[key] = shape
            stored_keys[key] = stored_key

    if request.key:
        # Asking by name follows links, which a walk does not, and spares a walk through a large file.
        for stored_key in (request.key, netcdf.stored_name(request.key)):
            if (node := group.get(stored_key)) is not None:
                add_candidate(stored_key, node)
    if not shapes:
        group.visititems(add_candidate)
    key = replace(request, key=request.key and netcdf.plain_name(request.key)).choose(container, shapes)
    node = group[stored_keys[key]]
    if "MATLAB_sparse" in node.attrs:
        raise sparse_refusal(member_name(container, key))
    if request.key is None and _is_part_of_frame(node):
        raise InputError(
            f"{container} holds a pandas frame whose columns are stored apart, by type: "
            "pass pandas.read_hdf(path), or store that with to_parquet"
        )
    return node, member_name(container, key)


def _is_part_of_frame(dataset: Any) -> bool:
    """Tell whether a dataset has only some columns of a pandas frame, which stores a block for each type."""
    attributes = dataset.parent.attrs
    return bool("pandas_type" in attributes and attributes.get("nblocks", 1) != 1)


def _open_stored(
    dataset: Any, name: str, request: Request, shape: tuple[int, ...], is_reversed: bool = False
) -> Matrix:
    """Open a dataset as an array of `shape`, in a way that does not need its file to stay open.

    `is_reversed` says that `shape` has the dataset's axes in the opposite order, as for MATLAB.
    """
    dtype = _as_complex_if_pairs(request.type_of(dataset.dtype))
    native_numeric(dtype, name)  # refuses a type that cannot be multiplied
    if dtype.metadata is not None:
        # h5py marks enumerations and the like on the type, which would otherwise travel on into results.
        dtype = np.dtype(dtype.str)
    if (offset := _plain_offset(dataset)) is not None:
        order = "F" if is_reversed else "C"
        return open_raw(Path(dataset.file.filename), name, shape, dtype, offset, order)
    require_filters(dataset, name)
    return stored_array(
        name, shape, "C", lambda sides: DatasetSource(dataset, name, sides, dtype, shape, is_reversed)
    )


def _as_complex_if_pairs(dtype: DType) -> DType:
    """Return the complex type for records of "real" and "imag", as MATLAB writes, and any other as it is."""
    if dtype.names != ("real", "imag"):
        return dtype
    part = dtype[0]
    if part.kind == "f" and part.itemsize in (4, 8) and dtype == np.dtype([("real", part), ("imag", part)]):
        return np.dtype(f"{part.byteorder}c{2 * part.itemsize}")
    return dtype


def _plain_offset(dataset: Any) -> int | None:
    """Return the dataset's offset in its file, if it lies there exactly as NumPy would hold it."""
    if dataset.chunks or dataset.is_virtual or dataset.external or not dataset.size:
        return None
    as_numpy_has_it = sys.modules["h5py"].h5t.py_create(dataset.dtype, logical=True)
    if dataset.id.get_storage_size() != dataset.nbytes or dataset.id.get_type() != as_numpy_has_it:
        return None
    offset: int | None = dataset.id.get_offset()
    return offset
