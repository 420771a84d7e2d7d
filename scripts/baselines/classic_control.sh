#!/usr/bin/env bash
# The control tasks of RLBenchNet (arXiv 2505.15040), with all their velocities hidden, at its budget.
# Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/classic_control --base-flags "--total-timesteps 5e6" \
  --task "CartPole-v1 --masked-indices 1,3" \
  --task "LunarLander-v3 --masked-indices 2,3,5" "$@"
