"""Define the public functions that compute.

Each checks its keywords by passing `locals()` to `Options.parse`. `matmul`, `topk` and `threshold` then
describe the job as a `Product` and execute it. They differ only in the product's form, which decides what is
kept of the result. The others hand over to a module in algorithms/.
"""

from blockmm.api.checks import verify
from blockmm.api.plans import plan
from blockmm.api.products import chain, matmul
from blockmm.api.selections import threshold, topk
from blockmm.api.solvers import operator, svd

__all__ = ["chain", "matmul", "operator", "plan", "svd", "threshold", "topk", "verify"]
