"""What the driver needs of a place to compute: this machine, or a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from blockmm.forms.base import Writer
from blockmm.kernels.band import Direction
from blockmm.planning.pass_plan import PassPlan
from blockmm.planning.plan import Plan
from blockmm.product import Product
from blockmm.runtime.timeline import Timeline
from blockmm.store.journal import Checkpoint, History
from blockmm.util.budget import Budget
from blockmm.util.dtypes import Array

T = TypeVar("T")
Heartbeat = Callable[[], None]  # is called on the caller's thread a few times a second, and may raise to stop


class Passes(ABC):
    """Products of one matrix with thin blocks. What can be kept of the matrix is kept between them."""

    plan: PassPlan

    @abstractmethod
    def run(
        self,
        direction: Direction,
        block: Array,
        rows: range | None = None,
        heartbeat: Heartbeat = lambda: None,
    ) -> Array:
        """A V, Aᵀ W or Aᴴ A V; of all of A, or of some whole bands."""

    @abstractmethod
    def close(self) -> None:
        """Free all that it holds."""


class Runtime(ABC):
    """It reads its budgets once, and runs any number of products."""

    budget: Budget  # of this process's host memory
    shares_callers_memory: bool

    @abstractmethod
    def settings(self, product: Product) -> str:
        """What must match for a resumed run to reuse the journal's tiling."""

    @abstractmethod
    def plan(self, product: Product, history: History) -> Plan:
        """From headers and the record of hardware; touches no device."""

    @abstractmethod
    def prepare(self, product: Product, timeline: Timeline) -> Product:
        """The product with its operands ready to be read."""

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
        """Store and record whatever the checkpoint's history leaves of the product."""

    @abstractmethod
    def passes(self, product: Product, timeline: Timeline, keeps: bool) -> Passes:
        """Over the product's A, for blocks like its B. Nothing is held until the first of them."""

    @abstractmethod
    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function where the data is, with the host budget there and `arguments`."""
