#!/usr/bin/env bash
# Kill real runs at random moments, 200 times or as often as the argument says, and check each rerun.
source "$(dirname "$0")/setup.sh"
install "[test]"
exec .venv/bin/python -m tests.recovery.kills "${1:-200}"
