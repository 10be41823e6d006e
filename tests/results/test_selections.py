"""Selections as sparse graphs, and as tables that were copied or edited."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import blockmm
from tests.support.helpers import normal

X = normal((12, 5), dtype=float)
NAMES = [f"item {row}" for row in range(12)]
FRAME = pd.DataFrame(X, NAMES)


def every_pair(function, metric, out=None):
    if function == "topk":
        return blockmm.topk(X, X.T, out, k=12, metric=metric)
    bound = {"maximum": 99} if metric == "euclidean" else {"minimum": -99}
    return blockmm.threshold(X, X.T, out, metric=metric, **bound)


@pytest.mark.parametrize("metric", ["cosine", "correlation", "euclidean"])
@pytest.mark.parametrize("function", ["topk", "threshold"])
def test_distances_mean_the_same_for_both_selections(function, metric):
    found = every_pair(function, metric)
    distances = cdist(X, X, metric)
    values = distances if metric == "euclidean" else 1 - distances

    graph = found.to_scipy(distances=True)
    assert np.allclose(graph.data.reshape(12, 12), np.sort(distances))  # nearest first, with zeros kept
    assert np.allclose(graph.toarray(), distances)
    assert np.allclose(found.to_scipy(distances=False).toarray(), values)
    assert np.allclose(found.to_scipy().toarray(), distances if function == "topk" else values)


@pytest.mark.parametrize("function", ["topk", "threshold"])
def test_dot_products_are_no_distances(function):
    found = every_pair(function, "dot")
    assert np.allclose(found.to_scipy().toarray(), X @ X.T)
    with pytest.raises(ValueError, match="dot products are not distances"):
        found.to_scipy(distances=True)


@pytest.mark.parametrize("ending", [".csv", ".tsv", ".parquet"])
def test_a_table_opens_after_a_plain_copy(ending, notices):
    best = blockmm.topk(FRAME, X.T, "best" + ending, k=3, metric="cosine")
    near = blockmm.threshold(FRAME, FRAME.T, "near" + ending, maximum=2, metric="euclidean")
    best_copy = blockmm.open_result(shutil.copyfile("best" + ending, "best copy" + ending))
    near_copy = blockmm.open_result(shutil.copyfile("near" + ending, "near copy" + ending))

    assert np.array_equal(best_copy.indices, best.indices)
    assert np.array_equal(best_copy.values, best.values)
    assert best_copy.row_labels.tolist() == NAMES
    assert best_copy.column_labels is None
    assert near_copy.to_pandas().equals(near.to_pandas())
    if ending == ".parquet":
        assert np.array_equal(best_copy.to_scipy().toarray(), best.to_scipy().toarray())
        assert "lost the record" not in notices()
    else:
        assert "shape is taken to be 12 × 12" in notices()
        with pytest.raises(ValueError, match="does not record its metric"):
            best_copy.to_scipy()


def test_large_integers_survive_a_copy():
    x = np.int64([[2**30 + 1], [3]])
    blockmm.topk(x, x.T, "best.csv", k=1)
    assert blockmm.open_result(shutil.copyfile("best.csv", "copy.csv")).values[0, 0] == (2**30 + 1) ** 2


@pytest.mark.parametrize("edit", [lambda table: table[1:], lambda table: table.sort_values("value")])
def test_edited_neighbours_and_other_tables_are_refused(edit):
    blockmm.topk(X, X.T, "best.csv", k=3)
    edit(pd.read_csv("best.csv")).to_csv("best.csv", index=False)
    with pytest.raises(ValueError, match="removed or reordered"):
        blockmm.open_result("best.csv")
    FRAME.to_csv("other.csv")
    with pytest.raises(ValueError, match="the columns row, column and value"):
        blockmm.open_result("other.csv")
