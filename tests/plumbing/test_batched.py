"""A batched task, in any convention, is the same task as when it is played one environment at a time."""

import json
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from batched_tasks import GOAL, LIMIT
from deployed import export
from tiny_runs import TINY, logged, lone_copy, read, resume, train

from rightnet import a2c, dqn_atari, ppo, ppo_lstm
from rightnet.assistant.batches import on_device
from rightnet.assistant.playing.episodes import play_episodes
from rightnet.assistant.playing.policy import load_policy, read_run
from rightnet.tools.play import collect

ROWS = 4
RAW = ["--no-norm-obs", "--no-norm-reward", "--no-centre-rewards"]
RICH = ["--frame-stack=2", "--observe-action", "--observe-reward", "--masked-indices=3", "--critic-keys=state,masked"]
MODES = ["Disabled", "SameStep", "NextStep"]
ACTIONS = torch.from_numpy(np.random.default_rng(0).integers(3, size=(ROWS, 200)))  # by each row's own steps


def task(name="WalkBatch", **kwargs):
    return ["--gym-id", f"batched_tasks:{name}-v0", "--env-kwargs", json.dumps(kwargs)]


BATCHES = [task(mode=mode, library=library) for mode in MODES for library in ("numpy", "torch")]
BATCHES += [task("WalkByGymnasium", mode=mode, wrapped=wrapped) for mode in MODES for wrapped in (False, True)]
BATCHES += [task(final="final_observation"), task("WalkClass"), task("WalkAsIsaac")]


def label(flags):
    return flags[1].partition(":")[2] + flags[3]


def opened(*flags, script=ppo_lstm):
    envs = script.set_up(script.parse_args([*TINY, f"--num-envs={ROWS}", *flags]))
    envs.reset()
    return envs


def row_of(tensors, row):
    return {name: x[row].tolist() for name, x in tensors.items() if name != "idle"}


def play(envs, steps=64):
    """Each row's transitions, without its idle steps."""
    played = [[] for _ in range(ROWS)]
    for _ in range(steps):
        obs, starts = envs.obs, envs.starts
        actions = torch.stack([ACTIONS[row, len(own)] for row, own in enumerate(played)])
        reward, done, cut_off, final = envs.step(actions[:, None])
        for row in (~obs.get("idle", torch.zeros(ROWS, dtype=torch.bool))).nonzero().flatten().tolist():
            last = row_of(final, row) if cut_off[row] else None
            played[row].append((row_of(obs, row), bool(starts[row]), float(reward[row]), bool(done[row]), last))
    return played


def returns_in(played):
    scores = []
    for own in played:
        ends = [0, *(t + 1 for t, step in enumerate(own) if step[3])]
        scores += [sum(step[2] for step in own[first:last]) for first, last in pairwise(ends)]
    return sorted(scores)


def assert_is_the_plain_task(envs, flags):
    ours, plain = play(envs), play(opened(*task("Walk"), *flags))
    assert all(len(own) > 50 and own == other[: len(own)] for own, other in zip(ours, plain))
    ends = [step[4] is None for own in ours for step in own if step[3]]
    assert any(ends) and not all(ends)  # of both kinds
    assert sorted(envs.recent_returns) == returns_in(ours)
    assert envs.episodes == len(ends) == len(envs.ended["charts/is_success"])
    assert sum(envs.ended["charts/is_success"]) == sum(ends)
    assert max(envs.ended["charts/episodic_length"]) == LIMIT


@pytest.mark.parametrize("flags", BATCHES, ids=label)
def test_the_transitions_and_returns_are_those_of_the_plain_task(flags):
    assert_is_the_plain_task(opened(*flags, *RAW, *RICH), RAW + RICH)


@pytest.mark.parametrize("mode", ["Disabled", "SameStep"])
def test_they_are_scaled_alike_too(mode):
    assert play(opened(*task(mode=mode), *RICH)) == play(opened(*task("Walk"), *RICH))


def test_the_statistics_count_no_idle_step():
    envs = opened(*task(mode="NextStep"), "--observe-reward")
    played = sum(map(len, play(envs)))
    assert played < 64 * ROWS
    assert envs.return_stats.count == envs.observer.last_stats.rows == played
    assert envs.observer.stats.rows == played + int((~envs.obs["idle"]).sum())
    places = np.concatenate(envs.observer.stats.held)[:, -3]
    assert places.max() < GOAL  # a final observation is shown while a row is idle


