"""Faster vector environments that give the Python environments' observations, rewards and ends, bit for bit.

`accelerate` takes a `SyncVectorEnv` and returns a replacement for it, or None where there is no exact one. The
replacement takes over the Python environments, which still draw every episode's start from their own generators.
"""

import importlib
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from .stock import added_wrappers as added_wrappers
from .stock import are_unpatched, class_name, is_stock, wrappers

Array = NDArray[Any]

# These MiniGrid tasks hold no boxes and, but for Memory, add no rules of their own to MiniGrid's.
MINIGRID = (
    "minigrid.envs.crossing.CrossingEnv",
    "minigrid.envs.distshift.DistShiftEnv",
    "minigrid.envs.doorkey.DoorKeyEnv",
    "minigrid.envs.empty.EmptyEnv",
    "minigrid.envs.fourrooms.FourRoomsEnv",
    "minigrid.envs.lavagap.LavaGapEnv",
    "minigrid.envs.memory.MemoryEnv",
    "minigrid.envs.multiroom.MultiRoomEnv",
)
MUJOCO = (
    "gymnasium.envs.mujoco.half_cheetah_v4.HalfCheetahEnv",
    "gymnasium.envs.mujoco.half_cheetah_v5.HalfCheetahEnv",
    "gymnasium.envs.mujoco.hopper_v4.HopperEnv",
    "gymnasium.envs.mujoco.hopper_v5.HopperEnv",
    "gymnasium.envs.mujoco.walker2d_v4.Walker2dEnv",
    "gymnasium.envs.mujoco.walker2d_v5.Walker2dEnv",
)
BACKENDS = dict.fromkeys(MINIGRID, ".minigrid_numba") | dict.fromkeys(MUJOCO, ".mujoco_batch")
BACKENDS["gymnasium.envs.classic_control.cartpole.CartPoleEnv"] = ".cartpole_batch"
CHECKED_STEPS = 8


def accelerate(vector: Any) -> VectorEnv | None:
    """A faster stand-in for `vector`, or None. Whichever of the two is used must be reset before its first step."""
    if type(vector) is not SyncVectorEnv or vector.autoreset_mode != AutoresetMode.DISABLED:
        return None
    task = class_name(vector.envs[0].unwrapped)
    if task not in BACKENDS or vector.render_mode is not None or not made_alike(vector.envs):
        return None
    try:
        backend = importlib.import_module(BACKENDS[task], __package__)
    except ImportError:
        return None
    if not is_stock(vector.envs) or not all(backend.supports(env) for env in vector.envs):
        return None
    if not are_unpatched(backend.Batch.other_rules()):
        return None
    simulator = backend.Batch(vector)
    if short_run(simulator) != short_run(vector):  # a release of the task's package may have changed its rules
        warnings.warn(f"the fast simulator differs from {task}, so the Python environments are used", stacklevel=2)
        return None
    return simulator


class Simulator(VectorEnv):
    """Seeds, partial resets and time limits, as a `SyncVectorEnv` without autoreset has them.

    Infos are empty. But `final_infos` holds, by index, the last info of each episode that the latest step ended.
    """

    def __init__(self, vector: SyncVectorEnv) -> None:
        self.vector, self.num_envs, self.metadata = vector, vector.num_envs, vector.metadata
        self.single_observation_space = vector.single_observation_space
        self.single_action_space = vector.single_action_space
        self.observation_space, self.action_space = vector.observation_space, vector.action_space
        self.envs: list[Any] = [env.unwrapped for env in vector.envs]
        self.time_limit = time_limit(vector.envs[0])
        self.steps, self.ended = np.zeros(self.num_envs, np.int64), np.ones(self.num_envs, bool)
        self.final_infos: dict[int, dict[str, Any]] = {}

    @staticmethod
    def other_rules() -> list[type]:
        """The classes, beside the environment's own, whose methods this simulator repeats."""
        return []

    def begin(self, index: int, seed: int | None) -> None:
        """Start an episode in one environment."""
        raise NotImplementedError

    def advance(self, actions: Array) -> tuple[Array, Array]:
        """Step every environment, and return the rewards and which episodes terminated."""
        raise NotImplementedError

    def observe(self) -> Array:
        raise NotImplementedError

    def info(self, index: int) -> dict[str, Any]:
        """What one Python environment would have given as the latest step's info."""
        return {}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        n = self.num_envs
        seeds = [None] * n if seed is None else range(seed, seed + n) if isinstance(seed, int) else seed
        mask = options["reset_mask"] if options and "reset_mask" in options else np.ones(n, bool)
        if len(seeds) != n or mask.shape != (n,):
            raise ValueError(f"the seeds and the reset mask need an entry for each of the {n} environments")
        for index in mask.nonzero()[0].tolist():
            self.begin(index, seeds[index])
            self.steps[index], self.ended[index] = 0, False
        return self.observe(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        actions = np.ascontiguousarray(actions)
        if actions.shape != self.action_space.shape:  # the kernels check no bounds
            raise ValueError(f"actions must have shape {self.action_space.shape}, not {actions.shape}")
        if np.count_nonzero(self.ended):
            raise gym.error.ResetNeeded(f"reset environments {self.ended.nonzero()[0].tolist()} before they step")
        rewards, terminated = self.advance(actions)
        self.steps += 1
        truncated = self.steps >= self.time_limit
        self.ended = terminated | truncated
        self.final_infos = {index: self.info(index) for index in self.ended.nonzero()[0].tolist()}
        return self.observe(), rewards, terminated, truncated, {}

    def close_extras(self, **kwargs: Any) -> None:
        self.vector.close(**kwargs)


def time_limit(env: gym.Env) -> float:
    limits = [layer for layer in wrappers(env) if class_name(layer) == "gymnasium.wrappers.common.TimeLimit"]
    return min((layer._max_episode_steps for layer in limits), default=np.inf)


def made_alike(envs: list[Any]) -> bool:
    """Whether `gym.make` built them all with the same arguments, so that the first one's settings stand for all."""
    if any(env.unwrapped.spec is None for env in envs):
        return False
    return len({(type(env.unwrapped), repr(env.unwrapped.spec.kwargs), time_limit(env)) for env in envs}) == 1


def short_run(vector: Any) -> list[bytes]:
    """All that a few seeded random steps return. The environments get their generators back afterwards."""
    generators = [env.unwrapped.np_random for env in vector.envs]
    actions = gym.vector.utils.batch_space(vector.single_action_space, vector.num_envs)
    actions.seed(0)
    results = [vector.reset(seed=0)[0].tobytes()]
    for _ in range(CHECKED_STEPS):
        obs, rewards, terminated, truncated, _ = vector.step(actions.sample())
        results += [array.tobytes() for array in (obs, rewards, terminated, truncated)]
        if (ended := terminated | truncated).any():
            results.append(vector.reset(options={"reset_mask": ended})[0].tobytes())
    for env, generator in zip(vector.envs, generators):
        env.unwrapped.np_random = generator
    return results
