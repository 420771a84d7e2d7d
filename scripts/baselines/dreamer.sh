#!/usr/bin/env bash
# Dreamer from pixels, on the tasks and the budget of RLlib's reference results. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/dreamer --archs dreamer --task dm_control/walker-walk-v0 --task dm_control/cheetah-run-v0 "$@"
