#!/usr/bin/env bash
# A2C on the games and with the rollouts of RLlib's reference results. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/a2c --archs a2c --gym-id {BeamRider,Breakout,Qbert,SpaceInvaders}NoFrameskip-v4 \
  --base-flags "--total-timesteps 1e7 --num-envs 25 --num-steps 20" "$@"
