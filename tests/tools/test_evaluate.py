"""Evaluation, and the Python API beneath it."""

import json
import math
import os
import py_compile
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES
from tiny_runs import ROOT, checkpoint, train

from rightnet import dqn_atari, ppo, ppo_lstm, ppo_mamba
from rightnet.assistant.playing import episodes
from rightnet.assistant.playing.policy import UsageError, load_policy
from rightnet.tools.play import evaluate


class Lottery(gym.Env):
    """Pays 3 a step. Odd instances last `long` steps and even ones 1; with `long` = 0, the odd ones never end."""

    observation_space, action_space, made = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2), 0

    def __init__(self, long=20):
        self.length = long if Lottery.made % 2 else 1
        Lottery.made += 1
        print("a chatty task")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 3.0, self.steps == self.length, False, {}


gym.register("Lottery-v0", Lottery)


@pytest.fixture
def score(capsys):
    def run(*flags, folder="run"):
        capsys.readouterr()
        Lottery.made = 0
        evaluate.main([folder, "--json", "--threads", "1", *map(str, flags)])
        return json.loads(capsys.readouterr().out)

    return run


def refusal(*flags, folder="run"):
    with pytest.raises(SystemExit) as error:
        evaluate.main([folder, *flags])
    return str(error.value)


def edit_checkpoint(args=(), **entries):
    saved = checkpoint() | entries
    saved["args"].update(args)
    torch.save(saved, "run/checkpoint.pt")


def scramble():
    """Give the run large random weights, so that its actions depend on all that it sees and remembers."""
    torch.manual_seed(0)
    edit_checkpoint(agent={name: x + 0.3 * torch.randn_like(x) for name, x in checkpoint()["agent"].items()})


def in_the_tasks_units(space, action):
    if isinstance(space, gym.spaces.Discrete):
        return action.item()
    return space.low + (action.clip(-1, 1).astype(float) + 1) / 2 * (space.high - space.low)


def play_as_in_training(script, steps):
    """The first observations and the greedy actions of the script's own classes, put together without the tools."""
    saved = checkpoint()
    args = replace(script.saved_args(saved), num_envs=1)
    envs = script.Envs(args, torch.device("cpu"))
    agent = script.Agent(args, envs)
    agent.load_state_dict(saved["agent"])
    envs.load_state_dict(saved["envs"])
    envs.observer.frozen = True
    envs.reset()
    state, actions, starts = agent.core.initial_state(1) if script is not ppo else None, [], 0
    for _ in range(steps):
        starts += int(envs.starts)
        with torch.no_grad():
            action, *rest = agent(envs.obs) if state is None else agent.step(envs.obs, state, envs.starts)
        state, action = None if state is None else rest[1], agent.distribution.sample(action, greedy=True)
        actions.append(in_the_tasks_units(envs.action_space, action[0].numpy()))
        envs.step(action)
    return int(np.random.default_rng([args.seed, 0]).integers(2**31, size=1)[0]), np.array(actions), starts


def play(policy, env, seed, steps):
    actions, (obs, info) = [], env.reset(seed=seed)
    for _ in range(steps):
        actions.append(policy.act(obs, info, greedy=True))
        obs, _, terminated, truncated, info = env.step(actions[-1])
        if terminated or truncated:
            obs, info = env.reset()
            policy.reset()
    return np.array(actions)


# ---- The score


def test_short_episodes_are_not_favoured_and_rewards_are_raw(score):
    train("--gym-id", "Lottery-v0", "--clip-rewards", "--norm-reward")
    result = score("--episodes", 4, "--num-envs", 2)
    assert sorted(result["returns"]) == [3, 3, 60, 60]  # the first four to end would all be 3
    assert (result["mean_return"], result["mean_length"], result["global_step"]) == (31.5, 10.5, 16)
    margin = 3.18245 * 28.5 / math.sqrt(3)  # the deviation is 28.5 √(4/3), over √4
    assert result["ci95"] == pytest.approx([31.5 - margin, 31.5 + margin], abs=1e-3)
    assert sorted(score("--episodes", 5, "--num-envs", 2)["returns"]) == [3, 3, 3, 60, 60]


def test_one_episode_has_no_interval(score, capsys):
    train("--gym-id", "Lottery-v0")
    result = score("--episodes", 1)
    assert (result["returns"], result["ci95"], result["std_return"]) == ([3], None, None)
    Lottery.made = 0
    evaluate.main(["run", "--episodes", "1"])
    assert "mean_return 3.00 (no interval)" in capsys.readouterr().out


def test_an_endless_episode_is_pointed_out_and_can_be_cut_off(score, capsys, monkeypatch):
    train("--gym-id", "Lottery-v0")
    result = score("--episodes", 4, "--num-envs", 2, "--env-kwargs", '{"long": 0}', "--max-steps", 7)
    assert (sorted(result["lengths"]), result["cut_off"]) == ([1, 1, 7, 7], 2)
    assert score("--max-steps", 20)["cut_off"] == 0  # an episode that ends on its last allowed step is whole
    monkeypatch.setattr(episodes, "SUSPICIOUS_LENGTH", 10)
    evaluate.main(["run"])
    assert capsys.readouterr().err.count("--max-steps") == 1


