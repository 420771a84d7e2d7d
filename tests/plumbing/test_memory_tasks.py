"""The rules of the memory tasks, and the returns that docs/environments.md gives."""

import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from platforms import needs_links

from rightnet import envs

LINE, LONG_LINE, TMAZE = IDS = ("ProofOfMemory-v0", "PocMemory-v0", "TMaze-v0")
LEFT, RIGHT = 0, 1


def starts(env):
    """Map each distinct first observation to a seed that gives it."""
    return {tuple(np.ravel(env.reset(seed=seed)[0]).tolist()): seed for seed in range(2000)}


def seed_for(env, first_observation):
    return next(seed for seed in range(2000) if np.allclose(env.reset(seed=seed)[0], first_observation))


def play(env, policy, seed):
    """Play one episode, in which `policy` maps all the observations so far to an action."""
    seen, rewards = [env.reset(seed=seed)[0]], []
    while True:
        observation, reward, terminated, truncated, info = env.step(int(policy(seen)))
        assert info == {} and observation in env.observation_space
        seen.append(observation)
        rewards.append(reward)
        if terminated or truncated:
            return np.array(seen), rewards, terminated


def expected_return(env, policy):
    """Exact, since all starts are equally likely and the rest of an episode is deterministic."""
    return np.mean([sum(play(env, policy, seed)[1]) for seed in starts(env).values()])


def always_right(seen):
    return RIGHT


def remember_line_cue(seen):
    return seen[0][2] > 0


def nearest_end(seen):
    return seen[0][1] > 0


def cue_picks_half(seen):
    """Memoryless: from the two cells beside a dividing line, the one cued move decides which half the agent is in."""
    _, position, cue = seen[-1]
    return cue > 0 if cue and round(position * 100) in (0, 10) else position > 0


def keep_moving(seen):
    """Two frames: follow the cue while it shows, then repeat the last move."""
    return seen[-1][2] > 0 if seen[-1][2] else seen[-1][1] > seen[-2][1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env_id", IDS)
def test_passes_the_checker_without_warnings(env_id):
    check_env(gym.make(env_id, render_mode="rgb_array").unwrapped)


@needs_links
def test_imports_under_both_names_and_registers_once(tmp_path):
    (tmp_path / "rightnet").symlink_to(Path(envs.__file__).parents[1])
    code = (
        "import sys, gymnasium, rightnet.envs; sys.path.append('rightnet'); import envs;"
        "print(type(gymnasium.make('TMaze-v0').unwrapped).__module__)"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("rightnet.envs.tmaze\n", "")


@pytest.mark.parametrize("env_id", IDS)
def test_cue_is_a_seeded_fair_coin(env_id):
    def cues(seed):
        env = gym.make(env_id)
        env.reset(seed=seed)
        return [env.reset()[0][0] for _ in range(2000)]

    assert cues(0) == cues(0) != cues(1)
    assert abs(np.mean(cues(0))) < 0.09  # four standard errors


@pytest.mark.parametrize(
    ("env_id", "name", "value"),
    [(LINE, "step_size", value) for value in (0, -0.1, 0.3, 1, float("nan"), float("inf"), "0.1", None)]
    + [(TMAZE, "length", value) for value in (0, -1, 2.5, "8", True)]
    + [(LINE, "freeze", "false"), (LINE, "glob", 2), (LINE, "render_mode", "ansi"), (TMAZE, "render_mode", "ansi")],
)
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_bad_keyword_names_itself_and_the_fix(env_id, name, value):
    with pytest.raises(ValueError, match=re.escape(f"{name}={value!r} ") + ".*; use "):
        gym.make(env_id, **{name: value})


@pytest.mark.parametrize("env_id", [LINE, TMAZE])
def test_unknown_action_is_refused(env_id):
    env = gym.make(env_id)
    env.reset()
    with pytest.raises(ValueError, match="action=-1"):
        env.step(-1)


@pytest.mark.parametrize(
    ("env_id", "firsts", "cue_frames", "shape"),
    [(LINE, ([1, 0, -1], [-1, 0, 1]), 3, (64, 448, 3)), (TMAZE, ([-1, 0], [1, 0]), 1, (256, 160, 3))],
)
def test_frames_show_the_cue_only_while_the_observation_does(env_id, firsts, cue_frames, shape):
    films = []
    for first in firsts:
        env = gym.make(env_id, render_mode="rgb_array_list")
        play(env, always_right, seed_for(env, first))
        films.append(np.array(env.render()))
    assert films[0].shape[1:] == shape
    assert np.flatnonzero((films[0] != films[1]).any(axis=(1, 2, 3))).tolist() == list(range(cue_frames))
    assert (films[0][-1] != films[0][-2]).any()  # the agent is drawn


@pytest.mark.parametrize(
    ("freeze", "positions", "costs"),
    [(True, [0, 0, 0, 0.25, 0.5, 0.75, 1], [0, 0, -0.1, -0.1, -0.1]), (False, [0, 0.25, 0.5, 0.75, 1], [-0.1] * 3)],
)
@pytest.mark.parametrize("cue", [1, -1])
def test_line_episode(freeze, positions, costs, cue):
    env = gym.make(LINE, step_size=0.25, freeze=freeze)
    seen, rewards, terminated = play(env, always_right, seed_for(env, [-cue, 0, cue]))
    assert seen[:, 1].tolist() == positions
    assert seen[:, 2].tolist() == (-seen[:, 0]).tolist() == [cue] * 3 + [0] * (len(positions) - 3)
    assert rewards == pytest.approx([*costs, 1.5 * cue]) and terminated


@pytest.mark.parametrize(
    ("env_id", "kwargs", "positions"),
    [
        (LINE, {}, np.linspace(-0.4, 0.4, 9)),
        (LONG_LINE, {}, np.linspace(-0.4, 0.4, 41)),
        (LINE, {"glob": True}, np.linspace(-0.9, 0.9, 19)),
        (LINE, {"step_size": 1 / 3}, [-1 / 3, 0, 1 / 3]),
        (LINE, {"step_size": 0.5}, [0]),
    ],
)
def test_line_starts(env_id, kwargs, positions):
    assert sorted({first[1] for first in starts(gym.make(env_id, **kwargs))}) == pytest.approx(positions)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "limit"), [(LINE, {}, 16), (LONG_LINE, {}, 96), (LINE, {"max_episode_steps": 200}, 200)]
)
def test_line_time_limit_truncates(env_id, kwargs, limit):
    _, rewards, terminated = play(gym.make(env_id, **kwargs), lambda seen: len(seen) % 2, seed=0)
    assert len(rewards) == limit and not terminated


