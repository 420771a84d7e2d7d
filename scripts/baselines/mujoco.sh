#!/usr/bin/env bash
# The MuJoCo tasks of RLBenchNet (arXiv 2505.15040), at its budget. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/mujoco --gym-id HalfCheetah-v4 Hopper-v4 Walker2d-v4 --base-flags "--total-timesteps 5e6" "$@"
