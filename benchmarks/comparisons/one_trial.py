"""Run one contender once, and print its figures as JSON. `runner.py` starts this for every trial."""

import json
import sys
from pathlib import Path

from benchmarks.comparisons.cases import CASES
from benchmarks.trial import Trial


def run_trial(case_name: str, contender: str, folder: Path, shrink: int) -> dict:
    """Run a contender in this process on the inputs in `folder`, and return its figures."""
    case = CASES[case_name].shrunk(shrink)
    trial = Trial(folder, case.sides, case.host_memory)
    if case.warms_up:
        case.contenders[contender](trial.miniature())
    case.contenders[contender](trial)
    return trial.figures


if __name__ == "__main__":
    case_name, contender, folder, shrink = sys.argv[1:]
    print(json.dumps(run_trial(case_name, contender, Path(folder), int(shrink))))
