#!/usr/bin/env bash
# GTrXL on ViZDoom's basic scenario, at the budget of RLlib's reference result. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/vizdoom --archs gtrxl --no-match-params --gym-id VizdoomBasic-v1 \
  --base-flags "--total-timesteps 2e6" "$@"
