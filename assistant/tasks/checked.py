"""The layer that checks what one environment's `reset` and `step` return."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from rightnet.stored.protocols import Refusal

from .api_checks import explain_failure, fault_in_flag, fault_in_info, fault_in_reward, fault_in_tuple
from .changing_actions import HeldSpace, held

NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32})
FLAGS = frozenset({bool, np.bool_})


def warn(text: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends the `tee` that reads this, and the run has yet to save
        tqdm.write(f"warning: {text}", sys.stderr)


class Voice:
    """What the checks of one batch of environments share."""

    def __init__(self, refusal: Refusal, gym_id: str) -> None:
        self.refusal, self.gym_id = refusal, gym_id
        self.steps, self.counts_run = 0, False  # the batch's steps, and whether those are the run's
        self.said: set[str] = set()

    def warn_once(self, text: str) -> None:
        if text not in self.said:
            self.said.add(text)
            warn(f"--gym-id {self.gym_id} {text}")


class Checked(gym.Wrapper):
    """Refuses what breaks Gymnasium's API. An exception from the task's own code passes, with its traceback."""

    def __init__(self, env: gym.Env, index: int, voice: Voice, final_infos: dict[int, Any]) -> None:
        super().__init__(held(env))
        self.first_space = self.action_space
        self.watch()
        self.index, self.voice, self.final_infos = index, voice, final_infos
        self.steps, self.over, self.terminated, self.has_raised = 0, False, False, False
        self.on_unused_mask: Any = None  # called if an info has a mask that nothing reads
        self.unless_it_ends: Exception | None = None  # raised if the next step does not end the episode

    def watch(self) -> None:
        """While the task itself keeps this very action space, nothing needs to hold it."""
        self.watched: Any = self.env if isinstance(self.env, HeldSpace) else self.env.unwrapped
        self.watched_space = self.watched.action_space

    def mistake(self, fault: str) -> Exception:
        """The refusal of a fault, with where it happened."""
        when = f"at step {self.steps:,} of its episode" if self.steps else "at the reset, step 0 of its episode"
        run_step = f" (step {self.voice.steps:,} of the run)" if self.voice.counts_run else ""
        return self.voice.refusal(f"environment {self.index} of {self.voice.gym_id}, {when}{run_step}: {fault}")

    def refuse(self, fault: str | None) -> None:
        if fault:
            raise self.mistake(fault) from None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.steps, self.over, self.terminated, self.has_raised = 0, False, False, False
        self.unless_it_ends = None
        try:
            result = self.env.reset(seed=seed, options=options)
        except Exception as error:
            self.has_raised = True
            self.refuse(explain_failure(error, self.env, "reset"))
            raise
        if type(result) is not tuple or len(result) != 2:
            self.refuse(fault_in_tuple(result, "reset"))
        if type(result[1]) is not dict:
            self.refuse(fault_in_info(result[1], "reset"))
        self.look_for_mask(result[1])
        return result

    def step(self, action: Any) -> Any:
        self.steps += 1
        if self.watched.action_space is not self.watched_space:  # by a way that its code did not show
            self.env = HeldSpace(self.env, self.first_space, gives_masks=False)
            self.watch()
        try:
            result = self.env.step(action)
        except Exception as error:
            self.has_raised = True
            self.refuse(explain_failure(error, self.env, "step"))
            if self.unless_it_ends:
                raise self.unless_it_ends from error
            raise
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            self.refuse(fault_in_tuple(result, "step"))
            raise
        if type(reward) not in NUMBERS or type(terminated) not in FLAGS or type(truncated) not in FLAGS:
            reward, terminated, truncated = self.as_number(reward), *self.as_flags(terminated, truncated)
            result = obs, reward, terminated, truncated, info
        if type(info) is not dict:
            self.refuse(fault_in_info(info, "step"))
        if terminated or truncated:
            self.over, self.terminated, self.final_infos[self.index] = True, bool(terminated), info
        elif self.unless_it_ends:
            raise self.unless_it_ends
        elif type(info) is not dict or "action_mask" in info:
            self.look_for_mask(info)
        return result

    def look_for_mask(self, info: Any) -> None:
        if self.on_unused_mask and isinstance(info, Mapping) and info.get("action_mask") is not None:
            self.on_unused_mask(self)

    def as_number(self, reward: Any) -> Any:
        """A reward that is alone in an array, a tensor or a list is taken out of it."""
        if type(reward) in NUMBERS:
            return reward
        reward = reward.tolist() if hasattr(reward, "tolist") else reward
        while isinstance(reward, (list, tuple)) and len(reward) == 1:
            reward = reward[0]
        if type(reward) is not float:
            self.refuse(fault_in_reward(reward))
        return float(reward)

    def as_flags(self, terminated: Any, truncated: Any) -> tuple[bool, bool]:
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if type(flag) not in NUMBERS and type(flag) not in FLAGS:
                self.refuse(fault_in_flag(flag, name))
        return bool(terminated), bool(truncated)
