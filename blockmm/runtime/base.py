"""The contract of a place to compute, which is this machine or a cluster.

A `Product` is the request to compute C = A @ B. Its *tiling* is how a plan cuts it into pieces, which decides
the order of the additions. The *journal* logs finished work, and a `History` is what it says of earlier runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from blockmm.forms.base import Writer
from blockmm.kernels.band import Direction
from blockmm.matrix.matrix import Matrix
from blockmm.planning.pass_plan import PassPlan
from blockmm.planning.plan import Plan
from blockmm.product import Product
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, History
from blockmm.util.budget import Budget
from blockmm.util.dtypes import Array

T = TypeVar("T")
# A runtime calls this on its caller's thread a few times a second. It may raise, which stops the work.
Heartbeat = Callable[[], None]


class Passes(ABC):
    """Products of one large matrix A with many thin blocks of vectors, as iterative solvers need them.

    Each product is one *pass* over A in *bands* of whole rows. As much of A as fits stays in memory between
    the passes.
    """

    plan: PassPlan

    @property
    @abstractmethod
    def matrix(self) -> Matrix:
        """The matrix A. After the first pass, any means and scales that it needs have been measured."""

    @abstractmethod
    def run(
        self,
        direction: Direction,
        block: Array,
        rows: range | None = None,
        heartbeat: Heartbeat = lambda: None,
        sums_squares: bool = False,
    ) -> Array:
        """Return A @ block, Aᵀ @ block or Aᴴ @ A @ block, where A is the matrix or only some of its `rows`.

        Rows that start or end within a band still have all of that band read. With `sums_squares`, the
        squares of those rows' entries are added to the tally's `sum_of_squares` on the way.
        """

    def as_matrix(self) -> Matrix:
        """Return A as an operand for other products. It takes from memory any rows that are kept there."""
        return self.matrix

    @abstractmethod
    def close(self) -> None:
        """Free all that it holds."""


class Runtime(ABC):
    """A place that plans and computes products.

    It reads its budgets once, and then serves any number of products. For each, the driver calls `plan`,
    `prepare` and `compute` in turn.
    """

    budget: Budget  # of this process's host memory
    shares_callers_memory: bool  # and so can use operands and results that are in RAM

    @abstractmethod
    def settings(self, product: Product) -> str:
        """Return the settings that must be the same for a resumed run to reuse the journal's tiling."""

    @abstractmethod
    def plan(self, product: Product, history: History) -> Plan:
        """Plan what `history` leaves of a product, from headers and known rates. No device is touched."""

    @abstractmethod
    def prepare(self, product: Product, timeline: Timeline) -> Product:
        """Return the product with its operands ready to be read, which may mean measuring or loading them."""

    @abstractmethod
    def compute(
        self,
        product: Product,
        plan: Plan,
        writer: Writer,
        checkpoint: Checkpoint,
        timeline: Timeline,
        heartbeat: Heartbeat,
    ) -> None:
        """Compute, store and record whatever the checkpoint's history leaves of the product."""

    @abstractmethod
    def passes(self, product: Product, timeline: Timeline, keeps: bool) -> Passes:
        """Open passes over the product's A, for blocks like its B. They hold nothing until the first one.

        Only if it `keeps` does any of A stay in memory between them.
        """

    @abstractmethod
    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function where the data is, with the free bytes of the host budget there and `arguments`."""
