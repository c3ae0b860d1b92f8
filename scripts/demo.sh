#!/usr/bin/env bash
# From a fresh clone to commitment.png. The run is kept in run.h5, and resumed if it is there.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh
if [ -e run.h5 ]; then
  .venv/bin/flowsim resume run.h5
else
  .venv/bin/flowsim run --group S3 --width 256 --out run.h5
fi
.venv/bin/flowsim plot run.h5 --out commitment.png --overwrite
