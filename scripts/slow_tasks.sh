#!/usr/bin/env bash
# sac_core.py beside PPO with the same core, a part at a time: bash scripts/slow_tasks.sh PART. docs/sac-core.md has
# the results. Further arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/baselines/sweep.bash"

both() { # the task, and the steps of SAC and of PPO
  part+=(--task "$1 --archs sac-gru --total-timesteps $2 --eval-interval 1000")
  part+=(--task "$1 --archs gru --observe-action --total-timesteps $3 --eval-interval 4096")
}

case "${1:-}" in
  velocity) both "Pendulum-v1 --masked-indices 0,1" 1e4 3e5 ;;
  velocity-and-reward) both "Pendulum-v1 --masked-indices 0,1 --observe-reward" 1e4 3e5 ;;
  positions) both "Pendulum-v1 --masked-indices 2" 1e4 3e5 ;;
  cartpole) both "CartPole-v1 --masked-indices 1,3" 1e4 1e5 ;;
  repeat-first) both "popgym-RepeatFirstEasy-v0" 15000 1e5 ;;
  *)
    echo "error: name a part: velocity, velocity-and-reward, positions, cartpole or repeat-first" >&2
    exit 1
    ;;
esac
sweep --out runs/slow-tasks --archs sac-gru gru --no-match-params --seeds {401..405} "${part[@]}" "${@:2}"
