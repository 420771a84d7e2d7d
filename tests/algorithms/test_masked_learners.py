"""Action masks in DQN, Ape-X, A2C and IMPALA. The task raises at an illegal action."""

import copy
import math

import numpy as np
import pytest
import torch
from core_cases import randomise
from tiny_dqn import spy
from tiny_runs import logged, lone_copy

from rightnet import a2c, apex_dqn, dqn_atari, impala
from rightnet.assistant.playing.policy import load_policy

CPU = torch.device("cpu")
DOORS = "--gym-id doors:Doors-v0 --num-envs 2 --hidden-dim 8 --device cpu --threads 1 --log-interval 40"
REPLAY = "--learning-starts 20 --batch-size 4 --buffer-size 60"
LEARNERS = {
    "dqn": (dqn_atari, f"{REPLAY} --exploration-steps 80"),
    "rainbow": (dqn_atari, f"{REPLAY} --rainbow"),
    "apex": (apex_dqn, f"{REPLAY} --num-actors 0 --num-steps 5 --epsilon 0.9"),
    "a2c": (a2c, ""),
    "impala": (impala, "--num-actors 0 --num-steps 5 --rnn-type gru"),
}


def prepare(script, flags=""):
    kind = getattr(script, "RawEnvs", None)
    args = script.parse_args(f"{DOORS} {'--no-norm-obs --no-rescale-rewards' if kind else ''} {flags}".split())
    envs = script.set_up(args, kind)
    envs.reset()
    return args, envs, script.Agent(args, envs)


def set_outputs(layer, values):
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(values, dtype=torch.float32).flatten()


def with_q(agent, q):
    """A copy of the agent whose Q-values are these, whatever it sees."""
    agent = copy.deepcopy(agent)
    if isinstance(agent, apex_dqn.Agent):
        set_outputs(agent.value[-1], [np.mean(q)])
    set_outputs((agent.advantages if isinstance(agent, apex_dqn.Agent) else agent.actions)[-1], q)
    return agent


def showing(*masks):
    return {"vector": torch.zeros(len(masks), 5), "mask": torch.tensor(masks, dtype=torch.bool)}


@pytest.mark.parametrize("name", LEARNERS)
def test_a_run_and_its_resume_stay_legal_and_log_the_measures(name):
    script, flags = LEARNERS[name]
    shown = "--frame-stack 3 --observe-action --observe-reward"
    script.main(f"{DOORS} {flags} {shown} --total-timesteps 80 --run-dir run".split())
    script.main(["--resume", "run", "--total-timesteps", "160"])
    assert logged("charts/is_success") == [1] * 4 and logged("charts/doors") == [4] * 4
    assert max(map(abs, logged("charts/mean_value"))) < 100
    policy = load_policy("run", gym_id="doors:Doors-v0")
    env = policy.make_env()
    obs, info = env.reset(seed=0)
    assert env.step(policy.act(obs, info))[1] in info["action_mask"].nonzero()[0]


@pytest.mark.parametrize("script", [dqn_atari, apex_dqn])
def test_exploration_is_even_over_the_legal_actions(script):
    agent = with_q(prepare(script)[2], [9, 1, 9, 3, 2])
    obs = showing(*[[0, 1, 0, 1, 1]] * 9000)
    actions = agent.explore(obs, 0.6) if script is dqn_atari else script.explore(agent(obs), 0.6, obs)
    counts = actions.bincount(minlength=5)
    assert counts[0] == counts[2] == 0 and (counts / 9000).tolist() == pytest.approx([0, 0.2, 0, 0.6, 0.2], abs=0.02)
    assert set(agent.act(obs, greedy=True).tolist()) == {3} and set(agent.act(obs).tolist()) == {1, 3, 4}


@pytest.mark.parametrize("script", [dqn_atari, apex_dqn])
def test_q_values_depend_on_what_is_legal(script):
    """Where only the mask tells which cards are left, a network that is blind to it plays no better than chance."""
    first, second = prepare(script)[2](showing([1, 1, 0, 0, 0], [1, 0, 1, 0, 0]))
    assert (first[0] - second[0]).abs() > 1e-4


@pytest.mark.parametrize(("double", "expected"), [(False, [20, 50, 10]), (True, [10, 40, 10])])
def test_dqns_target_is_that_of_the_best_legal_action(double, expected):
    agent = prepare(dqn_atari, "--no-dueling")[2]
    online, target = with_q(agent, [3, 2, 9, 5, 4]), with_q(agent, [10, 20, 90, 40, 50])
    obs = showing([1, 1, 0, 0, 0], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0])  # the last may only end an episode
    assert dqn_atari.next_outcomes(online, target, obs, double)[:, 0].tolist() == expected


