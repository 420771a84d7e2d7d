"""What mbmpo.py asks of its settings."""

from __future__ import annotations

from rightnet.mbmpo import Args, steps_per_round

from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("mbmpo",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    changes = {"norm-reward": args.norm_reward, "clip-rewards": args.clip_rewards}
    changes |= {"frame-stack": args.frame_stack > 1, "masked-indices": bool(args.masked_indices)}
    changes |= {"observe-action": args.observe_action, "observe-reward": args.observe_reward}
    for flag, given in changes.items():
        require(not given, f"--{flag} changes what the models and the task's rules work on: drop the flag")
    require(args.validation_share < 1, "--validation-share 1 leaves nothing to learn from: give less")
    require(steps_per_round(args) > 1, "a round of one step cannot both train and validate: raise --num-envs")
    require(
        args.total_timesteps >= steps_per_round(args),
        f"--total-timesteps {args.total_timesteps} is less than one round: give at least {steps_per_round(args)} "
        "(--num-models × --num-envs × the time limit)",
    )
