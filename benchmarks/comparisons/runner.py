"""Run blockmm and its peers in turn, each in a fresh process, check every result, and compare medians."""

import argparse
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path

from benchmarks import inputs
from benchmarks.comparisons import report
from benchmarks.comparisons.cases import CASES, NEED_A_GPU, Case
from benchmarks.comparisons.peers import CORES

_ROOT = Path(__file__).parents[2]
_PACKAGES = {"numpy", "torch", "zarr", "dask", "cubed", "faiss-cpu", "scipy", "scikit-learn"}


def describe_setup() -> dict:
    """Return the hardware and the libraries' versions. A child finds the GPUs, to keep torch out of here."""
    listed = subprocess.run(
        [sys.executable, "-m", "blockmm", "devices", "--json"], cwd=_ROOT, stdout=subprocess.PIPE, check=True
    )
    cpu_info = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line for line in cpu_info if line.startswith("model name"))
    return {
        "processor": next(models, "").partition(":")[2].strip(),
        "cores": CORES,
        "gpus": [gpu["model"] for gpu in json.loads(listed.stdout)["gpus"]],
        "versions": {
            found.name: found.version for found in metadata.distributions() if found.name in _PACKAGES
        },
    }


def in_new_process(name: str, contender: str, folder: Path, shrink: int) -> dict:
    """Run one trial in a fresh Python, and return its figures."""
    command = [sys.executable, "-m", "benchmarks.comparisons.one_trial", name, contender, folder, str(shrink)]
    finished = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(f"{contender} failed at {name}:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


def run_case(name: str, contenders: list[str], arguments: argparse.Namespace, launch=in_new_process) -> dict:
    """Write a case's inputs, run its contenders in turn for several rounds, and summarise their figures.

    `arguments` gives the `folder`, `rounds`, `shrink` and `brief` of the command line. `launch` runs a trial.
    """
    case = CASES[name].shrunk(arguments.shrink)
    needed = 1.1 * case.disk_bytes
    free = shutil.disk_usage(arguments.folder).free
    if free < needed:
        raise SystemExit(f"{name} needs {needed / 1e9:.0f} GB of disk, and {free / 1e9:.0f} are free")
    repeated = _worth_repeating(case, contenders) if arguments.brief else contenders
    trials = defaultdict(list)
    with inputs.temporary_folder(arguments.folder) as folder:
        inputs.write_inputs(folder, case.sides)
        if case.prepare:
            case.prepare(folder)
        for round_number in range(arguments.rounds):
            for contender in in_fair_order(repeated if round_number else contenders, round_number):
                shutil.rmtree(folder / "out", ignore_errors=True)
                inputs.set_page_cache(folder, case.is_cold)
                figures = launch(name, contender, folder, arguments.shrink)
                trials[contender].append(figures)
                print(f"{name}, {contender}: {figures['seconds']:.3f} s", file=sys.stderr)
    return report.summarise(case, trials)


def _worth_repeating(case: Case, contenders: list[str]) -> list[str]:
    """Return the contenders that get more than one round in a brief run: those whose targets may be close."""
    judged = {name for target in case.targets for name in (target.contender, *target.baselines)} or contenders
    return [name for name in contenders if name in judged and name not in case.single_round]


def in_fair_order(contenders: list[str], round_number: int) -> list[str]:
    """Reverse every other round, so that a drift in the machine's speed favours nobody."""
    return contenders[::-1] if round_number % 2 else contenders


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparisons", description=__doc__)
    parser.add_argument(
        "--case",
        choices=CASES,
        action="append",
        help="may be repeated; default: all but real, genotypes, modes-float64 and gpu",
    )
    parser.add_argument("--contender", action="append", help="may be repeated; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--brief", action="store_true", help="one round for those that no target names")
    parser.add_argument("--shrink", type=int, default=1, help="divide every side by this, for a quick look")
    parser.add_argument("--folder", type=Path, default=Path(), help="where the temporary matrices go")
    parser.add_argument("--json", type=Path, help="write all the figures here")
    parser.add_argument("--chart", type=Path, help="draw them here")
    arguments = parser.parse_args()

    setup = describe_setup()
    summaries = {}
    print(", ".join([setup["processor"], f"{CORES} cores", *setup["gpus"]]))
    for name in arguments.case or [name for name, case in CASES.items() if case.runs_by_default]:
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
