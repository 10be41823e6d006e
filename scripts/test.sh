#!/usr/bin/env bash
# Install blockmm and the test tools into .venv, and run the tests. Arguments go to pytest.
source "$(dirname "$0")/setup.sh"
install "[test]"
exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 8 "$@"
