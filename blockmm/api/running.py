"""Open the runtime that a call asks for, and run a product on it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from blockmm.execute import execute
from blockmm.options import Options
from blockmm.planning.gpus import describe_machine
from blockmm.product import Product
from blockmm.runtime.base import Runtime
from blockmm.runtime.hardware.discovery import Hardware
from blockmm.runtime.local import LocalRuntime


def open_runtime(options: Options, machine: str | None = None) -> AbstractContextManager[Runtime]:
    """Open the runtime that the options ask for: a Dask cluster, or else this machine.

    `machine` names an imaginary machine to plan for, such as "10xRTX3080".
    """
    if options.client is None:
        imaginary = describe_machine(machine) if machine else None
        return nullcontext(LocalRuntime(Hardware(options, imaginary)))
    # This is imported only here, so that a local run does not wait for the cluster's libraries.
    from blockmm.cluster.runtime import connected

    return connected(options)


def run(product: Product, options: Options) -> Any:
    """Compute a product where the options say."""
    with open_runtime(options) as runtime:
        return execute(product, runtime, options)
