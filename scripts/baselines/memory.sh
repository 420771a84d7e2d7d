#!/usr/bin/env bash
# Our own memory tasks. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

# The rollout and the attention window span the longest maze, so that neither sets the horizon.
mazes=()
for length in 8 16 32 64 128 256; do
  mazes+=(--task "TMaze-v0 --env-kwargs '{\"length\": $length}' --num-steps 512 --trxl-memory-length 256")
done
sweep --out runs/memory --base-flags "--total-timesteps 1e6" --task ProofOfMemory-v0 --task PocMemory-v0 "${mazes[@]}" "$@"
