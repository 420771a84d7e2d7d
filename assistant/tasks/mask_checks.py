"""Checks a task's action masks before the agent is given them."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rightnet.plumbing.actions import count_options
from rightnet.plumbing.masks import flat_mask

from .api_checks import inside, layers
from .checked import Checked, Voice
from .observation_checks import parts_of

OR_IGNORE = "or give --no-action-mask to ignore it"
IN_INFO, IN_OBSERVATION, BY_METHOD = 'info["action_mask"]', 'obs["action_mask"]', "action_masks()"


def guard_masks(tasks: list[Any], space: gym.Space, voice: Voice) -> None:
    if not count_options(space):
        warn_of_any_mask(tasks, voice)
        return

    def first_answer() -> np.ndarray | None:
        """The Observer asks the first task for its mask once, and makes room for masks only if it gets one."""
        del tasks[0].legal
        if tasks[0].legal() is None and not inside(tasks[0].env.env, may_give_mask):
            warn_of_hidden_mask(tasks[0], voice)
            for task in tasks:
                task.env.on_unused_mask = refuse_late_mask
            return None
        if tasks[0].legal() is None:
            warn_of_hidden_mask(tasks[0], voice)
        layout = Layout(space)
        for task in tasks:
            task.legal = CheckedMask(task, layout)
        return layout.everything

    tasks[0].legal = first_answer


def warn_of_any_mask(tasks: list[Any], voice: Voice) -> None:
    def say_so(_: object = None) -> None:
        voice.warn_once("gives an action mask, which is not honoured: only discrete actions can be masked, not a Box")

    shown = tasks[0].observation_space
    if tasks[0].has_wrapper_attr("action_masks") or (isinstance(shown, spaces.Dict) and "action_mask" in shown.spaces):
        say_so()
    for task in tasks:
        task.env.on_unused_mask = say_so


def has_mask_in_space(env: gym.Env) -> bool:
    return any("action_mask" in keys for layer in layers(env) for keys, _ in parts_of(layer.observation_space))


def warn_of_hidden_mask(task: Any, voice: Voice) -> None:
    """A wrapper may have flattened the key away, or it may lie inside another part of the observation."""
    if inside(task, has_mask_in_space):
        voice.warn_once(
            "has an action_mask in its observation, but under a wrapper or another key, where it is not honoured: "
            f"give it at the top of the observation, or as {IN_INFO}"
        )


def refuse_late_mask(checked: Checked) -> None:
    checked.refuse(
        f"{IN_INFO} appears now, but the first `reset` gave no mask: give it from `reset` and from every `step`, "
        f"{OR_IGNORE}"
    )


def may_give_mask(env: gym.Env) -> bool:
    """Whether the task's methods name a mask. Room for it must be made now, though `reset` may not give one."""
    classes = {kind for layer in layers(env) for kind in type(layer).__mro__}
    methods = [member for kind in classes for member in vars(kind).values() if hasattr(member, "__code__")]
    named = any("'action_mask'" in repr(method.__code__.co_consts) for method in methods)
    return named or env.has_wrapper_attr("action_masks")


def source_of_mask(task: Any) -> str | None:
    """Where the task's latest mask is, in the order in which `Task.legal` looks."""
    for name, source in ((IN_INFO, task.info), (IN_OBSERVATION, task.obs)):
        if isinstance(source, dict) and "action_mask" in source:
            return name
    return BY_METHOD if task.has_wrapper_attr("action_masks") else None


