"""cql.py against its paper, and the datasets that it reads and scripts/collect.py writes."""

import copy
import math
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import minari
import numpy as np
import pytest
import tiny_runs
import torch
from minari.data_collector import EpisodeBuffer
from sac_paper import bellman_loss, descend, descenders, draw, follow, improve_actor, made_up, policy, q_value

from rightnet import cql
from rightnet.assistant.playing.policy import load_policy
from rightnet.tools.play import collect

TINY = "--total-timesteps 4 --bc-iters 2 --hidden-dim 8 --batch-size 4 --num-envs 2 --device cpu --run-dir run"


def transcribed_gaps(agent, batch, N):
    """Appendix F: log(1/2N Σ exp Q / π + 1/2N Σ exp Q / uniform) - Q(s, a), for each critic."""
    noises = torch.randn(N, 6, 3, dtype=torch.float64)
    uniforms, gaps = torch.empty_like(noises).uniform_(-1, 1), [0, 0]
    for b, obs in enumerate(batch.obs):
        drawn = [(a.detach(), logprob.exp().item()) for a, logprob in (draw(agent, obs, x) for x in noises[:, b])]
        drawn += [(action, 1 / 8) for action in uniforms[:, b]]
        for i in (0, 1):
            integral = sum(q_value(agent.critics, i, obs, a).exp() / density for a, density in drawn) / (2 * N)
            gaps[i] += (integral.log() - q_value(agent.critics, i, obs, batch.actions[b])) / 6
    return gaps


@pytest.mark.parametrize(("step", "threshold", "entropy"), [(1, None, False), (2, None, True), (2, 9.0, False)])
def test_an_update_is_the_papers(step, threshold, entropy):
    settings = {"lagrange_threshold": threshold, "backup_entropy": entropy, "bc_iters": 2, "num_actions": 3}
    args = cql.Args("Hopper-v5", hidden_dim=8, tau=0.2, cql_weight=0.7, device="cpu", **settings)
    agent, target, batch = made_up(cql, args)
    (ours, our_target), weight = copy.deepcopy((agent, target)), cql.GapWeight(args).double()
    torch.manual_seed(5)
    cql.learn(ours, our_target, weight, descenders(ours, weight.log_factor), batch, step < args.bc_iters, args)

    torch.manual_seed(5)
    loss = bellman_loss(agent, target, batch, entropy * agent.log_alpha.exp())
    gaps = transcribed_gaps(agent, batch, 3)
    descend(list(agent.critics.parameters()), loss + 0.7 * sum(gaps))
    follow(target, agent, 0.2)
    if step < 2:
        likelihood = sum(policy(agent, obs).log_prob(action).sum() for obs, action in zip(batch.obs, batch.actions))
        descend(list(agent.actor.parameters()), -likelihood / 6)
    else:
        improve_actor(agent, batch, autotune=True)
    torch.testing.assert_close([ours.state_dict(), our_target.state_dict()], [agent.state_dict(), target.state_dict()])
    ascent = 0 if threshold is None else 0.1 * 0.7 * (sum(gaps).item() / 2 - threshold)
    assert weight.log_factor.item() == pytest.approx(ascent)


def test_the_gap_estimates_the_integral():
    """For Q = 2 a in one dimension, ∫ exp Q = sinh 2."""
    args = cql.Args("Pendulum-v1", hidden_dim=8, device="cpu")
    agent = cql.Agent(args, cql.set_up(args))
    agent.forward = lambda obs, actions: 2 * actions.T.expand(2, -1)
    batch = cql.Batch(torch.zeros(1, 3), torch.tensor([[0.25]]), None, None, None)
    gaps = cql.values_and_gaps(agent, batch, 100_000)[1]
    assert gaps.tolist() == pytest.approx([math.log(math.sinh(2)) - 0.5] * 2, abs=0.02)


# ---- Datasets


def store(name="mine-v0", env="Pendulum-v1", **changes):
    """Two episodes of two steps, written by Minari itself. The first terminates, and the second is cut off."""
    first = {"observations": np.float32([[0, 0, 1], [0, 0, 2], [0, 0, 3]]), "actions": np.float32([[2], [-1]])}
    first |= {"rewards": [1.0, -5.0], "terminations": [False, True], "truncations": [False, False]}
    second = first | {"rewards": [3.0, 3.0], "terminations": [False, False], "truncations": [False, True]} | changes
    task = {"observation_space": gym.spaces.Box(-9, 9, (3,)), "action_space": gym.spaces.Box(-2, 2, (1,))}
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(name, [EpisodeBuffer(**first), EpisodeBuffer(**second)], env, **task)


