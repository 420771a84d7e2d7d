#!/usr/bin/env bash
# The tasks of atari.sh, with the PPO of RLBenchNet (arXiv 2505.15040). Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/atari_paper --gym-id ALE/Breakout-v5 ALE/Pong-v5 \
  --base-flags "--total-timesteps 1e7 --sticky-actions 0 $papers_atari_ppo --adv-floor 0 --no-amsgrad" "$@"
