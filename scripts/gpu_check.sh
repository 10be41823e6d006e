#!/usr/bin/env bash
# For a machine with real GPUs: probes, tests and timings in one report, in under eight minutes.
# It installs nothing. $PYTHON needs blockmm's dependencies, pytest, pytest-timeout, pytest-xdist and hypothesis.
# Usage: scripts/gpu_check.sh [REPORT [FOLDER [--rehearse]]]. FOLDER needs 15 GB free for a while.
set -uo pipefail
report=$(realpath "${1:-gpu-report.txt}")
folder=$(realpath "${2:-.}")
cd "$(dirname "$0")/.."
"${PYTHON:-python3}" -u -m benchmarks.gpu --folder "$folder" "${@:3}" 2>&1 | tee "$report"
