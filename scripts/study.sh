#!/usr/bin/env bash
# The study in docs/results.md, a part at a time: bash scripts/study.sh PART. Further arguments go on to sweep.py.
# Seeds 1 to 10 are reported, 1001 to 1003 choose rates, and 11 to 16 test the advice, in the part `further`.
source "$(dirname -- "${BASH_SOURCE[0]}")/baselines/sweep.bash"

cores=(lstm gru trxl gtrxl mamba mamba2 mingru lru deltanet mamba3)
all=(--archs ppo-1 ppo-4 "${cores[@]}")
five=(--seeds 1 2 3 4 5)
ten=(--seeds 1 2 3 4 5 6 7 8 9 10)
tuned=(--tuning-seeds 1001 1002 1003 --learning-rates 1e-3 3e-3) # elsewhere, all have the suite's default rate
minigrid="--agent-view-size 3 --max-episode-steps 96"

mazes() { # 2,560 episodes of each length. A rollout is one whole episode, and the attention window spans it.
  part+=(--base-flags "--num-envs 32 --num-minibatches 2")
  for length in "$@"; do
    part+=(--task "TMaze-v0 --env-kwargs '{\"length\": $length}' --trxl-memory-length $length
      --num-steps $((length + 1)) --total-timesteps $((2560 * (length + 1)))")
  done
}

popgym() {
  part+=(--base-flags "--observe-action --total-timesteps $1" --seeds 1 2 3)
  for name in RepeatPreviousMedium RepeatFirstHard CountRecallEasy MultiarmedBanditEasy NoisyPositionOnlyCartPoleMedium; do
    part+=(--task "popgym-$name-v0")
  done
}

case "${1:-}" in
  cartpole)
    part=(--task "CartPole-v1 --masked-indices 1,3 --total-timesteps 3e5" "${all[@]}" "${ten[@]}" "${tuned[@]}")
    ;;
  tmaze)
    part=("${all[@]}" "${ten[@]}" "${tuned[@]}") && mazes 16 32 64 128 256
    ;;
  # tmaze-512, then twice as long each time, with --archs of the cores that solved three seeds of the last. From 1,024
  # on, give --learning-rates of the one that won at 512: 1e-3 for the LSTM, and 3e-3 for the others. At 2,048, only
  # --seeds 1 2 3 have run.
  tmaze-[0-9]*)
    part=(--archs "${cores[@]}" "${five[@]}" "${tuned[@]}") && mazes "${1#tmaze-}"
    ;;
  popgym)
    part=(--archs ppo-1 "${cores[@]}") && popgym 1e6
    ;;
  popgym-long) # A fifth of the paper's steps. Give --gym-id of one task, and --archs of its best core in `popgym`.
    part=(--archs gru) && popgym 3e6
    ;;
  memory)
    part=(--task "MiniGrid-MemoryS11-v0 $minigrid --total-timesteps 2e6" "${all[@]}" "${five[@]}")
    ;;
  doorkey)
    part=(--task "MiniGrid-DoorKey-8x8-v0 $minigrid --total-timesteps 1e6" "${all[@]}" "${five[@]}")
    ;;
  lunarlander)
    part=(--task "LunarLander-v3 --masked-indices 2,3,5 --total-timesteps 1e6" "${all[@]}" "${five[@]}" "${tuned[@]}")
    ;;
  mujoco) # The three cores are those that lead across the tasks above.
    part=(--gym-id HalfCheetah-v4 Hopper-v4 Walker2d-v4 --archs ppo-1 lstm gru trxl "${five[@]}"
      --tuning-seeds 1001 --learning-rates 3e-4 1e-3)
    ;;
  costs) # Short runs, for times and memory. They need one machine, otherwise idle.
    part=(--jobs 1 --task "CartPole-v1 --masked-indices 1,3 --total-timesteps 1e5" "${all[@]}" --out runs/study-costs)
    ;;
  further) # The advised networks again, at the study's tuned rates. docs/results.md says when each claim holds.
    given=("${@:2}")
    again() { bash "${BASH_SOURCE[0]}" "$1" --seeds 11 12 13 "${@:2}" --out runs/study-further ${given[@]+"${given[@]}"}; }
    again memory --archs lstm gru
    again tmaze-1024 --archs trxl mamba2 --learning-rates 3e-3
    again tmaze-512 --archs lstm --learning-rates 1e-3
    again popgym --gym-id popgym-RepeatPreviousMedium-v0 --archs trxl --seeds 11 12 13 14 15 16
    again popgym --gym-id popgym-CountRecallEasy-v0 popgym-MultiarmedBanditEasy-v0 --archs lstm gru
    again cartpole --archs gru trxl --learning-rates 3e-3
    again lunarlander --archs gru trxl --learning-rates 1e-3
    again doorkey --archs ppo-1 gru
    again mujoco --gym-id HalfCheetah-v4 Hopper-v4 --archs ppo-1 --learning-rates 1e-3
    again mujoco --gym-id Walker2d-v4 --archs ppo-1 --learning-rates 3e-4
    exit
    ;;
  *)
    echo "error: name a part of the study: cartpole, tmaze, tmaze-512 and so on, popgym, popgym-long, memory, doorkey," \
      "lunarlander, mujoco, costs or further" >&2
    exit 1
    ;;
esac
sweep --out runs/study "${part[@]}" "${@:2}"
