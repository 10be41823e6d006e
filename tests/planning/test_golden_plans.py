"""The plans for thirty jobs, so that a change to the planner shows as a change to `golden_plans.json`.

After a deliberate change, `python -m tests.planning.test_golden_plans` writes that file again.
"""

import json
from pathlib import Path

import pytest

import blockmm
from blockmm.kernels.calibration import Calibration
from blockmm.matrix.described import described
from blockmm.runtime.hardware import discovery

GOLDEN = Path(__file__).with_name("golden_plans.json")
CPU = {"devices": "cpu", "storage_rate": 2e9}
TEN_GPUS, ONE_GPU = {"machine": "10xRTX3080"}, {"machine": "H100"}

# A's description; B's, or None for the transpose of A; and the options of `plan`.
JOBS = {
    "reference": ("70711x70711", "70711x70711", TEN_GPUS),
    "reference in little memory": ("70711x70711", "70711x70711", TEN_GPUS | {"host_memory": "4GB"}),
    "bf16": ("70711x70711", "70711x70711", TEN_GPUS | {"precision": "bf16"}),
    "fp16": ("50000x40000", "40000x30000", ONE_GPU | {"precision": "fp16"}),
    "strassen": ("65536x65536", "65536x65536", {"machine": "2xRTX3080", "strassen": 2}),
    "emulated": ("30000x30000:float64", "30000x30000:float64", TEN_GPUS | {"precision": "fp64-emulated"}),
    "int8": ("90000x90000:int8", "90000x90000:uint8", TEN_GPUS),
    "tall": ("5000000x1000", "1000x2000", TEN_GPUS),
    "deep": ("1000x9000000", "9000000x1200", TEN_GPUS),
    "gram": ("60000x80000", None, TEN_GPUS),
    "deep gram": ("2000x4000000", None, {"machine": "4xA100"}),
    "correlation": ("40000x5000:int8", None, TEN_GPUS | {"metric": "correlation"}),
    "distances": ("50000x128", "128x40000", ONE_GPU | {"metric": "euclidean"}),
    "self-search": ("1000000x768", None, TEN_GPUS | {"k": 10, "metric": "cosine"}),
    "euclidean search": (
        "200000x128:uint8",
        "128x3000000:uint8",
        ONE_GPU | {"k": 100, "metric": "euclidean"},
    ),
    "duplicates": ("1000000x384", None, TEN_GPUS | {"minimum": 0.999999, "metric": "cosine"}),
    "square on a CPU": ("9001x7003", "7003x8005", CPU | {"host_memory": "400MB"}),
    "tall on a CPU": ("400003x777", "777x45", CPU | {"host_memory": "300MB"}),
    "flat on a CPU": ("60x5003", "5003x100001", CPU | {"host_memory": "300MB"}),
    "deep on a CPU": ("1900x90001", "90001x1700", CPU | {"host_memory": "300MB"}),
    "large on a CPU": ("20000x270000", "270000x20000", CPU | {"host_memory": "2GB"}),
    "complex on a CPU": ("5000x5000:complex64", "5000x5000:complex64", CPU | {"host_memory": "200MB"}),
    "int32 on a CPU": ("6000x6000:int32", "6000x6000:int32", CPU | {"host_memory": "500MB"}),
    "int8 on a CPU": ("9000x30000:int8", None, CPU | {"host_memory": "1GB"}),
    "fixed chunks on a CPU": ("8000x3000", None, CPU | {"host_memory": "300MB", "chunks": (500, 750)}),
    "fixed tile on a CPU": ("8000x3000", "3000x7000", CPU | {"host_memory": "1GB", "tile": (999, 512, 777)}),
    "thin cosines on a CPU": ("900000x384", "384x20", CPU | {"host_memory": "500MB", "metric": "cosine"}),
    "self-search on a CPU": ("100000x384", None, CPU | {"host_memory": "512MB", "k": 10}),
    "radius on a CPU": (
        "80000x96",
        None,
        CPU | {"host_memory": "512MB", "maximum": 1, "metric": "euclidean"},
    ),
    "threshold on a CPU": ("30000x20000", "20000x9000", CPU | {"host_memory": "700MB", "minimum": 5}),
}


def summary_of_plan(name):
    a, b, options = JOBS[name]
    rates = {"float32": 2e11, "float64": 1e11, "int8": 8e11}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(discovery, "calibrate", lambda cores: Calibration("torch", "torch", rates, 32))
        patch.setattr("blockmm.util.host.usable_cores", lambda: 2)
        patch.setattr("blockmm.util.host.usable_memory", lambda: 16 * 10**9)
        a = described(a)
        plan = blockmm.plan(a, b or a.T, "c.zarr", **options)
    figures = plan.as_dict() | {"devices": len(plan.devices), "seconds": f"{plan.seconds:.4g}"}
    return {"tiles": plan.describe_tiles()} | json.loads(json.dumps(figures))


@pytest.mark.parametrize("name", JOBS)
def test_the_plan_is_the_recorded_one(name):
    assert summary_of_plan(name) == json.loads(GOLDEN.read_text())[name]


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(summary_of_plan(name))}" for name in JOBS)
    GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")
