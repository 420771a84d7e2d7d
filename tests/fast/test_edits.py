"""Edits as people make them, which are no change to a function's text, or which should cost no speed."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tiny_runs import ROOT, TINY, checkpoint, logged, read, same_weights, train
from torch.optim.optimizer import register_optimizer_step_post_hook
from traces import impatient, notes  # noqa: F401

from rightnet import ppo, ppo_lstm
from rightnet.fast import stock
from rightnet.fast.simulators import shipped
from rightnet.fast.traces.whole import TracedLearning

pytestmark = pytest.mark.usefixtures("impatient")
RUN = "--total-timesteps=48"
LOSS = '    stats["grad_norm"] = descend('  # in `learn_minibatch`
LOOP = "            schedule = {"  # in `train`, after each update


def edited(old, new, script=ppo):
    source = Path(script.__file__).read_text("utf-8")
    assert source.count(old) == 1
    Path("my_copy.py").write_text(source.replace(old, new), "utf-8")
    spec = importlib.util.spec_from_file_location("my_copy", Path("my_copy.py").resolve())
    module = sys.modules["my_copy"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_runs_as_alone(script, *flags):
    train(RUN, *flags, script=script)
    script.__spec__.loader.exec_module(script)  # afresh, as the first run may have changed it
    script.assistant = script.Alone
    train(RUN, *flags, script=script, folder="alone")
    torch.testing.assert_close(checkpoint()["agent"], checkpoint("alone")["agent"], atol=2e-5, rtol=0)


def test_the_record_of_stock_code_holds_the_scripts_that_have_equals():
    paths = [*ROOT.glob("ppo*.py"), *ROOT.glob("cores/*.py"), ROOT / "sac.py", ROOT / "dqn_atari.py"]
    missing = set(stock.record_of(paths).splitlines()) - stock.recorded()
    assert not missing, "make the same change in fast/ where it has an equal, and run scripts/sync.py --vouch"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (LOOP, f"            print(tags)\n{LOOP}"),
        ("    eps = args.clip_coef\n", "    eps = args.clip_coef  # a comment\n\n"),
        ("gain=0.01", "gain=0.1"),
        ("    history = []\n", "    history = []\n    rollout = rollout._replace(values=rollout.values.sign())\n"),
        ("errors.mean() / 2", "errors.mean()"),
        ("    return layer\n", "    return nn.Sequential(layer)\n"),
        ("else nn.Tanh()", "else nn.GELU()"),
        ("self.norm = nn.LayerNorm(width) if args.layer_norm else nn.Identity()", "self.norm = nn.Dropout(0.1)"),
        (LOSS, f"    loss = loss + ent_coef * agent.encoder(batch.obs).square().mean()\n{LOSS}"),
        ("        steps.append((obs,", "        agent.actor[2].weight.data *= 2\n        steps.append((obs,"),
        ("else torch.optim.Adam", "else torch.optim.AdamW"),
        ("eps=1e-5, amsgrad=args.amsgrad, fused=True", "eps=1e-5"),
    ],
)
def test_an_edit_that_only_computes_keeps_every_fast_path(old, new, capsys):
    assert_runs_as_alone(edited(old, new))
    assert notes(capsys) == [] and read("config")["backend"]["network"] == "torch+fused"


def test_a_print_in_the_loss_is_named_in_one_line_and_the_network_is_still_traced(capsys):
    assert_runs_as_alone(edited(LOSS, f"    print('mine')\n{LOSS}"))
    said = capsys.readouterr()
    assert said.out.count("mine") == 2 * 6 * 2  # in two runs of six updates
    cause = "learn_minibatch uses print, which a trace can neither watch nor repeat"
    assert [line for line in said.err.splitlines() if line.startswith("note:")] == [
        f"note: running without the traced update, which is slower: {cause}"
    ]


RATE = 'optimizer.param_groups[0]["lr"]'


@pytest.mark.parametrize(
    "lines",
    [
        [f"{RATE} = {RATE} * 0.8"],
        [f"{RATE} = 0.01"],
        ["if batch.actions.sum() % 3 == 0:", "    args.vf_coef *= 0.5"],
        [
            "if not hasattr(agent, 'decay'):",
            "    agent.decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)",
            "agent.decay.step()",
        ],
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_what_a_step_of_learning_sets_for_the_next_is_set_just_as_often(lines):
    added = "".join(f"    {line}\n" for line in lines)
    assert_runs_as_alone(edited(LOSS, added + LOSS), "--update-epochs=2")


def test_an_optimiser_that_the_agent_holds_is_traced_too(capsys):
    lines = [
        "if not hasattr(agent, 'second'):",
        "    agent.second = torch.optim.Adam(agent.encoder.parameters(), 0.01, fused=True)",
        "descend(agent.second, agent.encoder(batch.obs).square().mean(), 0)",
        "return stats",
    ]
    assert_runs_as_alone(edited("    return stats\n", "".join(f"    {line}\n" for line in lines)))
    assert notes(capsys) == []


def test_features_that_the_agent_keeps_for_a_loss_of_ones_own_are_traced(capsys):
    keeping = "        features = self.norm(self.encoder(obs))\n"
    script = edited(LOSS, f"    loss = loss + agent.features.square().mean()\n{LOSS}")
    Path("first.py").write_text(Path(script.__file__).read_text("utf-8"), "utf-8")
    script.__file__ = "first.py"
    assert_runs_as_alone(edited(keeping, f"{keeping}        self.features = features\n", script))
    assert notes(capsys) == []


@pytest.mark.parametrize(
    "line",
    [
        "agent.critic[0].bias.data += agent.critic[2].weight.grad[0]",
        "agent.critic.requires_grad_(False)",
        "agent.actor[1] = nn.Softsign()",
        "agent.critic[0].bias.data = torch.ones_like(agent.critic[0].bias)",
        "optimizer.state.clear()",
        "optimizer.param_groups[0]['weight_decay'] = 0.5",
        "agent.critic[0].register_forward_hook(lambda _, x, y: y + 1)",
        "globals()['mask_illegal'] = lambda scores, obs: scores.clamp(max=0)",
        "args.vf_coef *= 3",
    ],
)
def test_a_change_between_updates_takes_effect_at_once(line):
    assert_runs_as_alone(edited(LOOP, f"            {line}\n{LOOP}"))
    train(RUN, script=ppo, folder="stock")
    ours, stock = checkpoint()["agent"], checkpoint("stock")["agent"]
    assert max((ours[name] - stock[name]).abs().max() for name in ours) > 1e-4


def test_a_recurrence_that_is_swapped_between_updates_acts_and_trains():
    swap = "agent.core.run_steps = lambda rnn, x, *rest: run_steps(rnn, -x, *rest)"
    assert_runs_as_alone(edited(LOOP, f"            {swap}\n{LOOP}", ppo_lstm))
    assert read("summary")["max_logprob_drift"] < 1e-6


def test_a_metric_of_ones_own_may_have_gaps(capsys):
    script = edited(LOOP, f"            tags['charts/mine'] = run.meters.updates % 2 or math.nan\n{LOOP}")
    train(RUN, script=script)
    assert logged("charts/mine") == [1, 1, 1] and capsys.readouterr().err.count("charts/mine is nan") == 1


def test_loading_a_fast_path_is_no_training_time(monkeypatch):
    """The clock stands still, but for an hour in which the update is traced."""
    now, record = [0.0], TracedLearning.record

    def tick():
        now[0] += 1e-6
        return now[0]

    monkeypatch.setattr("time.perf_counter", tick)
    monkeypatch.setattr(TracedLearning, "record", lambda *x: now.insert(0, now[0] + 3600) or record(*x))
    train(RUN, script=ppo)
    assert now[0] > 3600 and 0 < read("summary")["train_seconds"] < 1
    assert 0 < logged("metrics/training_time_per_update")[1] < 1


def test_torchs_global_hooks_see_every_call(capsys):
    steps, layers = [], []
    with (
        register_optimizer_step_post_hook(lambda *_: steps.append(None)),
        torch.nn.modules.module.register_module_forward_hook(lambda layer, *_: layers.append(type(layer))),
    ):
        train(RUN, "--max-episode-steps=99")
    assert len(steps) == 6 * 2
    assert layers.count(torch.nn.LSTMCell) == 6 * (4 + 1 + 2 * 4)  # acting, the last value and two minibatches
    assert all("hooks" in line for line in notes(capsys))


def test_a_hook_on_the_recurrent_cell_sees_acting_and_training():
    hook = "self.rnn.register_forward_hook(lambda _, x, y: (y[0] / 2, y[1]))"
    assert_runs_as_alone(edited("        self.skip = ", f"        {hook}\n        self.skip = ", ppo_lstm))
    train(RUN, folder="stock")
    assert read("summary")["max_logprob_drift"] < 1e-6 and not same_weights("run", "stock")


def test_an_edit_that_was_imported_runs_after_it_is_undone_on_disk():
    script = edited("    loss = policy_loss + ", "    loss = 0 * policy_loss + 0 * ")
    shutil.copy(ppo.__file__, "my_copy.py")
    train(RUN, "--ent-coef=0", script=script)
    assert logged("losses/grad_norm") == [0] * 6


def test_under_a_debugger_the_scripts_own_code_runs(capsys):
    entered = []
    sys.settrace(lambda frame, *_: entered.append(frame.f_code.co_name))
    try:
        train(RUN, script=ppo)
    finally:
        sys.settrace(None)
    assert entered.count("ppo_loss") == 6 * 2
    (line,) = notes(capsys)
    assert "a debugger or a tracer is attached" in line


@pytest.mark.parametrize("gym_id", ["CartPole-v1", "Hopper-v5", "MiniGrid-DoorKey-5x5-v0", "MiniGrid-MemoryS7-v0"])
@pytest.mark.parametrize("steps", [0, 23])
def test_whoever_reaches_into_a_simulator_gets_the_real_environments_in_mid_episode(gym_id, steps, capsys):
    played = []
    for backend in ("auto", "python"):
        envs = ppo.set_up(ppo.Args(gym_id=gym_id, num_envs=3, env_backend=backend, max_episode_steps=17))
        assert isinstance(envs.vector, gym.vector.SyncVectorEnv) == (backend == "python")
        envs.reset()
        shape, results = (3, *(envs.action_space.shape or [1])), []
        for step in range(steps + 30):
            if step == steps:
                envs.vector.set_attr("gravity", [1.0, 20.0, 50.0])
                assert [env.get_wrapper_attr("gravity") for env in envs.vector.envs] == [1, 20, 50]
            choices = getattr(envs.action_space, "n", 2)
            results.append((*envs.step(torch.randint(choices, shape)), envs.obs))
        played.append((results, envs.ended["charts/episodic_length"]))
        assert envs.ended.keys() >= ({"charts/x_position"} if gym_id == "Hopper-v5" else set())
    torch.testing.assert_close(*played, atol=0, rtol=0)
    assert notes(capsys) == [
        "note: running without the fast simulator, which is slower: the script reaches into its environments"
    ]


def test_each_pole_can_have_its_own_gravity():
    line = "for n, env in enumerate(envs.vector.envs): env.unwrapped.gravity = 500.0 * (n + 1)"
    assert_runs_as_alone(edited("    agent = Agent(args, envs)", f"    {line}\n    agent = Agent(args, envs)"))
    assert read("config")["backend"]["envs"] == "gymnasium.vector.sync_vector_env"
    assert np.mean(logged("charts/episodic_length")) < 8  # no pole falls so soon in the usual gravity


def test_an_edit_of_gymnasiums_own_file_retires_the_simulator(monkeypatch, capsys):
    cartpole = sys.modules[type(gym.make("CartPole-v1").unwrapped).__module__]
    assert shipped.is_as_installed(cartpole.__name__)
    Path("cartpole.py").write_text(Path(cartpole.__file__).read_text("utf-8") + "\nPENALTY = -10\n", "utf-8")
    monkeypatch.setattr(cartpole, "__file__", "cartpole.py")
    assert isinstance(ppo.make_vector_env(ppo.Args()), gym.vector.SyncVectorEnv)
    (line,) = notes(capsys)
    assert "cartpole.py is not the file that pip installed" in line


def test_a_broken_install_is_an_error():
    Path("msgspec.py").write_text("raise ModuleNotFoundError('No module named msgspec')")
    command = [sys.executable, ROOT / "ppo.py", *TINY]
    ended = subprocess.run(command, env=os.environ | {"PYTHONPATH": "."}, capture_output=True, text=True)
    assert ended.returncode == 1 and ended.stderr.startswith("error: rightnet is installed, but broken")
    assert "msgspec" in ended.stderr and not Path("runs").exists()
