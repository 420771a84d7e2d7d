"""Nothing is lost by extending a run by mistake, or by a damaged line in its metrics."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import filelock
import pytest
from tiny_runs import ROOT, checkpoint, logged, plotted, read, resume, same_weights, train

from rightnet import dqn_atari, ppo_lstm
from rightnet.stored import kept_states
from rightnet.tools.play import evaluate


def state(folder="run"):
    """Every byte of the run itself, but for TensorBoard's copy of the metrics."""
    paths = {path.relative_to(folder): path for path in Path(folder).rglob("*") if path.is_file()}
    own = [name for name in paths if not str(name).startswith(("before-", "events.", ".lock"))]
    return {str(name): paths[name].read_bytes() for name in own}


def kept():
    return sorted(path.name for path in Path("run").glob("before-*"))


def slip(until, *flags, script=ppo_lstm):
    """Extend the run to a billion steps, and press Ctrl-C as it reaches this step."""
    log = script.Run.log

    def log_and_stop(run, steps, stats):
        if run.meters.global_step + steps >= until:
            signal.raise_signal(signal.SIGINT)
        log(run, steps, stats)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(script.Run, "log", log_and_stop)
        script.main(["--resume", "run", "--total-timesteps=1e9", *flags])


def test_the_command_that_is_shown_returns_to_the_very_same_run(capsys):
    train()
    finished, curve = state(), plotted("losses/entropy")
    capsys.readouterr()
    slip(40)
    extended = state()
    told, command, *_ = capsys.readouterr().out.partition("training on")[0].split("\nTo return to that:\n")
    assert f"Its state at step 16 is in {Path('run/before-16')}" in told and extended != finished
    Path("run/notes.txt").write_text("mine")

    ppo_lstm.main(shlex.split(command.splitlines()[0])[2:])
    assert state() == finished | {"notes.txt": b"mine"} and plotted("losses/entropy") == curve
    assert state("run/before-undo-40") == extended and "before-undo-40" in capsys.readouterr().out
    resume("--total-timesteps=48", folder="run/before-undo-40")
    assert logged("global_step", "run/before-undo-40") == [8, 16, 24, 32, 40, 48]


def test_the_kept_state_evaluates_as_the_run_did(capsys):
    def scores(folder):
        capsys.readouterr()
        evaluate.main([folder, "--episodes", "3"])
        return capsys.readouterr().out.replace(folder, "")

    train()
    before = scores("run")
    slip(32)
    assert scores("run/before-16") == before != scores("run")


def test_a_total_in_between_is_as_if_the_slip_had_never_been():
    train()
    shutil.copytree("run", "twin")
    resume("--total-timesteps=32", folder="twin")
    slip(48)
    resume("--total-timesteps=32")
    assert same_weights("run", "twin") and logged("charts/learning_rate") == logged("charts/learning_rate", "twin")
    assert read("summary")["status"] == "finished" and kept() == ["before-16", "before-undo-48"]


def test_a_total_beyond_the_step_reached_goes_on_from_there():
    train()
    slip(32)
    so_far = logged("losses/entropy")
    resume("--total-timesteps=40")
    assert logged("losses/entropy")[:-1] == so_far and kept() == ["before-16"]


def test_an_unfinished_run_goes_on_as_it_would_have():
    train()
    slip(24)
    shutil.copytree("run", "twin")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ppo_lstm, "update", lambda *_: 1 / 0)
        resume("--total-timesteps=48")  # the run is now one of 48 steps that has failed at 24
    slip(40)
    for folder in ("run", "twin"):
        resume("--total-timesteps=48", folder=folder)
    assert same_weights("run", "twin") and logged("losses/entropy") == logged("losses/entropy", "twin")


def test_each_of_two_extensions_can_be_undone():
    train()
    first = state()
    resume("--total-timesteps=32")
    second = state()
    slip(48)
    resume("--total-timesteps=32")
    assert state() == second
    slip(48)
    resume("--total-timesteps=16")
    assert state() == first and kept() == ["before-16", "before-undo-48", "before-undo-48-2"]
    assert state("run/before-undo-48-2/before-32") == second


def test_a_second_slip_at_the_same_step_keeps_the_first_way_back(monkeypatch, capsys):
    train()
    finished = state()
    monkeypatch.setattr(ppo_lstm, "update", lambda *_: 1 / 0)
    for total in ("1e9", "2e9"):
        with pytest.raises(ZeroDivisionError):
            resume("--total-timesteps", total)
    assert capsys.readouterr().out.count("--total-timesteps 16\n") == 2
    resume("--total-timesteps=16")
    assert state() == finished


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ("--total-timesteps=16 --help", "0"),
        ("--total-timesteps=16 --gamma=0.5", "--gamma 0.5 contradicts"),
        ("--total-timesteps=24 --device=nowhere", "--device nowhere"),
        ("--total-timesteps=8", "has reached step 32: give at least 16"),
    ],
)
def test_a_command_that_does_not_train_changes_nothing(flags, ending):
    train()
    slip(32)
    extended = state()
    with pytest.raises(SystemExit, match=ending):
        resume(*flags.split())
    assert state() == extended and kept() == ["before-16"]


