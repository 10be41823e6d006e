"""The metrics by the names that users give. A new one is a line here, and a choice in `options.py`."""

from blockmm.metrics.base import Metric
from blockmm.metrics.cosine import Correlation, Cosine
from blockmm.metrics.dot import DotProduct
from blockmm.metrics.euclidean import Euclidean

METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (DotProduct("dot"), Cosine("cosine"), Correlation("correlation"), Euclidean("euclidean"))
}
