"""What the PPO scripts all ask of their settings."""

from __future__ import annotations

from rightnet.ppo import Args

from ..errors import require

SCRIPTS = ("ppo", "ppo_lstm", "ppo_mamba", "ppo_trxl", "ppo_core")


def check_batch(args: Args) -> None:
    steps = args.total_timesteps
    size = args.batch_size
    count = args.num_minibatches
    require(steps >= size, f"--total-timesteps {steps} is less than one rollout: give at least {size}")
    lone = f"--num-minibatches {count} leaves a single advantage to normalise: use fewer, or --no-norm-adv"
    require(size > count or not args.norm_adv, lone)
