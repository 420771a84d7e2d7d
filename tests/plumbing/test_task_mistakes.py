"""A mistake in a task gets one message, and a task that only looks odd trains."""

import sys
import warnings
from copy import deepcopy
from types import ModuleType, SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from quirky_tasks import Plain, flags_for, quirky
from tiny_runs import logged, make_envs, read, train

from rightnet import dreamer, ppo_lstm
from rightnet.plumbing.errors import UsageError

# Gymnasium's own wrappers, which would meet most mistakes first.
WRAPPINGS = {
    "checker": {},
    "bare": {"disable_env_checker": True, "order_enforce": False},
    "limit": {"disable_env_checker": True, "max_episode_steps": 99},
    "both": {"max_episode_steps": 99},
}
wrappings = pytest.mark.parametrize("wrapping", WRAPPINGS.values(), ids=WRAPPINGS)


def play(*flags, steps=12):
    envs = make_envs(*flags)
    for _ in range(steps):
        envs.step(torch.zeros(2, *envs.action_space.shape, dtype=torch.long))
    return envs


def refusal(*flags):
    """The message, which must come alone."""
    with warnings.catch_warnings(record=True) as shown, pytest.raises((UsageError, ppo_lstm.UsageError)) as caught:
        warnings.simplefilter("always")
        play(*flags)
    assert not shown and "\n" not in str(caught.value)
    return str(caught.value)


def at_step(step, position, value):
    """A task that returns `value` in one position of one step's result."""

    def alter(self, *result):
        return (*result[:position], value, *result[position + 1 :]) if self.t == step else result

    return quirky(alter=alter)


def showing(space, good, bad, step):
    return quirky(observation_space=space, show=lambda self: deepcopy(bad if self.t == step else good))


@wrappings
@pytest.mark.parametrize("step", [1, 2, 5])
@pytest.mark.parametrize(
    "result, words",
    [((np.zeros(2, np.float32), 1.0, False, {}), "4 values, as in the old Gym API"), (None, "returned nothing")],
)
def test_a_step_that_returns_the_wrong_tuple(monkeypatch, wrapping, step, result, words):
    task = quirky(alter=lambda self, *usual: result if self.t == step else usual)
    message = refusal(*flags_for(monkeypatch, task, **wrapping))
    assert words in message and f"step {step} of its episode" in message and "terminated, truncated, info" in message


@wrappings
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_reset_that_returns_only_the_observation(monkeypatch, wrapping, size):
    task = quirky(observation_space=spaces.Box(-1, 1, (size,)), reset=lambda self, **_: np.zeros(size, np.float32))
    assert "old Gym API: end it with `return obs, {}`" in refusal(*flags_for(monkeypatch, task, **wrapping))


@wrappings
@pytest.mark.parametrize("reset", [lambda self: 0, lambda self, seed=None: 0])
def test_a_reset_that_takes_no_seed_or_options(monkeypatch, wrapping, reset):
    message = refusal(*flags_for(monkeypatch, quirky(reset=reset), **wrapping))
    assert "Quirky.reset(" in message and "def reset(self, *, seed=None, options=None)" in message


def test_a_wrapper_may_mend_the_old_api_and_a_reward_of_many_parts(monkeypatch):
    class Mend(gym.Wrapper):
        def step(self, action):
            obs, rewards, done, info = self.env.step(action)
            return obs, sum(rewards), done, False, info

    old = quirky(alter=lambda self, obs, _, done, *rest: (obs, [1.0, 2.0], done, {}))
    assert set(play(*flags_for(monkeypatch, lambda: Mend(old()))).recent_returns) == {15}


OLD_ENV = type("Env", (), {"__module__": "gym.core"})
OLD_SPACE = type("Box", (type("Space", (), {"__module__": "gym.spaces.space"}),), {})


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize(
    "creator, words",
    [
        (type("Mine", (OLD_ENV,), {}), "old Gym API: replace `import gym` by `import gymnasium as gym`"),
        (type("Mine", (type("Between", (OLD_ENV,), {}),), {}), "is no gymnasium.Env"),
        (quirky(action_space=OLD_SPACE()), "from gymnasium import spaces"),
        (quirky(observation_space=OLD_SPACE()), "from gymnasium import spaces"),
        (lambda: spaces.Dict({"a": OLD_SPACE()}), "from gymnasium import spaces"),
        (lambda: quirky(action_space=spaces.Discrete(np.random.randint(2, 10**6)))(), "the same spaces"),
    ],
)
def test_a_task_that_gymnasium_cannot_build(monkeypatch, creator, words, checked):
    assert words in refusal(*flags_for(monkeypatch, creator, disable_env_checker=not checked))


