"""What a run says once, as it goes: that no episode ends, that an image is blank, or that rewards are centred."""

from __future__ import annotations

import math
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from rightnet.assistant.batches.batch import Batch

from .api_checks import inside, layers, python_envs
from .checked import warn

PATIENCE = 10_000  # steps of each environment without an end, where no time limit is about to bring one
ATARI_LIMIT = 27_000


def give_notices(run: Any, closing: ExitStack) -> None:
    notices = Notices(run)
    run.listeners.append(notices.look)
    closing.push(notices.conclude)


def plays_to_learn(args: Any) -> bool:
    """Whether the run's steps are steps of its task. CQL's are updates."""
    return not hasattr(args, "dataset_id")


def time_limit(envs: Any) -> float:
    """The most steps that an episode can last, as far as can be told."""
    if envs.atari:
        return envs.args.max_episode_steps or ATARI_LIMIT
    if isinstance(envs.vector, Batch):
        return envs.vector.simulator.limit or math.inf
    return inside(python_envs(envs.vector)[0], time_limit_of_one)


def time_limit_of_one(env: gym.Env) -> float:
    *wrappers, own = layers(env)
    limits = [layer._max_episode_steps for layer in wrappers if isinstance(layer, gym.wrappers.TimeLimit)]
    is_minigrid = any(kind.__name__ == "MiniGridEnv" for kind in type(own).__mro__)
    return min([*limits, own.max_steps if is_minigrid else math.inf])


class Notices:
    def __init__(self, run: Any) -> None:
        self.run, self.envs, self.limit = run, run.envs, time_limit(run.envs)
        self.environments = self.envs.args.num_envs * (getattr(run.args, "num_actors", 0) or 1)
        self.episodes, self.last_end = self.envs.episodes, run.meters.global_step
        self.said_endless, self.said_of_constants = not plays_to_learn(run.args), set[str]()
        self.seen_images: set[str] = set()

    def steps_without_end(self) -> int:
        """Of each environment, on average."""
        return (self.run.meters.global_step - self.last_end) // self.environments

    def look(self, row: dict[str, Any]) -> None:
        if self.envs.episodes != self.episodes:
            self.episodes, self.last_end = self.envs.episodes, self.run.meters.global_step
        steps = self.steps_without_end()
        if not self.said_endless and steps >= PATIENCE and self.limit > 10 * PATIENCE:
            self.said_endless = True
            warn(
                f"no episode has ended in {steps:,} steps of each environment, so there is no new return to report. "
                "Training goes on. If the task has no end, give it a time limit, such as --max-episode-steps 1000"
            )
        self.speak_of_constants(least=1000)  # until then they may still change
        self.speak_of_blank_images()

    def speak_of_blank_images(self) -> None:
        """A renderer that has no display often gives black frames, and no error. Those are no pictures."""
        for name, stats in self.envs.observer.image_stats.items():
            is_blank = name not in self.seen_images and not stats.var.any() and np.ptp(stats.mean) == 0
            if np.max(stats.count) >= 500:
                self.seen_images.add(name)
                if is_blank:
                    warn(f"every pixel of {name} has been {stats.mean.flat[0]:g} so far: check that the task draws")

    def speak_of_constants(self, least: int) -> None:
        for topic, text in on_constants(self.envs.centring, least).items():
            if topic not in self.said_of_constants:
                self.said_of_constants.add(topic)
                say(text)

    def conclude(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception):
            return
        self.speak_of_constants(least=0)
        steps = self.steps_without_end()
        if self.envs.episodes or not steps or not plays_to_learn(self.run.args):
            return
        reason = f"the run has no return, as no episode ended in {steps:,} steps of each environment"
        if self.limit < math.inf:
            say(f"Note: {reason}. The time limit is {self.limit:,}: train for longer, or lower --max-episode-steps.")
        else:
            warn(f"{reason}: if the task has no end, give it a time limit with --max-episode-steps; else train longer")


def on_constants(known: dict[str, Any], least: int) -> dict[str, str]:
    """What there is to say of the rewards' constant parts, by topic, once `least` rewards have been seen."""
    rewards, texts = known["rewards"], {}
    raw = "Reported returns are raw, and --no-centre-rewards turns this off."
    if known["offset"] and len(rewards) >= least:
        texts["offset"] = (
            f"The rewards have a large constant part, so the agent learns from each reward less {known['offset']:.6g}. "
            + raw
        )
    if known["bonus"] and len(known["ends"]) >= least / 100:
        texts["bonus"] = (
            f"An episode's last reward has a large constant part, {known['bonus']:.6g}. It is taken out. {raw}"
        )
    if len(known["lengths"]) > 1 and abs(np.mean(rewards)) > max(10, 5 * np.std(rewards)):
        texts["kept"] = (
            f"The rewards have a large constant part, about {np.mean(rewards):.6g}. Episodes differ in length, so it "
            "is part of the goal and stays in from now on. It can drown the rest: if you do not mean it, take it out "
            "in the task."
        )
    return texts


def say(text: str) -> None:
    with suppress(OSError):
        tqdm.write(text)
