"""The further algorithms behave as every script does. Here actors play without Ray."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from further_runs import FLAGS, prepared, tiny
from platforms import needs, needs_memory_size
from tiny_runs import ALONE, TASKS, checkpoint, logged, read, same_weights, spawn

from rightnet import a2c, apex_dqn, cql, dreamer, impala, maml, mbmpo, sac, sac_core
from rightnet.tools.play import evaluate


@pytest.fixture(params=FLAGS, ids=lambda script: script.SCRIPT.stem)
def script(request):
    return prepared(request.param)


def train(script, *flags, folder="run"):
    script.main([*tiny(script), "--run-dir", folder, *flags])


def test_a_seed_fixes_the_run(script):
    for folder, seed in (("run", "1"), ("same", "1"), ("other", "2")):
        train(script, "--seed", seed, folder=folder)
    assert same_weights("run", "same") and not same_weights("run", "other")


def test_a_run_resumes_and_is_evaluated(script, capsys):
    train(script)
    first = checkpoint()
    script.main(["--resume", "run", "--total-timesteps", "64"])
    second = checkpoint()
    assert logged("global_step") == list(range(8, 65, 8))
    assert read("summary")["episodes"] == 2 * first["envs"]["episodes"] > 0
    updates = second["meters"]["updates"]
    # The first half leaves some unspent, to fill the replay, which is back for the second.
    unspent = {sac: 4, sac_core: 3, apex_dqn: 4, dreamer: 3}.get(script, 0)
    assert updates == 2 * first["meters"]["updates"] + unspent
    epochs = 5 if script in (maml, mbmpo) else 1
    assert second.get("optimizer", second.get("critic_optimizer"))["state"][0]["step"] == epochs * updates
    assert script is not mbmpo or len(second["data"]["inputs"]) == 64
    capsys.readouterr()
    evaluate.main(["run", "--episodes", "2", "--json"])
    result = json.loads(capsys.readouterr().out)
    lengths = [first["args"]["max_episode_steps"]] * 2
    assert (result["script"], result["global_step"], result["lengths"]) == (script.SCRIPT.stem, 64, lengths)


@pytest.mark.parametrize("script", [sac, apex_dqn, dreamer], ids=["sac", "apex", "dreamer"])
def test_without_a_saved_replay_a_resumed_run_fills_it_first(script):
    train(script, "--no-save-replay")
    before = checkpoint()["meters"]["updates"]
    script.main(["--resume", "run", "--total-timesteps", "64"])
    assert checkpoint()["meters"]["updates"] == 2 * before


def test_a_script_trains_alone(script):
    copy = Path(shutil.copy(script.__file__, ".")).name
    tasks = {sac: ["Hopper-v5"], cql: ["Pendulum-v1"], apex_dqn: [task for task in TASKS if "Hopper" not in task]}
    tasks |= {maml: ["toy_envs:Drift-v0"], mbmpo: ["Hopper-v5"], dreamer: ["Hopper-v5"]}
    tasks = tasks.get(script, TASKS)
    program = [sys.executable, "-c", ALONE, copy, " ".join(tasks)]
    process = spawn(*tiny(script), program=program)
    _, err = process.communicate()
    assert process.returncode == 0, err
    for number, task in enumerate(tasks):
        assert read("config", str(number))["args"]["gym_id"] == task
        assert read("summary", str(number))["global_step"] == 32


@pytest.mark.parametrize("script", [a2c, impala, apex_dqn], ids=["a2c", "impala", "apex"])
@pytest.mark.parametrize(
    ("fault", "message", "status"), [("SIGTERM", "143", "interrupted"), ("reward", "non-finite reward", "failed")]
)
def test_a_stopped_run_goes_on(script, fault, message, status):
    kwargs = json.dumps({"fault": fault, "at": 6})
    with pytest.raises(SystemExit, match=message):
        train(script, "--gym-id", "toy_envs:Faulty-v0", "--env-kwargs", kwargs, "--log-interval", "1000")
    assert (read("summary")["status"], checkpoint()["meters"]["global_step"]) == (status, 16 * (fault == "SIGTERM"))
    script.main(["--resume", "run"])
    assert (read("summary")["status"], read("summary")["global_step"]) == ("finished", 32)


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (a2c, "--total-timesteps 7", "give at least 8"),
        (impala, "--c-clip 2", "above --rho-clip"),
        (impala, "--ray-address auto", "no use with --num-actors 0"),
        (apex_dqn, "--gym-id Pendulum-v1", "not in a Discrete space"),
        (apex_dqn, "--frame-stack 5", "--num-steps 4 is less than --frame-stack"),
        pytest.param(apex_dqn, "--buffer-size 1e13", "give at most", marks=needs_memory_size),
        (sac, "--gym-id CartPole-v1", "not in a Box: use ppo.py"),
        pytest.param(sac, "--gym-id CarRacing-v3", "shows images", marks=needs("Box2D")),
        pytest.param(sac, "--buffer-size 1e13", "give at most", marks=needs_memory_size),
        (sac, "--alpha 0", "no logarithm"),
        (maml, "--gym-id Pendulum-v1", "is no family of tasks"),
        (maml, "--gym-id ALE/Pong-v5", "is no family of tasks"),
        (maml, "--total-timesteps 7", "give at least 8"),
        (maml, "--norm-reward", "drop the flag"),
        (mbmpo, "--gym-id Walker2d-v5", "reward_and_end"),
        (mbmpo, "--gym-id CartPole-v1", "not in a Box"),
        (mbmpo, '--gym-id Hopper-v5 --env-kwargs {"healthy_reward":2}', r"\(healthy_reward\): drop"),
        (mbmpo, "--masked-indices 1", "drop the flag"),
        (mbmpo, "--validation-share 1", "nothing to learn from"),
        (dreamer, "--gym-id CartPole-v1", "not in a Box: use ppo.py"),
        pytest.param(dreamer, "--gym-id CarRacing-v3", "give --obs-type pixels", marks=needs("Box2D")),
        (dreamer, "--buffer-size 3", "give at least 4"),
        pytest.param(dreamer, "--buffer-size 1e13", "give at most", marks=needs_memory_size),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(script, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(script, *flags.split())
    assert not Path("run").exists()


def test_updates_mix_no_devices_and_never_wait(script, monkeypatch):
    """On meta tensors, as in test_devices.py. Ape-X does wait for its priorities, and so does --target-kl."""
    args, meta = script.parse_args(tiny(script)), torch.device("meta")
    envs = script.set_up(replace(args, num_envs=4) if script is mbmpo else args, getattr(script, "RawEnvs", None))
    envs.reset()
    agent, clock = script.Agent(args, envs), script.Stopwatch(envs.device)
    if script is a2c:
        rollout = a2c.collect_rollout(agent, envs, args, a2c.Meters(envs.device))
        batch = a2c.Rollout(*(impala.join([x], meta) for x in rollout))
        stats = a2c.a2c_loss(agent.to(meta), batch, args)[1]
    elif script is impala:
        batch = impala.Rollout(*(impala.join([x], meta) for x in impala.Actor(agent, envs, 0).play(clock)))
        monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape, dtype=x.dtype))  # the LSTM's starts
        stats = impala.impala_loss(agent.to(meta), batch, args)[1]
    elif script is apex_dqn:
        replay = apex_dqn.PrioritizedReplay(args, envs)
        replay.extend(apex_dqn.Actor(agent, envs, 0).play(clock))
        envs.device, replay.device, replay.reprioritize = meta, meta, lambda *_: None
        stats = apex_dqn.learn(agent.to(meta), agent, torch.optim.Adam(agent.parameters()), replay)
    elif script in (maml, mbmpo):
        played = script.run_episodes(agent, dict(agent.weights), script.World(envs, args), args)
        rollouts, agent = [script.Episodes(*(x.to(meta) for x in played))] * 2, agent.to(meta)
        stats = script.meta_update(agent, torch.optim.Adam(agent.parameters()), rollouts, replace(args, target_kl=None))
    elif script is dreamer:
        replay, agent = dreamer.Replay(args, envs), agent.to(meta)
        envs.device, replay.written = meta, replay.written + 9
        parts = {"optimizer": agent.model, "actor_optimizer": agent.actor, "critic_optimizer": agent.critic}
        optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in parts.items()}
        stats = dreamer.learn(agent, optimizers, replay.sample(), args)
    elif script is sac_core:
        replay, states = sac_core.Replay(args, envs), sac_core.initial_states(agent, 2)
        for _ in range(8):
            states = sac_core.play(agent, envs, states, replay, sac_core.Meters(envs.device))
        blank, envs.device = sac_core.initial_states(agent, 1), meta
        agent.to(meta)
        optimizers = {f"{name}_optimizer": torch.optim.Adam(agent.parameters()) for name in ("critic", "actor")}
        stats = sac_core.learn(agent, agent.critics, optimizers, replay.sample(blank), args)
    else:
        data = script.Batch(*(torch.empty(9, *shape, device=meta) for shape in ([3], [1], [], [], [3])))
        batch, agent = cql.draw(data, 4), agent.to(meta)
        optimizers = {f"{name}_optimizer": torch.optim.Adam(agent.parameters()) for name in ("critic", "actor")}
        if script is sac:
            stats = sac.learn(agent, agent.critics, optimizers, batch, args)
        else:
            stats = cql.learn(agent, agent.critics, cql.GapWeight(args).to(meta), optimizers, batch, 9, args)
    assert all(value.is_meta for value in stats.values())


def test_a_diverging_run_names_the_rate_and_keeps_its_checkpoint(script):
    flags = ["--gym-id", "Pendulum-v1"] * (script is impala)  # on CartPole its bounded layers survive any rate
    flags += ["--log-interval", "1000"] * (script not in (maml, mbmpo))
    with pytest.raises(SystemExit, match=r"non-finite .*: lower --learning-rate"):
        train(script, "--learning-rate", "1e18", "--total-timesteps", "200", *flags)
    assert all(weight.isfinite().all() for weight in checkpoint()["agent"].values())
