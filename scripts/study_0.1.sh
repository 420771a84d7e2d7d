#!/usr/bin/env bash
# The study of version 0.1, a part at a time: bash scripts/study_0.1.sh PART. Further arguments go on to sweep.py.
# In a new --out, it trains with today's defaults. docs/ppo.md gives the flags for those of 0.1.
source "$(dirname -- "${BASH_SOURCE[0]}")/baselines/sweep.bash"

minigrid="--agent-view-size 3 --max-episode-steps 96"
tune=(--tuning-seeds 1001 --learning-rates)
case "${1:-}" in
  cartpole)
    part=(--task "CartPole-v1 --masked-indices 1,3 --total-timesteps 3e5" "${tune[@]}" 1e-3 3e-3 --seeds 1 2 3 4 5)
    ;;
  lunarlander)
    part=(--task "LunarLander-v3 --masked-indices 2,3,5 --total-timesteps 4e5 --gamma 0.995 --learning-rate 3e-3
      --no-clip-vloss")
    ;;
  memory)
    part=(--task "MiniGrid-MemoryS11-v0 $minigrid --total-timesteps 2e6" "${tune[@]}" 2e-3 5e-3)
    ;;
  doorkey) # A random walk succeeds once in some 400k steps. These flags keep noise from washing that success out.
    part=(--task "MiniGrid-DoorKey-8x8-v0 $minigrid --total-timesteps 8e5 --learning-rate 2e-3 --ent-coef 5e-4
      --no-norm-adv --no-clip-vloss")
    ;;
  mujoco)
    part=(--base-flags "--total-timesteps 4e5" --task HalfCheetah-v4 --task Hopper-v4
      --task "Walker2d-v4 --total-timesteps 3e5")
    ;;
  mlp) # ppo.py as it comes, for a fifth of the paper's steps.
    part=(--gym-id HalfCheetah-v4 Hopper-v4 --archs ppo-1 --no-match-params)
    ;;
  breakout) # Far too short to learn: these runs measure costs.
    part=(--task "ALE/Breakout-v5 --total-timesteps 10240 --threads 1" --seeds 1)
    ;;
  tmaze) # 2,560 episodes of each length. A rollout is one whole episode, and the attention window spans it.
    part=(--base-flags "--num-envs 32 --num-minibatches 2 --learning-rate 3e-3")
    for length in 8 16 32 64 128 256; do
      part+=(--task "TMaze-v0 --env-kwargs '{\"length\": $length}' --trxl-memory-length $length
        --num-steps $((length + 1)) --total-timesteps $((2560 * (length + 1)))")
    done
    ;;
  pong)
    part=(--archs mamba --seeds 1 --no-match-params --task "ALE/Pong-v5 $papers_atari_ppo --sticky-actions 0 --norm-images
      --env-kwargs '{\"img_height\": 64, \"img_width\": 64}' --hidden-dim 128 --num-steps 64 --num-minibatches 4
      --update-epochs 3 --learning-rate 4e-4 --total-timesteps 7e5 --threads 1")
    ;;
  *)
    echo "error: name a part of the study: cartpole, lunarlander, memory, doorkey, tmaze, mujoco, mlp, breakout or pong" >&2
    exit 1
    ;;
esac
sweep --out runs/study-0.1 "${part[@]}" "${@:2}"
