"""CUDA graphs without a GPU: through a stand-in for the capture, and on meta tensors. See support/replayed.py."""

import itertools
import sys

import numpy as np
import pytest
import replayed
import torch
from replayed import EVERY_CORE, stand_in  # noqa: F401
from tiny_runs import TINY, checkpoint, logged, read, resume, rows, same_weights, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rightnet import ppo, ppo_core, ppo_lstm, ppo_trxl
from rightnet.cores import mingru
from rightnet.fast import stand_ins
from rightnet.fast.gpu import graphed, graphs

pytestmark = pytest.mark.usefixtures("stand_in")
CAN_CAPTURE = graphs.can_capture
CPU, META = torch.device("cpu"), torch.device("meta")
# Three updates, with episodes that are cut off within a rollout, and with both rates on the move.
RUN = "--num-envs 4 --num-steps 6 --total-timesteps 72 --max-episode-steps 5 --ent-coef 0.5 --final-ent-coef 0"


def assert_same_run(ours, theirs):
    for our_row, their_row in zip(rows(ours), rows(theirs), strict=True):
        for tag in (tag for tag in their_row if tag.startswith(("losses/", "charts/episodic", "charts/mean"))):
            assert our_row[tag] == pytest.approx(their_row[tag], rel=1e-3, abs=1e-5), tag
    ours, theirs = checkpoint(ours), checkpoint(theirs)
    assert ours["optimizer"]["param_groups"] == theirs["optimizer"]["param_groups"]
    assert all(type(group["lr"]) is float for group in ours["optimizer"]["param_groups"])
    numbers = [(saved["agent"], saved["optimizer"]["state"]) for saved in (ours, theirs)]
    torch.testing.assert_close(*numbers, atol=1e-5, rtol=1e-4)  # a step of Adam moves a weight by 1e-3
    assert torch.equal(ours["rng"]["cpu"], theirs["rng"]["cpu"])


def assert_trains_as_the_lesson(script, flags):
    train(*RUN.split(), *flags, script=script, folder="graphs")
    train(*RUN.split(), *flags, "--no-cuda-graphs", script=script, folder="plain")
    assert read("config", "graphs")["backend"]["network"] == "torch+graphs"
    assert logged("metrics/cuda_graphs", "graphs") == [1, 1, 1]
    assert_same_run("graphs", "plain")


@pytest.mark.parametrize("name", EVERY_CORE)
def test_a_run_learns_what_the_lesson_does(name, capsys):
    assert_trains_as_the_lesson(*EVERY_CORE[name])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo-1", "--target-kl 0 --update-epochs 3 --no-amsgrad --max-grad-norm 0"),
        ("gru", "--gym-id Taxi-v4"),  # which has a mask
        ("lstm", "--gym-id Pendulum-v1 --num-layers 2 --update-epochs 2"),
        ("mamba", "--mamba-lr 2e-4"),
        ("trxl", "--trxl-num-layers 2 --trxl-memory-length 3 --trxl-positional-encoding absolute"),
        ("gru", "--gym-id ALE/Pong-v5 --num-envs 2 --total-timesteps 36 --no-bfloat16 --no-muon"),
        ("lstm", "--rnn-skip --rnn-hidden-dim 6 --layer-norm --steer-kl 1e-9"),
        ("mamba", "--muon --hidden-dim 32"),
    ],
)
def test_so_it_does_with_other_flags(name, flags):
    script, own = EVERY_CORE[name]
    assert_trains_as_the_lesson(script, [*own, *flags.split()])


def test_a_run_resumes_with_graphs_or_without():
    for folder, flags in {
        "mixed": ["--cuda-graphs", "--no-cuda-graphs"] * 2,
        "plain": ["--no-cuda-graphs"] * 4,
    }.items():
        train(flags[0], folder=folder)
        for part, flag in enumerate(flags[1:], 2):
            resume(flag, "--total-timesteps", 16 * part, folder=folder)
    assert logged("metrics/cuda_graphs", "mixed") == [1] * 4
    assert_same_run("mixed", "plain")


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not any(isinstance(x, torch.Tensor) and x.is_cpu for x in tree_leaves((args, kwargs))), operator
        return None if "fused_adam" in str(operator) else operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", EVERY_CORE)
