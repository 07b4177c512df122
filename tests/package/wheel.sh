#!/usr/bin/env bash
# Installs the wheel of dist/ that suits a Python, outside the checkout. Runs a layer and the command with only
# its dependencies, and then the README's example with torch.
#   tests/package/wheel.sh PYTHON [a site-packages that has torch, to spare its download; or "none", to stop before]
set -euo pipefail

checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
"$1" -m venv "$scratch/venv"
cd "$scratch"
cp "$checkout/tests/package/layer.py" .
awk '/^```/ { inside = !seen && /python/; seen += inside; next } inside' "$checkout/README.md" >readme.py
grep -q moiety readme.py

pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
pip download --no-index --no-deps --only-binary :all: --find-links "$checkout/dist" moiety
pip install --no-compile moiety-*.whl
venv/bin/python layer.py
venv/bin/moiety selftest --device cpu | tail -n 1

[[ ${2:-} != none ]] || exit 0
if (($# > 1)); then
  echo "$2" >"$(echo venv/lib/python*/site-packages)/torch.pth"
else
  pip install --no-compile torch
fi
venv/bin/python readme.py
