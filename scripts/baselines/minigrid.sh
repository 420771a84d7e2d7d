#!/usr/bin/env bash
# The MiniGrid tasks of RLBenchNet (arXiv 2505.15040), at its budgets. Arguments go on to sweep.py.
# The agent sees symbols. For the paper's pixels, add: -- --minigrid-obs pixels
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/minigrid --base-flags "--agent-view-size 3 --max-episode-steps 96" \
  --task "MiniGrid-DoorKey-8x8-v0 --total-timesteps 5e6" \
  --task "MiniGrid-MemoryS11-v0 --total-timesteps 1.5e7" "$@"
