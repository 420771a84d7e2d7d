#!/usr/bin/env bash
# IMPALA on the games and with the actors of RLlib's reference results. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/impala --archs impala --jobs 1 --gym-id {BeamRider,Breakout,Qbert,SpaceInvaders}NoFrameskip-v4 \
  --base-flags "--total-timesteps 1e7 --num-actors 32 --num-envs 5 --num-steps 50 --num-rollouts 2" "$@"
