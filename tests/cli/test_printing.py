"""What the plan, the summary and `info` show to a person."""

import json
import re

import numpy as np
import pandas
import pytest

from blockmm import matmul, plan, topk
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_speed
from tests.cli.test_cli import blockmm

X = np.arange(600.0).reshape(30, 20)
FRAME = pandas.DataFrame(X, [f"r{row}" for row in range(30)], [f"c{column}" for column in range(20)])


def shown(arguments):
    return json.loads(blockmm(f"info {arguments} --json").stdout)["corner"]


def test_only_a_run_on_gpus_speaks_of_them():
    result = matmul(X, X.T, devices="cpu")
    text = f"{result.plan!r}\n{result.stats!r}"
    assert "Computed 1 tile on the CPU" in text
    assert not re.search("GPU|device|lane|upload|FLOP| 0 B", text)
    on_gpus = repr(plan("9000x9000", "9000x9000", machine="2xRTX3080"))
    assert "2 × RTX3080" in on_gpus
    assert "on each GPU" in on_gpus


def test_a_speed_has_the_unit_that_suits_it():
    speeds = [format_speed(work, 2) for work in (5e6, 1.234e11, 2e15)]
    assert speeds == ["5 MFLOP/s", "123 GFLOP/s", "2,000 TFLOP/s"]


def test_info_shows_a_chosen_part_by_position():
    np.save("x.npy", X)
    assert shown("x.npy --rows 28: --columns 7,-1") == [
        ["", "7", "19"],
        ["28", "567", "579"],
        ["29", "587", "599"],
    ]
    assert shown("x.npy --rows 9")[1] == ["9", "180", "181", "182", "183", "184", "185"]
    np.save("v.npy", X[1])
    assert shown("v.npy --rows 10:12") == [["10", "11"], ["30", "31"]]


def test_info_shows_a_chosen_part_by_label_beyond_the_head_of_a_text(monkeypatch):
    monkeypatch.setattr(TUNING, "text_head_characters", 200)
    FRAME.to_csv("x.csv")
    assert shown("x.csv --rows r29,r2 --columns c3") == [["", "c3"], ["r29", "583"], ["r2", "43"]]


@pytest.mark.parametrize("out", ["near.csv", "near.parquet"])
def test_info_shows_the_entries_of_a_table_that_lie_in_a_chosen_part(out):
    topk(FRAME, FRAME.T, out, k=2)
    for rows in ("r17", "17", "17:18", "-13"):
        assert [line[:2] for line in shown(f"{out} --rows {rows}")[1:]] == [["r17", "r29"], ["r17", "r28"]]
    assert len(shown(f"{out} --columns r29")) == 1 + 30


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--rows 30", "out of range"), ("--rows 40:50", "hold no entries"), ("--columns a", "have no labels")],
)
def test_info_refuses_a_part_that_is_not_there(flags, cause):
    np.save("x.npy", X)
    assert cause in blockmm(f"info x.npy {flags}", code=2).stderr
