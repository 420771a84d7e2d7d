"""The forms that people type, and what they are told when it is wrong."""

import re
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from architectures import ARCHITECTURES, ONE_PER_SCRIPT
from tiny_runs import TINY, read, spawn, train
from toy_envs import register

from rightnet import ppo, ppo_lstm, ppo_mamba, ppo_trxl


def parse(line, script=ppo_lstm):
    return script.parse_args(shlex.split(line))


def refusal(line, script=ppo_lstm):
    """The one line that a command ends with, having made no folder."""
    with pytest.raises(SystemExit) as stop:
        script.main([*TINY, *shlex.split(line)])
    assert not any(path.is_dir() for path in Path().iterdir() if path.name != "__pycache__")
    assert re.fullmatch("error: .*", stop.value.code)
    return stop.value.code


@pytest.mark.parametrize(
    "name, value, forms",
    [
        ("gym_id", "Acrobot-v1", ["--gym-id Acrobot-v1", "--env-id Acrobot-v1", "--env_id=Acrobot-v1"]),
        ("track", True, ["--track", "--track True", "--track=1", "--track --seed 2"]),
        ("cuda", False, ["--no-cuda", "--no_cuda", "--cuda False", "--cuda=false", "--cuda 0 --seed 2"]),
        ("save_model", True, ["--save_model", "--save-model true"]),
        ("total_timesteps", 10**7, ["--total-timesteps 1e7", "--total-timesteps 10_000_000", "--total_timesteps=1E+7"]),
        ("total_timesteps", 2_500_000, ["--total-timesteps 2.5e6", "--total-timesteps 2500000.0"]),
        ("masked_indices", (1, 3), ["--masked-indices 1,3", "--masked-indices 1 3 --seed 2", "--masked-indices=[1,3]"]),
        ("masked_indices", (), ["--seed 1", "--masked-indices ''"]),
        ("frame_stack", 4, ["--frame-stack 4", "--obs-stack 4"]),
        ("ent_coef", 0.5, ["--ent-coef .5", "--init-ent-coef 5e-1"]),
        ("max_episode_steps", 1000, ["--max-episode-steps 1e3"]),
        ("target_kl", None, ["--target-kl None"]),
        ("seed", 2**53 + 1, ["--seed 9007199254740993"]),
    ],
)
def test_forms(name, value, forms):
    for form in forms:
        assert repr(getattr(parse(form), name)) == repr(value), form


@pytest.mark.parametrize(
    "script, line, expected",
    [
        (
            ppo_mamba,
            "--hidden-dim 450 --expand 1 --track --wandb-project-name atari-bench --exp-name ppo_mamba",
            {"hidden_dim": 450, "expand": 1, "track": True, "wandb_project_name": "atari-bench"},
        ),
        (
            ppo_mamba,
            "--mamba-version v2 --d-state 64 --d-conv 3 --mamba-lr 1e-4 --dt-init constant --dt-scale 2",
            {"mamba_version": "v2", "d_state": 64, "d_conv": 3, "mamba_lr": 1e-4, "dt_scale": 2},
        ),
        (ppo_lstm, "--rnn-type gru --rnn-hidden-dim 256", {"rnn_type": "gru", "rnn_hidden_dim": 256}),
        (
            ppo_trxl,
            "--gating true --trxl-dim 384 --trxl-memory-length 119 --final-lr 0 --final-ent-coef 0.01",
            {"gating": True, "hidden_dim": 384, "trxl_memory_length": 119, "final_lr": 0, "final_ent_coef": 0.01},
        ),
    ],
)
def test_each_scripts_own_flags(script, line, expected):
    args = parse(f"--gym-id ALE/Breakout-v5 --num-envs 16 --num-minibatches 8 {line}", script)
    assert {name: getattr(args, name) for name in expected} == expected


def test_a_flag_overrides_the_preset_even_with_the_general_default():
    assert parse("--gym-id ALE/Pong-v5").clip_rewards and not parse("--gym-id CartPole-v1").clip_rewards
    assert not parse("--clip-rewards false --gym-id ALE/Pong-v5").clip_rewards


@pytest.mark.parametrize("text", ["1e3", "true", "None", "1,3", "-x", "a_b=c", "../../up", """it's "é" $HOME"""])
def test_a_users_text_stays_text(text):
    ppo_lstm.main([*TINY, "--exp-name", text])
    (folder,) = Path("runs").iterdir()
    assert read("config", folder)["args"]["exp_name"] == text


@pytest.mark.parametrize("name", ONE_PER_SCRIPT)
def test_help_explains_every_flag_with_the_tasks_defaults(name, capsys, monkeypatch):
    script = ARCHITECTURES[name][0]
    monkeypatch.setenv("COLUMNS", "300")
    with pytest.raises(SystemExit) as stop:
        script.main(["--gym-id", "ALE/Pong-v5", "--track", "--help"])
    assert stop.value.code == 0
    text = capsys.readouterr().out.replace("│", "")  # on some outputs tyro draws a box
    entries = [" ".join(entry.split()) for entry in re.split(r"\n {0,4}--(?=\w)", text)[1:]]
    entries = {re.match(r"[\w-]+", entry)[0].replace("-", "_"): entry for entry in entries}
    assert entries.keys() == {field.name for field in fields(script.Args)}
    assert not [entry for entry in entries.values() if len(entry.split("(default:")[0].split()) < 4]
    assert "(default: 10000000)" in entries["total_timesteps"]


