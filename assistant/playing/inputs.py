"""What a saved agent is shown beside the observation, and how that is made to follow its run."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rightnet.assistant.tasks.api_checks import inside
from rightnet.assistant.tasks.changing_actions import gets_masks
from rightnet.plumbing.actions import assemble, boxes_of, count_options
from rightnet.plumbing.masks import flat_mask
from rightnet.stored.protocols import FaithfulEnvs, Info, SpaceValue, StateDict, Task
from rightnet.stored.usage import UsageError, require

LARGE_IMAGE = 36  # from this side on, an Observer pools the deviations of an image's pixels


def follow_run(envs: FaithfulEnvs, saved: StateDict) -> None:
    """New environments choose their preprocessing by a first observation, which need not be like the run's."""
    follow_images(envs, saved)
    if saved.get("masked") and not envs.observer.maskers:
        expect_masks(envs)
    elif not saved.get("masked") and any(inside(task, gets_masks) for task in envs.observer.maskers[:1]):
        envs.observer.maskers = []  # the run learned without the masks that a changing action space gives
        renew_stacks(envs)


def renew_stacks(envs: FaithfulEnvs) -> None:
    """The frame stacks must have the parts and the types that the observer now makes."""
    frames = envs.observer.frames(envs.vector.observation_space.sample(), np.ones(envs.args.num_envs, bool), False)
    envs.observer.stacks = {name: np.tile(frame, envs.args.frame_stack) for name, frame in frames.items()}


def expect_masks(envs: FaithfulEnvs) -> None:
    """Make room for the masks that the run had, though the first observation came with none."""
    vector = envs.vector.unwrapped
    if not isinstance(vector, gym.vector.SyncVectorEnv) or not count_options(envs.action_space):
        return
    envs.observer.maskers = vector.envs
    for task in envs.observer.maskers:
        task.env.on_unused_mask = None  # the guard's refusal of a mask that has no room
    renew_stacks(envs)


def follow_images(envs: FaithfulEnvs, saved: StateDict) -> None:
    """Standardise the images for which the checkpoint has statistics, and no others."""
    observer = envs.observer
    for name in (name for name in envs.shapes if name != "vector"):
        wanted = f"{name}_stats" in saved
        if wanted == (name in observer.image_stats):
            continue
        if wanted:
            *sides, channels = envs.shapes[name]
            pooled = (0, 1) if min(sides) >= LARGE_IMAGE else ()
            shape = (*sides, channels // envs.args.frame_stack)
            stats = deepcopy(observer.stats)  # of the script's own class, and still unused
            vars(stats).update(pooled=pooled, mean=np.zeros(shape), var=np.ones(shape))
            observer.image_stats[name] = envs.normalisers[name] = stats
        else:
            del observer.image_stats[name], envs.normalisers[name]
        renew_stacks(envs)


def split_mask(space: gym.Space, mask: Any) -> list[np.ndarray]:
    """For each choice in an action, which of its options are legal. None allows all, as does an empty choice."""
    options = np.array(count_options(space))
    if isinstance(mask, (tuple, list)) and not isinstance(space, spaces.Tuple):
        mask = np.hstack([np.ravel(part) for part in mask]) if mask else np.zeros(0)
    flat = flat_mask(space, mask)
    require(
        flat.size == options.sum() and flat.dtype.kind in "biuf",
        f"the action mask has {flat.size} entries of type {flat.dtype}, but {space} has {options.sum()} options: "
        "give one boolean for each",
    )
    choices = np.split(flat.astype(bool), options.cumsum()[:-1])
    return [legal if legal.any() else ~legal for legal in choices]


def sample_legal(space: Any, mask: Any) -> SpaceValue:
    """Like `space.sample()`, among the actions that the mask allows."""
    if mask is None or not count_options(space):
        return space.sample()
    picks = [space.np_random.choice(np.flatnonzero(legal), 1) for legal in split_mask(space, mask)]
    numbers = [x for box in boxes_of(space) for x in box.sample().reshape(-1, 1)]
    return first_of(assemble(space, iter(numbers), iter(picks)))


def first_of(batch: SpaceValue) -> SpaceValue:
    """A copy of the first action in a batch."""
    if isinstance(batch, dict):
        return {key: first_of(part) for key, part in batch.items()}
    return tuple(map(first_of, batch)) if isinstance(batch, tuple) else batch.copy()[0]


class GivenMask:
    """Takes the environment's place for an Observer, which asks it what is legal."""

    def __init__(self, task: Any) -> None:
        """`task` is one of the script's, just reset."""
        self.space = task.action_space
        self.is_always_given = type(task).legal(task) is not None  # the task's own answer, which the guard fills in
        self.mask: np.ndarray | None = None

    def take(self, mask: Any, info: Info | None, obs: SpaceValue) -> None:
        """From the argument, else from the info, else from the observation."""
        if mask is None:
            sources = [source for source in (info, obs) if isinstance(source, Mapping) and "action_mask" in source]
            require(
                sources or (info is not None and not self.is_always_given),
                "this policy was trained with an action mask, and got none: call policy.act(obs, info) with an info "
                "that has 'action_mask', or policy.act(obs, action_mask=env.unwrapped.action_masks())",
            )
            mask = sources[0]["action_mask"] if sources else None
        self.mask = np.concatenate(split_mask(self.space, mask))

    def legal(self) -> np.ndarray | None:
        return self.mask


def take_over_masks(envs: FaithfulEnvs) -> GivenMask | None:
    """From now on the observer's mask is the one that the result is given. None if there are no masks."""
    if not envs.observer.maskers:
        return None
    envs.observer.maskers = [given := GivenMask(envs.observer.maskers[0])]
    return given


class MaskInInfo(gym.Wrapper):
    """Gives the task's mask as `info["action_mask"]`, however the task offers it. None allows every action."""

    def __init__(self, env: gym.Env, task: Task) -> None:
        super().__init__(env)
        self.task = task

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[SpaceValue, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self.with_mask(info)

    def step(self, action: SpaceValue) -> tuple[SpaceValue, SupportsFloat, bool, bool, Info]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info if terminated or truncated else self.with_mask(info)

    def with_mask(self, info: Info) -> Info:
        return {**info, "action_mask": self.task.legal()}


def as_reward(reward: SupportsFloat | None) -> np.ndarray:
    """A batch of one reward."""
    if reward is None:
        raise UsageError(
            "this policy was trained with --observe-reward: call policy.act(obs, info, reward=reward) with the last "
            "step's reward, and policy.reset() when an episode begins"
        )
    batch = np.ravel(np.asarray(reward))
    is_number = batch.size == 1 and batch.dtype.kind in "biuf" and np.isfinite(batch).all()
    require(is_number, f"the reward {reward!r} is not one finite number: give what the environment's step returned")
    return batch.astype(float)
