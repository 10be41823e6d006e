"""A scanned tile of many pieces, whose candidates stay on the device, gives the answer of brute force."""

import itertools

import numpy as np
import pytest
import torch

import blockmm
from blockmm.errors import StorageError, WrongTileError
from blockmm.forms import filter as filters
from blockmm.forms import shortlist
from blockmm.forms.marks import Marks
from blockmm.forms.order import Order
from blockmm.forms.pieces import Pairs
from blockmm.forms.threshold import ThresholdWriter
from blockmm.forms.topk import TopKWriter
from blockmm.kernels.scan import Scanning
from blockmm.planning.machine import CPU, CUDA, Processor
from blockmm.runtime.tiles import scanned
from blockmm.runtime.tiles.piece_grid import PieceGrid, piece_shape
from blockmm.util.geometry import round_up
from tests.support.helpers import integers, normal
from tests.support.searches import check_threshold, check_topk

ROWS, DEPTH = 330, 24
ONE_TILE = ROWS, DEPTH, ROWS


@pytest.fixture
def small_pieces(monkeypatch):
    """Gives a small tile several pieces each way, and as little room for candidates as a large one has."""
    monkeypatch.setattr(scanned, "piece_shape", lambda *given: (128, 128))
    monkeypatch.setattr(filters, "_AMPLE_EXAMINED", 4096)


def rising(rows):
    """Return vectors whose products with each other rise with the position of both."""
    return normal((rows, DEPTH)) / 20 + np.linspace(1, 3, rows, dtype=np.float32)[:, None]


