#!/usr/bin/env bash
# For a machine with real GPUs: tests, probes and benchmarks in one report, in under eight minutes.
# It installs nothing. $PYTHON needs blockmm's dependencies, pytest, pytest-timeout, pytest-xdist and hypothesis.
# Usage: scripts/gpu_check.sh [REPORT [FOLDER]]. FOLDER needs 32 GB free for a while.
set -uo pipefail
report=$(realpath "${1:-gpu-report.txt}")
folder=$(realpath "${2:-.}")
python=${PYTHON:-python3}
cd "$(dirname "$0")/.."

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "$python has no torch that sees a GPU" >&2
    exit 2
fi

failures=0
part() {
    echo -e "\n== $1"
    # An interrupt lets a benchmark delete its files.
    timeout --signal INT --kill-after 10 "$2" "$python" -m "${@:3}" || { echo "FAILED: $1"; failures=$((failures + 1)); }
}

{
    part "Devices" 20 blockmm devices
    part "Assumptions about CUDA" 50 benchmarks.gpu_facts
    part "Tests" 120 pytest -m gpu --numprocesses 4 --quiet --tb short \
        --ignore tests/sources --ignore tests/test_outputs.py
    part "Benchmarks" 270 benchmarks.compare --case gpu --rounds 2 --folder "$folder"
    exit $((failures > 0))
} 2>&1 | tee "$report"
