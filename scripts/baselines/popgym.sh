#!/usr/bin/env bash
# All of POPGym (arXiv 2303.01859) at its budget, with the last action observed, as there. It needs the extra `popgym`.
# A rollout of 1,024 steps holds the longest episode. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

tasks=()
for name in Autoencode Battleship Concentration CountRecall HigherLower MineSweeper MultiarmedBandit \
  NoisyPositionOnlyCartPole NoisyPositionOnlyPendulum PositionOnlyCartPole PositionOnlyPendulum RepeatFirst \
  RepeatPrevious VelocityOnlyCartpole; do
  for level in Easy Medium Hard; do
    tasks+=(--task "popgym-$name$level-v0")
  done
done
sweep --out runs/popgym --base-flags "--total-timesteps 15e6 --observe-action --num-steps 1024 --trxl-memory-length 256" \
  "${tasks[@]}" "$@"
