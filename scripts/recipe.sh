#!/usr/bin/env bash
# Checks PPO's defaults, a part at a time: bash scripts/recipe.sh PART.
# Further arguments go on to sweep.py. No default was chosen on these seeds, except that they ruled out one of TrXL's
# starts: check TrXL with --archs trxl --seeds 501 502 503 504 505.
source "$(dirname -- "${BASH_SOURCE[0]}")/baselines/sweep.bash"

maze() { # The study's flags: 2,560 episodes, and a rollout of one whole episode.
  echo "TMaze-v0 --env-kwargs '{\"length\": $1}' --num-steps $(($1 + 1)) --total-timesteps $((2560 * ($1 + 1)))" \
    --num-envs 32 --num-minibatches 2 --learning-rate 3e-3
}

cores=(--archs lstm gru trxl gtrxl mamba mamba2)
case "${1:-}" in
  cartpole) part=("${cores[@]}" --task "CartPole-v1 --masked-indices 1,3") ;;
  proof) part=("${cores[@]}" --task "ProofOfMemory-v0 --total-timesteps 1e5") ;;
  memory) part=("${cores[@]}" --task "MiniGrid-MemoryS11-v0 --agent-view-size 3 --max-episode-steps 96") ;;
  doorkey) part=(--task "MiniGrid-DoorKey-8x8-v0 --agent-view-size 3 --total-timesteps 1e6") ;;
  lunarlander) part=("${cores[@]}" --task "LunarLander-v3 --masked-indices 2,3,5 --total-timesteps 1e6") ;;
  mujoco) part=(--archs ppo-1 --gym-id Hopper-v4 Walker2d-v4 HalfCheetah-v4) ;;
  tmaze) # The starts were chosen on a length of 128.
    part=("${cores[@]}" --task "$(maze 64) --trxl-memory-length 64" --task "$(maze 256) --trxl-memory-length 256")
    ;;
  newer) # The four of cores/, on three seeds.
    part=(--archs mingru lru deltanet mamba3 --seeds 401 402 403 --task "CartPole-v1 --masked-indices 1,3"
      --task "$(maze 64)")
    ;;
  *)
    echo "error: name a part: cartpole, proof, memory, doorkey, lunarlander, mujoco, tmaze or newer" >&2
    exit 1
    ;;
esac
sweep --out runs/recipe --no-match-params --seeds 401 402 403 404 405 "${part[@]}" "${@:2}"
