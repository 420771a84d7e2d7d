"""--encoder: its contract, its checks, and the tools."""

import importlib
import shutil
from pathlib import Path

import pytest
import torch
from deployed import export
from tiny_runs import SUPPORT, logged, lone_copy, read, resume, train

from rightnet import ppo, ppo_lstm
from rightnet.assistant.playing.policy import UsageError, load_policy
from rightnet.encoders.resnet import ResNet
from rightnet.tools.sweep import command

MINE = ["--encoder", "own_encoders:Mine"]


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm", "ppo_mamba", "ppo_trxl", "ppo_core"])
def test_it_is_what_trains(name):
    train(*MINE, '--encoder-kwargs={"depth": 2}', script=importlib.import_module(f"rightnet.{name}"))
    agent = load_policy("run", encoder=MINE[1]).agent
    assert len(agent.encoder.network.layers) == 3
    assert max(logged("losses/logprob_drift")) < 1e-5


def test_it_learns():
    ppo.main([*MINE, "--total-timesteps=40000", "--run-dir=run", "--device=cpu"])
    assert read("summary")["final_return"] > 100


def test_images_come_as_floats_with_their_channels_first(monkeypatch):
    class Recorder(torch.nn.Module):
        def __init__(self, shapes, width):
            super().__init__()
            self.shapes = shapes

        def forward(self, obs):
            self.seen = obs
            return obs["vector"]

    monkeypatch.setattr(ppo, "find_encoder", lambda name: Recorder)
    encoder = ppo.OwnEncoder({"image0": (5, 7, 3), "vector": (2,)}, ppo.Args())
    images = torch.zeros(4, 6, 5, 7, 3, dtype=torch.uint8)
    images[1, 2, 3, 4, 1] = 51
    vectors = torch.randn(4, 6, 2)
    assert torch.equal(encoder({"image0": images, "vector": vectors, "privileged": vectors}), vectors)
    assert encoder.network.shapes == {"image0": (3, 5, 7), "vector": (2,)}
    assert list(encoder.network.seen) == ["image0", "vector"]
    assert encoder.network.seen["image0"].nonzero().tolist() == [[8, 1, 3, 4]]
    assert encoder.network.seen["image0"].max() == pytest.approx(0.2)


def test_the_resnet_has_impalas_size():
    """Fifteen 3×3 convolutions, and three halvings that take 84 to 11."""
    channels = [(4, 16), *[(16, 16)] * 4, (16, 32), *[(32, 32)] * 9]
    expected = sum(9 * a * b + b for a, b in channels) + 32 * 11 * 11 * 256 + 256
    assert sum(x.numel() for x in ResNet({"image0": (4, 84, 84)}, 256).parameters()) == expected


def test_the_resnet_trains_and_is_deployed():
    train("--gym-id=MiniGrid-Empty-5x5-v0", "--minigrid-obs=pixels", "--observe-action", "--encoder=resnet")
    assert max(logged("losses/logprob_drift")) < 1e-5
    export("--episodes=1")


def test_it_is_stored_and_runs_only_when_it_is_named_again(capsys):
    shutil.copy(SUPPORT / "own_encoders.py", "my_encoders.py")
    flags = ["--encoder", "my_encoders:Mine"]
    train(*flags)
    (stored,) = Path("run/code").glob("*/my_encoders.py")
    assert stored.read_text() == Path("my_encoders.py").read_text()
    with pytest.raises(UsageError, match="repeat the name with --encoder"):
        load_policy("run")
    assert ppo_lstm.resume_command([], Path("run"), read("config")["args"]).endswith(" ".join(flags))
    resume(*flags, "--total-timesteps=32")
    export(*flags)
    Path("my_encoders.py").write_text(stored.read_text().replace("tanh", "relu"))
    load_policy("run", encoder=flags[1])
    assert "my_encoders.py has changed since it trained this run" in capsys.readouterr().err


def test_a_lone_copy_and_a_frozen_encoder_train(monkeypatch):
    train("--encoder=own_encoders:Frozen", folder="frozen")
    lone_copy(monkeypatch)
    train(*MINE)
    assert read("summary")["status"] == read("summary", "frozen")["status"] == "finished"


def test_a_sweep_counts_it_in_the_size(forked_children, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    words = "--gym-id CartPole-v1 --archs ppo-1 gru --seeds 1 --params 20000 --out runs --"
    command.main([*words.split(), *MINE, '--encoder-kwargs={"depth": 4}', "--total-timesteps=4096"])
    sizes = [read("summary", path.parent)["parameters"] for path in Path("runs").rglob("summary.json")]
    assert sizes == pytest.approx([20000] * 2, rel=0.05)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("own_encoders:Dropping", "drop dropout"),
        ("own_encoders:BatchNormed", "in place of BatchNorm"),
        ("own_encoders:Narrow", r"return float32 of shape \[6, 8\]"),
        ("own_encoders:Lazy", "has a lazy weight"),
        ("own_encoders:Squeezing", "fails with a single observation"),
        ("own_encoders:Detached", "lets no gradient reach"),
        ("own_encoders:InPlace", "changes its input in place"),
        ("own_encoders:Projecting", "a checkpoint would not store"),
        ("own_encoders:Guessing", r"cannot be called with a dict of the shapes \{'vector': \[6, 4\]\}"),
        ("own_encoders:Absent", "has no Absent"),
        ("own_encoders.py:Mine", "without a folder or .py"),
        ("resnet", "the task shows no image"),
    ],
)
def test_a_fault_is_named_before_there_is_a_folder(name, cause):
    with pytest.raises(SystemExit, match=cause):
        train("--encoder", name)
    assert not Path("run").exists()
