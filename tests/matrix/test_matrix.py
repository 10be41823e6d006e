"""A matrix stays a flat record, and loses nothing by being sliced or wrapped."""

import numpy as np
import pytest
from bed_reader import to_bed

import blockmm
from blockmm import open_matrix
from blockmm.errors import InputError
from blockmm.matrix import queries
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.selection import Selection
from tests.support.helpers import normal, saved
from tests.support.inputs import write_zarr
from tests.support.reading import standardised

COUNTS = np.random.default_rng(0).integers(0, 3, (40, 30), np.int8)


def test_steps_compose_into_one_record():
    plain = open_matrix(COUNTS)
    matrix = plain[2:].T.standardize(1)[1:, 3:].standardize()[:, :-1]
    assert matrix.source is plain.source
    assert (matrix.rows, matrix.columns, matrix.transposed) == (range(5, 39), range(1, 30), True)
    assert len(matrix.transforms) == 2
    assert matrix.view.children == (plain.source,)


def test_a_matrix_of_a_view_is_a_matrix_of_its_source():
    matrix = open_matrix(COUNTS)[2:].standardize()
    again = Matrix(matrix.view)[1:]
    assert again.source is matrix.source
    assert np.allclose(again, standardised(COUNTS[2:])[1:], atol=1e-5)


def test_a_slice_is_uploaded_as_it_is_stored(device):
    to_bed("calls.bed", COUNTS)
    for operand, whole in (
        (open_matrix(saved("counts", COUNTS)).standardize(), standardised(COUNTS)),
        (open_matrix("counts.npy").standardize(1), standardised(COUNTS.T).T),
        (open_matrix("calls.bed"), COUNTS.astype(float)),
    ):
        result = blockmm.matmul(operand[3:, 2:], operand[:7, 2:].T, devices=device, verify=True)
        assert np.allclose(result, whole[3:, 2:] @ whole[:7, 2:].T, atol=1e-4)
        assert result.plan.problem.a.panel_bytes == 1


def test_an_operator_over_a_slice_uses_the_statistics_of_the_whole():
    vector = normal(28)
    with blockmm.operator(open_matrix(saved("counts", COUNTS)).standardize()[5:, 2:], devices="cpu") as op:
        assert np.allclose(op @ vector, standardised(COUNTS)[5:, 2:] @ vector, atol=1e-4)


def test_an_entry_that_spoils_the_statistics_of_a_slice_is_named():
    values = normal((20, 6))
    values[1, 4] = np.inf
    with pytest.raises(InputError, match=r"holds inf at \[1, 4\]"):
        blockmm.svd(open_matrix(values).standardize()[5:], k=2, devices="cpu")


def test_a_slice_of_rows_can_be_mapped_if_its_file_can():
    matrix = open_matrix(saved("counts", COUNTS))
    assert queries.can_be_mapped(matrix[3:].view) == queries.can_be_mapped(matrix.view)
    assert not queries.can_be_mapped(matrix[:, 3:].view)
    assert not queries.can_be_mapped(matrix.standardize().view)


def test_an_operator_keeps_the_missing_values_of_its_shards():
    values = normal((40, 5))
    values[[3, 23], 2] = -9
    for index, shard in enumerate(np.split(values, 2)):
        write_zarr(f"{index}.zarr", shard, attributes={"missing_value": -9.0})
    with blockmm.operator(["0.zarr", "1.zarr"], devices="cpu") as op:
        expected = standardised(np.where(values == -9, np.nan, values))
        assert np.allclose(open_matrix(op).standardize(), expected, atol=1e-5)


class Interrupting:
    """An array that runs `during_next_read` in the middle of its next read."""

    def __init__(self, array):
        self.shape, self.dtype, self.array = array.shape, array.dtype, array
        self.during_next_read = None

    def __getitem__(self, slices):
        action, self.during_next_read = self.during_next_read, None
        if action:
            action()
        return self.array[slices]


def test_statistics_stay_usable_while_another_run_measures_them_again():
    array = Interrupting(COUNTS)
    matrix = open_matrix(array).standardize()
    queries.prepare_sources([matrix.view], 1 << 24)
    seen = []
    array.during_next_read = lambda: seen.append(
        matrix.transforms[0].mean_and_scale(Selection.of(COUNTS.shape))
    )
    queries.prepare_sources([matrix[1:].view], 1 << 24)
    assert np.allclose(seen[0].mean, COUNTS.mean(0))
