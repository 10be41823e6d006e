"""The contract that every kernel passes, by itself: within the workspace and the error that it states."""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from blockmm import open_matrix
from blockmm.devices.opening import open_device
from blockmm.kernels.base import Kernel
from blockmm.kernels.choice import choose_kernel
from blockmm.kernels.codes import CODINGS
from blockmm.kernels.mapping import Mapped, PanelMap
from blockmm.kernels.normalising import Normalising, Standardization
from blockmm.kernels.panels import Panel, stage_part
from blockmm.kernels.prologue import Prologue
from blockmm.kernels.scan import Scanning
from blockmm.kernels.switches import run_settings, tf32_setting
from blockmm.kernels.tensors import Arena
from blockmm.matrix.fused import fusions_of
from blockmm.matrix.mean_and_scale import MeanAndScale
from blockmm.metrics.euclidean_kernel import DistanceKernel
from blockmm.planning.gpus import describe_machine
from blockmm.planning.machine import CPU, Processor
from blockmm.util.arrays import as_tensor, torch_dtype
from blockmm.util.dtypes import product_dtype
from tests.support.helpers import normal, product

MODES = [
    ("float32", precision, levels) for precision in ("full", "tf32", "bf16", "fp16") for levels in (0, 1, 2)
]
MODES += [("float64", "fp64-emulated", 0), ("float64", "fp64-emulated", 1), ("complex64", "full", 2)]
TERMS = "A has terms"
MODES += [("float32", "full", TERMS), ("float32", "bf16", TERMS), ("float64", "full", TERMS)]
MAPPED = "A is mapped"
MODES += [("float32", "full", MAPPED), ("float32", "bf16", MAPPED), ("float64", "full", MAPPED)]
DISTANCES = "distances"
MODES += [("float32", "full", DISTANCES), ("float64", "full", DISTANCES)]
SCANNING = "scanning"
MODES += [("float32", "full", SCANNING)]
MODES += [(dtype, "full", 0) for dtype in ("float64", "complex64", "bfloat16", "int8", "uint8", "int32")]


def kernel_of(dtype, precision, variant):
    """`variant` is a number of Strassen levels, or names a prologue."""
    dtype = np.dtype(dtype)
    levels = variant if isinstance(variant, int) else 0
    kernel = choose_kernel(dtype, dtype, product_dtype(dtype), precision, levels)
    if variant == DISTANCES:
        return DistanceKernel(kernel, (dtype, dtype))
    if variant == SCANNING:
        return Scanning(kernel, CODINGS["int8"])
    if variant == MAPPED:
        scaled = open_matrix(np.ones((2, 2), dtype)).map(lambda v, s: v / s + 0 * v, np.ones((2, 1), dtype))
        return Mapped(kernel, (next(fusions_of(scaled.view)), None))
    return Normalising(kernel, (dtype, None)) if variant == TERMS else kernel


def test_every_class_of_kernel_is_covered():
    def descendants(kind):
        return {each for child in kind.__subclasses__() for each in {child} | descendants(child)}

    assert {type(kernel_of(*mode)) for mode in MODES} | {Prologue} == descendants(Kernel)


@pytest.fixture(params=["cpu", "virtual"])
def lane(request, virtual):
    """Its pieces are small, so that a tile has several."""
    if request.param == "cpu":
        yield Processor(
            "cpu", "CPU", replace(CPU, piece_side=16), 1 << 30, {"float32": 1e11, "float64": 5e10}
        )
        return
    cuda = virtual(1)
    card = replace(describe_machine("RTX3080").lanes[0], uuid=cuda.cards[0].uuid)
    device = open_device(card, "test", lambda *span: None)
    device.start()
    with device.compute.using():
        yield replace(card, traits=replace(card.traits, piece_side=32))
    device.release()
    assert cuda.odd_products == 0


def arena(nbytes, lane):
    return Arena(torch.full((nbytes,), 0xFF, dtype=torch.uint8, device=lane.name), lane.traits.pitch)


