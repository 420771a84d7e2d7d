"""The task families, against values worked out by hand or taken from the Gymnasium tasks that they are made of."""

import gymnasium as gym
import numpy as np
import pytest

from rightnet import envs  # noqa: F401 (registers them)

FAMILIES = ["PointGoal-v0", "PendulumMass-v0", "HalfCheetahDirection-v0", "AntGoal-v0"]


def with_task(gym_id, task):
    env = gym.make(gym_id)
    env.unwrapped.set_task(task)
    return env


def play(env, steps=10):
    env.action_space.seed(0)
    return [env.reset(seed=0)[0], *(env.step(env.action_space.sample()) for _ in range(steps))]


@pytest.mark.parametrize("gym_id", FAMILIES)
def test_the_task_changes_with_each_episode_until_it_is_set(gym_id):
    env = gym.make(gym_id)

    def tasks():
        return [str((env.reset(seed=seed), env.unwrapped.task)[1]) for seed in range(12)]

    first = tasks()
    assert len(set(first)) > 1 and tasks() == first
    env.unwrapped.set_task(task := env.unwrapped.sample_task(np.random.default_rng(99)))
    assert set(tasks()) == {str(task)}


@pytest.mark.parametrize("gym_id", FAMILIES)
def test_the_first_observation_hides_the_task(gym_id):
    rng, family = np.random.default_rng(0), gym.make(gym_id).unwrapped
    assert len({with_task(gym_id, family.sample_task(rng)).reset(seed=0)[0].tobytes() for _ in range(6)}) == 1


def test_the_point_moves_a_tenth_at_most():
    env = with_task("PointGoal-v0", np.array([0.4, 0.35]))
    env.reset()
    obs, reward, *_ = env.step(np.float32([7, -0.5]))
    assert (obs.tolist(), reward) == (pytest.approx([0.1, -0.05]), pytest.approx(-0.5))


def test_twice_the_mass_takes_twice_the_torque():
    heavy, plain = with_task("PendulumMass-v0", 2.0), gym.make("Pendulum-v1")
    heavy.reset(seed=0), plain.reset(seed=0)
    assert heavy.step(np.float32([2]))[0] == pytest.approx(plain.step(np.float32([1]))[0])


@pytest.mark.parametrize("direction", [1, -1])
def test_the_cheetah_is_paid_for_its_velocity_in_the_tasks_direction(direction):
    for ours, plain in zip(play(with_task(FAMILIES[2], direction))[1:], play(gym.make("HalfCheetah-v5"))[1:]):
        assert ours[1] == pytest.approx(direction * plain[4]["x_velocity"] + plain[4]["reward_ctrl"] / 2)


def test_the_ant_is_paid_for_nearness_and_never_falls():
    env = with_task("AntGoal-v0", np.array([2.0, -1.0]))
    env.reset(seed=0)
    env.unwrapped.data.qpos[:3] = 0.5, 0.5, 5  # too high for Ant-v5 to go on
    obs, reward, terminated, *_ = env.step(np.full(8, 0.5, np.float32))
    assert reward == pytest.approx(-(2 - obs[0]) - (obs[1] + 1) - 0.2) and not terminated


def test_the_ants_goals_fill_the_disc_evenly():
    rng, family = np.random.default_rng(0), gym.make("AntGoal-v0").unwrapped
    distances = np.linalg.norm([family.sample_task(rng) for _ in range(2000)], axis=1)
    assert distances.max() <= 3 and (distances < 1.5).mean() == pytest.approx(0.25, abs=0.04)
