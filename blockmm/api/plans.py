"""Define `plan`, which tells what a product or a selection would do without running it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from blockmm.algorithms.chain import Chain
from blockmm.algorithms.lazy_operands import is_lazy_product
from blockmm.algorithms.one_matrix import selecting_product
from blockmm.api.keywords import Location, public
from blockmm.api.running import open_runtime
from blockmm.errors import InputError, log
from blockmm.forms.base import Form
from blockmm.forms.dense import DenseForm
from blockmm.forms.threshold import ThresholdForm
from blockmm.forms.topk import TopKForm
from blockmm.matrix.described import described
from blockmm.options import Options, options_of
from blockmm.planning.plan import LocalPlan, Plan
from blockmm.planning.search import runners_up
from blockmm.product import Product
from blockmm.runtime.progress import ProgressOption
from blockmm.runtime.strategy import choose_plan
from blockmm.store.journal import History
from blockmm.store.opening import is_table
from blockmm.util.units import Budget


@public
def plan(
    a: object,
    b: object = None,
    out: object = None,
    *,
    machine: str | None = None,
    k: int | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    exclude_self: bool = False,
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
) -> Plan:
    """Return the plan that `matmul`, `topk` or `threshold` would follow, without computing anything.

    Only headers are read, and a sample of a large input to time its storage.

    Parameters
    ----------
    a, b : path, array, Matrix or str
        The matrices, as anything that `open_matrix` takes, or as descriptions such as "70711x70711:float32".
        Leave out `b` to plan a search of one matrix.
    out : path, array or tensor, optional
        Where the result would go. Nothing is created there. By default the plan is for a zarr result.
    machine : str, optional
        Plan for these GPUs, such as "10xRTX3080", in place of this machine's.
    k : int, optional
        Plan `topk` with this `k`.
    minimum, maximum : float, optional
        Plan `threshold` with this limit.
    exclude_self, absolute, upper : bool, default False
        As in `topk` and `threshold`.

    Returns
    -------
    Plan
        Print it for a summary. Its figures include `seconds`, `limited_by`, `host_bytes` and `bytes_read`.

    Examples
    --------
    >>> import blockmm
    >>> planned = blockmm.plan("20000x5000:float32", "5000x10000:float32", machine="2xA100")
    >>> planned.shape, len(planned.devices)
    ((20000, 10000), 2)
    """
    options = Options.parse(locals())
    is_topk = k is not None
    is_threshold = minimum is not None or maximum is not None
    is_selection = is_topk or is_threshold
    if is_topk and is_threshold:
        raise InputError("k plans topk and minimum plans threshold: give one of them")
    if b is None and not is_selection:
        raise InputError("give b to plan a product, or k, minimum or maximum to plan a search of one matrix")
    if machine and (options.devices or options.client):
        raise InputError("machine stands in for the devices and the cluster: leave those out")
    if is_selection:
        _refuse_dense_options(options)
    is_ignored = {
        "exclude_self": exclude_self and not is_topk,
        "trace": bool(trace),
        "absolute": absolute and not is_selection,
        "upper": upper and not is_threshold,
    }
    for name in is_ignored:
        if is_ignored[name]:
            log.warning("%s does not apply to this plan, and is ignored", name)

    form: Callable[..., Form]
    if is_topk:
        form = partial(TopKForm.of, k=k, exclude_self=exclude_self, absolute=absolute)
    elif is_threshold:
        form = partial(ThresholdForm.of, minimum=minimum, maximum=maximum, absolute=absolute, upper=upper)
    else:
        form = partial(DenseForm.of, options=options)
    # A table is made from a zarr result, so that is what gets planned.
    if out is None or (is_selection and is_table(out)):
        out = "result.zarr"
    # An operand that is itself a product makes a chain, whose plans are added up into one.
    if not is_selection and (is_lazy_product(a) or is_lazy_product(b)):
        with open_runtime(options, machine) as runtime:
            return Chain.of_two(described(a), described(b), out, runtime, options).plan().merged()
    make_product = selecting_product if is_selection else Product.of
    product = make_product(described(a), None if b is None else described(b), out, options, form)
    with open_runtime(options, machine) as runtime:
        # An empty history plans the whole product, whatever an earlier run may have finished.
        _, decided = choose_plan(product, runtime, History(), options.verify)
    if isinstance(decided, LocalPlan) and log.isEnabledFor(logging.INFO):
        for rival in runners_up(decided):
            log.info("runner-up: %s", rival)
    return decided


def _refuse_dense_options(options: Options) -> None:
    """Raise `InputError` if an option is set that `matmul` takes and the selections do not."""
    for name in options_of("plan").keys() - options_of("topk").keys():
        # The class's attributes are the options' defaults.
        if getattr(options, name) != getattr(Options, name):
            raise InputError(f"{name} is for matmul, and k or minimum plans a selection: leave it out")
