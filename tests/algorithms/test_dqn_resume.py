"""A resumed DQN run, and the files from which it has its replay back."""

import copy
import shutil
import signal
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from platforms import needs_signals
from replay_games import make
from tiny_dqn import TINY, spy, train
from tiny_runs import checkpoint, contents, logged, read, same_weights, spawn

from rightnet import dqn_atari as dqn

# The replay wraps four times, with every kind of slot in it, and is saved at every eighth step from 16 on.
BUSY = ["--rainbow", "--frame-stack=2", "--max-episode-steps=11", "--total-timesteps=96", "--save-interval=2"]
KILLED = """
import os, signal
from pathlib import Path
from rightnet import dqn_atari

def kill_at(owner, name, due):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args: os.kill(os.getpid(), signal.SIGKILL) if due(*args) else function(*args))

{}
dqn_atari.main()
"""


def resume(*flags, folder="run"):
    dqn.main(["--resume", folder, *map(str, flags)])


def state(replay):
    """All that a replay holds, but for the slots of the episodes under way, which a resumed run gives up."""
    values = {name: x for name, x in vars(replay).items() if name not in ("args", "envs", "device", "latest", "tree")}
    values["frames"] = values["frames"][:-1]  # the blank frame is NaN
    return copy.deepcopy(values | (vars(replay.tree) if "tree" in vars(replay) else {}))


def files(folder="run"):
    return sorted(Path(folder, "replay").glob("*"))


def needed(folder="run"):
    return [Path(folder, "replay", f"{a:012d}-{b:012d}.raw.zlib") for a, b in checkpoint(folder)["replay"]["spans"]]


@pytest.fixture
def saves(monkeypatch):
    """By step, the replay at the first save there. A resumed run saves at once, and so shows what it has restored."""
    states, save = {}, dqn.Run.save

    def recorded(run):
        states.setdefault(run.meters.global_step, state(run.parts["replay"].replay))
        save(run)

    monkeypatch.setattr(dqn.Run, "save", recorded)
    return states


def check_restored(saves, folder="run"):
    step = checkpoint(folder)["meters"]["global_step"]
    expected = saves.pop(step)
    resume("--total-timesteps=98", "--save-interval=1000", folder=folder)
    np.testing.assert_equal(saves[step], expected)


@pytest.mark.parametrize("flags", [[], ["--no-prioritized"], ["--buffer-size=500"], ["--save-interval=1000"]])
def test_the_replay_is_back_exactly(flags, saves):
    train(*BUSY, *flags)
    check_restored(saves)


@pytest.mark.parametrize(
    "moment",
    [
        'kill_at(dqn_atari, "learn", lambda *args: args[2] == 68)',
        'kill_at(Path, "replace", lambda _, path: path.suffix == ".zlib" and int(path.name[:12]) > 66)',
    ],
    ids=["in an update", "in a save"],
)
@needs_signals
def test_the_replay_is_back_after_kill_9(moment, saves):
    process = spawn(*BUSY, "--run-dir=run", program=[sys.executable, "-c", KILLED.format(moment), *TINY])
    _, errors = process.communicate()
    assert process.returncode == -signal.SIGKILL, errors
    assert checkpoint()["meters"]["global_step"] == 64
    train(*BUSY, folder="unbroken")
    check_restored(saves)
    assert read("summary")["status"] == "finished" and not list(Path("run").rglob("*.tmp"))


def test_between_any_two_writes_of_a_save_the_folder_holds_a_whole_replay(saves, monkeypatch):
    copies, replace = [], Path.replace

    def copy_first(old, new):
        if 56 <= max(saves) <= 72:
            copies.append(shutil.copytree("run", f"copy{len(copies)}"))
        return replace(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_first)
        train(*BUSY)
    assert len(copies) == 6  # before each save's frames are in place, and before its checkpoint is
    for folder in copies:
        check_restored(saves, folder)


