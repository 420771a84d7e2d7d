"""--resume imports a module that the run names only if the command line names it too."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
from meddling_tasks import write_task
from tiny_runs import TINY, checkpoint, contents, lone_copy, read, resume, train

from rightnet import impala, ppo_core, ppo_lstm


def rewrite(**settings):
    saved = checkpoint()
    saved["args"] |= settings
    torch.save(saved, "run/checkpoint.pt")


@pytest.mark.parametrize(("name", "value"), [("gym_id", "unasked:CartPole-v1"), ("core", "unasked:Core")])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_module_that_only_the_folder_names_is_not_imported(name, value, is_alone, monkeypatch):
    train("--core", "example", script=ppo_core)
    Path("unasked.py").write_text("open('imported', 'w').close()")
    rewrite(**{name: value})
    before = contents()
    if is_alone:
        lone_copy(monkeypatch, ppo_core)
    with pytest.raises(SystemExit, match=f"if you trust it, add --{name.replace('_', '-')} {value}$"):
        ppo_core.main(["--resume", "run", "--total-timesteps", "32"])
    assert not Path("imported").exists() and contents() == before


def test_a_cluster_that_only_the_folder_names_is_not_joined():
    impala.main(shlex.split("--num-actors 0 --num-envs 2 --num-steps 4 --total-timesteps 8 --run-dir run"))
    rewrite(ray_address="127.0.0.1:1")
    with pytest.raises(impala.UsageError, match=r"add --ray-address 127\.0\.0\.1:1$"):
        impala.parse_args(["--resume", "run"])
    assert impala.parse_args(["--resume", "run", "--ray-address", "None"]).ray_address is None


def test_the_printed_commands_work_in_a_new_process(capsys):
    task = write_task("step", "os.path.exists('stop') and __import__('signal').raise_signal(15)")
    module = task.partition(":")[0]
    Path("stop").touch()
    with pytest.raises(SystemExit):
        train("--gym-id", task)
    Path("stop").unlink()

    def run_last_command(text):
        del sys.modules[module]
        (*_, command) = (line for line in text.splitlines() if line.startswith("rightnet ppo_lstm"))
        ppo_lstm.main(shlex.split(command)[2:])
        return read("summary")["global_step"]

    with pytest.warns(UserWarning, match="Overriding environment"):
        assert run_last_command(capsys.readouterr().err) == 16
    resume("--total-timesteps", 32)
    assert run_last_command(capsys.readouterr().out) == 16


def test_nothing_is_imported_from_inside_the_folder(monkeypatch):
    train()
    rewrite(gym_id="unasked:CartPole-v1")
    monkeypatch.chdir("run")
    with pytest.raises(SystemExit, match="inside the run folder"):
        resume("--gym-id", "unasked:CartPole-v1", folder=".")


def test_a_module_that_is_loaded_already_does_not_open_the_working_directory_to_imports():
    ppo_lstm.main([*TINY, "--run-dir", "run"])
    rewrite(gym_id="os:CartPole-v1")
    resume("--total-timesteps", 32)
    assert str(Path.cwd()) not in sys.path


def test_the_source_of_weights_has_no_say_in_imports():
    train()
    Path("unasked.py").write_text("open('imported', 'w').close()")
    rewrite(gym_id="unasked:CartPole-v1")
    train("--init-from", "run", folder="next")
    assert not Path("imported").exists()