@pytest.mark.parametrize(
    ("env_id", "kwargs", "policy", "expected"),
    [
        (LINE, {}, remember_line_cue, 1.2),
        (LONG_LINE, {}, remember_line_cue, 1.2),
        (LINE, {"glob": True, "max_episode_steps": 21}, remember_line_cue, 1.2),
        (LINE, {}, keep_moving, 1.2),
        (LINE, {}, cue_picks_half, -2 / 9),
        (LINE, {}, nearest_end, -0.9 + 2 / 9),
        (LONG_LINE, {}, nearest_end, -4.9 + 42 / 41),
        (LINE, {}, always_right, -0.9),
        (LONG_LINE, {}, always_right, -4.9),
    ],
)
def test_line_returns(env_id, kwargs, policy, expected):
    assert expected_return(gym.make(env_id, **kwargs), policy) == pytest.approx(expected)


@pytest.mark.parametrize(("kwargs", "length"), [({}, 8), ({"length": 1}, 1), ({"length": 1024}, 1024)])
@pytest.mark.parametrize(("cue", "action", "reward"), [(-1, LEFT, 1), (-1, RIGHT, 0), (1, LEFT, 0), (1, RIGHT, 1)])
def test_tmaze_episode(kwargs, length, cue, action, reward):
    env = gym.make(TMAZE, **kwargs)
    seen, rewards, terminated = play(env, lambda seen: action if seen[-1][1] else 1 - action, seed_for(env, [cue, 0]))
    assert seen.tolist() == [[cue, 0]] + [[0, 0]] * (length - 1) + [[0, 1], [0, 0]]
    assert rewards == [0] * length + [reward] and terminated


@pytest.mark.parametrize(("frames", "expected"), [(1, 0.5), (4, 0.5), (8, 0.5), (9, 1.0)])
def test_tmaze_needs_a_stack_longer_than_the_corridor(frames, expected):
    env = gym.wrappers.FrameStackObservation(gym.make(TMAZE), frames)
    assert expected_return(env, lambda seen: seen[-1][:, 0].sum() > 0) == expected
