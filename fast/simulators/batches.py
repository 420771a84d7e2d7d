"""Faster vector environments that give the Python environments' observations, rewards and ends, bit for bit.

`accelerate` takes a `SyncVectorEnv` and returns a replacement for it, or None where there is no exact one. The
replacement takes over the Python environments, which still draw every episode's start from their own generators.
"""

import importlib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from rightnet.fast import ledger
from rightnet.fast.tracing import traced

from .shipped import class_name, first_edit, first_patch, wrappers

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
NAME = "the fast simulator"


def accelerate(vector: Any) -> VectorEnv | None:
    """A faster stand-in for `vector`, or None. Whichever of the two is used must be reset before its first step."""
    if type(vector) is not SyncVectorEnv or vector.autoreset_mode != AutoresetMode.DISABLED:
        return None
    task = class_name(vector.envs[0].unwrapped)
    if task not in BACKENDS or vector.render_mode is not None:
        return None
    try:
        backend = importlib.import_module(BACKENDS[task], __package__)
    except ImportError as error:
        ledger.decline(NAME, str(error))
        return None
    if cause := obstacle(vector, backend):
        ledger.decline(NAME, cause)
        return None
    simulator = backend.Batch(vector)
    if cause := difference(simulator, vector):
        ledger.decline(NAME, cause)
        return None
    return simulator


def difference(simulator: VectorEnv, vector: SyncVectorEnv) -> str | None:
    """What a few steps of both show: other results, or an edited function that the simulator would bypass."""
    simulated = short_run(simulator, vector)
    with traced() as calls:
        played = short_run(vector, vector)
    if simulated != played:  # a release of its package may change a task's rules
        return f"it differs from {class_name(vector.envs[0].unwrapped)}"
    return next((f"{called.name} is edited or your own" for called in calls if not called.is_stock()), None)


def obstacle(vector: SyncVectorEnv, backend: Any) -> str | None:
    if not made_alike(vector.envs):
        return "the environments were not all made alike"
    if cause := first_edit(vector.envs) or first_patch(backend.Batch.other_rules()):
        return cause
    if not all(backend.supports(env) for env in vector.envs):
        return "the task has a wrapper or a setting that it lacks"
    return None


class Simulator(VectorEnv):
    """Seeds, partial resets and time limits, as a `SyncVectorEnv` without autoreset has them.

    Infos are empty. But `final_infos` holds, by index, the last info of each episode that the latest step ended.
    Whoever asks for `envs`, `get_attr`, `set_attr` or `call` gets the Python environments, which play from then on.
    """

    def __init__(self, vector: SyncVectorEnv) -> None:
        self.vector, self.num_envs, self.metadata = vector, vector.num_envs, vector.metadata
        self.single_observation_space = vector.single_observation_space
        self.single_action_space = vector.single_action_space
        self.observation_space, self.action_space = vector.observation_space, vector.action_space
        self.tasks: list[Any] = [env.unwrapped for env in vector.envs]
        self.time_limit = time_limit(vector.envs[0])
        self.steps, self.ended = np.zeros(self.num_envs, np.int64), np.ones(self.num_envs, bool)
        self.final_infos: dict[int, dict[str, Any]] = {}
        # To play the episodes under way again: the seed and the generator that each began with, and the latest actions.
        self.origins: dict[int, tuple[int | None, Any]] = {}
        self.history: list[Array] = []
        self.has_handed_over = False

    @property
    def envs(self) -> list[gym.Env]:
        return self.hand_over().envs

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.hand_over().call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.hand_over().get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        self.hand_over().set_attr(name, values)

    def hand_over(self) -> SyncVectorEnv:
        """Bring the Python environments to where the simulator is, by playing each episode's actions again."""
        if self.has_handed_over:
            return self.vector
        self.has_handed_over = True
        ledger.decline(NAME, "the script reaches into its environments")
        for index, (seed, generator) in self.origins.items():
            env = self.vector.envs[index]
            env.unwrapped.np_random.bit_generator.state = generator
            obs, _ = env.reset(seed=seed)
            for actions in self.history[len(self.history) - self.steps[index] :]:
                obs, *_ = env.step(actions[index])
            self.vector._env_obs[index] = obs
        self.vector._autoreset_envs[:] = False
        return self.vector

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
        if self.has_handed_over:
            return self.vector.reset(seed=seed, options=options)
        n = self.num_envs
        seeds = [None] * n if seed is None else range(seed, seed + n) if isinstance(seed, int) else seed
        mask = options["reset_mask"] if options and "reset_mask" in options else np.ones(n, bool)
        if len(seeds) != n or mask.shape != (n,):
            raise ValueError(f"the seeds and the reset mask need an entry for each of the {n} environments")
        for index in mask.nonzero()[0].tolist():
            self.origins[index] = seeds[index], self.tasks[index].np_random.bit_generator.state
            self.begin(index, seeds[index])
            self.steps[index], self.ended[index] = 0, False
        return self.observe(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        if self.has_handed_over:
            return self.step_in_python(actions)
        actions = np.array(actions, order="C")
        if actions.shape != self.action_space.shape:  # the kernels check no bounds
            raise ValueError(f"actions must have shape {self.action_space.shape}, not {actions.shape}")
        if np.count_nonzero(self.ended):
            raise gym.error.ResetNeeded(f"reset environments {self.ended.nonzero()[0].tolist()} before they step")
        rewards, terminated = self.advance(actions)
        self.steps += 1
        self.history.append(actions)
        if len(self.history) % 1024 == 0:
            del self.history[: -self.steps.max()]
        truncated = self.steps >= self.time_limit
        self.ended = terminated | truncated
        self.final_infos = {index: self.info(index) for index in self.ended.nonzero()[0].tolist()}
        return self.observe(), rewards, terminated, truncated, {}

    def step_in_python(self, actions: Array) -> Any:
        result = self.vector.step(actions)
        ended = (result[2] | result[3]).nonzero()[0].tolist()
        self.final_infos = {index: getattr(self.vector.envs[index], "info", {}) for index in ended}
        return result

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


def short_run(vector: Any, python: SyncVectorEnv) -> list[bytes]:
    """All that a few seeded random steps return. The environments get their generators back afterwards."""
    generators = [env.unwrapped.np_random for env in python.envs]
    actions = gym.vector.utils.batch_space(vector.single_action_space, vector.num_envs)
    actions.seed(0)
    results = [vector.reset(seed=0)[0].tobytes()]
    for _ in range(CHECKED_STEPS):
        obs, rewards, terminated, truncated, _ = vector.step(actions.sample())
        results += [array.tobytes() for array in (obs, rewards, terminated, truncated)]
        if (ended := terminated | truncated).any():
            results.append(vector.reset(options={"reset_mask": ended})[0].tobytes())
    for env, generator in zip(python.envs, generators):
        env.unwrapped.np_random = generator
    return results
