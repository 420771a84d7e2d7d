#!/usr/bin/env bash
# PPO and the DQN variants on the games that have published scores. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

# Libraries have been reported to disagree on Alien with these settings. Stable-Baselines3's value coefficient 1 is our 2.
alien="ALE/Alien-v5 --archs ppo-4 $papers_atari_ppo --sticky-actions 0.25 --noop-max 0 --no-episodic-life --num-envs 8
  --update-epochs 3 --vf-coef 2 --no-norm-adv --no-clip-vloss --max-grad-norm 0"
sweep --out runs/atari_reference --archs ppo-4 dqn dueling-ddqn c51 rainbow --no-match-params \
  --base-flags "--total-timesteps 1e7" --task BeamRiderNoFrameskip-v4 --task BreakoutNoFrameskip-v4 \
  --task QbertNoFrameskip-v4 --task SpaceInvadersNoFrameskip-v4 --task "$alien" "$@"