class Layout:
    """A flat mask has an entry for each option of each choice."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.options = count_options(space)
        self.size = sum(self.options)
        self.firsts = np.cumsum(self.options) - self.options
        self.choices = [slice(first, first + n) for first, n in zip(self.firsts.tolist(), self.options)]
        self.everything = np.ones(self.size, bool)

    def is_plainly_right(self, mask: Any) -> bool:
        """A quick look at the usual form, one array of booleans or bytes. Counting in bytes is faster than NumPy."""
        if type(mask) is not np.ndarray or mask.itemsize != 1 or mask.shape != (self.size,):
            return False
        entries = mask.tobytes()
        if entries.translate(None, b"\0\1"):
            return False
        return 1 in entries if len(self.options) == 1 else all(1 in entries[choice] for choice in self.choices)

    def flatten(self, mask: Any) -> np.ndarray:
        """As one array. Raises a ValueError that says what is wrong with its size or its values."""
        flat = mask if type(mask) is np.ndarray and mask.ndim == 1 else self.join(mask)
        if type(mask) is np.ndarray and mask.shape[1:] == (self.size,) and len(mask) > 1:
            raise ValueError(f"is a stack of {len(mask)} masks: give only the newest, or use --frame-stack to stack")
        if flat.dtype.kind not in "biuf":
            raise ValueError(f"is {reprlib.repr(mask)}: {self.wanted()}")
        if flat.dtype.kind != "b" and np.count_nonzero(flat) != np.count_nonzero(flat == 1):
            raise ValueError(f"holds {flat[(flat != 0) & (flat != 1)][0]}{guess_coding(flat)}: {self.wanted()}")
        if len(flat) != self.size:
            raise ValueError(f"has {len(flat)} entries, not {self.size}: {self.wanted()}")
        return flat

    def join(self, mask: Any) -> np.ndarray:
        """One array from a list, a tensor, or Gymnasium's tuple with an array for each choice."""
        if isinstance(self.space, spaces.Dict) and isinstance(mask, Mapping) and mask.keys() - self.space.keys():
            raise ValueError(f"has the keys {[*mask]}, not {[*self.space]}: {self.wanted()}")
        if isinstance(self.space, (spaces.Tuple, spaces.Dict)):
            return flat_mask(self.space, mask)
        if not isinstance(mask, (tuple, list)) or not len(mask) or not hasattr(mask[0], "__len__"):
            return np.ravel(mask)
        pieces = pieces_of(mask)
        sizes = [len(piece) for piece in pieces]
        if len(sizes) > 1 and sizes != self.options and len(self.options) > 1:
            raise ValueError(f"has parts of sizes {sizes}, not {self.options}: {self.wanted()}")
        return np.concatenate(pieces)

    def wanted(self) -> str:
        each = "action" if len(self.options) == 1 else "option of each choice, in one array or in a tuple of arrays"
        return (
            f"{self.space} needs {self.size} entries, 1 (or True) for legal and 0 for illegal, one for each {each}; "
            "give that rather than a list of legal indices"
        )

    def empty_choice(self, flat: np.ndarray) -> int | None:
        """The first choice for which nothing is legal."""
        if len(self.options) == 1:
            return None if np.count_nonzero(flat) else 0
        possible = np.logical_or.reduceat(flat, self.firsts)
        return None if np.count_nonzero(possible) == len(possible) else int(possible.argmin())


def pieces_of(mask: Any) -> list[np.ndarray]:
    if isinstance(mask, (tuple, list)) and len(mask) and hasattr(mask[0], "__len__"):
        return [piece for part in mask for piece in pieces_of(part)]
    return [np.ravel(mask)]


def guess_coding(flat: np.ndarray) -> str:
    if flat.min() < -1 and flat.max() <= 0:
        return ", as if it were to be added to the logits"
    return ", as if it listed the legal actions" if flat.dtype.kind in "iu" and flat.min() >= 0 else ""


class CheckedMask:
    """Stands in for one task's `legal`, and gives its mask as one flat array."""

    def __init__(self, task: Any, layout: Layout) -> None:
        self.task, self.legal, self.layout = task, task.legal, layout
        self.checked: Checked = task.env
        self.has_given, self.has_lacked = False, False

    def __call__(self) -> np.ndarray:
        if self.checked.terminated:  # no action follows, and nothing is valued
            return self.layout.everything
        mask = self.legal()
        if mask is not None:
            self.has_given = True
        elif not self.checked.over:
            self.has_lacked = True
        if self.has_lacked and self.has_given:
            self.checked.voice.warn_once(
                "gives an action mask only at times, and without one every action counts as legal: give it from "
                "`reset` and from every `step`"
            )
        if mask is None:
            return self.layout.everything
        return mask if self.layout.is_plainly_right(mask) else self.check(mask)

    def check(self, mask: Any) -> np.ndarray:
        try:
            flat = self.layout.flatten(mask)
        except ValueError as fault:
            if self.checked.over:
                return self.layout.everything
            raise self.mistake(str(fault)) from None
        choice = self.layout.empty_choice(flat)
        if choice is not None and not self.checked.over:  # any option is taken, which is right if it is the last
            which = f" for choice {choice} of {self.layout.space}" if len(self.layout.options) > 1 else ""
            self.checked.unless_it_ends = self.mistake(
                f"allows nothing{which}, and the next step does not end the episode: end it when no action is legal, "
                "or keep one legal, such as a pass"
            )
        return flat

    def mistake(self, fault: str) -> Exception:
        return self.checked.mistake(f"the action mask from {source_of_mask(self.task)} {fault}, {OR_IGNORE}")
