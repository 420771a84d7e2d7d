"""DQN's graphs, through the stand-in for CUDA's capture."""

import runpy
from pathlib import Path

import pytest
import replayed
import torch
from replayed import stand_in  # noqa: F401
from tiny_runs import checkpoint, logged, same_weights

from rightnet import dqn_atari
from rightnet.fast.gpu import graphs

pytestmark = pytest.mark.usefixtures("stand_in")
RUN = (
    "--gym-id CartPole-v1 --num-envs 2 --total-timesteps 80 --learning-starts 10 --train-frequency 2 --batch-size 8 "
    "--hidden-dim 8 --buffer-size 100 --target-network-frequency 14 --exploration-steps 40 --log-interval 20 "
    "--device cpu --threads 1"
)


@pytest.fixture
def replays(monkeypatch):
    """How often each graph was replayed."""
    counts = []

    def capture(function, device):
        replay, outputs = replayed.capture(function, device)
        counts.append(calls := [])
        return (lambda: calls.append(replay())), outputs

    monkeypatch.setattr(graphs, "capture", capture)
    return counts


def train(flags, folder, main=dqn_atari.main):
    main([*RUN.split(), *flags.split(), "--run-dir", folder])


@pytest.mark.parametrize(
    "flags", ["", "--rainbow", "--gym-id Taxi-v4", "--gym-id ALE/Pong-v5 --max-episode-steps 9 --adam-eps 1e-4"]
)
def test_a_run_learns_what_the_lesson_does(flags, replays, capsys):
    """ε falls, the rate is annealed, the target is refreshed, and noisy layers draw anew."""
    train(flags, "graphs")
    train(f"{flags} --no-cuda-graphs", "plain")
    assert "graph" not in capsys.readouterr().err
    assert [len(calls) for calls in replays] == [35, 35]
    assert logged("losses/td_loss", "graphs") == pytest.approx(logged("losses/td_loss", "plain"), rel=1e-3)
    torch.testing.assert_close(checkpoint("graphs")["agent"], checkpoint("plain")["agent"], atol=1e-5, rtol=1e-4)
    assert torch.equal(checkpoint("graphs")["rng"]["cpu"], checkpoint("plain")["rng"]["cpu"])


def test_a_failed_capture_leaves_no_trace(monkeypatch, capsys):
    def capture(function, device):
        """Acting crashes, and learning's graph does nothing."""
        if not isinstance(outputs := function(), tuple):
            raise RuntimeError("CUDA out of memory")
        return (lambda: None), outputs

    monkeypatch.setattr(graphs, "capture", capture)
    train("--rainbow", "graphs")
    train("--rainbow --no-cuda-graphs", "plain")
    said = capsys.readouterr().err
    assert "failed its check (RuntimeError" in said and "failed its check (ArithmeticError" in said
    assert same_weights("graphs", "plain")


@pytest.mark.parametrize(
    ("owner", "name"), [(dqn_atari, "td_loss"), (dqn_atari, "choose"), (dqn_atari.ConvNet, "forward")]
)
def test_a_patch_runs_every_time(owner, name, replays, monkeypatch, capsys):
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: plain(*arguments))
    train("--gym-id ALE/Pong-v5 --total-timesteps 16", "run")
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "without CUDA graphs" in line)
    assert "is edited or your own" in line and len(replays) == (name != "forward")  # acting calls only the network


@pytest.mark.parametrize(
    ("old", "new", "graphed"),
    [
        ('"learning_rate": 2e-3', '"learning_rate": 1e-3', True),
        ("(q.detach() - targets).abs()", "print() or (q.detach() - targets).abs()", False),
    ],
)
def test_a_copy_keeps_its_graphs_unless_their_code_is_edited(old, new, graphed, replays, capsys):
    source = Path(dqn_atari.__file__).read_text("utf-8")
    assert old in source
    Path("mine.py").write_text(source.replace(old, new), "utf-8")
    train("", "run", lambda argv: run_file("mine.py", argv))
    assert len(replays) == 1 + graphed  # acting keeps its graph
    assert ("td_loss is edited" in capsys.readouterr().err) != graphed


def run_file(path, argv):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", [path, *argv])
        runpy.run_path(path, run_name="__main__")