@pytest.mark.parametrize(
    "line, fix",
    [
        ("--gym-id CartPol-v1", "did you mean CartPole-v1?"),
        ("--gym-id cartpole", "did you mean CartPole-v1?"),
        ("--gym-id LunarLander-v2", "did you mean LunarLander-v3?"),
        ("--gym-id Breakout-v5", "did you mean ALE/Breakout-v5?"),
        ("--gym-id ALE/Breakuot-v5", "did you mean ALE/Breakout-v5?"),
        ("--gym-id zzzzzz", "my_module:MyEnv-v0"),
        ("--gym-id absent:Mine-v0", "run from the folder that holds absent"),
        ("--gym-id ./mine.py:Mine-v0", "my_module:Mine-v0"),
        ("--num-minibatches 3", "does not divide --num-envs 2"),
        ("--total-timesteps 7", "at least 8"),
        ("--masked-indices 4", "from 0 to 3"),
        ("--masked-indices -1", "from 0 to 3"),
        ("--masked-indices 0 --gym-id ALE/Pong-v5", "drop the flag"),
        ("--num-envs 0", "at least 1"),
        ("--frame-stack -4", "at least 1"),
        ("--seed -1", "at least 0"),
        ("--learning-rate -0.001", "at least 0"),
        ("--learning-rate nan", "finite"),
        ("--target-kl inf", "finite"),
        ("--gamma 1.5", "from 0 to 1"),
        ("--sticky-actions 25.0", "from 0 to 1"),
        ("--cuda maybe", "true or false"),
        ("--device gpu", "cpu"),
        ("--agent-view-size 4 --gym-id MiniGrid-Empty-5x5-v0", "odd and at least 3"),
        ("--env-kwargs length=8", """'{"length": 8}'"""),
        ("--env-kwargs [8]", "JSON object"),
        ("""--env-kwargs '{"lenght": 8}'""", "unexpected keyword argument 'lenght'"),
        ("""--env-kwargs '{"frameskip": 0}' --gym-id ALE/Pong-v5""", "must be positive"),
        ("--wandb-project-name team/project --track", "none of /"),
    ],
)
def test_bad_input_is_told_its_flag_value_and_fix(line, fix):
    message = refusal(line)
    assert " ".join(shlex.split(line)[:2]) in message and fix in message


def test_other_sizes_that_do_not_divide():
    assert re.search("--num-minibatches 3 .* 8 steps .* divisor", refusal("--num-minibatches 3", ppo))
    assert re.search("--trxl-num-heads 6 .* 8: .* such as 2", refusal("--trxl-num-heads 6", ppo_trxl))
    assert re.search("--num-minibatches 2 .* --no-norm-adv", refusal("--num-steps 1"))


@pytest.mark.parametrize("line", ["--rnn-type rnn", "--num-envs 1.5", "--masked-indices x", "--sede 1"])
def test_what_cannot_be_parsed_is_named(line, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        ppo_lstm.main(line.split())
    assert line.split()[0] in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "cuda, mps, line, device",
    [
        (True, True, "", "cuda"),
        (False, True, "", "cpu"),
        (False, True, "--device mps", "mps"),
        (True, True, "--no-cuda", "cpu"),
    ],
)
def test_the_device_is_cuda_else_the_cpu_and_mps_only_on_request(monkeypatch, cuda, mps, line, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert ppo_lstm.pick_device(parse(line)).type == device


def test_cuda_without_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert re.search("--device cuda is not available here: use .*cpu", refusal("--device cuda"))


def test_missing_packages_come_with_their_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal("--track")
    monkeypatch.setitem(sys.modules, "minigrid", None)
    assert "pip install minigrid" in refusal("--gym-id MiniGrid-Unheard-Of-v0")


def test_a_users_module_is_found_in_the_working_folder(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_task.py").write_text("import gymnasium\ngymnasium.register('MyTask-v0', 'toy_envs:Counter')")
    train("--gym-id", "my_task:MyTask-v0")
    assert read("summary")["final_return"] == 3


def test_a_fault_in_a_constructor_is_not_blamed_on_its_arguments(monkeypatch):
    with pytest.raises(TypeError, match="has no len"):
        train("--gym-id", register(monkeypatch, lambda n: len(n)), "--env-kwargs", '{"n": 1}')


def test_a_refusal_is_all_that_the_process_prints(tmp_path):
    process = spawn("--gym-id", "LunarLander-v2", fresh=True)
    message = "error: --gym-id LunarLander-v2 is not registered: did you mean LunarLander-v3?\n"
    assert process.communicate() == ("", message) and process.returncode == 1 and not any(tmp_path.iterdir())
