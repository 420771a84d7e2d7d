#!/usr/bin/env bash
# Checks PPO's defaults, a part at a time: bash scripts/recipe.sh PART.
# No default was chosen on these seeds. Further arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/baselines/sweep.bash"

cores=(--archs lstm gru trxl gtrxl mamba mamba2)
case "${1:-}" in
  cartpole) part=("${cores[@]}" --task "CartPole-v1 --masked-indices 1,3") ;;
  proof) part=("${cores[@]}" --task "ProofOfMemory-v0 --total-timesteps 1e5") ;;
  memory) part=("${cores[@]}" --task "MiniGrid-MemoryS11-v0 --agent-view-size 3 --max-episode-steps 96") ;;
  doorkey) part=(--task "MiniGrid-DoorKey-8x8-v0 --agent-view-size 3 --total-timesteps 1e6") ;;
  lunarlander) part=("${cores[@]}" --task "LunarLander-v3 --masked-indices 2,3,5 --total-timesteps 1e6") ;;
  mujoco) part=(--archs ppo-1 --gym-id Hopper-v4 Walker2d-v4 HalfCheetah-v4) ;;
  tmaze) # The study's flags: 2,560 episodes, a rollout of one whole episode, and a window that spans it.
    part=("${cores[@]}" --base-flags "--num-envs 32 --num-minibatches 2 --learning-rate 3e-3")
    for length in 64 256; do # the starts were chosen on 128
      part+=(--task "TMaze-v0 --env-kwargs '{\"length\": $length}' --trxl-memory-length $length
        --num-steps $((length + 1)) --total-timesteps $((2560 * (length + 1)))")
    done
    ;;
  *)
    echo "error: name a part: cartpole, proof, memory, doorkey, lunarlander, mujoco or tmaze" >&2
    exit 1
    ;;
esac
sweep --out runs/recipe --no-match-params --seeds 401 402 403 404 405 "${part[@]}" "${@:2}"