@pytest.mark.parametrize("script", [ppo, ppo_lstm])
@pytest.mark.parametrize("is_fused", [False, True])
def test_nothing_of_an_idle_step_is_learned(script, is_fused, capsys):
    def weights_after(spoil):
        envs = opened(*task(mode="NextStep"), "--num-steps=128", script=script)
        agent = script.Agent(envs.args, envs)
        memory = [agent.core.initial_state(ROWS)] if script is ppo_lstm else []
        rollout = script.collect_rollout(agent, envs, *memory, envs.args, script.Meters(envs.device))
        rollout = rollout[0] if memory else rollout
        idle = rollout.obs["idle"]
        assert idle.sum() > 8
        vector = rollout.obs["vector"] + spoil * idle[..., None]
        spoilt = {name: getattr(rollout, name) + spoil * idle for name in ("logprobs", "values", "advantages")}
        rollout = rollout._replace(obs=rollout.obs | {"vector": vector}, **spoilt)
        learn = script.faster(script.learn_minibatch, envs.args, agent) if is_fused else script.learn_minibatch
        tags = script.update(agent, script.make_optimizer(agent, envs.args), rollout, 0.01, envs.args, learn)
        return [x.tolist() for x in (*agent.parameters(), *tags.values())]

    assert weights_after(0) == weights_after(3)
    assert "running without" not in capsys.readouterr().err


def test_without_a_final_observation_the_one_before_is_valued_and_that_is_said(capsys):
    played = play(opened(*task(final=None), *RAW, "--critic-keys=state"))
    cut = [step for own in played for step in own if step[4]]
    assert cut and all(step[4] == step[0] for step in cut)
    assert capsys.readouterr().err.count("gives no final observation") == 1


def test_an_info_that_may_be_the_next_episodes_gives_no_measure():
    envs = opened(*task(final=None))
    play(envs)
    assert envs.episodes and "charts/is_success" not in envs.ended


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(on_device, "is_off_the_host", lambda device: True)


@pytest.mark.usefixtures("as_if_on_a_gpu")
class TestOnTheDevice:
    @pytest.mark.parametrize("mode", MODES)
    def test_the_task_is_the_same(self, mode):
        envs = opened(*task(mode=mode), *RAW, *RICH, "--num-steps=16")
        assert_is_the_plain_task(envs, RAW + RICH)
        assert envs.on_device

    def test_the_scaling_is_the_scripts_by_the_statistics_of_the_last_rollout(self):
        envs, raw = opened(*task(), "--num-steps=16"), opened(*task("Walk"), *RAW)
        play(envs, 32), play(raw, 32)
        actions = torch.ones(ROWS, 1, dtype=torch.long)
        reward, raw_reward = envs.step(actions)[0], raw.step(actions)[0]
        stats = envs.observer.stats
        assert stats.mean[-1] > 0.5  # the episode's number, which was 0 as the steps left the host
        np.testing.assert_allclose(envs.obs["vector"], (raw.obs["vector"] - stats.mean) / stats.var**0.5, atol=1e-5)
        np.testing.assert_allclose(reward, raw_reward / envs.return_stats.var**0.5, atol=1e-5)

    @pytest.mark.parametrize("flags", [*(task(mode=mode) for mode in MODES), task(final=None)], ids=label)
    def test_no_step_of_a_rollout_reads_a_value(self, flags):
        """A meta tensor has none, so a copy to the host or a wait would raise."""
        envs = opened(*flags, *RICH, "--num-steps=16")
        play(envs, 16)
        simulator, meta = envs.vector.simulator, torch.device("meta")
        envs.vector.obs = envs.on_device.seen.obs
        steps = on_device.DeviceSteps(envs, meta)
        steps.steps = 16
        simulator.env.begin(meta)
        simulator.send = lambda x: x
        actions = torch.zeros(ROWS, 1, dtype=torch.long, device=meta)
        for _ in range(15):
            *results, final = steps.step(actions)
            assert all(x.is_meta for x in (*results, *final.values(), *envs.obs.values(), envs.starts))
        with pytest.raises(NotImplementedError, match="meta"):  # the rollout's end
            steps.step(actions)

    def test_an_edit_is_not_bypassed(self, monkeypatch, capsys):
        monkeypatch.setattr(ppo_lstm.Envs, "shape_reward", lambda self, reward, done: reward + 100)
        envs = opened(*task(), *RAW)
        assert min(step[2] for own in play(envs) for step in own) > 90
        assert "running without steps that stay on the GPU" in capsys.readouterr().err

    def test_it_learns(self):
        ppo_lstm.main([*task(), "--num-envs=64", "--num-steps=16", "--total-timesteps=40000", "--run-dir=run"])
        assert read("summary")["final_return"] > 11  # the places 2, 4, 6, 6, 6 give 11.5, and random play 2.4


