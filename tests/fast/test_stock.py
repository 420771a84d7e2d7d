"""A simulator stands in only for the task that its package ships. No change here shows in a few random steps."""

import functools
from dataclasses import replace
from unittest import mock

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from minigrid.core.grid import Grid
from minigrid.core.world_object import Door, Lava, WorldObj
from minigrid.envs import DoorKeyEnv
from minigrid.minigrid_env import MiniGridEnv

from rightnet import ppo
from rightnet.fast.simulators.batches import accelerate

POLE, HOPPER, GRID = "CartPole-v1", "Hopper-v5", "MiniGrid-DoorKey-5x5-v0"


def python_envs(gym_id, **settings):
    return ppo.make_vector_env(ppo.Args(gym_id=gym_id, num_envs=2, env_backend="python", **settings))


def disguised(function):
    @functools.wraps(function)
    def patch(*args, **kwargs):
        return function(*args, **kwargs)

    return patch


@pytest.mark.parametrize(
    ("gym_id", "backend"), [(POLE, "cartpole_batch"), (HOPPER, "mujoco_batch"), (GRID, "minigrid_numba")]
)
def test_a_script_gets_the_simulator_for_a_stock_task(gym_id, backend):
    vector = ppo.make_vector_env(ppo.Args(gym_id=gym_id, num_envs=2, max_episode_steps=900))
    assert type(vector).__module__.endswith(backend)
    assert vector.time_limit == 900


@pytest.mark.parametrize(
    ("gym_id", "owner", "name"),
    [
        (POLE, CartPoleEnv, "step"),
        (POLE, gym.Env, "reset"),
        (POLE, gym.wrappers.TimeLimit, "step"),
        (POLE, gym.Wrapper, "step"),
        (POLE, ppo.Task, "step"),
        (HOPPER, MujocoEnv, "do_simulation"),
        (GRID, MiniGridEnv, "_reward"),
        (GRID, MiniGridEnv, "gen_obs"),
        (GRID, DoorKeyEnv, "step"),  # which it had only inherited
        (GRID, Door, "toggle"),
        (GRID, WorldObj, "can_pickup"),
        (GRID, Grid, "process_vis"),
    ],
)
def test_declines_a_method_patched_on_a_class(gym_id, owner, name):
    with mock.patch.object(owner, name, disguised(getattr(owner, name))):
        assert accelerate(python_envs(gym_id)) is None
    assert accelerate(python_envs(gym_id)) is not None


@pytest.mark.parametrize(
    ("gym_id", "owner", "name", "value"),
    [
        (GRID, MiniGridEnv, "_reward", mock.Mock(return_value=5)),
        (GRID, DoorKeyEnv, "_reward", functools.partialmethod(MiniGridEnv._reward)),
        (HOPPER, HopperEnv, "is_healthy", True),
        (HOPPER, HopperEnv, "is_healthy", property(lambda env: True)),
        (POLE, CartPoleEnv, "action_masks", lambda env: [True, True]),
    ],
)
def test_declines_other_things_in_a_methods_place(monkeypatch, gym_id, owner, name, value):
    monkeypatch.setattr(owner, name, value, raising=False)
    assert accelerate(python_envs(gym_id)) is None


CHANGES = {
    "step": (POLE, lambda env: setattr(env.unwrapped, "step", disguised(env.unwrapped.step))),
    "the time limit's step": (POLE, lambda env: setattr(env.env, "step", disguised(env.env.step))),
    "reward": (GRID, lambda env: setattr(env.unwrapped, "_reward", lambda: 5)),
    "mask": (POLE, lambda env: setattr(env.unwrapped, "action_masks", lambda: [True, True])),
    "threshold": (POLE, lambda env: setattr(env.unwrapped, "x_threshold", 1.0)),
    "healthy range": (HOPPER, lambda env: setattr(env.unwrapped, "_healthy_z_range", (0.2, 9))),
    "own limit": (GRID, lambda env: setattr(env.unwrapped, "max_steps", 100)),
    "added key": (GRID, lambda env: env.unwrapped.observation_space.spaces.update(signal=gym.spaces.Discrete(2))),
    "wrapper": (POLE, lambda env: setattr(env, "env", gym.Wrapper(env.env))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_declines_a_change_to_one_environment(change):
    gym_id, apply = CHANGES[change]
    vector = python_envs(gym_id)
    apply(vector.envs[1])
    assert accelerate(vector) is None


def test_declines_a_users_wrapper_that_is_named_like_the_scripts():
    vector = python_envs(POLE)
    vector.envs = [type("Task", (gym.Wrapper,), {})(env.env) for env in vector.envs]
    assert accelerate(vector) is None


def test_declines_a_users_own_obstacle(monkeypatch):
    spec = gym.spec("MiniGrid-LavaGapS5-v0")
    own = replace(spec, id="OwnLava-v0", kwargs=spec.kwargs | {"obstacle_type": type("OwnLava", (Lava,), {})})
    monkeypatch.setitem(gym.registry, own.id, own)
    assert accelerate(python_envs(own.id)) is None


def test_follows_each_robots_own_model():
    python, edited = python_envs(HOPPER), python_envs(HOPPER)
    for vector in (python, edited):
        vector.envs[1].unwrapped.model.opt.timestep /= 2
    results = []
    for vector in (python, accelerate(edited)):
        vector.reset(seed=0)
        results.append(vector.step(vector.action_space.high)[1].tolist())
    assert results[0] == results[1]
