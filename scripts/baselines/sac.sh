#!/usr/bin/env bash
# SAC at the budgets of RLlib's reference result and of CleanRL's. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/sac --archs sac --task "HalfCheetah-v4 --total-timesteps 3e6" --task Hopper-v4 --task Walker2d-v4 "$@"