@pytest.mark.parametrize("mode", MODES)
def test_a_run_trains_resumes_and_is_played(mode):
    flags = task(mode=mode)
    train(*flags, "--total-timesteps=64", "--eval-interval=32")
    resume(*flags[:2], "--total-timesteps=128")
    assert max(logged("losses/logprob_drift")) < 1e-5
    policy = load_policy("run", gym_id=flags[1])
    with closing(policy.make_env()) as env:
        (obs, _), score, is_over = env.reset(seed=0), 0, False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs, greedy=True))
            score, is_over = score + reward, terminated or truncated
    run = read_run(Path("run"), None, gym_id=flags[1]).for_episodes(5)
    assert [x.score for x in play_episodes(run, 5, True, None)] == [score] * 5
    assert [x.length for x in play_episodes(run, 5, False, 2)] == [2] * 5
    export(*flags[:2])


@pytest.mark.parametrize("mode", MODES)
def test_a_dataset_is_collected(mode):
    minari = pytest.importorskip("minari")
    collect.main([*task(mode=mode), "--dataset-id=walk-v0", "--steps=20"])
    for episode in minari.load_dataset("walk-v0").iterate_episodes():
        places = episode.observations["policy"][:, 0]
        assert places.tolist() == [0, *episode.actions.cumsum()]
        assert episode.rewards.tolist() == (places[1:] - 2.5).tolist()


@pytest.mark.parametrize("script", [a2c, dqn_atari])
def test_a_script_that_cannot_skip_idle_steps_meets_none(script, capsys):
    def steps_of(flags):
        envs = script.set_up(script.parse_args([*flags, *RAW, f"--num-envs={ROWS}", "--device=cpu"]))
        envs.reset()
        return play(envs)

    assert steps_of(task(mode="NextStep")) == steps_of(task("Walk"))
    assert "each environment is a batch of its own" in capsys.readouterr().err


@pytest.mark.parametrize("mode", MODES)
def test_an_action_mask_in_the_info_is_honoured(mode):
    flags = task("MaskedBatch", mode=mode)
    train(*flags, "--total-timesteps=64")
    assert read("summary")["final_return"] == 0 + 1 + 3 + 3 + 4 - 5 * 2.5
    export(*flags[:2])


def test_a_time_limit_is_kept_for_a_batch_that_resets_rows():
    envs = opened(*task(mode="Disabled"), "--max-episode-steps=2")
    play(envs)
    assert set(envs.ended["charts/episodic_length"]) == {2}


def test_gymnasiums_own_cartpole_learns():
    ppo.main(["--gym-id=vector/CartPole-v1", "--total-timesteps=3e5", "--run-dir=run", "--device=cpu"])
    assert read("summary")["final_return"] > 400


@pytest.mark.parametrize("count", [1, 16, 100, 256, 4096])
def test_the_defaults_follow_the_number_of_environments(count):
    args = ppo_lstm.parse_args(["--gym-id=vector/CartPole-v1", f"--num-envs={count}"])
    assert args.total_timesteps >= 100 * args.batch_size
    assert args.num_envs % args.num_minibatches == 0
    assert args.batch_size / args.num_minibatches <= 4096


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (task(mode=None), "does not say when it resets"),
        (task("WalkFunction"), "register that function as its vector_entry_point"),
        (task(num_envs=3), "give --num-envs instead"),
        (task(colour=3), "does not suit"),
        ([*task(), "--max-episode-steps=3"], "let its entry point take `max_episode_steps`"),
        (task("FaultyBatch", fault="count"), "built 3 environments, not 2"),
        (task("FaultyBatch", fault="old"), "returned 4 values"),
        (task("FaultyBatch", fault="shape"), r"obs\['policy'\] of shape \[2, 2\], and not \[2, 3\]"),
        (task("FaultyBatch", fault="reward"), r"`reward` of shape \[\]"),
        (task("FaultyBatch", fault="range"), "out of its range"),
        (task("FaultyBatch", fault="nan"), "non-finite observation"),
        (task("FaultyBatch", fault="mode"), "that step ended an episode again"),
        (task("FaultyBatch", fault="mask"), "reset only those rows"),
        (["--gym-id=vector/Pendulum-v1"], "has no vector_entry_point"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        train(*flags, "--total-timesteps=1024")


def test_a_lone_copy_says_what_it_lacks(monkeypatch):
    lone_copy(monkeypatch)
    with pytest.raises(SystemExit, match="is a batched task, and that needs rightnet"):
        train(*task())