def test_there_is_no_return_while_another_process_trains_or_to_a_damaged_state():
    train()
    slip(32)
    extended = state()
    with filelock.FileLock("run/.lock"), pytest.raises(SystemExit, match="another process is training"):
        resume("--total-timesteps=16")
    Path("run/before-16/checkpoint.pt").write_bytes(b"cut off")
    with pytest.raises(SystemExit, match="contradicts"):
        resume("--total-timesteps=16")
    assert state() == extended


def test_a_crash_at_any_file_of_the_return_loses_nothing(monkeypatch):
    train(folder="start")
    shutil.copytree("start", "run")
    slip(32)
    shutil.move("run", "extended")
    copy_file = kept_states.copy_file
    for crash_at in range(10):  # five files are set aside, and five put back
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("extended", "run")
        calls = iter(range(99))

        def crashing(*args, crash_at=crash_at, calls=calls):
            return 1 / 0 if next(calls) == crash_at else copy_file(*args)

        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(kept_states, "copy_file", crashing)
            resume("--total-timesteps=16")
        resume("--total-timesteps=16")
        assert same_weights("run", "start") and read("summary") == read("summary", "start")
        assert state()["metrics.jsonl"] == state("start")["metrics.jsonl"]
        assert state("run/before-undo-32") == state("extended")


@pytest.mark.parametrize("has_links", [True, False])
def test_a_replay_is_shared_and_comes_back(monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(kept_states, "link", lambda *_: False)
    flags = "--gym-id CartPole-v1 --total-timesteps 32 --buffer-size 24 --learning-starts 16 --log-interval 8"
    dqn_atari.main([*flags.split(), "--num-envs=2", "--save-interval=1", "--device=cpu", "--run-dir=run"])
    finished, files = state(), {path.name: path.stat().st_ino for path in Path("run/replay").iterdir()}
    slip(96, script=dqn_atari)
    assert files and not files.keys() & {path.name for path in Path("run/replay").iterdir()}  # the ring has moved on
    if has_links:
        assert files == {path.name: path.stat().st_ino for path in Path("run/before-32/replay").iterdir()}
    dqn_atari.main(["--resume=run", "--total-timesteps=32"])
    assert state() == finished


def test_a_run_of_the_last_release_has_a_way_back():
    shutil.copytree(ROOT / "tests/fixtures/format-1/lstm", "run")
    resume()
    finished, total = state(), read("config")["args"]["total_timesteps"]
    slip(total + 1)
    resume("--total-timesteps", total)
    assert state() == finished


def test_a_run_without_a_checkpoint_cannot_be_extended():
    train("--no-save-model")
    finished = state()
    with pytest.raises(SystemExit, match="holds no checkpoint"):
        resume("--total-timesteps=1e9")
    assert state() == finished and not kept()


def with_values(**values):
    return lambda line: json.dumps(json.loads(line) | values).encode()


DAMAGE = {
    "garbage": lambda line: b"what?",
    "not UTF-8": lambda line: b"\xff\xfe" + line[:-3] + b"\x80",
    "a scalar": lambda line: b"7",
    "a string": lambda line: b'"global_step"',
    "a list": lambda line: b"[1]",
    "null": lambda line: b"null",
    "empty": lambda line: b"",
    "cut off": lambda line: line[:50],
    "NULs": lambda line: b"\0" * len(line),
    "a carriage return": lambda line: line[:50] + b"\r" + line[50:],
    "deeply nested": lambda line: b"[" * 100_000,
    "a string value": with_values(**{"losses/entropy": "x"}),
    "a null value": with_values(**{"losses/entropy": None}),
    "a huge value": with_values(**{"losses/entropy": 10**400}),
    "no clock": lambda line: line.replace(b"train_seconds", b"train_secondz"),
    "a clock of NaN": with_values(**{"metrics/train_seconds": float("nan")}),
    "no step": lambda line: line.replace(b"global_step", b"global_stop"),
    "a step of text": with_values(global_step="x"),
    "a step with a fraction": with_values(global_step=1.6),
    "a step far ahead": with_values(global_step=9916),
    "a step far behind": with_values(global_step=-(10**30)),
}


@pytest.fixture(scope="module")
def four_updates(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("whole") / "run")
    train("--total-timesteps=32", folder=folder)
    Path(folder, "summary.json").unlink()  # as after a kill, so that a resume opens the log
    return folder


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_lines_after_a_damaged_one_stay(four_updates, damage):
    shutil.copytree(four_updates, "run")
    lines = Path("run/metrics.jsonl").read_bytes().split(b"\n")
    lines[1] = DAMAGE[damage](lines[1])
    Path("run/metrics.jsonl").write_bytes(b"\n".join(lines))
    resume()
    after = Path("run/metrics.jsonl").read_bytes().split(b"\n")
    assert (after[0], after[-3:]) == (lines[0], lines[-3:])
    assert {8, 24, 32} <= {step for step, _ in plotted("losses/value_loss")}


@pytest.mark.parametrize("tail", [b'{"global_step": 40, "losses/ent', b"\0" * 99, b'\xff\n{"global_step": 48}\n'])
def test_damage_after_the_checkpoint_is_cut_with_the_rest(four_updates, tail):
    shutil.copytree(four_updates, "run")
    with Path("run/metrics.jsonl").open("ab") as file:
        file.write(tail)
    resume("--total-timesteps=40")
    assert logged("global_step") == [8, 16, 24, 32, 40] and checkpoint()["meters"]["global_step"] == 40
