"""What a run says, once each, as it goes: that no episode ends, and that a constant is taken out of the rewards."""

from __future__ import annotations

import math
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
from tqdm import tqdm

from .api_checks import layers
from .checked import warn

PATIENCE = 10_000  # steps of each environment without an end, where no time limit is about to bring one
ATARI_LIMIT = 27_000


def give_notices(run: Any, closing: ExitStack) -> None:
    notices, write = Notices(run), run.logger.write

    def write_and_look(*row: Any) -> None:
        write(*row)
        notices.look()

    run.logger.write = write_and_look
    closing.push(notices.conclude)


def plays_to_learn(args: Any) -> bool:
    """Whether the run's steps are steps of its task. CQL's are updates."""
    return not hasattr(args, "dataset_id")


def time_limit(envs: Any) -> float:
    """The most steps that an episode can last, as far as can be told."""
    if envs.atari:
        return envs.args.max_episode_steps or ATARI_LIMIT
    if not isinstance(envs.vector, gym.vector.SyncVectorEnv):
        own = envs.vector.envs[0]
        return min(envs.vector.time_limit, getattr(own, "max_steps", math.inf))
    *wrappers, own = layers(envs.vector.envs[0])
    limits = [layer._max_episode_steps for layer in wrappers if isinstance(layer, gym.wrappers.TimeLimit)]
    is_minigrid = any(kind.__name__ == "MiniGridEnv" for kind in type(own).__mro__)
    return min([*limits, own.max_steps if is_minigrid else math.inf])


class Notices:
    def __init__(self, run: Any) -> None:
        self.run, self.envs, self.limit = run, run.envs, time_limit(run.envs)
        self.environments = self.envs.args.num_envs * (getattr(run.args, "num_actors", 0) or 1)
        self.episodes, self.last_end = self.envs.episodes, run.meters.global_step
        self.said_endless, self.said_centred = not plays_to_learn(run.args), False

    def steps_without_end(self) -> int:
        """Of each environment, on average."""
        return (self.run.meters.global_step - self.last_end) // self.environments

    def look(self) -> None:
        if self.envs.episodes != self.episodes:
            self.episodes, self.last_end = self.envs.episodes, self.run.meters.global_step
        steps = self.steps_without_end()
        if not self.said_endless and steps >= PATIENCE and self.limit > 10 * PATIENCE:
            self.said_endless = True
            warn(
                f"no episode has ended in {steps:,} steps of each environment, so there is no new return to report. "
                "Training goes on. If the task has no end, give it a time limit, such as --max-episode-steps 1000"
            )
        if len(self.envs.centring["rewards"]) >= 1000:  # until then the constant may still change
            self.say_if_centred()

    def say_if_centred(self) -> None:
        if (offset := self.envs.centring["offset"]) and not self.said_centred:
            self.said_centred = True
            say(
                f"The rewards have a large constant part, so the agent learns from each reward less {offset:.6g}. "
                "Reported returns are raw, and --no-centre-rewards turns this off."
            )

    def conclude(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception):
            return
        self.say_if_centred()
        steps = self.steps_without_end()
        if self.envs.episodes or not steps or not plays_to_learn(self.run.args):
            return
        reason = f"the run has no return, as no episode ended in {steps:,} steps of each environment"
        if self.limit < math.inf:
            say(f"Note: {reason}. The time limit is {self.limit:,}: train for longer, or lower --max-episode-steps.")
        else:
            warn(f"{reason}: if the task has no end, give it a time limit with --max-episode-steps; else train longer")


def say(text: str) -> None:
    with suppress(OSError):
        tqdm.write(text)