def test_the_seed_fixes_the_result_and_the_folder_is_left_alone(score):
    train()
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert score("--seed", 5) == score("--seed", 5)
    assert score("--seed", 5)["returns"] != score("--seed", 6)["returns"]
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_greedy_takes_the_likeliest_action(score):
    train("--gym-id", "TMaze-v0", script=ppo)
    weights = checkpoint()["agent"]
    returns = []
    for bias in ([0.1, 0.0], [0.0, 0.1]):  # always left, then always right: exactly one of them wins each maze
        weights |= {"actor.2.weight": weights["actor.2.weight"] * 0, "actor.2.bias": torch.tensor(bias)}
        edit_checkpoint(agent=weights)
        returns.append(score("--greedy", "--episodes", 32)["returns"])
    assert np.sum(returns, 0).tolist() == [1] * 32


def test_atari_is_scored_by_whole_unclipped_games(score):
    train("--gym-id", "ALE/Alien-v5")
    result = score("--episodes", 1)
    # A random game of three lives lasts 500 to 1000 steps and scores about 200, in tens; one life lasts about 250.
    assert result["lengths"][0] > 450
    assert result["returns"][0] >= 70
    assert result["returns"][0] % 10 == 0


def test_dqn_is_evaluated_and_loaded_like_the_rest(score):
    dqn_atari.main(["--gym-id=TMaze-v0", "--rainbow", "--total-timesteps=16", "--hidden-dim=8", "--run-dir=run"])
    result = score("--episodes", 3)
    assert (result["script"], result["lengths"]) == ("dqn_atari", [9, 9, 9])
    assert not load_policy("run").agent.training  # or its noisy layers would draw noise


def test_the_tool_runs_as_a_file_from_any_folder():
    train("--gym-id", "TMaze-v0")
    command = [sys.executable, ROOT / "scripts" / "evaluate.py", "run", "--json", "--episodes", "2"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["lengths"] == [9, 9]


# ---- From Python


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_policy_acts_as_in_training(name):
    script, flags = ARCHITECTURES[name]
    flags = [*flags, "--scan", "torch"] if script is ppo_mamba else flags  # nothing to compile
    train("--gym-id", "Pendulum-v1", "--max-episode-steps", 12, "--masked-indices", 2, *flags, script=script)
    scramble()
    weights = checkpoint()["agent"]  # small outputs, since actions at their bounds would hide a difference
    edit_checkpoint(agent=weights | {name: weights[name] / 4 for name in ("actor.2.weight", "actor.2.bias")})
    seed, expected, starts = play_as_in_training(script, 30)
    assert starts == 3
    assert len(np.unique(expected)) > 10
    actions = play(load_policy("run"), gym.make("Pendulum-v1", max_episode_steps=12), seed, 30)
    np.testing.assert_allclose(actions, expected, atol=1e-6)


@pytest.mark.parametrize(
    "flags",
    [
        ["--gym-id", "MiniGrid-MemoryS7-v0", "--agent-view-size", 3, "--max-episode-steps", 40, "--hidden-dim", 64],
        ["--gym-id", "ALE/Breakout-v5", "--frame-stack", 2, "--env-kwargs", '{"continuous": true}'],
    ],
    ids=["minigrid", "atari"],
)
def test_wrapped_suites_act_as_in_training(flags):
    train(*flags, "--no-bfloat16")  # a stored policy plays in float32
    scramble()
    if "ALE/Breakout-v5" in flags:  # hold the fire button down, so that lives get lost
        edit_checkpoint(agent=checkpoint()["agent"] | {"actor.2.bias": torch.tensor([0.5, 0.0, 9.0])})
    seed, expected, starts = play_as_in_training(ppo_lstm, 150)
    assert starts > 2
    assert len(np.unique(expected, axis=0)) > 1
    policy = load_policy("run")
    np.testing.assert_allclose(play(policy, policy.make_env(), seed, 150), expected, atol=1e-6)
    with pytest.raises(UsageError, match="make_env"):
        policy.act(*gym.make(flags[1]).reset())


def test_an_atari_policy_asks_for_the_lives():
    train("--gym-id", "ALE/Breakout-v5")
    policy = load_policy("run")
    with pytest.raises(UsageError, match=r"act\(obs, info\)"):
        policy.act(policy.make_env().reset()[0])


def test_the_saved_normaliser_is_used_and_frozen():
    train("--gym-id", "Pendulum-v1", script=ppo)
    envs = checkpoint()["envs"] | {"obs_stats": {"mean": [1.0, 2.0, 3.0], "var": [4.0, 4.0, 16.0], "count": 1.0}}
    edit_checkpoint(envs=envs)
    policy, seen = load_policy("run"), []
    policy.agent.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]["vector"][0].tolist()))
    policy.act([0.0, 0.0, 7.0])
    policy.act([0.0, 0.0, 7.0])
    assert seen == [[-0.5, -1, 1]] * 2


