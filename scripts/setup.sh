# Sourced by the other scripts. `install EXTRAS` makes .venv if need be, and installs blockmm into it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install() {
    [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check \
        --constraint constraints.txt --editable ".$1"
}
