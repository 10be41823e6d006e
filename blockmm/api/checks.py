"""Define `verify`, which checks a finished product against its inputs."""

from blockmm.algorithms.verify import options_for, provenance_of, verify_result
from blockmm.api.keywords import public
from blockmm.api.running import open_runtime
from blockmm.util.units import Budget
from blockmm.verification.report import Verification


@public
def verify(
    a: object,
    b: object,
    c: object,
    *,
    host_memory: Budget | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: str | None = None,
    strassen: int | None = None,
    metric: str | None = None,
    alpha: complex | None = None,
    beta: complex | None = None,
    addend: object = None,
) -> Verification:
    """Check that `c` is the product of `a` and `b`, in O(n²) operations.

    A result that blockmm wrote records the options that it was made with, and those are the defaults here.
    For another tool's result, give `precision` and `strassen` unless it is a classical product in full
    precision.

    Parameters
    ----------
    a, b : path, array or Matrix
        The inputs, as anything that `open_matrix` takes.
    c : path, array or Result
        The product to check.

    Returns
    -------
    Verification
        Its `sensitivity` is the size of an error in one entry that would have been seen.

    Raises
    ------
    VerificationError
        If `c` is wrong by more than rounding explains. It has the `rows` and `columns` that are wrong.

    Examples
    --------
    >>> import blockmm
    >>> a = np.arange(9.0).reshape(3, 3)
    >>> c = a @ a
    >>> blockmm.verify(a, a, c).sensitivity < 1e-6
    True
    >>> c[1, 2] += 1
    >>> try:
    ...     blockmm.verify(a, a, c)
    ... except blockmm.VerificationError as error:
    ...     print(error.rows, error.columns)
    (1,) (2,)
    """
    # This comes first, so that it holds only the arguments. Those that are None default to what `c` records.
    arguments = dict(locals())
    provenance = provenance_of(c)
    options = options_for(provenance, arguments)
    with open_runtime(options) as runtime:
        return verify_result(a, b, c, provenance, runtime, options)
