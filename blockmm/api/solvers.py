"""Define `operator` and `svd`, which go through one matrix many times."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from blockmm.algorithms.pass_setup import open_two_dimensional
from blockmm.algorithms.svd.driver import Svd
from blockmm.api.keywords import Location, public
from blockmm.api.running import open_runtime
from blockmm.options import Options
from blockmm.results.factors import Factors
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.local import LocalRuntime
from blockmm.runtime.progress import ProgressOption
from blockmm.util.units import Budget

if TYPE_CHECKING:
    from blockmm.algorithms.operator import Operator


@public
def operator(
    x: object,
    *,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    precision: str = "full",
    trace: Location | None = None,
) -> "Operator":
    """Wrap `x` as a `scipy.sparse.linalg.LinearOperator`, which caches as much of it as the budgets allow.

    Use it for many products with one matrix, as an iterative solver makes. Use it in a `with` block, or
    `close` it, to free its memory and its GPUs, and to write any trace.

    Parameters
    ----------
    x : path, array or Matrix
        The matrix, as anything that `open_matrix` takes. Of a lazy product the operands are cached, and the
        entries are computed again for each vector. Where reading them would be quicker, they are stored once
        instead, with a notice.

    Returns
    -------
    Operator
        A `LinearOperator` that also has `gram`, `stats` and `close`.

    Examples
    --------
    Solve a least-squares problem whose matrix is in a file:

    >>> import blockmm
    >>> from scipy.sparse.linalg import lsqr
    >>> np.save("x.npy", np.array([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]]))
    >>> with blockmm.operator("x.npy") as op:
    ...     weights = lsqr(op, np.array([1.0, 3.0, 5.0]))[0]
    >>> weights.round(3)
    array([1., 2.])
    """
    options = Options.parse(locals())
    # This is imported only here, so that importing this module does not load scipy's solvers.
    from blockmm.algorithms.operator import Operator

    return Operator.of(open_two_dimensional(x), LocalRuntime(Hardware(options)), options)


@public
def svd(
    x: object,
    out: object = None,
    *,
    k: int,
    tol: float | None = None,
    seed: int = 0,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    client: Any = None,
    precision: str = "full",
    dtype: Any = None,
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    progress: ProgressOption = None,
    trace: Location | None = None,
) -> Factors:
    """Find the `k` largest singular values of `x` and their vectors, so that `x ≈ u * s @ vt`.

    Of a standardised matrix this is principal component analysis (PCA).

    Parameters
    ----------
    x : path, array or Matrix
        The matrix, as anything that `open_matrix` takes.
    out : path, optional
        The path or URL of a zarr group. With it the vectors need not fit in memory, and a run that is cut
        short goes on from where it stopped. By default the result is in memory.
    k : int
        How many singular values to find.
    tol : float, optional
        Stop when each residual is under `tol` times its value. The default makes the values right to about
        rounding.
    seed : int, default 0
        The seed of the random vectors from which the solver starts.

    Returns
    -------
    Factors
        It has `u`, `s`, `vt`, `residuals` and `explained_variance_ratio`. If `x` is standardised, it also has
        the `mean` and `scale` with which to project new rows.

    Examples
    --------
    >>> import blockmm
    >>> blockmm.svd(np.diag([1.0, 3.0, 2.0]), k=2).s.round(3)
    array([3., 2.])

    One principal component explains two columns that are proportional:

    >>> x = blockmm.open_matrix(np.array([[1.0, 10.0], [2.0, 20.0], [6.0, 60.0]]))
    >>> pca = blockmm.svd(x.standardize(), k=1)
    >>> pca.explained_variance_ratio.round(3), pca.mean
    (array([1.]), array([ 3., 30.]))
    """
    options = Options.parse(locals())
    matrix = open_two_dimensional(x)
    with open_runtime(options) as runtime:
        return Svd(matrix, out, k, tol, seed, runtime, options).run()
