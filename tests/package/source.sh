#!/usr/bin/env bash
# Installs Moiety as a user would, and runs a layer and the command. pip builds the wheel from a git URL, in an
# environment of its own, so it is the latest commit that is tested.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
cd "$scratch"
cp "$checkout/tests/package/layer.py" .

"${PYTHON:-python3}" -m venv venv
pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

# pip clones into TMPDIR. If ccache is in use, it then knows the clone's sources for the checkout's.
TMPDIR=$scratch CCACHE_BASEDIR=$scratch pip wheel --no-deps --wheel-dir dist "git+file://$checkout"
pip install --no-compile dist/moiety-*.whl
venv/bin/python layer.py
venv/bin/moiety selftest --device cpu | tail -n 1
