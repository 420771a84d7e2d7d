"""The units of observations, actions and rewards in DQN, Ape-X, A2C and IMPALA, also across actors."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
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


def test_cartpole_is_played_in_its_own_units():
    flags = f"{SMALL} --gym-id CartPole-v1 --total-timesteps 1500 --learning-starts 1200 --batch-size 32"
    for folder, more in (("run", ""), ("raw", "--no-rescale-obs")):
        dqn_atari.main(f"{flags} {more} --run-dir {folder}".split())
    assert logged("losses/td_loss") == logged("losses/td_loss", "raw") != []


@pytest.mark.parametrize(("script", "flags"), [(a2c, ""), (impala, "--num-actors 0 --num-steps 5")])
def test_box_actions_of_any_range_give_the_run_of_their_twin(monkeypatch, script, flags):
    monkeypatch.setitem(gym.registry, "Dial-v0", EnvSpec("Dial-v0", Dial, disable_env_checker=True))
    for folder, low, high in (("run", [16, -0.01], [26, 0.01]), ("twin", [-1, -1], [1, 1])):
        train(script, f"{flags} --gym-id Dial-v0 --total-timesteps 300 --log-interval 100", folder, low=low, high=high)
    assert logged("charts/episodic_return") == pytest.approx(logged("charts/episodic_return", "twin"), abs=1e-3)


@pytest.mark.parametrize("shorten_at", [20, 120, 1e9], ids=["early", "late", "never"])
def test_all_of_dqns_stored_rewards_lack_the_same_constant(shorten_at):
    train(dqn_atari, f"{IDLE} --total-timesteps 1500", wage=20, shorten_at=shorten_at)
    saved = checkpoint()
    offset, arrays = saved["envs"]["centring"]["offset"], saved["replay"]["arrays"]
    assert offset == (pytest.approx(20.5, abs=0.06) if shorten_at > 1500 else 0)  # it is put back once lengths differ
    paid = (arrays["rewards"][:1500] + offset).numpy()
    assert set(paid.round(3)) == {20, 21}


def test_actors_that_see_different_things_fill_the_replay_alike(monkeypatch, play_in_turns):
    def tell_apart(settings, index):
        return settings | {"env_kwargs": json.dumps({"offset": 3000 + 40 * index, "scale": 10, "wage": 20 + index})}

    play_in_turns(apex_dqn, tell_apart)
    calls = spy(monkeypatch, apex_dqn.PrioritizedReplay, "extend")
    train(apex_dqn, f"{IDLE} --num-steps 10 --total-timesteps 3000", offset=3000)
    replay, offset = calls[0][0][0], checkpoint()["envs"]["centring"]["offset"]
    assert offset == pytest.approx(21, abs=0.25)  # between one actor's 20.5 and the other's 21.5
    late = np.arange(1600, replay.written)  # ordered after the first 1,000 steps had arrived
    assert set(replay.frames["vector"][late, 0].astype(float).round(4)) == {-1, -0.6, 0.6, 1}
    acted = np.flatnonzero(replay.acted(np.arange(replay.written)))
    assert set((replay.rewards[acted[acted >= 1600]] + offset).round(3)) == {20, 21, 22}
    paid = replay.rewards[acted[acted < 1600]] + offset  # these were centred by an estimate that was still moving
    assert np.mean(abs(paid - paid.round()) < 0.2) > 0.9 and np.std(paid) == pytest.approx(0.5**0.5, abs=0.05)


def test_the_checkpoint_has_the_statistics_of_all_actors_steps(monkeypatch, play_in_turns):
    def tell_apart(settings, index):
        return settings | {"env_kwargs": json.dumps({"offset": 1e5 + 1e-5 * index, "scale": 1e-5, "wage": index})}

    play_in_turns(impala, tell_apart)
    calls = spy(monkeypatch, impala.RunningStats, "update")
    train(impala, "--num-steps 5 --total-timesteps 600 --observe-reward", offset=1e5, scale=1e-5)
    saved = checkpoint()["envs"]
    batches = [batch for (_, batch), _ in calls][1:]  # the first is the learner's own reset
    seen = np.concatenate([x for x in batches if x.min() > 1e4])
    paid = np.concatenate([x for x in batches if x.ndim == 2 and x.max() < 1e4])
    assert saved["last_stats"]["count"] == len(paid) == 600 == saved["return_stats"]["count"]
    assert saved["last_stats"]["mean"] == pytest.approx(paid.mean(0))
    assert saved["last_stats"]["var"] == pytest.approx(paid.var(0))
    assert saved["obs_stats"]["var"] == pytest.approx(seen.var(0), rel=0.05, abs=0)
