"""Open scipy's sparse arrays and matrices, and AnnData's objects, whether in memory or backed by a file."""

from dataclasses import replace
from typing import Any

from scipy.sparse import coo_array

from blockmm.errors import InputError
from blockmm.formats import ndarray
from blockmm.formats.opening import open_as_asked
from blockmm.formats.request import Request
from blockmm.formats.sparse import open_sparse
from blockmm.matrix.labels import Labels
from blockmm.matrix.matrix import Matrix


def open_object(source: Any, request: Request) -> Matrix:
    """Open a sparse array of scipy's, an `AnnData`, or the sparse `X` of one that is backed by a file."""
    name = f"the {type(source).__name__}"
    if hasattr(source, "obs_names"):
        return _open_anndata(source, name, request)
    request.require_no_key(name)
    if hasattr(source, "group"):  # A backed `X` wraps the HDF5 or zarr group that holds it.
        return open_as_asked(source.group, Request())
    return _open_scipy(source, name)


def _open_scipy(array: Any, name: str) -> Matrix:
    """Open CSR or CSC where it lies, and copy any other format once, to CSR."""
    if array.ndim > 2:
        raise InputError(f"{name} has {array.ndim} dimensions: reshape it to a matrix")
    is_vector = array.ndim == 1
    if array.format not in ("csr", "csc"):
        array = _checked(array).tocsr()
    shape = (1, *array.shape) if is_vector else array.shape
    matrix = open_sparse(
        name, array.format, shape, lambda key: ndarray.open_object(getattr(array, key), Request(), name)
    )
    return replace(matrix, is_vector=is_vector)


def _checked(array: Any) -> Any:
    """Return an array as COO whose indices are in range, since scipy's conversions would crash on others."""
    if array.format == "bsr":
        array.check_format(full_check=True)
    entries = array.tocoo()
    # The constructor checks the indices, which may have been changed since it last ran.
    return coo_array((entries.data, entries.coords), shape=entries.shape)


def _open_anndata(adata: Any, name: str, request: Request) -> Matrix:
    """Open `X`, or the array that has the request's key in a file, with the names of its rows and columns."""
    if adata.isbacked and adata.is_view:
        raise InputError(
            f"{name} is a view of a file, which anndata would load: open the whole, and subset that matrix"
        )
    observations, variables = Labels.of(adata.obs_names), Labels.of(adata.var_names)
    # Each array comes with the labels of its rows and of its columns. None leaves an array its own.
    arrays: dict[str, tuple[Any, Labels, Labels | None]] = {"X": (adata.X, observations, variables)}
    if adata.raw is not None:
        arrays["raw/X"] = adata.raw.X, observations, Labels.of(adata.raw.var_names)
    groups = {
        "layers": (observations, variables),
        "obsm": (observations, None),
        "obsp": (observations, observations),
        "varm": (variables, None),
        "varp": (variables, variables),
    }
    for group, names in groups.items():
        arrays |= {f"{group}/{key}": (array, *names) for key, array in getattr(adata, group).items()}
    shapes = {key: array.shape for key, (array, *_) in arrays.items() if array is not None}
    array, rows, columns = arrays[replace(request, key=request.key or "X").choose(name, shapes)]
    matrix = open_as_asked(array, Request())
    return matrix.labelled(rows, matrix.labels[1] if columns is None else columns)
