#!/usr/bin/env bash
# Test the README's "Which network when" on further seeds, at the study's tuned rates. Arguments go on to sweep.py.
# Each comment says when its row holds, and was written before its seeds ran.
set -euo pipefail
study=$(dirname -- "${BASH_SOURCE[0]}")/study.sh
given=("$@")
seeds="11 12 13"

further() {
  bash "$study" "$@" --seeds $seeds --out runs/study-further ${given[@]+"${given[@]}"}
}

# An early cue: each solves at least two seeds.
further memory --archs lstm gru

# A cue kept for hundreds of steps: each solves at least two seeds.
further tmaze-1024 --archs trxl mamba2 --learning-rates 3e-3
further tmaze-512 --archs lstm --learning-rates 1e-3

# An exact observation of long ago: every seed passes POPGym's best, 0.789.
further popgym --gym-id popgym-RepeatPreviousMedium-v0 --archs trxl
# One seed did not, so a weaker claim has seeds of its own: every seed passes 0.5, where no other core passed 0.
seeds="14 15 16" further popgym --gym-id popgym-RepeatPreviousMedium-v0 --archs trxl

# Counts or odds: on both tasks, each mean is above the median of the ten cores' means in the study.
further popgym --gym-id popgym-CountRecallEasy-v0 popgym-MultiarmedBanditEasy-v0 --archs lstm gru

# Hidden velocities: on both tasks, each solves at least two seeds.
further cartpole --archs gru trxl --learning-rates 3e-3
further lunarlander --archs gru trxl --learning-rates 1e-3

# A rare success: of the six runs, some solve the task and some do not.
further doorkey --archs ppo-1 gru

# Nothing hidden: on each task, the mean is above the best core's in the study.
further mujoco --gym-id HalfCheetah-v4 Hopper-v4 --archs ppo-1 --learning-rates 1e-3
further mujoco --gym-id Walker2d-v4 --archs ppo-1 --learning-rates 3e-4
