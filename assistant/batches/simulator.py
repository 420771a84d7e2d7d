"""A user's VectorEnv, and the conventions that it follows."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from rightnet.assistant.tasks.api_checks import fault_in_info, fault_in_tuple
from rightnet.assistant.tasks.observation_checks import name_of, parts_of, pick

from .arrays import device_of, map_parts, sender_like
from .registry import creator_of

FINAL_KEYS = ("final_obs", "final_observation")  # Gymnasium's and Isaac Lab's; ManiSkill's and gymnax's
SAME_STEP_CLASSES = {"ManiSkillVectorEnv", "GymnaxToVectorGymWrapper", "ManagerBasedRLEnv", "DirectRLEnv"}
NO_MEASURES = {*FINAL_KEYS, "final_info", "terminated", "truncated", "discount", "action_mask"}
GYMNASIUMS = (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)  # these take a seed for each, and reset any rows
MODES = (
    'set its `metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}` if `step` resets what it ends, '
    'NEXT_STEP if the next `step` does, or DISABLED if `reset(options={"reset_mask": ...})` does'
)


class Outcome(NamedTuple):
    """What `step` returned, in the simulator's own arrays."""

    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any

    @property
    def final_obs(self) -> Any:
        """None if the info has none. Only the rows that have just ended count."""
        return next((self.info[key] for key in FINAL_KEYS if self.info.get(key) is not None), None)

    @property
    def final_info(self) -> Any:
        final = self.info.get("final_info")
        return final if isinstance(final, Mapping) else self.info


class Options(dict[str, Any]):
    """Notes whether a `reset` has looked into it."""

    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "pop", "items", "keys", "values", "copy"):
            self.was_read = True
        return super().__getattribute__(name)

    def __getitem__(self, key: str) -> Any:
        self.was_read = True
        return super().__getitem__(key)