def test_a_distributional_target_is_that_of_the_best_legal_action():
    logits = [[2, 0], [0, 1], [0, 9], [1, 0], [0, 0]]  # over the returns -100 and 100
    agent = with_q(prepare(dqn_atari, "--num-atoms 2 --no-dueling")[2], logits)
    outcomes = dqn_atari.next_outcomes(agent, agent, showing([1, 1, 0, 1, 1], [1, 0, 0, 1, 0]), False)
    assert outcomes.tolist() == [[0, 1], [1, 0]]


def test_the_replay_keeps_each_steps_mask_also_on_disk(tmp_path):
    args, envs, agent = prepare(dqn_atari, "--frame-stack 2 --n-step 2 --buffer-size 50 --max-episode-steps 3")
    replay, restored = dqn_atari.Replay(args, envs), dqn_atari.Replay(args, envs)
    replay.begin(envs.obs)
    for _ in range(40):
        dqn_atari.play(agent.explore, envs, replay, args, 0, dqn_atari.Meters(CPU))
    saved = dqn_atari.ReplayFiles(replay, tmp_path / "replay").state_dict()
    dqn_atari.ReplayFiles(restored, tmp_path / "replay").load_state_dict(saved)
    batch = restored.batch(restored.sample(200))
    for obs in (batch.obs, batch.next_obs):  # the task shows its mask as its observation too
        assert obs["mask"].equal(obs["vector"].bool()) and (obs["mask"][:, 5:].sum(1) == 2).all()


def test_apexs_errors_and_targets_are_those_of_the_best_legal_action(monkeypatch):
    args, envs, agent = prepare(apex_dqn, "--num-steps 9 --n-step 1 --gamma 0.5 --max-episode-steps 3 --batch-size 30")
    q = torch.tensor([8.0, 2, 6, 4, 0])
    agent, target = with_q(agent, q.tolist()), with_q(agent, [10, 20, 30, 40, 50])
    rollout = apex_dqn.Actor(agent, envs, 0).play(apex_dqn.Stopwatch(CPU))
    following = [rollout.final_frames.get(t, {"vector": x})["vector"] for t, x in enumerate(rollout.frames["vector"])]
    best = (torch.stack(following) * q).amax(2)
    torch.testing.assert_close(rollout.errors, (rollout.actions + 0.5 * best - q[rollout.actions]).abs())

    replay, calls = apex_dqn.PrioritizedReplay(args, envs), spy(monkeypatch, apex_dqn, "td_loss")
    replay.extend(rollout)
    apex_dqn.learn(agent, target, torch.optim.SGD(agent.parameters(), 0), replay)
    (((_, next_q, batch, _huber), _),) = calls
    picks = [max(doors.nonzero()[:, 0].tolist(), key=lambda door: q[door]) for doors in batch.next_obs["vector"]]
    assert next_q.tolist() == pytest.approx([10 * (door + 1) for door in picks]) and len(set(picks)) > 2


def test_an_empty_mask_at_a_time_limit_leaves_apexs_errors_small(monkeypatch):
    lone_copy(monkeypatch, apex_dqn)  # which has no checks to mend the mask
    _, envs, agent = prepare(apex_dqn, '--num-steps 4 --env-kwargs {"ending":"truncated"}')
    rollout = apex_dqn.Actor(agent, envs, 0).play(apex_dqn.Stopwatch(CPU))
    assert rollout.final_frames[3]["mask"].all() and rollout.errors.max() < 20


def test_a2cs_loss_counts_only_the_legal_actions():
    args, envs, agent = prepare(a2c)
    set_outputs(agent.actor[-1], [0] * 5)
    rollout = a2c.collect_rollout(agent, envs, args, a2c.Meters(CPU))
    _, stats = a2c.a2c_loss(agent, rollout, args)
    assert stats["losses/entropy"].item() == pytest.approx(math.log(2))
    assert stats["losses/policy_loss"].item() == pytest.approx(rollout.advantages.mean().item() * math.log(2))


def test_vtraces_ratios_are_those_of_the_masked_policies(monkeypatch):
    args, envs, agent = prepare(impala, "--frame-stack 2")
    learner, weights = randomise(copy.deepcopy(agent)), torch.tensor([1.0, 2, 3, 4, 5])
    set_outputs(agent.actor[-1], [0] * 5)
    set_outputs(learner.actor[-1], weights.log().tolist())
    rollout = impala.Actor(agent, envs, 0).play(impala.Stopwatch(CPU))
    calls = spy(monkeypatch, impala, "vtrace")
    _, stats = impala.impala_loss(learner, rollout, args)
    chances = weights * rollout.obs["mask"][:, :-1, 5:]
    chances /= chances.sum(2, keepdim=True)
    torch.testing.assert_close(calls[0][0][0], chances.gather(2, rollout.actions)[..., 0] / 0.5)
    torch.testing.assert_close(stats["losses/entropy"], -chances.xlogy(chances).sum(2).mean())