def test_a_module_that_imports_old_gym_or_registers_there(monkeypatch, tmp_path):
    (tmp_path / "written_for_gym.py").write_text("import gym")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "gym", None)
    assert "import gymnasium as gym" in refusal("--gym-id", "written_for_gym:Old-v0")
    monkeypatch.setitem(sys.modules, "gym.envs.registration", old := ModuleType("registration"))
    old.registry = SimpleNamespace(env_specs={"Old-v0": None})
    assert "registered with the old Gym API" in refusal("--gym-id", "Old-v0")


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gym.wrappers.ClipReward(env, -1, 1)])
def test_one_instance_for_all_environments(monkeypatch, wrap):
    only = Plain()
    assert "the same Plain object" in refusal(*flags_for(monkeypatch, lambda: wrap(only)))


ROOMS = spaces.Dict({"at": spaces.Box(0, 1, (2,)), "inner": spaces.Tuple([spaces.Discrete(3, start=-1)])})
GOOD = {"at": np.zeros(2, np.float32), "inner": (0,)}


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("step", [0, 1, 4])
@pytest.mark.parametrize(
    "bad, words",
    [
        (GOOD | {"at": np.zeros(3, np.float32)}, "obs['at'] has shape (3,), but observation_space declares shape (2,)"),
        (GOOD | {"at": np.zeros(1, np.float32)}, "obs['at'] has shape (1,)"),  # these three could be broadcast
        (GOOD | {"at": np.zeros((1, 2), np.float32)}, "obs['at'] has shape (1, 2)"),
        (GOOD | {"at": 0.5}, "obs['at'] has shape ()"),
        (GOOD | {"at": None}, "obs['at'] is None"),
        (GOOD | {"at": [[0], [0, 1]]}, "makes no array"),
        ({"inner": (0,)}, "obs lacks the key 'at'"),
        (GOOD | {"inner": ()}, "a Tuple of 1"),
        (GOOD | {"inner": (0.5,)}, "obs['inner'][0] has dtype float64"),
        (GOOD | {"inner": (2,)}, "obs['inner'][0] is 2, outside the range -1 to 1"),
        (GOOD | {"inner": (-2,)}, "obs['inner'][0] is -2, outside the range -1 to 1"),
        (np.zeros(2), "its space is a Dict"),
    ],
)
def test_an_observation_that_does_not_fit(monkeypatch, bad, words, step, checked):
    message = refusal(*flags_for(monkeypatch, showing(ROOMS, GOOD, bad, step), disable_env_checker=not checked))
    assert words in message and f"step {step} of its episode" in message


def test_a_key_that_the_space_lacks(monkeypatch):
    assert "has the key 'more'" in refusal(*flags_for(monkeypatch, showing(ROOMS, GOOD, GOOD | {"more": 1}, 0)))


def test_the_entry_of_a_multidiscrete_is_named_with_the_step_of_the_run(monkeypatch):
    space = spaces.MultiDiscrete([[3, 2], [4, 4]], start=[[0, 0], [10, 0]])
    task = showing(space, np.array([[2, 1], [13, 3]]), np.array([[2, 1], [14, 3]]), 3)
    with pytest.raises(SystemExit) as caught:
        train(*flags_for(monkeypatch, task))
    assert "(step 6 of the run): obs[1, 0] is 14, outside the range 10 to 13" in str(caught.value)


def test_a_counter_may_leave_its_range_only_where_nobody_looks(monkeypatch):
    counter = quirky(observation_space=spaces.Discrete(5), show=lambda self: self.t)
    assert play(*flags_for(monkeypatch, counter, max_episode_steps=5)).episodes == 4
    counter.length = 6  # now the time limit comes first, and the last observation is valued
    assert "obs is 5, outside the range 0 to 4" in refusal(*flags_for(monkeypatch, counter, max_episode_steps=5))


