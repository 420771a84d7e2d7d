"""The short program that `deploy` prints: one episode with the file, in ONNX Runtime and Gymnasium alone."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from gymnasium import spaces

from rightnet.assistant.frozen.inputs import Leaf
from rightnet.assistant.tasks.notices import time_limit_of_one
from rightnet.plumbing.actions import count_options
from rightnet.plumbing.masks import has_parts_of
from rightnet.stored.secrets import without_secrets

from .graph import Step
from .task import RawTask

PRESSING_FIRE = "obs = env.step(1)[0] if env.unwrapped.get_action_meanings()[1] == 'FIRE' else obs"
LIMITING = "env = gym.wrappers.TimeLimit(env, 100_000)  # the task declares no time limit"
MASK_METHOD = 'env.get_wrapper_attr("action_masks")'


def importable_id(script: Any, task: RawTask) -> str:
    """With the module that registers the task, unless Gymnasium does that itself."""
    gym_id, creator = task.args.gym_id, task.spec.entry_point
    module = creator if isinstance(creator, str) else getattr(creator, "__module__", "")
    suites = [suite for name, suite in script.SUITES.items() if name == task.suite or is_of(suite, gym_id)]
    packages = [package for suite in suites for package in suite.packages[-1:]]
    packages += ["rightnet.envs"] if module.startswith(("rightnet.envs", "envs.")) else []
    packages += ["ale_py"] if module.startswith("ale_py") else []
    return gym_id if ":" in gym_id or not packages else f"{packages[0]}:{gym_id}"


def is_of(suite: Any, gym_id: str) -> bool:
    return bool(suite.prefix) and gym_id.startswith(suite.prefix)


def needs_rightnet(task: RawTask) -> bool:
    return bool(task.is_drawn or task.suite == "batched" or task.added or task.needs_its_holder)


def making(script: Any, task: RawTask, loading: dict[str, Any]) -> str:
    if needs_rightnet(task):
        return f"load_policy({as_keywords(loading).removeprefix(', ')}).make_env()"
    made = f"gym.make({importable_id(script, task)!r}{as_keywords(task.keywords())})"
    if task.is_ale:
        return f"gym.wrappers.AtariPreprocessing({made}{as_keywords(task.preprocessing())})  # this needs OpenCV"
    return made


def as_keywords(values: dict[str, Any]) -> str:
    values = without_secrets(values)
    are_names = all(name.isidentifier() and not keyword.iskeyword(name) for name in values)
    return "".join(f", {name}={x!r}" for name, x in values.items()) if are_names else f", **{values!r}"


def reading(leaf: Leaf, task: RawTask) -> str:
    part = "[obs]" if task.is_ale else "obs" + "".join(f"[{key!r}]" for key in leaf.path)
    return f"{leaf.name!r}: np.array([{part}], {leaf.space.dtype.name!r})"


def writing(space: Any, numbers: Iterator[int]) -> str:
    """A Tuple or Dict action, from the file's outputs."""
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key!r}: {writing(part, numbers)}" for key, part in space.items()) + "}"
    if isinstance(space, spaces.Tuple):
        return "(" + ", ".join(writing(part, numbers) for part in space) + "," * (len(space) == 1) + ")"
    return f"parts[{next(numbers)}][0]"


def pieces_of_mask(space: Any, mask: Any, source: str) -> list[str]:
    """For a mask that has the parts of a Tuple or Dict action, an expression for each of its arrays."""
    if not count_options(space):
        return []
    if mask is None:
        return [f"[1] * {sum(count_options(space))}"]
    parts: list[tuple[Any, Any, str | int]]
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        parts = [(part, mask.get(key), key) for key, part in space.items()]
    elif isinstance(space, spaces.Tuple) and has_parts_of(space, mask):
        parts = [(part, mask[key], key) for key, part in enumerate(space)]
    else:
        return [f"np.hstack({source})"]
    return [piece for part, own, key in parts for piece in pieces_of_mask(part, own, f"{source}[{key!r}]")]


def reading_mask(task: RawTask, size: int) -> str:
    """From where the task has it."""
    inner = task.inner
    if task.needs_its_holder:
        return """'action_mask': info["action_mask"][None] != 0"""
    if task.holder:
        return f"'action_mask': np.ones((1, {size}), bool)"
    if isinstance(inner.obs, Mapping) and "action_mask" in inner.obs and "action_mask" not in inner.info:
        source = 'obs["action_mask"]'
    elif "action_mask" in inner.info or not inner.has_wrapper_attr("action_masks"):
        source = 'info.get("action_mask")' if task.has_lacked_mask else 'info["action_mask"]'
    else:
        source = MASK_METHOD + "()" * callable(inner.get_wrapper_attr("action_masks"))
    mask, arrays = type(inner).legal(inner), source
    if isinstance(inner.action_space, (spaces.Tuple, spaces.Dict)) and mask is not None:
        arrays = f"[{', '.join(pieces_of_mask(inner.action_space, mask, source))}]"
    arrays = f"[1] * {size} if {source} is None else {arrays}" if task.has_lacked_mask else arrays
    return f"'action_mask': np.hstack({arrays})[None] != 0"


def example(step: Step, loading: dict[str, Any], path: Path) -> str:
    """`loading` has the arguments of `load_policy`, for a task that only rightnet can set up."""
    task = step.task
    task.env.reset(seed=0)
    entries = [reading(leaf, task) for leaf in task.leaves]
    entries += [reading_mask(task, step.inputs["action_mask"][1][0])] if step.has_mask and not task.mask_leaf() else []
    entries += ["'reward': np.float32(np.ravel(reward))"] if "reward" in step.inputs else []
    space = task.env.action_space
    is_nested = isinstance(space, (spaces.Tuple, spaces.Dict))
    outputs, action = ("*parts", writing(space, count())) if is_nested else ("action", "action[0]")
    may_never_end = not task.is_ale and time_limit_of_one(task.env) == math.inf
    lines = [
        "import gymnasium as gym, numpy as np, onnxruntime",
        *["from rightnet.scripts.policy import load_policy  # for the task"] * needs_rightnet(task),
        f"policy = onnxruntime.InferenceSession({str(path)!r})",
        f"env = {making(step.script, task, loading)}",
        *[LIMITING] * may_never_end,
        "(obs, info), reward, score, done = env.reset(seed=0), 0.0, 0.0, False",
        *[PRESSING_FIRE] * task.is_ale,
        f"state = np.zeros((1, {step.inputs['state'][1][0]}), np.float32)  # at the start of every episode",
        "while not done:",
        f"    {outputs}, state = policy.run(None, {{{', '.join(entries)}, 'state': state}})",
        *["    lives = info['lives']"] * task.counts_lives,
        f"    obs, reward, terminated, truncated, info = env.step({action})",
        *["    state *= info['lives'] >= lives  # the agent forgets at each lost life"] * task.counts_lives,
        "    score, done = score + reward, terminated or truncated",
        "print(score)",
    ]
    return "\n".join(lines)