def test_no_graph_reads_a_tensor_of_the_hosts(name, monkeypatch):
    """On the CPU the stand-in cannot tell such a tensor from the device's. Beside meta tensors it stands out."""

    def capture(function, device):
        with NoHostTensors():
            return (lambda: None), function()

    script, flags = EVERY_CORE[name]
    args = script.parse_args([*TINY, *flags, "--num-steps", "2", "--muon", "--hidden-dim", "32"])
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(stand_ins.Snapshot, "effects", lambda *_: [])  # meta tensors have no values to compare
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda weight: None)
    monkeypatch.setattr(graphed.GraphTrust, "objection_to", lambda *_: None)  # to these patches
    monkeypatch.setattr(script, "to_env_actions", lambda *_: np.zeros(args.num_envs, int))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.zeros_like(x, device=CPU))
    envs = script.Envs(args, META)
    envs.reset()
    agent = script.Agent(args, envs).to(META)
    collect = script.faster(script.collect_rollout, args, agent)
    learn = script.faster(script.learn_minibatch, args, agent)
    state = [] if script is ppo else [agent.core.initial_state(args.num_envs)]
    rollout = collect(agent, envs, *state, args, script.Meters(CPU))
    script.update(agent, script.make_optimizer(agent, args), rollout[0] if state else rollout, 0.01, args, learn)
    assert collect.graphed.graphs and collect.graphed.trust.holds
    assert learn.graphs and learn.trust.holds


def assert_falls_back(reason, capsys, *flags, script=ppo_lstm):
    """To just the run that there would be without graphs."""
    train(*flags, script=script)
    lines = [line for line in capsys.readouterr().err.splitlines() if "without CUDA graphs" in line]
    assert 1 <= len(lines) <= 2 and reason in lines[0]  # one each for acting and learning, if their causes differ
    assert not any(logged("metrics/cuda_graphs"))
    train(*flags, "--no-cuda-graphs", script=script, folder="plain")
    assert same_weights("run", "plain")


def test_the_cpu_needs_no_graphs_and_says_nothing(monkeypatch, capsys):
    monkeypatch.setattr(graphs, "can_capture", CAN_CAPTURE)
    train()
    assert capsys.readouterr().err == ""
    assert read("config")["backend"]["network"] == "torch"


def test_compile_takes_precedence(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert_falls_back("--compile", capsys, "--compile", script=ppo)
    assert read("config")["backend"]["network"] == "torch+compile"


def never_replays(function, device):
    return (lambda: None), function()


def crashes(function, device):
    function()
    raise RuntimeError("CUDA out of memory\nand pages of advice")


def only_in_learning(fault):
    def capture(function, device):
        return (fault if isinstance(function(), dict) else replayed.capture)(function, device)

    return capture


@pytest.mark.parametrize(
    ("capture", "reason"),
    [
        (crashes, "it failed its check (RuntimeError: CUDA out of memory)"),
        (never_replays, "it failed its check (ArithmeticError: an output differs"),
        (only_in_learning(crashes), "it failed its check (RuntimeError"),
        (only_in_learning(never_replays), "it failed its check (ArithmeticError: the step differs"),
    ],
)
def test_a_failed_capture_leaves_no_trace(capture, reason, monkeypatch, capsys):
    monkeypatch.setattr(graphs, "capture", capture)
    assert_falls_back(reason, capsys)


def test_a_rate_that_is_baked_in_is_found(monkeypatch, capsys):
    plain = graphed.capturable
    monkeypatch.setattr(graphed, "capturable", lambda optimizer, rates: plain(optimizer, [0.0] * len(rates)))
    assert_falls_back("the step differs", capsys)


def test_a_graph_that_goes_stale_later_is_found(monkeypatch, capsys):
    def goes_stale(function, device):
        replay, outputs = replayed.capture(function, device)
        replays = itertools.count()
        return (lambda: next(replays) < 6 and replay()), outputs

    monkeypatch.setattr(graphs, "capture", only_in_learning(goes_stale))
    train("--total-timesteps", "72")  # with two minibatches in each update, so the 16th is in the eighth
    assert "without CUDA graphs, which is slower: it failed its check" in capsys.readouterr().err
    assert logged("metrics/cuda_graphs") == [1] * 7 + [0] * 2


def test_tf32_is_for_the_backward_pass_alone(monkeypatch):
    seen = {}

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
            seen.setdefault(operator.overloadpacket.__name__, set()).add(flags)
            return operator(*args, **kwargs or {})

    def capture(function, device):
        with Spy():
            function()
        return replayed.capture(function, device)

    monkeypatch.setattr(graphs, "capture", capture)
    train(script=ppo)
    assert seen["tanh"] == seen["addmm"] == {(False, False)}
    assert seen["tanh_backward"] == seen["mm"] == {(True, True)}
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("script", "owner", "name", "flags"),
    [
        (ppo, ppo, "ppo_loss", []),
        (ppo, ppo, "orthogonalise", ["--muon", "--hidden-dim=32"]),
        (ppo, ppo.Muon, "step_matrix", ["--muon", "--hidden-dim=32"]),
        (ppo_lstm, ppo_lstm, "run_steps", []),
        (ppo_trxl, ppo_trxl, "sinusoid", ["--trxl-positional-encoding=absolute"]),
        (ppo_core, mingru, "scan", ["--core", "mingru"]),
    ],
)
def test_an_edited_lesson_runs_its_own_code(script, owner, name, flags, monkeypatch, capsys):
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: plain(*arguments))
    assert_falls_back("is edited", capsys, *flags, script=script)


