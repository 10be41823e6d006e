"""Multiply dense matrices too large for a GPU or for RAM, file to file."""

import importlib
from typing import TYPE_CHECKING, Any

from blockmm.errors import BlockmmError, VerificationError

if TYPE_CHECKING:
    from blockmm.api import chain, matmul, operator, plan, svd, threshold, topk, verify
    from blockmm.formats.opening import open_matrix
    from blockmm.results.opening import open_result

__version__ = "0.1.0"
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
_WITHOUT_TORCH = {"open_matrix": "blockmm.formats.opening", "open_result": "blockmm.results.opening"}


def __getattr__(name: str) -> Any:
    """Importing torch takes seconds, which `--help` should not."""
    if name not in __all__:
        raise AttributeError(f"module 'blockmm' has no attribute {name!r}")
    return getattr(importlib.import_module(_WITHOUT_TORCH.get(name, "blockmm.api")), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
