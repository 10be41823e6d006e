"""Run blockmm and its peers in turn, each in a fresh process, check every result, and compare medians."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib import metadata
from pathlib import Path

from benchmarks import inputs
from benchmarks.comparisons import report
from benchmarks.comparisons.cases import CASES, NEED_A_GPU
from benchmarks.comparisons.peers import CORES

_ROOT = Path(__file__).parents[2]
_PACKAGES = {"numpy", "torch", "zarr", "dask", "cubed", "faiss-cpu", "scipy", "scikit-learn"}


def describe_setup() -> dict:
    listed = subprocess.run(
        [sys.executable, "-m", "blockmm", "devices", "--json"], cwd=_ROOT, stdout=subprocess.PIPE, check=True
    )
    models = (
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")
    )
    return {
        "processor": next(models, "").partition(":")[2].strip(),
        "cores": CORES,
        "gpus": [gpu["model"] for gpu in json.loads(listed.stdout)["gpus"]],
        "versions": {
            found.name: found.version for found in metadata.distributions() if found.name in _PACKAGES
        },
    }


def in_new_process(name: str, contender: str, folder: Path, shrink: int) -> dict:
    command = [sys.executable, "-m", "benchmarks.comparisons.cases", name, contender, folder, str(shrink)]
    finished = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(f"{contender} failed at {name}:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


def run_case(name: str, contenders: list[str], arguments: argparse.Namespace, launch=in_new_process) -> dict:
    case = CASES[name].shrunk(arguments.shrink)
    if (free := shutil.disk_usage(arguments.folder).free) < 1.1 * case.disk_bytes:
        raise SystemExit(
            f"{name} needs {1.1 * case.disk_bytes / 1e9:.0f} GB of disk, and {free / 1e9:.0f} are free"
        )
    rounds = defaultdict(list)
    judged = {name for target in case.targets for name in (target.contender, *target.baselines)} or contenders
    with tempfile.TemporaryDirectory(
        prefix="blockmm-benchmark-", dir=arguments.folder.resolve()
    ) as temporary:
        folder = Path(temporary)
        inputs.write_inputs(folder, case.sides)
        if case.prepare:
            case.prepare(folder)
        for number in range(arguments.rounds):
            # Every other round runs backwards, so that a drift in the machine's speed favours nobody.
            for contender in contenders[:: -1 if number % 2 else 1]:
                if number and arguments.brief and (contender not in judged or contender in case.far_behind):
                    continue
                shutil.rmtree(folder / "out", ignore_errors=True)
                inputs.set_page_cache(folder, case.is_cold)
                rounds[contender].append(launch(name, contender, folder, arguments.shrink))
                print(f"{name}, {contender}: {rounds[contender][-1]['seconds']:.3f} s", file=sys.stderr)
    return report.summarise(case, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--case",
        choices=CASES,
        action="append",
        help="may be repeated; default: all but real, genotypes and gpu",
    )
    parser.add_argument("--contender", action="append", help="may be repeated; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--brief", action="store_true", help="one round for those that no target names")
    parser.add_argument("--shrink", type=int, default=1, help="divide every side by this, for a quick look")
    parser.add_argument("--folder", type=Path, default=Path(), help="where the temporary matrices go")
    parser.add_argument("--json", type=Path, help="write all the figures here")
    parser.add_argument("--chart", type=Path, help="draw them here")
    arguments = parser.parse_args()

    setup, summaries = describe_setup(), {}
    print(", ".join([setup["processor"], f"{CORES} cores", *setup["gpus"]]))
    for name in arguments.case or [name for name, case in CASES.items() if case.by_default]:
        contenders = [
            contender
            for contender in CASES[name].contenders
            if contender in (arguments.contender or [contender])
            and (setup["gpus"] or contender not in NEED_A_GPU)
        ]
        summaries[name] = run_case(name, contenders, arguments)
        print(f"\n{report.table(name, summaries[name])}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps({"setup": setup, "cases": summaries}, indent=1))
    if arguments.chart:
        report.chart(summaries, arguments.chart)
