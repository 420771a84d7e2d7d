#!/usr/bin/env bash
# CQL and behaviour cloning with the settings of RLlib's reference results. Arguments go on to sweep.py.
# It needs four datasets, which docs/algorithms.md says how to get.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

tasks=()
for robot in HalfCheetah Hopper; do
  name=$(echo "$robot" | tr '[:upper:]' '[:lower:]')
  tasks+=(--task "$robot-v5 --dataset-id mine/$name/random-v0" --task "$robot-v5 --dataset-id mujoco/$name/medium-v0")
done
sweep --out runs/cql --archs cql bc --base-flags "--total-timesteps 1e6 --num-layers 3" "${tasks[@]}" "$@"
