#!/usr/bin/env bash
# Run random jobs that are cut short and damaged, 5,000 unless a count is given.
source "$(dirname "$0")/setup.sh"
install "[test]"
exec .venv/bin/python -m tests.recovery.mishaps "${1:-5000}"
