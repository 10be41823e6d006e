"""Define `topk` and `threshold`, which keep only some entries of a product."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from blockmm.algorithms.one_matrix import selecting_product
from blockmm.algorithms.tabulate import tabulate
from blockmm.api.keywords import Location, public
from blockmm.api.running import open_runtime, run
from blockmm.forms.base import Form
from blockmm.forms.threshold import ThresholdForm
from blockmm.forms.topk import TopKForm
from blockmm.options import Options
from blockmm.results.selections import Entries, TopK
from blockmm.runtime.progress import ProgressOption
from blockmm.store.opening import is_table
from blockmm.util.units import Budget


@public
def topk(
    a: object,
    b: object = None,
    out: object = None,
    *,
    k: int,
    exclude_self: bool = False,
    absolute: bool = False,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    tile: tuple[int, int, int] | None = None,
    client: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: str = "full",
    strassen: int = 0,
    dtype: Any = None,
    metric: str = "dot",
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = False,
    trace: Location | None = None,
    progress: ProgressOption = None,
) -> TopK:
    """Find the `k` largest entries of each row of `a @ b`, and their columns, without storing the product.

    With a `metric` this is an exact search for nearest neighbours, among the columns of `b` for each row of
    `a`. With `metric="euclidean"` it keeps the smallest distances.

    Parameters
    ----------
    a : path, array or Matrix
        The queries, one in each row, as anything that `open_matrix` takes.
    b : path, array or Matrix, optional
        The vectors to search, one in each column. If they are rows, pass `transpose_b=True`. Without `b`, the
        entries of `a` itself are searched, and NaN marks those to leave out. Then the largest are kept, or
        the smallest if `a` is the unmapped distances from `x.pairwise()`.
    out : path, optional
        The path or URL of a zarr group, or a .csv, .tsv or .parquet file. By default the result is in memory.
    k : int
        How many entries to keep of each row.
    exclude_self : bool, default False
        Never choose the diagonal or, if `a` is a subset of the vectors that are searched, the query itself.
    absolute : bool, default False
        Compare magnitudes. The values that are kept still have their signs.

    Returns
    -------
    TopK
        Its `indices` and `values` have `k` columns, with each row's best first.

    Examples
    --------
    Find each point's nearest other point:

    >>> import blockmm
    >>> points = np.array([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
    >>> nearest = blockmm.topk(points, points.T, k=1, metric="euclidean", exclude_self=True)
    >>> nearest.indices.tolist()
    [[1], [2], [1]]
    >>> nearest.values.round(3).tolist()
    [[5.0], [1.0], [1.0]]
    """
    options = Options.parse(locals())
    form = partial(TopKForm.of, k=k, exclude_self=exclude_self, absolute=absolute)
    result: TopK = _select(a, b, out, options, form)
    return result


@public
def threshold(
    a: object,
    b: object = None,
    out: object = None,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    absolute: bool = False,
    upper: bool = False,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    tile: tuple[int, int, int] | None = None,
    client: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: str = "full",
    strassen: int = 0,
    dtype: Any = None,
    metric: str = "dot",
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = False,
    trace: Location | None = None,
    progress: ProgressOption = None,
) -> Entries:
    """Find the entries of `a @ b` that are at least `minimum`, or the distances that are at most `maximum`.

    The product is never stored, so this finds all similar pairs among very many vectors.

    Parameters
    ----------
    a : path, array or Matrix
        The left matrix, with one vector in each row, as anything that `open_matrix` takes.
    b : path, array or Matrix, optional
        The right matrix, with one vector in each column. If they are rows, pass `transpose_b=True`. Without
        `b`, the entries of `a` itself are searched, and NaN marks those to leave out.
    out : path, optional
        The path or URL of a zarr group, or a .csv, .tsv or .parquet file. By default the result is in memory.
    minimum : float, optional
        The least value to keep, for products and similarities.
    maximum : float, optional
        The greatest distance to keep, with `metric="euclidean"`.
    absolute : bool, default False
        Compare magnitudes. The values that are kept still have their signs.
    upper : bool, default False
        Keep only the entries above the diagonal, so that each pair appears once. For two subsets of one
        matrix, keep the pairs whose second vector comes later in that matrix.

    Returns
    -------
    Entries
        Its `rows`, `columns` and `values` have one item for each entry that was kept.

    Examples
    --------
    Find near-duplicates, by their ids:

    >>> import blockmm
    >>> vectors = np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 0.1]])
    >>> x = blockmm.open_matrix(vectors, row_labels=["cat", "car", "kitten"])
    >>> blockmm.threshold(x, x.T, minimum=0.9, metric="cosine", upper=True).to_pandas().round(3)
       row  column  value
    0  cat  kitten  0.995
    """
    options = Options.parse(locals())
    form = partial(ThresholdForm.of, minimum=minimum, maximum=maximum, absolute=absolute, upper=upper)
    result: Entries = _select(a, b, out, options, form)
    return result


def _select(a: object, b: object, out: object, options: Options, form: Callable[..., Form]) -> Any:
    """Run `topk` or `threshold`, whose result may also be written as a table."""
    if not is_table(out):
        return run(selecting_product(a, b, out, options, form), options)
    with open_runtime(options) as runtime:
        return tabulate(partial(selecting_product, a, b, options=options, form=form), out, runtime, options)
