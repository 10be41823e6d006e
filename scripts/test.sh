#!/usr/bin/env bash
# Install blockmm and the test tools into .venv, and run the tests. Arguments go to pytest.
source "$(dirname "$0")/setup.sh"
install "[test]"
# Many tests start a Python of their own, which may not be allowed to cache what it compiles.
.venv/bin/python -m compileall -q blockmm benchmarks tests virtual_cuda
exec .venv/bin/python -m pytest -p tests.support.cores --numprocesses auto --maxprocesses 8 "$@"
