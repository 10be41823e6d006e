"""Every form of result, with a NumPy reference for each. The contract is in test_forms and test_cluster."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from blockmm.api.running import open_runtime
from blockmm.execute import execute
from blockmm.forms.dense import DenseForm
from blockmm.forms.threshold import ThresholdForm
from blockmm.forms.topk import TopKForm
from blockmm.options import Options
from blockmm.product import Product
from tests.support.logsumexp import LogSumExp


class FormCase(NamedTuple):
    make: Callable
    found: Callable  # the arrays of its result
    expected: Callable  # the same, from the whole product

    def run(self, a, b, out=None, **keywords):
        options = Options.parse(keywords)
        with open_runtime(options) as runtime:
            return execute(Product.of(a, b, out, options, self.make), runtime, options)

    def check(self, result, product):
        for found, expected in zip(self.found(result), self.expected(product), strict=True):
            np.testing.assert_allclose(found[...], expected, rtol=1e-6)


FORMS = {
    "dense": FormCase(DenseForm, lambda result: [result.array], lambda c: [c]),
    "topk": FormCase(
        partial(TopKForm.of, k=3, exclude_self=False),
        lambda result: [result.indices, result.values],
        lambda c: [np.argsort(-c, stable=True)[:, :3], -np.sort(-c)[:, :3]],
    ),
    "threshold": FormCase(
        partial(ThresholdForm.of, minimum=20, absolute=False, upper=False),
        lambda result: [result.rows, result.columns, result.values],
        lambda c: [*np.nonzero(c >= 20), c[c >= 20]],
    ),
    "logsumexp": FormCase(LogSumExp, lambda result: [result.array], lambda c: [np.logaddexp.reduce(c, 1)]),
}
