#!/usr/bin/env bash
# The study in docs/results.md, a part at a time: bash scripts/study.sh PART. Further arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/baselines/sweep.bash"

minigrid="--agent-view-size 3 --max-episode-steps 96"
case "${1:-}" in
  cartpole)
    part=(--task "CartPole-v1 --masked-indices 1,3 --total-timesteps 3e5" --seeds 1 2 3 4 5 --learning-rates 1e-3 3e-3)
    ;;
  memory)
    part=(--task "MiniGrid-MemoryS11-v0 $minigrid --total-timesteps 2e6" --seeds 1 2 3 4 5 --learning-rates 2e-3 5e-3)
    ;;
  *)
    echo "error: name a part of the study: cartpole or memory" >&2
    exit 1
    ;;
esac
sweep --out runs/study --tuning-seeds 1001 "${part[@]}" "${@:2}"
