#!/usr/bin/env bash
# The Atari tasks of RLBenchNet (arXiv 2505.15040), at its budget, with our preset. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/atari --gym-id ALE/Breakout-v5 ALE/Pong-v5 \
  --base-flags "--total-timesteps 1e7 --sticky-actions 0" "$@"