def test_a_cuda_run_loads_on_the_cpu_without_drawing_numbers(monkeypatch):
    train("--mamba-version", "v1", "--scan", "torch", script=ppo_mamba)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    edit_checkpoint({"device": "cuda:0", "scan": "triton"})
    assert b"cuda:0" in Path("run/checkpoint.pt").read_bytes()
    before = torch.get_rng_state()
    policy = load_policy("run")
    assert torch.equal(before, torch.get_rng_state())
    assert policy.act(np.zeros(4)) in (0, 1)


def test_the_example_in_the_docs_runs(capsys):
    page = (ROOT / "docs" / "using-agents.md").read_text(encoding="utf-8")
    example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    assert len([line for line in example.splitlines() if line]) <= 10
    train("--masked-indices", "1,3", folder="runs/cartpole")
    capsys.readouterr()
    exec(example, {})
    assert 8 <= float(capsys.readouterr().out) <= 500


# ---- Bad and foreign folders

TRIPWIRE = "open('tripped', 'w').close()\n"


def test_bad_input_gets_one_message():
    assert "holds no checkpoint.pt" in refusal()
    train()
    assert "--seed -1 is out of range" in refusal("--seed=-1")
    assert "--device cuda:99 is not available" in refusal("--device", "cuda:99")
    assert "does not fit" in refusal("--gym-id", "Acrobot-v1")
    assert "did you mean CartPole-v1" in refusal("--gym-id", "CartPole-v9", "--video")
    assert "no Python file" in refusal("--script", "absent.py")
    assert "has no Agent" in refusal("--script", str(ROOT / "fast" / "__init__.py"))
    assert "rnn_type" in refusal("--script", str(ROOT / "ppo.py"))
    assert refusal("--episodes", "0") == "2"  # argparse's status
    edit_checkpoint(meters={})
    assert "incomplete" in refusal()
    edit_checkpoint(format_version=99)
    assert "update rightnet" in refusal()
    torch.save({"format_version": 1, "script": "ppo", "args": []}, "run/checkpoint.pt")
    assert "not rightnet's" in refusal()
    os.truncate("run/checkpoint.pt", 200)
    with pytest.raises(UsageError, match="cut off"):
        load_policy("run")


@pytest.mark.parametrize("name", ["mine", "run/mine", "run.mine", "../mine", "scripts.sync", "os", ["ppo"]])
def test_a_script_that_the_folder_names_is_not_run(name):
    train()
    for path in ("mine.py", "run/mine.py"):
        Path(path).write_text(TRIPWIRE)
    edit_checkpoint(script=name)
    assert "--script PATH" in refusal()
    assert not Path("tripped").exists()


def test_a_pickled_object_is_not_built():
    class Tripwire:
        def __reduce__(self):
            return os.mkdir, ("tripped",)

    train()
    edit_checkpoint(extra=Tripwire())
    assert "not rightnet's" in refusal()
    assert not Path("tripped").exists()


def test_a_task_module_is_imported_only_when_the_user_names_it(score, monkeypatch):
    train()
    monkeypatch.setattr(sys, "path", sys.path[:])
    for path in ("their_task.py", "run/their_task.py"):
        Path(path).write_text(TRIPWIRE)
    edit_checkpoint({"gym_id": "their_task:CartPole-v1"})
    assert "repeat the id with --gym-id" in refusal()
    with monkeypatch.context() as inside:
        inside.chdir("run")
        assert "inside the run folder" in refusal("--gym-id", "their_task:CartPole-v1", folder=".")
    assert not list(Path().rglob("tripped"))
    assert score("--gym-id", "their_task:CartPole-v1")["episodes"] == 10
    assert Path("tripped").exists()
    assert str(Path("run").resolve()) not in sys.path


def test_our_own_module_needs_no_consent_and_no_search(score):
    train("--gym-id", "TMaze-v0")
    edit_checkpoint({"gym_id": "rightnet.envs:TMaze-v0"})
    assert score()["mean_length"] == 9
    assert os.getcwd() not in sys.path


def test_a_modified_copy_is_run_from_its_source(score):
    train("--gym-id", "Lottery-v0")
    edit_checkpoint(script="mine")
    Path("run/mine.py").write_text(TRIPWIRE)
    py_compile.compile("run/mine.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    shutil.copy(ROOT / "ppo_lstm.py", "run/mine.py")
    with open("run/mine.py", "a") as file:
        file.write("make_env = lambda _, spec, *rest: gym.wrappers.TransformReward(gym.make(spec), lambda r: -r)\n")
    assert score("--script", "run/mine.py", "--episodes", 1)["returns"] == [-3]
    assert not Path("tripped").exists()
