"""Multiply dense matrices too large for a GPU or for RAM, file to file."""

import importlib
from typing import TYPE_CHECKING, Any

from blockmm.errors import BlockmmError, VerificationError

if TYPE_CHECKING:
    from blockmm.api import chain, matmul, operator, plan, svd, threshold, topk, verify
    from blockmm.formats.opening import open_matrix
    from blockmm.results.opening import open_result

__version__ = "0.2.0"
__all__ = [
    "BlockmmError",
    "VerificationError",
    "chain",
    "matmul",
    "open_matrix",
    "open_result",
    "operator",
    "plan",
    "svd",
    "threshold",
    "topk",
    "verify",
]
# These functions are taken from their own modules, since importing `blockmm.api` imports torch.
_WITHOUT_TORCH = {"open_matrix": "blockmm.formats.opening", "open_result": "blockmm.results.opening"}


def __getattr__(name: str) -> Any:
    """Import a public function on first use, so that `--help` does not wait seconds for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'blockmm' has no attribute {name!r}")
    module = importlib.import_module(_WITHOUT_TORCH.get(name, "blockmm.api"))
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