def test_an_interrupted_run_goes_on_with_its_networks_moments_and_schedules(monkeypatch):
    learn, flags = dqn.learn, ["--exploration-steps=100", "--start-e=1", "--end-e=0", "--prioritized"]

    def interrupted(*args):
        if args[2] == 28:
            signal.raise_signal(signal.SIGTERM)
        return learn(*args)

    monkeypatch.setattr(dqn, "learn", interrupted)
    with pytest.raises(SystemExit, match="143"):
        train(*flags)
    stopped, restored, play = checkpoint(), [], dqn.play
    monkeypatch.setattr(dqn, "play", lambda *args: restored.append(checkpoint()) or play(*args))
    weights = spy(monkeypatch, dqn.PrioritizedReplay, "weights")
    resume()
    for part in ("agent", "target", "rng"):
        torch.testing.assert_close(restored[0][part], stopped[part], atol=0, rtol=0)
    torch.testing.assert_close(restored[0]["optimizer"]["state"], stopped["optimizer"]["state"], atol=0, rtol=0)
    assert logged("global_step") == [8, 16, 24, 28, 32, 40, 48]
    assert logged("charts/epsilon")[3:] == pytest.approx([0.74, 0.7, 0.62, 0.54])
    assert [args[2] for args, _ in weights] == pytest.approx([0.8, 0.85, 0.9, 0.95, 1])


def test_two_extensions_of_one_run_are_identical_and_learn_at_once():
    train(*BUSY)
    shutil.copytree("run", "moved")
    for folder in ("run", "moved"):
        resume("--total-timesteps=120", folder=folder)
    assert same_weights("run", "moved") and contents("run/replay") == contents("moved/replay")
    assert checkpoint()["meters"]["updates"] == (120 - 8) / 4


def test_each_frame_is_written_once_and_old_files_go(monkeypatch, saves):
    writes = spy(monkeypatch, dqn, "write_atomically")
    train(*BUSY)
    resume("--total-timesteps=112")
    written = {path: len(zlib.decompress(data)) for (path, data), _ in writes if path.suffix == ".zlib"}
    assert len(written) == sum(path.suffix == ".zlib" for (path, _), _ in writes)
    assert sum(written.values()) == saves[112]["written"] * saves[112]["frames"].itemsize
    assert files() == needed() and len(files()) <= 4 < len(written)


def test_atari_frames_are_saved_and_loaded_without_a_second_copy():
    flags = ["--gym-id=ALE/Pong-v5", "--num-envs=1", "--buffer-size=12000"]
    (_, replay), (_, empty) = make(*flags), make(*flags)
    replay.written = 15_000
    replay.frames["image0"][:-1, 0, :2, 0] = np.column_stack(np.divmod(np.arange(replay.size), 256))
    tracemalloc.start()
    try:
        dqn.ReplayFiles(empty, Path("replay")).load_state_dict(dqn.ReplayFiles(replay, Path("replay")).state_dict())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < replay.frames.nbytes and np.array_equal(empty.frames["image0"], replay.frames["image0"])


def test_without_a_saved_replay_a_resumed_run_fills_a_new_one_first():
    train("--no-save-replay")
    assert not Path("run/replay").exists() and checkpoint()["replay"] == {}
    resume("--total-timesteps=64")
    assert checkpoint()["meters"]["updates"] == (64 - 8 - 8) / 4


def test_saving_the_replay_can_be_turned_off_and_on_again(saves):
    train(*BUSY, "--total-timesteps=48")
    resume("--total-timesteps=64", "--no-save-replay")
    assert not files() and checkpoint()["meters"]["updates"] == (64 - 8) / 4
    resume("--total-timesteps=96", "--save-replay")
    check_restored(saves)


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:-3]),
        lambda path: path.write_bytes(zlib.compress(bytes(48))),
    ],
    ids=["missing", "cut off", "another's"],
)
def test_a_damaged_replay_file_is_named_and_can_be_done_without(damage):
    train(*BUSY)
    damage(path := needed()[-1])
    before = contents("run/replay"), Path("run/checkpoint.pt").read_bytes()
    with pytest.raises(SystemExit, match=f"{path.name} is missing or damaged.*--no-save-replay"):
        resume("--total-timesteps=112")
    assert (contents("run/replay"), Path("run/checkpoint.pt").read_bytes()) == before
    resume("--total-timesteps=112", "--no-save-replay")
    assert checkpoint()["meters"]["updates"] == (112 - 8 - 8) / 4
