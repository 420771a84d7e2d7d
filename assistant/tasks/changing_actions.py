"""For a task that changes its action space as it goes. The agent keeps the space that the constructor declared."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from itertools import pairwise
from types import CodeType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rightnet.plumbing.actions import action_parts, count_options, discrete_range
from rightnet.plumbing.masks import flat_mask

from .api_checks import SpaceChanged, layers
from .observation_checks import parts_of

DECLARE = "declare the widest space in the constructor, with the same parts and shapes"


def held(env: gym.Env) -> gym.Env:
    """Room for a mask must be made before the first step, so this looks at the task's code."""
    is_foreseen = any(changes_action_space(layer.__class__) for layer in layers(env))
    return HeldSpace(env, env.action_space, gives_masks=True) if is_foreseen else env


def gets_masks(env: gym.Env) -> bool:
    return any(isinstance(layer, HeldSpace) and layer.gives_masks for layer in layers(env))


def is_masked_by_its_space_alone(env: gym.Env) -> bool:
    return gets_masks(env) and not any(isinstance(layer, HeldSpace) and layer.has_own_mask for layer in layers(env))


@cache
def changes_action_space(kind: type) -> bool:
    """Whether it is a property, or is written to by `reset`, `step` or any method that those name."""
    if not issubclass(kind, gym.Wrapper) and isinstance(getattr(kind, "action_space", None), property):
        return True
    due, seen = {"reset", "step"}, set[str]()
    while due:
        seen |= due
        codes = [code for name in due for code in definitions(kind, name)]
        if any(map(writes_action_space, codes)):
            return True
        due = {name for code in codes for name in code.co_names} - seen
    return False


def definitions(kind: type, name: str) -> Iterator[CodeType]:
    for ancestor in kind.__mro__:
        if inspect.isfunction(method := vars(ancestor).get(name)):
            yield getattr(inspect.unwrap(method), "__code__", method.__code__)


def writes_action_space(code: CodeType) -> bool:
    """As in `self.action_space = ...` and `self.action_space.n = ...`."""
    pairs = pairwise(dis.get_instructions(code)) if "action_space" in code.co_names else ()
    return any(now.opname == "STORE_ATTR" and "action_space" in (last.argval, now.argval) for last, now in pairs)


class HeldSpace(gym.Wrapper):
    """Fewer options become a mask, and narrower bounds clip. What the first space cannot express is refused."""

    def __init__(self, env: gym.Env, first: gym.Space, gives_masks: bool) -> None:
        super().__init__(env)
        self.action_space = deepcopy(first)
        self.gives_masks = gives_masks and bool(count_options(first))
        self.same: gym.Space | None = None if gives_masks else first  # a space that needs no look
        self.has_changed = False
        self.has_own_mask = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        return self.with_mask(result) if self.gives_masks and is_usual(result, 2) else result

    def step(self, action: Any) -> Any:
        if self.env.action_space is not self.same:
            now = self.checked_space()
            if not self.gives_masks and not offered(self.action_space, now).all():
                raise self.refusal('give the legal actions as info["action_mask"] instead')
            action = clipped(now, action)
        result = self.env.step(action)
        return self.with_mask(result) if self.gives_masks and is_usual(result, 5) and not any(result[2:4]) else result

    def checked_space(self) -> gym.Space:
        now = self.env.action_space
        firsts, nows = dict(parts_of(self.action_space)), dict(parts_of(now))
        if [*firsts] != [*nows] or not all(lies_within(nows[keys], part) for keys, part in firsts.items()):
            raise self.refusal(f"{DECLARE}. Later it may offer fewer options or narrower bounds")
        self.has_changed = self.has_changed or now != self.action_space
        return now

    def refusal(self, fix: str) -> SpaceChanged:
        change = f"the task has changed its action space from {self.action_space} to {self.env.action_space}"
        return SpaceChanged(f"{change}, which the agent cannot follow: {fix}")

    def with_mask(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """The task's own mask may be for its first space or for its present one."""
        obs, *_, info = result
        now = self.checked_space()
        legal = offered(self.action_space, now)
        if (own := self.own_mask(obs, info)) is not None:
            self.has_own_mask = True
            own = flat_mask(now, own)
            if len(own) not in (len(legal), legal.sum()):
                return result  # the checks of masks say what is wrong with it
            mask = np.zeros(len(legal), own.dtype)
            mask[legal] = own[legal] if len(own) == len(legal) else own
            legal = mask
        return *result[:-1], {**info, "action_mask": legal}

    def own_mask(self, obs: Any, info: Mapping[str, Any]) -> Any:
        for source in (info, obs):
            if isinstance(source, Mapping) and "action_mask" in source:
                return source["action_mask"]
        masks = self.env.get_wrapper_attr("action_masks") if self.env.has_wrapper_attr("action_masks") else None
        return masks() if callable(masks) else masks


def is_usual(result: Any, size: int) -> bool:
    """Anything else is passed on, for the checks of the API."""
    return isinstance(result, tuple) and len(result) == size and isinstance(result[-1], Mapping)


def lies_within(now: Any, first: Any) -> bool:
    if type(now) is not type(first) or now.shape != first.shape:
        return False
    if isinstance(first, spaces.Box):
        return bool(np.all(now.low >= first.low) and np.all(now.high <= first.high))
    (start, count), (first_start, first_count) = discrete_range(now), discrete_range(first)
    return bool(np.all(start >= first_start) and np.all(start + count <= first_start + first_count))


def offered(first: gym.Space, now: gym.Space) -> np.ndarray:
    """For each option of each choice in the first space, whether the present one has it."""
    legal = [np.zeros(0, bool)]
    for before, after in zip(action_parts(first), action_parts(now)):
        if not isinstance(before, spaces.Box):
            for first_start, first_count, start, count in zip(*discrete_range(before), *discrete_range(after)):
                values = first_start + np.arange(first_count)
                legal.append((values >= start) & (values < start + count))
    return np.concatenate(legal)


def clipped(space: gym.Space, action: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: clipped(part, action[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(clipped(part, own) for part, own in zip(space, action))
    return np.clip(action, space.low, space.high).astype(space.dtype) if isinstance(space, spaces.Box) else action
