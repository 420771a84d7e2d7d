"""Whether an observation fits the space that its task declares."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Keys = tuple[Any, ...]  # the way to one part of a nested observation
ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts_of(space: gym.Space, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The innermost spaces, in the order in which the agent is given them."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from parts_of(part, (*keys, key))
    else:
        yield keys, space


def name_of(keys: Keys) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in keys)


def pick(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = value[key]
    return value


def bounds(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last value of each entry."""
    first = np.asarray(space.start, np.int64)
    return first, first + np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64) - 1


class DiscreteParts:
    """The parts of an observation that become one-hot, where a value out of range would pass for another."""

    def __init__(self, space: gym.Space) -> None:
        discrete = (spaces.Discrete, spaces.MultiDiscrete)
        self.parts = [(keys, *bounds(part)) for keys, part in parts_of(space) if isinstance(part, discrete)]

    def __bool__(self) -> bool:
        return bool(self.parts)

    def fit(self, batch: Any) -> bool:
        for keys, first, last in self.parts:
            values = pick(batch, keys)
            if np.count_nonzero(values < first) or np.count_nonzero(values > last):
                return False
        return True

    def clip(self, batch: Any) -> None:
        for keys, first, last in self.parts:
            values = pick(batch, keys)
            values[...] = values.clip(first, last)


def fault_in_observation(obs: Any, space: Any, values: bool, extra_keys: bool = False, keys: Keys = ()) -> str | None:
    """What is wrong with one observation, and the fix. `values` and `extra_keys` say whether those count."""
    if isinstance(space, ARRAYS):
        return fault_in_array(obs, space, keys) or (fault_in_values(obs, space, keys) if values else None)
    parts: list[tuple[Any, gym.Space]]
    if isinstance(space, spaces.Dict):
        fault, parts = fault_in_dict(obs, space, extra_keys, name_of(keys)), list(space.items())
    elif isinstance(space, spaces.Tuple):
        fault, parts = fault_in_sequence(obs, space, name_of(keys)), list(enumerate(space))
    else:
        return None
    for key, part in parts:
        fault = fault or fault_in_observation(obs[key], part, values, extra_keys, (*keys, key))
    return fault


def fault_in_dict(obs: Any, space: spaces.Dict, extra_keys: bool, name: str) -> str | None:
    if not isinstance(obs, Mapping):
        return f"{name} is {reprlib.repr(obs)}, but its space is a Dict: return a dict with the keys {list(space)}"
    if missing := [key for key in space if key not in obs]:
        return f"{name} lacks the key {missing[0]!r}: return every key of observation_space each time, or take it out"
    if extra_keys and (extra := [key for key in obs if key not in space.spaces]):
        return (
            f"{name} has the key {extra[0]!r}, which its space lacks: add it to observation_space, or move it to info"
        )
    return None


def fault_in_sequence(obs: Any, space: spaces.Tuple, name: str) -> str | None:
    is_sequence = isinstance(obs, (tuple, list)) or (isinstance(obs, np.ndarray) and obs.ndim > 0)
    if is_sequence and len(obs) == len(space):
        return None
    return f"{name} is {reprlib.repr(obs)}, but its space is a Tuple of {len(space)}: return a tuple of that length"


def fault_in_array(obs: Any, space: Any, keys: Keys) -> str | None:
    name, fix = name_of(keys), f"return a {space.dtype} array of shape {space.shape}"
    fix = "return an int" if isinstance(space, spaces.Discrete) else fix
    try:
        array = np.asarray(obs)
    except (ValueError, TypeError, RuntimeError):  # rows of unequal length, or a tensor that NumPy may not read
        return f"{name} is {reprlib.repr(obs)}, which makes no array of shape {space.shape}: {fix}"
    if array.dtype.kind not in "biuf":
        return f"{name} is {reprlib.repr(obs)}, which is not made of numbers: {fix}"
    if array.shape != space.shape:
        return (
            f"{name} has shape {array.shape}, but observation_space declares shape {space.shape}: {fix}, or change "
            "the space"
        )
    if not np.can_cast(array.dtype, space.dtype, "same_kind"):
        return (
            f"{name} has dtype {array.dtype}, but observation_space declares {space.dtype}: {fix}, or change the space"
        )
    return None


def fault_in_values(obs: Any, space: Any, keys: Keys) -> str | None:
    if not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return None
    array, (first, last) = np.asarray(obs), bounds(space)
    outside = np.argwhere((array < first) | (array > last))
    if not len(outside):
        return None
    entry = tuple(outside[0].tolist())
    return (
        f"{name_of(keys)}{list(entry) if entry else ''} is {array[entry]}, outside the range {first[entry]} to "
        f"{last[entry]} of its {type(space).__name__} space: keep it in that range, or widen observation_space"
    )
