#!/usr/bin/env bash
# Checks the defaults, a part at a time: bash scripts/recipe.sh PART. Further arguments go on to sweep.py.
# Try a new default on the part `choose`. The other parts are those that docs/defaults.md reports: choose nothing on them.
source "$(dirname -- "${BASH_SOURCE[0]}")/baselines/sweep.bash"

cores=(lstm gru trxl gtrxl mamba mamba2 mingru lru deltanet mamba3)
minigrid="--agent-view-size 3 --max-episode-steps 96"

maze() { # 2,560 episodes
  echo "TMaze-v0 --env-kwargs '{\"length\": $1}' --total-timesteps $((2560 * ($1 + 1)))"
}

popgym() { # the steps, then the tasks
  for name in "${@:2}"; do
    part+=(--task "popgym-$name-v0 --observe-action --total-timesteps $1")
  done
}

case "${1:-}" in
  choose)
    part=(--archs "${cores[@]}" --seeds 1001 1002 --out runs/recipe-choose)
    popgym 2e5 PositionOnlyCartPoleEasy RepeatPreviousEasy RepeatFirstEasy CountRecallMedium MineSweeperEasy
    part+=(--task "Pendulum-v1 --masked-indices 2 --total-timesteps 3e5")
    part+=(--task "Acrobot-v1 --masked-indices 4,5 --total-timesteps 2e5")
    part+=(--task "LunarLanderContinuous-v3 --masked-indices 2,3,5 --total-timesteps 1e6")
    part+=(--task "MiniGrid-DoorKey-6x6-v0 --agent-view-size 3 --max-episode-steps 60 --total-timesteps 4e5")
    part+=(--task "MiniGrid-MemoryS9-v0 $minigrid --total-timesteps 1e6")
    for name in HalfCheetah-v5 InvertedDoublePendulum-v5 Ant-v5 BipedalWalker-v3; do
      part+=(--task "$name --total-timesteps 4e5")
    done
    part+=(--task "ProofOfMemory-v0 --total-timesteps 1e5" --task "$(maze 128)" --task "$(maze 300)")
    ;;
  short) # Run it again with -- --learning-rate 1e-3, and with 1e-2, to see what tuning would gain.
    part=(--archs "${cores[@]}" --task "CartPole-v1 --masked-indices 1,3 --total-timesteps 2e5")
    popgym 3e5 NoisyPositionOnlyCartPoleMedium MultiarmedBanditEasy
    ;;
  lunarlander) part=(--archs "${cores[@]}" --task "LunarLander-v3 --masked-indices 2,3,5 --total-timesteps 1e6") ;;
  doorkey)
    part=(--archs ppo-1 "${cores[@]::6}" --task "MiniGrid-DoorKey-8x8-v0 --agent-view-size 3 --total-timesteps 1e6")
    ;;
  memory) part=(--archs lstm gru --task "MiniGrid-MemoryS11-v0 $minigrid") ;;
  mujoco) part=(--archs ppo-1 --gym-id Hopper-v4 Walker2d-v4 --seeds {401..410}) ;;
  tmaze) part=(--archs "${cores[@]}" --task "$(maze 500)") ;;
  popgym) # Give --gym-id of one task, and --archs of the core that docs/defaults.md names for it.
    part=(--archs gru)
    popgym 3e6 RepeatPreviousMedium RepeatFirstHard CountRecallEasy MultiarmedBanditEasy NoisyPositionOnlyCartPoleMedium
    ;;
  dqn) part=(--archs n-step-ddqn --gym-id CartPole-v1 Acrobot-v1 LunarLander-v3) ;;
  *)
    echo "error: name a part: choose, short, lunarlander, doorkey, memory, mujoco, tmaze, popgym or dqn" >&2
    exit 1
    ;;
esac
sweep --out runs/recipe --no-match-params --seeds 401 402 403 "${part[@]}" "${@:2}"
