"""What is wrong with the values that `reset` or `step` returned. A `fault_in_` function says it, or returns None."""

from __future__ import annotations

import inspect
import re
import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import gymnasium as gym
import numpy as np

from rightnet.stored.usage import UsageError

from .observation_checks import fault_in_observation

RETURNS = {"reset": "obs, info", "step": "obs, reward, terminated, truncated, info"}
OLD_STEP = (
    "`step` returned 4 values, as in the old Gym API: return `obs, reward, terminated, truncated, info`, where "
    "`terminated` is the task's own end and `truncated` a time limit"
)
OLD_RESET = "as in the old Gym API: end it with `return obs, {}`"
GLUE = ("gymnasium.core", "gymnasium.wrappers.", "gymnasium.utils.passive_env_checker")  # these only pass values on


class SpaceChanged(UsageError):
    """The task's action space has become one that the agent cannot follow."""


def fault_in_tuple(result: Any, method: str) -> str | None:
    is_sequence = isinstance(result, (tuple, list))
    if is_sequence and len(result) == len(RETURNS[method].split()):
        return None
    if result is None:
        return f"`{method}` returned nothing: end every path through it with `return {RETURNS[method]}`"
    if method == "reset":
        return f"`reset` returned only an observation, {OLD_RESET}"
    if is_sequence and len(result) == 4:
        return OLD_STEP
    found = f"{len(result)} values" if is_sequence else reprlib.repr(result)
    return f"`step` returned {found}: return `{RETURNS[method]}`"


def fault_in_info(info: Any, method: str) -> str | None:
    if isinstance(info, Mapping):
        return None
    fault = f"the info that `{method}` returned is {reprlib.repr(info)}, not a dict"
    if method == "reset":  # an observation of two entries passes for a pair
        return f"{fault}. It may return only an observation, {OLD_RESET}"
    return f"{fault}: return `{RETURNS[method]}`, with `{{}}` if there is nothing to tell"


def fault_in_reward(reward: Any) -> str | None:
    if isinstance(reward, (list, tuple, Mapping)) or np.size(reward) != 1:
        return (
            f"the reward is {reprlib.repr(reward)}, not one number: add its parts up in `step`, with weights if they "
            "need them"
        )
    if hasattr(reward, "__float__") and not isinstance(reward, (str, bytes, complex)):
        return None
    return (
        f"the reward is {reprlib.repr(reward)}, not a number: return a float on every path through `step`, 0.0 for none"
    )


def fault_in_flag(flag: Any, name: str) -> str | None:
    is_single = hasattr(flag, "__float__") and all(side == 1 for side in getattr(flag, "shape", ()))
    if flag is None or (is_single and not isinstance(flag, (str, bytes))):
        return None
    return f"`{name}` is {reprlib.repr(flag)}, not one boolean: return True or False for it from `step`"


def explain_failure(error: Exception, env: gym.Env, method: str) -> str | None:
    """The mistake that made one of Gymnasium's own wrappers fail. None if the task's own code raised the error."""
    if isinstance(error, SpaceChanged):
        return str(error)
    if hasattr(env, "ask_worker"):  # the frames are there, and so it has been explained there
        return getattr(error.__cause__, "explanation", None)
    if method == "reset" and (fault := fault_in_reset_signature(error, env)):
        return fault
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not is_glue(frames[-1]):
        return None
    for frame in reversed(frames):
        if is_glue(frame) and (fault := fault_in_frame(frame)):
            return fault
    return fault_in_unpacking(str(error), method)


def is_glue(frame: FrameType) -> bool:
    """Whether this is a wrapper of Gymnasium's, or a function that a script's `make_env` has given to one."""
    is_scripts = "UsageError" in frame.f_globals and frame.f_code.co_qualname.startswith("make_env.")
    return is_scripts or frame.f_globals.get("__name__", "").startswith(GLUE)


def fault_in_reset_signature(error: Exception, env: gym.Env) -> str | None:
    if not isinstance(error, TypeError):
        return None
    for layer in layers(env):
        name = getattr(layer.reset, "__qualname__", "")
        if re.match(rf"{re.escape(name)}\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            return (
                f"`{type(layer).__name__}.reset{inspect.signature(layer.reset)}` must take a seed and options, which "
                "the old Gym API did not have: write `def reset(self, *, seed=None, options=None)`, call "
                "`super().reset(seed=seed)` in it, and return `obs, info`"
            )
    return None


def fault_in_frame(frame: FrameType) -> str | None:
    """Gymnasium's checker, and some of its wrappers, still hold the values that they failed on."""
    held = frame.f_locals
    checker = re.fullmatch(r"env_(reset|step)_passive_checker", frame.f_code.co_name)
    if checker and "result" in held:
        method, result = checker[1], held["result"]
        if isinstance(result, list):
            return f"`{method}` returned a list: return the tuple `{RETURNS[method]}`"
        return (
            fault_in_tuple(result, method)
            or fault_in_info(result[-1], method)
            or fault_in_observation(result[0], held["env"].observation_space, values=False, extra_keys=True)
        )
    if frame.f_code.co_name != "step":
        return None
    if "result" in held and (fault := fault_in_tuple(held["result"], "step")):
        return fault
    return fault_in_reward(held["reward"]) if "reward" in held else None


def fault_in_unpacking(message: str, method: str) -> str | None:
    """Where Python only says that it could not unpack what a wrapper was given."""
    if "cannot unpack non-iterable NoneType" in message:
        return fault_in_tuple(None, method)
    if "(expected 5, got 4)" in message:
        return OLD_STEP
    if not re.search("values to unpack|cannot unpack", message):
        return None
    if method == "reset":
        return f"`reset` returned only an observation, {OLD_RESET}"
    return f"`step` did not return 5 values: return `{RETURNS[method]}`"


def layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers, from the outside in, and then the environment itself."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def python_envs(vector: Any) -> list[Any]:
    """To read their settings. Asking a fast simulator for its `envs` would retire it. ALE's batch has none."""
    return getattr(getattr(vector, "vector", vector), "envs", [])


def inside(env: Any, question: Callable[[Any], Any]) -> Any:
    """`question(env)`, asked where the environment lives, which may be a worker."""
    return env.unwrapped.ask_worker(question) if hasattr(env.unwrapped, "ask_worker") else question(env)