DATA = {
    "gaussian": lambda: normal((ROWS, DEPTH)),
    "rising": lambda: rising(ROWS),
    "sorted clusters": lambda: normal((ROWS, DEPTH)) / 50 + normal((11, DEPTH), 1).repeat(ROWS // 11, 0),
    "a period of the sets": lambda: normal((ROWS, DEPTH)) / 9 + normal((8, DEPTH), 1)[np.arange(ROWS) % 8],
}


@pytest.mark.parametrize("may_redo", [False, True])
@pytest.mark.parametrize("name", DATA)
def test_many_pieces_drop_no_pair_that_full_precision_keeps(device, force, small_pieces, name, may_redo):
    random = np.random.default_rng([list(DATA).index(name), may_redo, device == "cpu"])
    x = DATA[name]()
    for _ in range(8 if device == "cpu" else 1):
        force(random.choice(["int8", "bf16"]).item(), may_redo)
        metric = random.choice(["dot", "cosine", "euclidean"]).item()
        queries = x if random.random() < 0.6 else x[: random.integers(1, ROWS)].copy()
        side = random.choice([ROWS, 200]).item()
        options = {"absolute": metric != "euclidean" and random.random() < 0.3, "devices": device}
        options["tile"] = side, DEPTH, side
        if random.random() < 0.8:
            k = random.choice([1, 2, 7, 40]).item()
            check_topk(queries, x, metric, k, exclude_self=queries is x, **options)
        else:
            check_threshold(queries, x, metric, **options)


@pytest.mark.parametrize("distinct_vectors", [1, 5, ROWS])
def test_ties_go_to_the_lower_column_however_many_there_are(device, force, small_pieces, distinct_vectors):
    x = integers((distinct_vectors, DEPTH)).astype(np.float32)[np.arange(ROWS) % distinct_vectors]
    scores = x @ x.T
    np.fill_diagonal(scores, -np.inf)
    force("int8")
    found = blockmm.topk(x, x.T, k=3, exclude_self=True, devices=device, tile=ONE_TILE)
    assert found.stats.pairs_rescored
    assert np.array_equal(found.indices, np.argsort(-scores, stable=True)[:, :3])


def test_the_host_gets_little_more_than_k_entries_of_each_row_and_all_at_once(
    device, monkeypatch, force, small_pieces
):
    counts = []
    put = TopKWriter.put
    monkeypatch.setattr(TopKWriter, "put", lambda *given: counts.append(len(given[2][0])) or put(*given))
    x = normal((ROWS, DEPTH))
    force("int8")
    found = check_topk(x, x, "cosine", k=4, devices=device, tile=ONE_TILE)
    (count,) = counts
    assert 4 * ROWS <= count <= 5 * ROWS
    assert found.stats.pairs_rescored < 20 * ROWS


def test_a_pair_that_is_added_twice_counts_once_towards_a_cutoff():
    maxima = shortlist._MaximaOfSets(torch.zeros(2), k=2)
    pairs = Pairs(torch.tensor([3, (1 << 32) + 3, (1 << 32) + 4]), torch.tensor([9.0, 5.0, 7.0]))
    maxima.add(pairs)
    assert maxima.add(pairs).tolist() == [-np.inf, 5]


@pytest.mark.parametrize(("metric", "dtype", "may_redo"), [("dot", "f4", False), ("euclidean", "f8", True)])
def test_crowds_stay_within_the_planned_memory(virtual, trusting, force, metric, dtype, may_redo):
    cuda = virtual(1)
    (card,) = cuda.cards
    peaks = []

    def forget_the_peak_of_reserving(card, func):
        if "_int_mm" in str(func) and not peaks:
            peaks.append(card.peak)
            card.peak = card.allocated

    cuda.before_operation = forget_the_peak_of_reserving
    x = np.ones((ROWS, DEPTH), dtype)
    force("int8", may_redo)
    found = blockmm.topk(x, x.T, k=2, metric=metric, device_memory=2_000_000)
    assert np.array_equal(found.indices, [[0, 1]] * ROWS)
    assert card.peak <= found.plan.device_bytes <= peaks[0] <= 2_000_000


@pytest.mark.parametrize("failing_product", [1, 4])
@pytest.mark.parametrize("check", [check_topk, check_threshold])
def test_a_gpu_that_is_lost_within_a_tile_hands_all_of_it_back(
    virtual, trusting, force, small_pieces, check, failing_product
):
    cuda = virtual(2)
    products = itertools.count()

    def before_operation(card, func):
        if "_int_mm" in str(func) and next(products) == failing_product:
            card.failure = "GPU has fallen off the bus"

    cuda.before_operation = before_operation
    x = DATA["sorted clusters"]()
    force("int8")
    check(x, x, "cosine", devices="all", tile=ONE_TILE)
    assert sum(bool(card.failure) for card in cuda.cards) == 1


@pytest.mark.parametrize("alike_rows", [0, 74])
def test_progress_adds_up_whether_or_not_the_scan_gives_up(monkeypatch, force, small_pieces, alike_rows):
    """Only the last rows are alike, so that the scan has reported some progress before it meets them."""
    counted = []
    record = scanned.Multiplier.record

    def count_and_record(multiplier, part, shapes):
        counted.append(part.box.area)
        record(multiplier, part, shapes)

    monkeypatch.setattr(scanned.Multiplier, "record", count_and_record)
    monkeypatch.setattr(scanned, "_PIECES_PER_REPORT", 1)
    x = normal((ROWS, DEPTH)) / 10
    x[ROWS - alike_rows :] += 1
    force("int8", may_redo=True)
    monkeypatch.setattr("blockmm.util.tuning.TUNING.entries_per_rescored_pair_on_cpu", 50)
    found = blockmm.threshold(x, x.T.copy(), minimum=15, devices="cpu", tile=ONE_TILE)
    assert len(found.values) == alike_rows**2
    assert found.stats.strips_redone == bool(alike_rows)
    assert len(counted) > 1
    assert sum(counted) == ROWS**2


@pytest.mark.parametrize("may_redo", [False, True])
def test_a_scan_foresees_how_many_entries_pass(monkeypatch, force, may_redo):
    x = np.ones((2000, DEPTH), np.float32)
    force("int8", may_redo)
    # Each of the 4,000,000 entries takes 20 bytes. A scan has put only some of its tile when it looks ahead.
    with pytest.raises(StorageError, match=r"about (4\d|[5-7]\d|80)(\.\d)? MB"):
        blockmm.threshold(x, x.T.copy(), minimum=1, host_memory="20MB", devices="cpu", tile=(64, DEPTH, 64))


@pytest.mark.parametrize("traits", [CPU, CUDA])
def test_pieces_cover_their_tile_once_and_fit_the_room_of_a_strip(traits):
    random = np.random.default_rng(0)
    lane = Processor("any", "any", traits, 0, {})
    for _ in range(200):
        tile = tuple((2 ** random.uniform(0, 12, 2)).astype(int).tolist())
        strip = int(2 ** random.uniform(4, 12)), tile[1] + int(random.integers(3))
        covered = np.zeros(tile, np.int8)
        for rows, columns in PieceGrid(tile, piece_shape(tile, strip, lane)):
            covered[rows.start : rows.stop, columns.start : columns.stop] += 1
            for pitch in (1, 2, 4):
                assert len(rows) * round_up(len(columns), pitch) <= strip[0] * round_up(strip[1], pitch)
        assert (covered == 1).all()


@pytest.mark.parametrize("nan_passes", [False, True])
def test_marks_find_what_a_plain_comparison_does(nan_passes):
    random = np.random.default_rng(0)
    for shape in [(1, 1), (3, 7), (40, 64), (33, 129)]:
        scores = np.where(random.random(shape) < 0.1, np.nan, random.random(shape))
        cutoffs = random.choice([0, 0.9, 2], (shape[0], 1))
        expected = np.flatnonzero((scores >= cutoffs) | (nan_passes & np.isnan(scores)))
        marks = Marks(scores, cutoffs, nan_passes)
        parts = list(marks.positions(50))
        assert marks.count == len(expected)
        assert all(len(part) <= 50 for part in parts)
        assert np.array_equal(np.concatenate([expected[:0], *parts]), expected)


@pytest.mark.parametrize(("unit", "metric"), [("int8", "dot"), ("int8", "euclidean"), (None, "euclidean")])
def test_a_pair_is_kept_although_rescoring_it_again_gives_a_worse_last_digit(
    device, monkeypatch, force, unit, metric
):
    calls = itertools.count()
    values = Order.values

    def ever_worse(order, *given):
        found = values(order, *given)
        worse = 1 if metric == "euclidean" else -1
        return found + found.abs() * (worse * 2.0**-22 * bool(next(calls)))

    monkeypatch.setattr(Order, "values", ever_worse)
    force(unit)
    check_topk(
        normal((70, DEPTH), 1), normal((256, DEPTH)), metric, k=1, devices=device, tile=(70, DEPTH, 256)
    )


def test_a_gpu_sums_pairs_in_aligned_rows_and_never_few_at_a_time(virtual, trusting, monkeypatch, force):
    """Otherwise the order of a pair's terms, and so its last digit, would depend on the pairs beside it."""
    cuda = virtual(1)
    summed_shapes = set()
    dispatch = cuda.dispatch

    def note_sums(func, args, kwargs):
        if func is torch.ops.aten.sum.dim_IntList:
            summed_shapes.add(args[0].shape)
        return dispatch(func, args, kwargs)

    monkeypatch.setattr(cuda, "dispatch", note_sums)
    force("int8")
    check_topk(normal((1, 130), 1), normal((200, 130)), "dot", k=1)
    assert summed_shapes == {(16, 132)}


@pytest.mark.filterwarnings("error")
def test_a_single_query_is_scanned(device, force):
    force("int8")
    assert check_topk(
        normal((1, DEPTH), 1), normal((3000, DEPTH)), "dot", devices=device
    ).stats.pairs_rescored


def test_wrong_values_are_noticed_before_any_is_stored(monkeypatch, force, small_pieces):
    """So many pass that parts leave long before the tile ends."""
    stored = []
    vectors = Scanning.vectors
    monkeypatch.setattr(Scanning, "vectors", lambda *given: vectors(*given) * 1.01)
    monkeypatch.setattr(ThresholdWriter, "put", lambda *given: stored.append(given) or 0)
    x = normal((ROWS, DEPTH))
    force("int8")
    with pytest.raises(WrongTileError):
        blockmm.threshold(x, x.T.copy(), minimum=0, devices="cpu", tile=ONE_TILE)
    assert not stored
