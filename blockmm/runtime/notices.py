"""Tell the user, once, that the precision they chose gains nothing on a device."""

from blockmm.errors import log
from blockmm.kernels.advice import precision_notice
from blockmm.kernels.base import Kernel
from blockmm.planning.machine import Machine


class PrecisionNotices:
    """Remembers what it has said, since one call may run many products and passes."""

    def __init__(self) -> None:
        self._given: set[tuple[str, str]] = set()

    def give(self, kernel: Kernel, sides: tuple[int, int, int], machine: Machine) -> None:
        """Warn of each device on which steps with these sides gain nothing from the kernel's precision.

        A *step* is one product on a device, and `sides` are its rows, depth and columns.
        """
        for processor in machine.lanes:
            notice = precision_notice(kernel, sides, processor)
            if notice and (processor.name, notice) not in self._given:
                self._given.add((processor.name, notice))
                log.warning("%s %s", processor.name, notice)
