"""Define `matmul` and `chain`, which keep every entry of a product."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from blockmm.algorithms.chain import Chain
from blockmm.algorithms.lazy_operands import is_lazy_product
from blockmm.api.keywords import Location, public
from blockmm.api.running import open_runtime, run
from blockmm.errors import InputError
from blockmm.formats.opening import open_matrix
from blockmm.forms.dense import DenseForm
from blockmm.options import Options
from blockmm.product import Product
from blockmm.results.dense import Result
from blockmm.runtime.progress import ProgressOption
from blockmm.util.units import Budget


@public
def matmul(
    a: object,
    b: object,
    out: object = None,
    *,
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
    alpha: complex = 1,
    beta: complex = 1,
    addend: object = None,
    chunks: int | tuple[int, ...] | None = None,
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = False,
    trace: Location | None = None,
    progress: ProgressOption = None,
) -> Result:
    """Compute `a @ b` within memory budgets, on every idle GPU or else on the CPU.

    A stored result appears only once it is complete. If a run is cut short, the same call goes on from where
    it stopped.

    Parameters
    ----------
    a, b : path, array or Matrix
        The matrices or vectors, as anything that `open_matrix` takes. Either may be a lazy product, such as a
        map of `x.pairwise()`, which is not stored if the other is thin.
    out : path, array or tensor, optional
        The path or URL of a zarr array, a path that ends in .npy, or an array or tensor to fill. By default
        the result is a new array in memory.

    Returns
    -------
    Result
        The product, which can be indexed like an array. Its `stats` tell how the run went.

    Examples
    --------
    >>> import blockmm
    >>> np.save("a.npy", np.array([[1.0, 2.0], [3.0, 4.0]]))
    >>> np.save("b.npy", np.array([[1.0, 0.0], [1.0, 1.0]]))
    >>> c = blockmm.matmul("a.npy", "b.npy", "c.zarr", host_memory="1GB")
    >>> c[:]
    array([[3., 2.],
           [7., 4.]])

    The product of a matrix's transpose with the matrix needs no transposed copy:

    >>> blockmm.matmul("a.npy", "a.npy", transpose_a=True)[:]
    array([[10., 14.],
           [14., 20.]])
    """
    options = Options.parse(locals())
    if is_lazy_product(a) or is_lazy_product(b):
        with open_runtime(options) as runtime:
            return Chain.of_two(a, b, out, runtime, options).run_as_matmul()
    result: Result = run(Product.of(a, b, out, options, partial(DenseForm.of, options=options)), options)
    return result


@public
def chain(
    matrices: Sequence[object],
    out: object = None,
    *,
    devices: str | Sequence[object] | None = None,
    device_memory: Budget | None = None,
    host_memory: Budget | None = None,
    storage_rate: Budget | None = None,
    tile: tuple[int, int, int] | None = None,
    client: Any = None,
    precision: str = "full",
    strassen: int = 0,
    dtype: Any = None,
    alpha: complex = 1,
    beta: complex = 1,
    addend: object = None,
    chunks: int | tuple[int, ...] | None = None,
    compressor: Any = None,
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = False,
    trace: Location | None = None,
    progress: ProgressOption = None,
) -> Result:
    """Multiply several matrices in the order that takes the least arithmetic, as `np.linalg.multi_dot` does.

    Parameters
    ----------
    matrices : list
        Two or more matrices, each as anything that `open_matrix` takes.
    out : path, array or tensor, optional
        The path or URL of a zarr array, a path that ends in .npy, or an array or tensor to fill. By default
        the result is a new array in memory.

    Returns
    -------
    Result
        The product of them all. Its `plan.order` shows the order that was chosen.

    Examples
    --------
    >>> import blockmm
    >>> product = blockmm.chain([np.ones((3, 4)), np.ones((4, 5)), np.ones((5, 1))])
    >>> product.plan.order
    'A (B C)'
    >>> product[:, 0]
    array([20., 20., 20.])
    """
    options = Options.parse(locals())
    if not isinstance(matrices, list | tuple) or len(matrices) < 2:
        raise InputError("chain takes a list of two or more matrices")
    factors = [open_matrix(matrix) for matrix in matrices]
    with open_runtime(options) as runtime:
        return Chain(factors, out, runtime, options).run()
