"""The units of observations, actions and rewards in DQN, Ape-X, A2C and IMPALA, also across actors."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from quizzes import Dial
from tiny_dqn import spy
from tiny_runs import checkpoint, logged, read

from rightnet import a2c, apex_dqn, dqn_atari, impala
from rightnet.assistant.playing.policy import load_policy

SMALL = "--num-envs 10 --hidden-dim 16 --device cpu --threads 1 --gamma 0.5"
IDLE = "--learning-starts 1e9 --buffer-size 4000"  # it only fills the replay


def train(script, flags, folder="run", **kwargs):
    task = ["--gym-id", "doors:Salary-v0", "--env-kwargs", json.dumps(kwargs)]
    script.main([*task, *f"{SMALL} {flags} --run-dir {folder}".split()])


@pytest.fixture
def play_in_turns(monkeypatch):
    """Stands in for Ray: each order is carried out in this process, as late as the queue allows."""

    def install(script, change=lambda settings, index: settings):
        def start_worker(ray, source, settings):
            worker = script.Worker(change(settings[0], settings[1]), *settings[1:])
            return SimpleNamespace(play=SimpleNamespace(remote=lambda *order: lambda: worker.play(*order)))

        ray = SimpleNamespace(wait=lambda orders, **_: (orders, []), get=lambda order: order())
        monkeypatch.setattr(script, "running_ray", lambda args: nullcontext(ray))
        monkeypatch.setattr(script, "check_actors", lambda args: None)
        monkeypatch.setattr(script, "start_worker", start_worker)

    return install


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (dqn_atari, "--learning-starts 200 --exploration-steps 500 --batch-size 32 --learning-rate 0.01"),
        (apex_dqn, "--num-actors 0 --num-steps 10 --learning-starts 200 --batch-size 32 --learning-rate 0.01"),
        (a2c, "--learning-rate 0.01"),
        (impala, "--num-actors 0 --num-steps 5 --learning-rate 0.01"),
    ],
)
def test_a_faint_cue_is_learned_beside_a_large_wage(script, flags):
    train(script, f"{flags} --total-timesteps 2000", offset=48.1, scale=1e-4, wage=-1e4)
    assert read("summary")["final_return"] > -2e4 + 1.85  # chance earns 1 of the 2
    policy = load_policy("run", gym_id="doors:Salary-v0")
    assert [policy.act(np.array([48.1 + 1e-4 * cue]), greedy=True) for cue in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("script", "flags"), [(dqn_atari, ""), (dqn_atari, "--rainbow"), (apex_dqn, "--num-actors 0 --num-steps 10")]
)
@pytest.mark.parametrize("pay", [1e-5, 1e6])
def test_rewards_in_any_unit_give_the_weights_of_their_twin(script, flags, pay):
    for folder, each in (("run", pay), ("twin", 1)):
        train(script, f"{flags} --total-timesteps 400 --learning-starts 200 --batch-size 8", folder, pay=each)
    torch.testing.assert_close(checkpoint()["agent"], checkpoint("twin")["agent"], atol=1e-4, rtol=0)


def test_a_range_of_returns_that_the_user_gives_is_in_the_tasks_units():
    assert dqn_atari.parse_args(["--gym-id=CartPole-v1", "--rainbow"]).rescale_rewards
    assert not dqn_atari.parse_args(["--gym-id=CartPole-v1", "--rainbow", "--v-max=1e6"]).rescale_rewards


@pytest.mark.parametrize(("script", "flags"), [(a2c, ""), (impala, "--num-actors 0 --num-steps 5")])
def test_box_actions_of_any_range_give_the_run_of_their_twin(monkeypatch, script, flags):
    monkeypatch.setitem(gym.registry, "Dial-v0", EnvSpec("Dial-v0", Dial, disable_env_checker=True))
    for folder, low, high in (("run", [16, -0.01], [26, 0.01]), ("twin", [-1, -1], [1, 1])):
        train(script, f"{flags} --gym-id Dial-v0 --total-timesteps 300 --log-interval 100", folder, low=low, high=high)
    assert logged("charts/episodic_return") == pytest.approx(logged("charts/episodic_return", "twin"), abs=1e-3)


@pytest.mark.parametrize("shorten_at", [20, 120, 1e9], ids=["early", "late", "never"])
def test_all_of_dqns_drawn_rewards_lack_the_same_constant(monkeypatch, shorten_at):
    calls = spy(monkeypatch, dqn_atari.Replay, "begin")
    train(dqn_atari, f"{IDLE} --total-timesteps 1500 --n-step 1", wage=20, shorten_at=shorten_at)
    drawn = calls[0][0][0].batch(np.arange(1500)).rewards.unique().tolist()
    # The constant is put back once lengths differ. The unit is then (20² + 21²) / (20 + 21), and before that 0.5.
    assert drawn == (pytest.approx([-1, 1], abs=0.1) if shorten_at > 1500 else pytest.approx([0.975, 1.024], abs=0.01))


def test_actors_that_see_different_things_fill_the_replay_alike(monkeypatch, play_in_turns):
    def tell_apart(settings, index):
        return settings | {"env_kwargs": json.dumps({"offset": 3000 + 40 * index, "scale": 10, "wage": 20 + index})}

    play_in_turns(apex_dqn, tell_apart)
    calls = spy(monkeypatch, apex_dqn.PrioritizedReplay, "extend")
    train(apex_dqn, f"{IDLE} --num-steps 10 --n-step 1 --total-timesteps 3000", offset=3000)
    replay = calls[0][0][0]
    batch = replay.batch(np.flatnonzero(replay.acted(np.arange(replay.written))))
    expected = (np.array([0, 10, 40, 50]) - 25) / np.std([0, 10, 40, 50])
    assert batch.obs["vector"].unique().tolist() == pytest.approx(expected, abs=0.1)
    paid = replay.rewards[replay.acted(np.arange(replay.size + 1))]
    less = paid - replay.envs.centring["offset"]
    assert set(paid) == {20, 21, 22} and abs(less.mean()) < 0.25  # between one actor's 20.5 and the other's 21.5
    assert batch.rewards.numpy() == pytest.approx(less * abs(less).sum() / (less @ less), abs=0.1)


def test_the_checkpoint_has_the_statistics_of_all_actors_steps(monkeypatch, play_in_turns):
    def tell_apart(settings, index):
        return settings | {"env_kwargs": json.dumps({"offset": 1e5 + 1e-5 * index, "scale": 1e-5, "wage": index})}

    play_in_turns(impala, tell_apart)
    calls = spy(monkeypatch, impala, "pool")
    train(impala, "--num-steps 5 --total-timesteps 1200 --observe-reward", offset=1e5, scale=1e-5)
    saved = checkpoint()["envs"]
    seen, paid = (np.concatenate([x for (_, sent), _ in calls for x in sent["held"][name]]) for name in ("obs", "last"))
    assert len(paid) == 1200 == saved["return_stats"]["count"] and set(paid.ravel()) == {0, 1, 2}
    assert saved["last_stats"]["count"] == [1030]  # the first block
    assert saved["last_stats"]["mean"] == pytest.approx(paid[:1030].mean(0))
    assert saved["last_stats"]["var"] == pytest.approx(paid[:1030].var(0))
    assert saved["obs_stats"]["var"] == pytest.approx(seen.var(0), rel=0.05, abs=0)