def transitions(*flags):
    args = cql.parse_args(["--dataset-id", "mine-v0", "--device", "cpu", *flags])
    envs = cql.set_up(args)
    data, data_return = cql.read_transitions(args, envs)
    return torch.column_stack(data), data_return, envs


def test_the_transitions_are_the_datasets():
    store()
    rows, data_return, _ = transitions("--no-norm-obs", "--no-rescale-rewards", "--gamma", "0.5")
    assert data_return == 1
    assert rows[:, [2, 3, 4, 5, 8]].tolist() == [  # observation, action, reward, discount, next observation
        [1, 1, 1, 0.5, 2],
        [2, -0.5, -5, 0, 3],
        [1, 1, 3, 0.5, 2],
        [2, -0.5, 3, 0.5, 3],
    ]


def test_the_data_is_seen_as_play_would_be():
    store(observations=np.float32([[5, 1, 1], [6, 2, 2], [7, 4, 3]]))
    rows, _, envs = transitions("--frame-stack", "2", "--masked-indices", "0", "--num-envs", "1")
    seen = [envs.observer(np.float32([x]), np.array([x[0] == 5]))["vector"][0] for x in ([5, 1, 1], [6, 2, 2])]
    torch.testing.assert_close(rows[2:, :6], torch.stack(seen))
    assert rows[2, 5].item() == pytest.approx(-(1.5**0.5), abs=1e-3)  # 1 among 1, 2 and 3


def test_the_task_and_its_settings_come_from_the_dataset():
    store(env=gym.make("Pendulum-v1", g=3.0, max_episode_steps=7))
    args = cql.parse_args(["--dataset-id", "mine-v0"])
    assert (args.gym_id, args.env_kwargs, args.max_episode_steps) == ("Pendulum-v1", '{"g": 3.0}', 7)


@pytest.mark.parametrize(
    ("stored", "flags", "message"),
    [
        ({}, "", "give --dataset-id"),
        ({}, "--dataset-id mine-v1", r"not on this machine \(did you mean mine-v0\?\): `minari download mine-v1`"),
        ({}, "--dataset-id mine-v0 --gym-id Hopper-v5", "it is for Pendulum, not Hopper"),
        ({"env": None}, "--dataset-id mine-v0", "names no task: give --gym-id"),
        ({"env": None}, "--dataset-id mine-v0 --gym-id Hopper-v5", r"observes \(3,\), not \(11,\)"),
        ({"rewards": [1.0, math.nan]}, "--dataset-id mine-v0", "non-finite reward in episode 1, at step 1"),
        ({"actions": np.float32([[math.inf], [0]])}, "--dataset-id mine-v0", "non-finite action in episode 1"),
        ({"observations": np.full((3, 3), np.nan)}, "--dataset-id mine-v0", "non-finite observation"),
        ({"observations": np.zeros((2, 3))}, "--dataset-id mine-v0", r"episode 1: it needs T \+ 1 observations"),
    ],
)
def test_bad_data_is_refused_before_a_folder_is_made(stored, flags, message):
    store(**stored)
    with pytest.raises(SystemExit, match=message):
        cql.main(f"{TINY} {flags}".split())
    assert not Path("run").exists()


def test_a_damaged_dataset_is_refused():
    store()
    next(Path().rglob("*.hdf5")).write_text("cut off")
    with pytest.raises(SystemExit, match="collect it again"):
        cql.main([*TINY.split(), "--dataset-id", "mine-v0"])


