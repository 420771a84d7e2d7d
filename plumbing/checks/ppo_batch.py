"""What the PPO scripts all ask of their settings."""

from __future__ import annotations

from ppo import Args

from ..errors import require

SCRIPTS = ("ppo", "ppo_lstm", "ppo_mamba", "ppo_trxl")


def check_batch(args: Args) -> None:
    require(
        args.total_timesteps >= args.batch_size,
        f"--total-timesteps {args.total_timesteps} is less than one rollout: give at least {args.batch_size} "
        "(--num-envs × --num-steps)",
    )
    require(
        args.batch_size > args.num_minibatches or not args.norm_adv,
        f"--num-minibatches {args.num_minibatches} leaves a single advantage to normalise: use fewer, or --no-norm-adv",
    )
