#!/usr/bin/env bash
# Installs the package and everything it is tested against into .venv, then runs the tests.
# Arguments go to pytest. llama.cpp comes from conda-forge, unless it is on PATH; without it, its tests skip.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -d .venv ] || "python$(cat .python-version)" -m venv .venv
.venv/bin/python -m pip install --quiet uv
.venv/bin/uv pip install --quiet --python .venv --editable '.[test,reference]'

PATH=$PATH:$PWD/.venv/llama.cpp/bin
if ! command -v llama-server >/dev/null && conda=$(command -v micromamba || command -v conda); then
    "$conda" create --quiet --yes --prefix "$PWD/.venv/llama.cpp" --override-channels --channel conda-forge 'llama.cpp=*=cpu*'
fi
.venv/bin/python -m pytest -n 2 --dist worksteal "$@"
