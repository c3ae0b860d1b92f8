#!/usr/bin/env bash
# Install flowsim from this checkout into .venv, with optional extras: scripts/setup.sh [test,lint]
# Any python3 can run this: uv finds or downloads the version that .python-version names.
set -euo pipefail
cd "$(dirname "$0")/.."

uv=.uv/bin/uv
if ! "$uv" --version >/dev/null 2>&1; then
  python3 -m venv --clear .uv
  .uv/bin/python -m pip install --quiet uv
fi

required_version=$(<.python-version)
if [[ $(.venv/bin/python --version 2>/dev/null) != "Python $required_version."* ]]; then
  echo "Creating .venv with Python $required_version. The first install downloads torch." >&2
  "$uv" venv --quiet --clear --seed --python "${PYTHON:-$required_version}" .venv
fi

# flowsim is always reinstalled, because its version names the current commit.
"$uv" pip install --quiet --python .venv --compile-bytecode --reinstall-package flowsim \
  --editable ".${1:+[$1]}"
