"""Plays episodes with the trained agent, and shows the exported file the same steps."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rightnet.assistant.frozen.actions import nested
from rightnet.assistant.frozen.inputs import leaves_of
from rightnet.assistant.playing.inputs import first_of, split_mask
from rightnet.assistant.playing.policy import Policy
from rightnet.stored.usage import require

from .graph import Step

SECONDS = 20  # after which the check ends, even within an episode
MOST_STEPS = 2000  # of an episode
TOLERANCE = 1e-3  # of a Box action, as a share of half its range; and of a memory, as a share of its size
Feed = dict[str, np.ndarray]


class Checked(NamedTuple):
    episodes: int
    steps: int
    parted: int  # the episodes in which the two came to act differently
    step_seconds: float  # the median, for the file

    def describe(self) -> str:
        count = f"{self.steps:,} steps in {self.episodes:,} episode{'s' * (self.episodes > 1)}"
        if self.parted:
            return f"It acted as the run's agent does on all but {self.parted} of {count}. Rounding can tip a near tie."
        return f"It acted as the run's agent does on all {count}."


class Turn(NamedTuple):
    feed: Feed
    action: list[np.ndarray]  # the file's, a batch of one for each part
    is_alike: bool
    may_be_a_tie: bool  # between discrete actions
    seconds: float


def feed_for(step: Step, obs: Any, info: dict[str, Any], reward: float, state: np.ndarray) -> Feed:
    arrays = {leaf.name: leaf.of(step.task.raw(obs)) for leaf in step.task.leaves}
    if step.has_mask and "action_mask" not in arrays:
        arrays["action_mask"] = np.concatenate(split_mask(step.task.env.action_space, info["action_mask"]))
        step.task.has_lacked_mask |= type(step.task.inner).legal(step.task.inner) is None
    arrays |= {"reward": np.array(reward, np.float32)} if "reward" in step.inputs else {}
    return {name: x[None].copy() for name, x in arrays.items()} | {"state": state}


def differing(step: Step, first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
    """Those parts of the first action that the second has otherwise."""
    found = []
    for ours, theirs, scale in zip(first, second, step.task_actions.scales, strict=True):
        if ours.dtype.kind == "f":
            is_alike = np.all(abs(ours - theirs) <= TOLERANCE * scale + 2 * np.spacing(abs(ours)))
        else:
            is_alike = np.all(ours == theirs)
        found += [] if is_alike else [ours]
    return found


def align(step: Step, policy: Policy, action: Any, state: np.ndarray) -> tuple[np.ndarray, bool]:
    """Give both the same last action and memory, as a loop through either can double a rounding error every few steps.

    Returns the file's new state, and whether the two memories were alike.
    """
    policy._last_actions = action
    ours = step.layout.unpack(torch.from_numpy(state))
    theirs = {f"core.{name}": x for name, x in (policy._player.state or {}).items() if f"core.{name}" in ours}
    first, second = step.layout.pack(ours), step.layout.pack(ours | theirs)
    size = float(second.nan_to_num(0, 0, 0).square().mean().sqrt())
    return second.numpy(), torch.allclose(first, second, rtol=TOLERANCE, atol=TOLERANCE * size)


def play(step: Step, policy: Policy, session: Any, seed: int | None) -> Iterator[Turn]:
    """One episode, up to the first step on which the two differ."""
    env = step.task.env
    state = blank = np.zeros((1, len(step.blank)), np.float32)
    obs, info = env.reset(seed=seed)
    reward = 0.0
    policy.reset()
    for _ in range(MOST_STEPS):
        feed = feed_for(step, obs, info, reward, state)
        lives = info.get("lives", 0)
        if state is blank and policy._player.state:  # a transformer only hides its old memory, and the file clears it
            policy._player.state = step.agent.core.initial_state(1)
        began = time.perf_counter()
        *exported, state = session.run(None, feed)
        seconds = time.perf_counter() - began
        action = policy.act(obs, info, greedy=True, reward=reward)
        batch = nested(env.action_space, iter(exported))
        state, remembers_alike = align(step, policy, batch, state)
        odd = differing(step, [leaf.of(action) for leaf in leaves_of(env.action_space)], exported)
        is_alike = remembers_alike and not odd
        may_be_a_tie = remembers_alike and all(part.dtype.kind != "f" for part in odd)
        yield Turn(feed, exported, is_alike, may_be_a_tie, seconds)
        obs, paid, terminated, truncated, info = env.step(first_of(batch))
        if terminated or truncated or not is_alike:
            return
        reward = float(paid)
        if step.task.counts_lives and 0 < info["lives"] < lives:
            state = blank


def check(step: Step, policy: Policy, session: Any, episodes: int, is_ordered: bool = False) -> Checked:
    """A near tie may fall either way, so one episode in ten may part. A seed might rewind a task that `is_ordered`."""
    deadline = time.monotonic() + SECONDS
    lasts: list[Turn] = []  # the last turn of each episode
    seconds = []
    while len(lasts) < episodes and (not lasts or time.monotonic() < deadline):
        for turn in play(step, policy, session, seed=None if lasts and is_ordered else len(lasts)):
            seconds.append(turn.seconds)
            if time.monotonic() > deadline:
                break
        lasts.append(turn)
    parted = sum(not turn.is_alike for turn in lasts)
    require(
        parted <= len(lasts) // 10 and all(turn.is_alike or turn.may_be_a_tie for turn in lasts),
        f"the exported network acts otherwise than the run's agent in {parted} of {len(lasts)} episodes, so nothing "
        "was written: a step of the core or of an edited script may do what torch cannot record",
    )
    check_batch(step, session, lasts[:8] * 2)
    return Checked(len(lasts), len(seconds), parted, statistics.median(seconds))


def check_batch(step: Step, session: Any, turns: list[Turn]) -> None:
    feed = {name: np.concatenate([turn.feed[name] for turn in turns]) for name in step.inputs}
    *parts, _ = session.run(None, feed)
    alike = [not differing(step, turn.action, [part[row] for part in parts]) for row, turn in enumerate(turns)]
    require(np.mean(alike) > 0.8, "the exported network mixes the rows of a batch, so nothing was written")
