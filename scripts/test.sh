#!/usr/bin/env bash
# From a fresh clone to passing tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh test
.venv/bin/python -m pytest -q -n 2 "$@"
