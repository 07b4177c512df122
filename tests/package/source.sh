#!/usr/bin/env bash
# Installs Moiety as the manual says, from a clone of the latest commit, and runs a layer and the command. Its
# dependencies are the oldest that it declares.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
cd "$scratch"
cp "$checkout/tests/package/layer.py" .
git clone --quiet "$checkout" clone

"${PYTHON:-python3}" -m venv venv
venv/bin/python - >oldest.txt <<'END'
import tomllib
with open("clone/pyproject.toml", "rb") as file:
    print(*(line.replace(">=", "==") for line in tomllib.load(file)["project"]["dependencies"]), sep="\n")
END

# If ccache is in use, it then knows the clone's sources for the checkout's.
CCACHE_BASEDIR=$scratch/clone venv/bin/python -m pip --quiet install --no-compile --constraint oldest.txt ./clone
rm -rf clone
venv/bin/python layer.py
venv/bin/moiety selftest --device cpu | tail -n 1