def panel_of(kernel, side, values, statistics, lane):
    parameters, on_host = None, as_tensor(values)
    if kernel.upload(side).is_untransformed:
        # Stored at a quarter of their size, which loses nothing.
        scale, on_host = np.full((len(values), 1), 0.25), on_host / 4
        if isinstance(kernel, Mapped):
            transform = PanelMap.of(kernel.maps[0].expression, {1: scale.astype(values.dtype)})
        else:
            transform = Standardization(MeanAndScale(0 * scale, scale, None, 0.0))
        statistics = statistics._replace(transform=transform)
    assert bool(kernel.upload(side).parameter_rows) == (statistics.transform is not None)
    if statistics.transform:
        given = torch.from_numpy(statistics.transform.parameters)
        parameters = arena(1 << 12, lane).take(given.shape, torch.float64).copy_(given)
    staged = torch.empty_like(on_host, dtype=torch_dtype(kernel.upload(side).dtype))
    stage_part(on_host, statistics, (slice(None), slice(None)), staged)
    space, scales = arena(1 << 16, lane), statistics.line_scales
    if scales is not None:
        scales = space.take(scales.shape, torch.float32).copy_(scales.float())
    return Panel(space.take_like(staged).copy_(staged), scales, statistics, parameters)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_step_sets_or_adds_within_its_workspace_and_its_error(mode, lane):
    kernel = pickle.loads(pickle.dumps(kernel_of(*mode)))
    rows, depth, columns = 37, 51, 43
    for order, spread in itertools.product("CF", (1, 1e5) if mode[0] == "float32" else (1,)):
        a, b = (np.abs(normal((lines, depth), lines)) * 20 for lines in (rows, columns))
        a[::2] *= spread
        a, b = (np.asarray(values, mode[0], order) for values in (a, b))
        inspected = kernel.inspect([as_tensor(a), as_tensor(b)])
        panels = [panel_of(kernel, *pair, lane) for pair in zip("ab", (a, b), inspected, strict=True)]
        tile = arena(1 << 16, lane).take((rows, columns), torch_dtype(kernel.arithmetic.accumulator_dtype))
        padded = [-(-side // lane.traits.pitch) * lane.traits.pitch for side in (rows, depth, columns)]
        workspace = arena(kernel.workspace_bytes(*padded, lane), lane)
        with run_settings(1), tf32_setting(kernel.arithmetic.precision == "tf32"):
            for accumulate in (False, True):
                kernel.step(tile, *panels, accumulate, kernel.engine(lane), workspace.rest())
            found = tile.cpu().numpy()
        peaks = np.outer(
            *(
                np.maximum(np.abs(x).max(1), np.asarray(s.peaks))
                for x, s in zip((a, b), inspected, strict=True)
            )
        )
        expected = product(a, b.T)
        magnitude = np.abs(expected)
        if mode[2] == DISTANCES:
            expected = -np.square(a.astype(float)[:, None] - b).sum(2) / 2
            centre = inspected[0].transform.centre
            magnitude = np.add.outer(*(np.square(x - centre).sum(1) for x in (a, b)))
        bound = kernel.error(2 * depth).entrywise * magnitude + kernel.error(depth).normwise * peaks
        assert (np.abs(found / 2 - expected) <= bound).all()
        assert np.abs(found / 2 - expected).max() < 0.05 * np.abs(expected).max()


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_larger_step_is_priced_higher_and_needs_no_less(mode, lane):
    kernel, small, large = kernel_of(*mode), (512, 512, 512), (1024, 2048, 1024)
    assert 0 < kernel.step_seconds(*small, lane) < kernel.step_seconds(*large, lane)
    assert kernel.workspace_bytes(*small, lane) <= kernel.workspace_bytes(*large, lane)
    assert kernel.arithmetic.accumulator_dtype.name in kernel.describe(*small, lane)