@pytest.mark.parametrize("changes", [1, 20])
def test_a_setting_that_changes_during_the_run_takes_effect(changes, monkeypatch, capsys):
    """Once, and it is captured again. Again and again, and the lesson's code takes over."""

    def anneal(optimizer, progress, args, plain=ppo.anneal):
        args.vf_coef = 0.5 + min(round(20 * progress), changes)
        return plain(optimizer, progress, args)

    monkeypatch.setattr(ppo, "anneal", anneal)
    train("--total-timesteps=160", script=ppo, folder="graphs")
    assert ("keep changing" in capsys.readouterr().err) == (changes > 1)
    train("--total-timesteps=160", "--no-cuda-graphs", script=ppo, folder="plain")
    assert_same_run("graphs", "plain")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda agent, _: agent.critic.register_forward_hook(lambda *_: None), "the hooks"),
        (lambda _, optimizer: optimizer.register_step_post_hook(lambda *_: None), "the hooks"),
        (lambda _, optimizer: optimizer.param_groups[0].update(fused=False), "not the lesson's fused Adam"),
        (lambda agent, _: setattr(agent.critic, "forward", lambda x: agent.critic[2](x)), "is edited or your own"),
    ],
)
def test_so_do_hooks_and_other_optimisers(edit, reason, monkeypatch, capsys):
    def make_optimizer(agent, args, plain=ppo.make_optimizer):
        edit(agent, optimizer := plain(agent, args))
        return optimizer

    monkeypatch.setattr(ppo, "make_optimizer", make_optimizer)
    assert_falls_back(reason, capsys, script=ppo)


class Own(ppo_core.Example):
    def step(self, x, state):
        return super().step(2 * x, state)


class Allowed(Own):
    capturable = True


class ReadsAValue(Allowed):
    def step(self, x, state):
        return super().step(x if x.is_meta or x.isfinite().all() else x.nan_to_num(), state)


def test_a_users_core_is_captured_only_if_it_says_so(capsys):
    assert_falls_back("give its class `capturable = True`", capsys, "--core", f"{__name__}:Own", script=ppo_core)


def test_a_users_core_that_says_so_learns_the_same():
    assert_trains_as_the_lesson(ppo_core, ["--core", f"{__name__}:Allowed"])


def test_a_users_core_that_says_so_wrongly_falls_back(capsys):
    assert_falls_back("waits for the device", capsys, "--core", f"{__name__}:ReadsAValue", script=ppo_core)
