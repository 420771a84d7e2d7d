# Gives the baselines `sweep`. Its Python is $PYTHON, else the active environment's, else the checkout's .venv.
set -euo pipefail

sweep() {
  local root python=python3
  root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)
  if [ -z "${VIRTUAL_ENV:-}" ] && [ -x "$root/.venv/bin/python" ]; then python=$root/.venv/bin/python; fi
  exec "${PYTHON:-$python}" "$root/scripts/sweep.py" "$@"
}