def test_a_score_has_one_episode_of_each_environment_or_none():
    args = cql.Args("Pendulum-v1", hidden_dim=8, num_envs=2, max_episode_steps=9, device="cpu")
    envs = cql.set_up(args)
    envs.vector.envs[0].set_wrapper_attr("_max_episode_steps", 2)
    envs.observer.frozen = True
    agent, run = cql.Agent(args, envs), SimpleNamespace(meters=cql.Meters(envs.device), stop_signal=0)
    cql.score(agent, envs, 1, run)
    assert (envs.ended["charts/episodic_length"], envs.episodes, len(envs.recent_returns)) == ([2, 9], 2, 2)
    before, run.stop_signal = envs.state_dict(), 15
    cql.score(agent, envs, 2, run)
    assert (envs.ended, envs.state_dict()) == ({}, before)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_logs_in_another_type_suit_the_task(dtype):
    logs = gym.spaces.Box(-2, 2, (1,), dtype)
    steps = {"rewards": np.zeros(2), "terminations": np.array([False, True]), "truncations": np.zeros(2, bool)}
    episode = EpisodeBuffer(observations=np.eye(3), actions=np.array([[2], [-1]], dtype), **steps)
    seen = gym.spaces.Box(-8, 8, (3,), np.float64)
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("mine-v0", [episode], observation_space=seen, action_space=logs)
    assert transitions("--gym-id", "Pendulum-v1")[0][:, 3].tolist() == [1, -0.5]


def test_doubtful_data_is_pointed_out(capsys):
    store(env=gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")), actions=np.float32([[200], [0]]))
    assert transitions()[0][2, 3] == 1
    err = capsys.readouterr().err
    assert "had NormalizeObservation" in err and "actions beyond" in err


def test_a_cloning_run_is_not_extended_into_cql():
    store()
    cql.main([*TINY.split(), "--dataset-id", "mine-v0", "--bc-iters", "6"])
    cql.main(["--resume", "run", "--total-timesteps", "6"])
    with pytest.raises(SystemExit, match="only cloned"):
        cql.main(["--resume", "run", "--total-timesteps", "7"])
    assert tiny_runs.read("summary")["global_step"] == 6


def test_the_lagrange_weight_comes_back_from_its_cap():
    weight = cql.GapWeight(cql.Args(lagrange_threshold=1))
    weight.log_factor.data.fill_(99)
    weight(torch.zeros(2))[0].backward()
    assert 0 < weight.log_factor.grad < math.inf


def test_collected_episodes_replay_in_the_plain_task(capsys):
    tiny_runs.train("--gym-id", "Hopper-v5", "--frame-stack", 2, "--masked-indices", 0, "--max-episode-steps", 20)
    collect.main(["run", "--dataset-id", "my/greedy-v0", "--steps", "50", "--greedy"])
    dataset, env, agent = minari.load_dataset("my/greedy-v0"), gym.make("Hopper-v5"), load_policy("run")
    assert 50 <= dataset.total_steps < 70 and dataset.env_spec.max_episode_steps == 20
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata(range(len(dataset)))):
        obs = env.reset(seed=int(about["seed"]))[0]
        agent.reset()
        for t, action in enumerate(episode.actions):
            assert np.array_equal(episode.observations[t], obs) and np.array_equal(action, agent.act(obs, greedy=True))
            obs, reward, terminated, *_ = env.step(action)
            assert (episode.rewards[t], episode.terminations[t]) == (reward, terminated)
            assert episode.truncations[t] == (t == 19)
        assert np.array_equal(episode.observations[-1], obs)
    assert f"mean return {np.mean([episode.rewards.sum() for episode in dataset]):.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset-id new-v0", "there is no player"),
        ("--gym-id Pendulum-v1 --dataset-id mine-v0", "exists"),
        ("--gym-id Pendulum-v1 --dataset-id ../new-v0", "malformed"),
        ("--gym-id Pendulum-v1 --dataset-id new", "malformed"),
        ("--gym-id Pendulum --dataset-id new-v0", "did you mean Pendulum-v1"),
    ],
)
def test_collecting_refuses_bad_input_and_loses_nothing(flags, message):
    store()
    with pytest.raises(SystemExit, match=message):
        collect.main(flags.split())
    assert list(minari.list_local_datasets()) == ["mine-v0"] and minari.load_dataset("mine-v0").total_steps == 4


def test_scoring_on_another_variant_of_the_task_is_warned_of(capsys):
    store(env=gym.make("Pendulum-v1", g=3.0))
    transitions()
    assert "warning" not in capsys.readouterr().err
    transitions("--env-kwargs", "{}")
    assert "other --env-kwargs than scoring: {'g': 3.0" in capsys.readouterr().err