class Simulator:
    """Builds the batch as `gym.make_vec` would, and refuses what breaks Gymnasium's API."""

    def __init__(self, script: Any, args: Any, spec: EnvSpec, count: int, render_mode: str | None) -> None:
        self.refusal = script.UsageError
        self.gym_id = args.gym_id
        self.count = count
        self.call = script.Surroundings(script.choices_of(args.gym_id)).call
        creator = creator_of(spec.vector_entry_point)
        keywords = spec.kwargs | json.loads(args.env_kwargs) | ({"render_mode": render_mode} if render_mode else {})
        self.require("num_envs" not in keywords, "has num_envs among its keywords: give --num-envs instead")
        self.require(takes(creator, "num_envs"), "has a vector entry point that takes no num_envs: add that argument")
        self.limit = args.max_episode_steps or keywords.get("max_episode_steps") or spec.max_episode_steps
        self.has_limit = bool(self.limit) and takes(creator, "max_episode_steps")  # whether it was told of that
        keywords |= {"max_episode_steps": self.limit} if self.has_limit else {}
        with script.seeded_constructor(args.seed):
            self.env = self.call(creator, num_envs=count, **keywords)
        try:
            self.examine()
        except BaseException:
            self.close()
            raise

    def require(self, condition: Any, problem: str) -> None:
        if not condition:
            self.refuse(problem)

    def refuse(self, problem: str) -> NoReturn:
        raise self.refusal(f"--gym-id {self.gym_id} {problem}") from None

    def attribute(self, name: str) -> Any:
        """Isaac Lab's batch is a gym.Env, whose wrappers hide what it has."""
        holder = self.env if hasattr(self.env, name) else getattr(self.env, "unwrapped", None)
        self.require(hasattr(holder, name), f"is a batch without `{name}`: set it in the constructor of its VectorEnv")
        return getattr(holder, name)

    def examine(self) -> None:
        self.observation_space = self.attribute("single_observation_space")
        self.action_space = self.attribute("single_action_space")
        built = self.attribute("num_envs")
        self.require(built == self.count, f"built {built} environments, not {self.count}: let it follow `num_envs`")
        self.mode = self.find_mode()
        self.resets_rows = self.mode is AutoresetMode.DISABLED or type(self.env) in GYMNASIUMS
        self.require(
            self.has_limit or self.resets_rows or not self.limit,
            "resets by itself, so it must keep the time limit too: let its entry point take `max_episode_steps`",
        )
        self.send = sender_like(None)
        obs, info = self.reset([0] * self.count)
        self.keys_of_reset = set(info)
        example = pick(obs, next(parts_of(self.observation_space))[0])
        self.device = device_of(example)
        self.send = sender_like(example)
        self.library = type(example).__module__.partition(".")[0].removesuffix("lib")

    def find_mode(self) -> AutoresetMode:
        """A wrong guess would train on steps between episodes, or drop real ones. So there is none."""
        declared = getattr(self.env, "autoreset_mode", None) or getattr(self.env, "metadata", {}).get("autoreset_mode")
        layers = (self.env, getattr(self.env, "env", None), getattr(self.env, "unwrapped", None))
        if declared is None and SAME_STEP_CLASSES & {kind.__name__ for x in layers for kind in type(x).__mro__}:
            return AutoresetMode.SAME_STEP
        word = re.sub(r"[\W_]", "", str(getattr(declared, "value", declared))).lower()
        modes = {mode.value.lower(): mode for mode in AutoresetMode}
        self.require(word in modes, f"does not say when it resets an environment: {MODES}")
        return modes[word]

    def reset(self, seeds: Any = None, rows: Any = None) -> tuple[Any, Any]:
        seed = seeds if seeds is None or type(self.env) in GYMNASIUMS else int(np.ravel(seeds)[0])
        self.options = Options() if rows is None else Options(reset_mask=self.send(rows))
        settings = {"seed": seed} if rows is None else {"options": self.options}
        result = self.call(self.env.reset, **settings)
        fault = fault_in_tuple(result, "reset") or fault_in_info(result[1], "reset")
        self.require(not fault, f"breaks Gymnasium's API: {fault}")
        self.check_shapes(result[0])
        return result

    def step(self, actions: Any) -> Outcome:
        result = self.call(self.env.step, map_parts(lambda _, x: self.send(x), self.action_space, actions))
        fault = fault_in_tuple(result, "step") or fault_in_info(result[-1], "step")
        self.require(not fault, f"breaks Gymnasium's API: {fault}")
        self.check_shapes(result[0])
        for name, x in zip(Outcome._fields[1:4], result[1:4]):
            if (shape := shape_of(x)) not in ([self.count], [self.count, 1]):
                self.refuse(f"returned `{name}` of shape {shape}: give one for each of {self.count} environments")
        return Outcome(*result)

    def check_shapes(self, obs: Any, title: str = "obs") -> None:
        """Axes of length 1 do not count."""
        for keys, part in parts_of(self.observation_space):
            name = title + name_of(keys).removeprefix("obs")
            try:
                x = pick(obs, keys)
            except (LookupError, TypeError):
                self.refuse(f"returned no {name}: return a batch for each part of the space")
            if part.shape is None:
                continue
            shape = shape_of(x)
            wanted = [self.count, *part.shape]
            if shape != wanted and [n for n in shape if n != 1] != [n for n in wanted if n != 1]:
                fix = "give a row for every environment, in the shape of single_observation_space"
                self.refuse(f"returned {name} of shape {shape}, and not {wanted}: {fix}")

    def measures(self, outcome: Outcome) -> dict[str, Any]:
        """The entries of an episode's last info that have one number for each environment."""
        entries = outcome.final_info.items()
        wanted = {key: x for key, x in entries if key not in NO_MEASURES and not str(key).startswith("_")}
        columns = {key: x for key, x in wanted.items() if getattr(x, "shape", ()) == (self.count,)}
        measures = {key: x for key, x in columns.items() if x.dtype != object}
        if self.mode is AutoresetMode.SAME_STEP and outcome.final_info is outcome.info:
            return {key: x for key, x in measures.items() if key not in self.keys_of_reset}  # these may be the next's
        return measures

    def read(self, obs: Any, convert: Any) -> Any:
        """An observation's parts, each converted, and in the shape that its space declares."""
        return map_parts(partial(shaped, convert), self.observation_space, obs)

    def close(self) -> None:
        self.call(getattr(self.env, "close", bool))


def shape_of(x: Any) -> list[int]:
    return list(x.shape if hasattr(x, "shape") else np.shape(x))


def shaped(convert: Any, space: Any, x: Any) -> Any:
    return x if space.shape is None else convert(x).reshape(-1, *space.shape)


def takes(function: Any, name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())