def test_an_unseen_value_does_not_spoil_the_last_observation_of_another_environment(monkeypatch):
    lengths = iter([5, 9])

    def make():
        return quirky(observation_space=spaces.Discrete(5), length=next(lengths), show=show)()

    def show(self):
        return self.t if self.length == 5 else 1

    envs = play(*flags_for(monkeypatch, make, max_episode_steps=5), "--no-norm-obs", steps=4)
    _, _, cut_off, last = envs.step(torch.zeros(2, dtype=torch.long))
    assert cut_off.tolist() == [False, True] and last["vector"][1].tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize(
    "position, value, words",
    [
        (1, None, "the reward is None, not a number"),
        (1, "1.0", "the reward is '1.0', not a number"),
        (1, np.ones(2), "not one number"),
        (1, (1, 2), "not one number"),
        (1, {"a": 1}, "not one number"),
        (2, np.zeros(2, bool), "`terminated` is"),
        (3, {}, "`truncated` is {}"),
        (4, None, "the info that `step` returned is None, not a dict"),
        (4, [], "not a dict"),
    ],
)
def test_a_value_of_the_wrong_kind(monkeypatch, step, position, value, words):
    assert words in refusal(*flags_for(monkeypatch, at_step(step, position, value), max_episode_steps=99))


def test_a_reward_of_none_beneath_a_wrapper_that_adds_rewards_up(monkeypatch):
    flags = flags_for(monkeypatch, lambda: gym.wrappers.RepeatAction(at_step(3, 1, None)(), 2))
    assert "the reward is None" in refusal(*flags)


def test_a_reward_of_many_parts_beneath_dreamers_wrappers(monkeypatch):
    task = type("Steered", (at_step(3, 1, np.ones(2)),), {"action_space": spaces.Box(-1, 1, (1,))})
    envs = dreamer.Envs(dreamer.parse_args(flags_for(monkeypatch, task)), torch.device("cpu"))
    envs.reset()
    with pytest.raises(dreamer.UsageError, match="not one number"):
        for _ in range(3):
            envs.step(torch.zeros(envs.args.num_envs, 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "position, value, total",
    [
        *((1, x, 7) for x in (3, np.uint8(3), np.array(3.0), np.array([3.0]), [3.0], torch.tensor([3.0]))),
        (1, torch.tensor(3.0, requires_grad=True), 7),
        (1, np.False_, 4),
        *((0, x, 5) for x in ([0, 1], (0.5, 0.5), np.zeros(2), np.full(2, 9, np.float32), torch.zeros(2))),
        *((2, x, 1) for x in (1, 1.0, np.True_, np.array([True]), torch.tensor(True))),
        (2, 0, 5),
        (3, None, 5),
    ],
)
def test_what_only_looks_odd_is_played(monkeypatch, position, value, total):
    assert set(play(*flags_for(monkeypatch, at_step(1, position, value))).recent_returns) == {total}


def test_gymnasiums_warnings_still_come_if_nothing_is_refused(monkeypatch):
    with pytest.warns(UserWarning, match="not within the observation space"):
        play(*flags_for(monkeypatch, at_step(1, 0, np.full(2, 9, np.float32))))


@wrappings
@pytest.mark.parametrize("code", ["a, b, c, d, e = 1, 2, 3, 4", "np.stack([[1], [1, 2]])", "{}['at']", "None + 1"])
def test_an_exception_of_the_tasks_own_keeps_its_traceback(monkeypatch, wrapping, code):
    def my_rules(self, *result):
        exec(code)

    with pytest.raises((ValueError, KeyError, TypeError)) as caught:
        play(*flags_for(monkeypatch, quirky(alter=my_rules), **wrapping))
    assert "my_rules" in [entry.name for entry in caught.traceback]


def test_endless_episodes_are_named_during_the_run_and_at_its_end(monkeypatch, capsys):
    make_envs()  # which imports the module
    monkeypatch.setattr(sys.modules["rightnet.assistant.tasks.notices"], "PATIENCE", 12)
    flags = flags_for(monkeypatch, quirky(length=-1))
    train(*flags, "--total-timesteps", 48)
    during, at_end = capsys.readouterr().err.splitlines()
    assert "no episode has ended in 12 steps" in during and "--max-episode-steps" in during
    assert "no episode ended in 24 steps" in at_end and "--max-episode-steps" in at_end
    assert read("summary")["status"] == "finished"
    train(*flags, "--total-timesteps", 48, "--max-episode-steps", 8, folder="limited")
    assert not capsys.readouterr().err and logged("charts/episodic_return", "limited") == [8, 8, 8]


def test_a_run_that_is_shorter_than_the_time_limit_says_so_without_alarm(monkeypatch, capsys):
    train(*flags_for(monkeypatch, quirky(length=-1), max_episode_steps=50))
    out, err = capsys.readouterr()
    assert "The time limit is 50" in out and not err
