"""Which entries of a tile are checked."""

import pytest

from blockmm.runtime.tile_check import sampled_lines


@pytest.mark.parametrize("side", [64, 1000, 4096])
def test_equal_tiles_are_checked_at_different_places(side):
    tiles = [range(start, start + side) for start in range(0, 20 * side, side)]
    samples = [range(side)[sampled_lines(lines)] for lines in tiles]
    assert len({len(sample) for sample in samples}) == 1
    assert len({sample.start for sample in samples}) > 10
