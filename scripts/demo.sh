#!/usr/bin/env bash
# Install blockmm into .venv, and run its demo.
source "$(dirname "$0")/setup.sh"
install ""
exec .venv/bin/blockmm demo "$@"
