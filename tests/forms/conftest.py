import pytest

from blockmm.util.tuning import TUNING


@pytest.fixture
def force(monkeypatch):
    """Forces a scan. Unless it `may_redo`, nothing is multiplied again, so that the bound decides all."""

    def apply(unit, may_redo=False):
        monkeypatch.setattr(TUNING, "forced_scan", unit)
        for name in ("entries_per_rescored_pair", "entries_per_rescored_pair_on_cpu"):
            monkeypatch.setattr(TUNING, name, 4 if may_redo else 0)

    return apply
