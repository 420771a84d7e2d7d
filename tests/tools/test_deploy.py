"""`deploy`: the file is played here, by a loop of the test's own, against the agent that the script rebuilds."""

import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import tiny_dqn
import torch
from architectures import ARCHITECTURES
from deployed import Guarded, Noise, blank_state, export, inputs_of, stir
from gymnasium import spaces
from tiny_runs import ROOT, checkpoint, contents, train
from toy_envs import register

from rightnet import a2c, apex_dqn, cql, dqn_atari, impala, ppo, ppo_core, ppo_lstm, sac
from rightnet.assistant.frozen import inputs as deploy_inputs
from rightnet.assistant.playing.policy import import_users_script, load_policy
from rightnet.tools.deploy import command as deploy
from rightnet.tools.deploy import graph as deploy_graph
from rightnet.tools.play import collect

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

SMALL = "--num-envs 2 --hidden-dim 8 --total-timesteps 32 --no-cuda --threads 1"
MORE = {
    "trxl": ["--trxl-memory-length=5"],  # less than an episode
    "gtrxl": ["--trxl-memory-length=5", "--trxl-positional-encoding=absolute"],
    "lstm": ["--num-layers=2"],
    "mamba2": ["--num-layers=2"],
}
CORES = ["mamba", "mamba2", "lstm", "gru", "trxl", "gtrxl", "example", "mingru", "lru", "deltanet", "mamba3"]
CORES += ["own_cores:Unusual", "own_cores:Sequences"]


@pytest.fixture(autouse=True, scope="module")
def one_table_of_operations():
    """The exporter would build the same table for each export, in a fifth of its time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with patch.object(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib))):
        yield


def compare(session, feed_of=lambda obs, info, reward: {"obs": obs}, tolerance=2e-4, **loading):
    """Three episodes side by side, of which the last begins again half way. Returns the actions."""
    policies = [load_policy("run", **loading) for _ in range(3)]
    envs, state, taken = [policy.make_env() for policy in policies], blank_state(session, 3), []
    seen = [(*env.reset(seed=seed), 7.0) for seed, env in enumerate(envs)]  # a start's reward must not count
    for step in range(12):
        if step == 6:
            seen[2], state[2] = (*envs[2].reset(seed=9), 7.0), 0
            policies[2].reset()
        feeds = [feed_of(*own) for own in seen]
        actions, state = session.run(
            None, {name: np.stack([x[name] for x in feeds]) for name in feeds[0]} | {"state": state}
        )
        wanted = [x.act(obs, info, greedy=True, reward=reward) for x, (obs, info, reward) in zip(policies, seen)]
        np.testing.assert_allclose(actions, wanted, rtol=0, atol=tolerance)
        assert actions.dtype == envs[0].action_space.dtype
        results = [env.step(action) for env, action in zip(envs, actions)]
        seen = [(obs, info, reward) for obs, reward, _, _, info in results]
        taken += actions.tolist()
    assert len({str(action) for action in taken}) > 1
    return taken


def with_reward(obs, info, reward):
    return {"obs": obs, "reward": np.float32(reward)}


@pytest.mark.parametrize("name", CORES)
def test_each_core_acts_as_it_does_in_torch(name, monkeypatch):
    script, flags = ARCHITECTURES.get(name, (ppo_core, [f"--core={name}"]))
    train("--gym-id", register(monkeypatch, Noise), "--masked-indices=1", *flags, *MORE.get(name, []), script=script)
    stir()
    own = {"core": name} if ":" in name else {}
    session = export(*(f"--core={core}" for core in own.values()))
    assert [output.name for output in session.get_outputs()] == ["action", "next_state"]
    assert inputs_of(session)["obs"] == ("(float)", 3) and inputs_of(session)["state"][0] == "(float)"
    compare(session, **own)


@pytest.mark.parametrize(
    "acts",
    [
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 5]]),
        spaces.Discrete(4, start=-2),
        spaces.MultiBinary(3),
        spaces.Box(np.array([1e9, -1e-3]), np.array([1e9 + 1, 0]), dtype=float),
        spaces.Box(-20, 20, (2, 1), np.int16),
    ],
    ids=str,
)
def test_the_stack_and_the_last_action_and_reward_are_inside(acts, monkeypatch):
    sees = spaces.Box(np.array([1e9, 0, 5]), np.array([1e9 + 1, 1e-9, 5]), dtype=float)  # float32 would lose the first
    flags = ["--frame-stack=3", "--observe-action", "--observe-reward", *["--clip-rewards"] * (acts.shape == ())]
    train("--gym-id", register(monkeypatch, lambda: Noise(sees, acts)), *flags, script=ppo)
    stir()
    session = export()
    assert inputs_of(session)["obs"] == ("(double)", 3) and inputs_of(session)["reward"] == ("(float)",)
    compare(session, with_reward, tolerance=1e-5)


def test_a_dict_has_an_input_for_each_array(monkeypatch):
    sees = spaces.Dict(
        state=spaces.Discrete(3, start=4),
        arm=spaces.Dict(angle=spaces.Box(0, 360, ()), grip=spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(2)])),
        first=spaces.Box(0, 255, (3, 40, 40), np.uint8),
        board=spaces.Box(-5, 50, (5, 4, 2)),
        grey=spaces.Box(0, 255, (6, 7), np.uint8),
        film=spaces.Box(0, 255, (2, 5, 5, 3), np.uint8),
    )
    train("--gym-id", register(monkeypatch, lambda: Noise(sees)), "--frame-stack=2")
    stir()

    def feed_of(obs, *_):
        arm = {
            "arm.angle": obs["arm"]["angle"],
            "arm.grip.0": obs["arm"]["grip"][0],
            "arm.grip.1": obs["arm"]["grip"][1],
        }
        return {name: obs[name] for name in ("first", "board", "grey", "film")} | arm | {"obs.state": obs["state"]}

    compare(export(), feed_of)


@pytest.mark.parametrize("script", [ppo_lstm, dqn_atari], ids=lambda script: script.__name__)
def test_only_legal_actions_are_taken(script, monkeypatch, capsys):
    acts = spaces.MultiDiscrete([3, 5]) if script is ppo_lstm else spaces.Discrete(6, start=1)
    flags = ["--gym-id", register(monkeypatch, lambda: Guarded(acts=acts)), "--frame-stack=2"]
    train(*flags) if script is ppo_lstm else script.main([*tiny_dqn.TINY, *flags, "--rainbow", "--run-dir=run"])
    stir()
    compare(export(), lambda obs, info, _: {"obs": obs, "action_mask": info["action_mask"] == 1})
    exec(capsys.readouterr().out.partition("\n\n")[2], {})  # the task itself asserts


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (sac, "--batch-size 4 --learning-starts 8 --buffer-size 40"),
        (cql, "--dataset-id random-v0 --batch-size 4"),
        (a2c, "--num-steps 4"),
        (impala, "--num-steps 4 --num-actors 0 --rnn-type lstm"),
        (impala, "--num-steps 4 --num-actors 0 --rnn-type none"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_other_algorithms_are_served(script, flags, monkeypatch):
    sees = spaces.Box(np.float32([-1, 1000, 0]), np.float32([1, 5000, 1e-4]))  # SAC rescales the last two
    task = ["--gym-id", register(monkeypatch, lambda: Noise(sees))] if script is not cql else []
    if script is cql:
        pytest.importorskip("minari")
        collect.main(["--gym-id", "Pendulum-v1", "--dataset-id", "random-v0", "--steps", "20"])
    script.main([*f"{SMALL} {flags} --run-dir run".split(), *task])
    stir()
    compare(export())


def test_a_hand_made_agent_gives_the_action_worked_out_by_hand(monkeypatch):
    sees, acts = spaces.Box(0, 100, (2,)), spaces.Box(10, 30, (1,))
    train("--gym-id", register(monkeypatch, lambda: Noise(sees, acts)), "--hidden-dim=1", script=ppo)
    saved = checkpoint()
    saved["agent"] = {name: torch.full_like(x, float("weight" in name)) for name, x in saved["agent"].items()}
    saved["envs"]["obs_stats"] |= {"mean": [50.0, 0.0], "var": [400.0, 0.01]}
    torch.save(saved, "run/checkpoint.pt")
    session = export()
    action, state = session.run(None, {"obs": np.float32([[60, 0], [0, 70]]), "state": blank_state(session, 2)})
    # The entries are (60 - 50) / 20 and 0; and -2.5 and 700, which is clipped to 10.
    np.testing.assert_allclose(action[:, 0], 20 + 10 * np.tanh(np.tanh([0.5, 7.5])), rtol=1e-6)
    assert state.tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("flags", "inputs", "outside"),
    [
        ("--gym-id CartPole-v1 --masked-indices 1,3 --observe-reward --max-episode-steps 30", "obs state reward", ""),
        ("--gym-id MiniGrid-MemoryS11-v0 --agent-view-size 3 --max-episode-steps 9", "direction image state", ""),
        ("--gym-id Taxi-v4 --max-episode-steps 9", "obs state action_mask", ""),
        ("--gym-id ALE/Breakout-v5 --max-episode-steps 30 --frame-stack 2", "obs state", "4 emulator frames"),
        ("--gym-id VizdoomBasic-v1 --max-episode-steps 5", "gamevariables screen state", ""),
    ],
)
def test_the_printed_program_plays_without_torch(flags, inputs, outside, capsys):
    pytest.importorskip({"VizdoomBasic-v1": "vizdoom", "ALE/Breakout-v5": "cv2"}.get(flags.split()[1], "gymnasium"))
    train(*flags.split())
    stir()
    capsys.readouterr()
    before, session = contents(), export()
    assert contents() == before and list(inputs_of(session)) == inputs.split()
    assert (outside or "Nothing") in session.get_modelmeta().custom_metadata_map["outside"]
    said, _, program = capsys.readouterr().out.partition("\n\n")
    assert f"{Path('policy.onnx').stat().st_size / 1000:,.0f} kB" in said and "µs" in said
    assert len(program.splitlines()) == (13 if outside else 10)
    assert b"critic" not in Path("policy.onnx").read_bytes() and b"ppo_lstm.py" not in Path("policy.onnx").read_bytes()
    without = "import sys; sys.modules.update(torch=None, rightnet=None)\n"
    telling = without + program.replace("    score, done", "    print('took', action[0])\n    score, done")
    said = subprocess.run([sys.executable, "-c", telling], stdout=subprocess.PIPE, check=True, text=True).stdout
    if not outside:  # Gymnasium's Atari wrapper begins a game otherwise than ALE does
        policy, taken, total, reward, is_over = load_policy("run"), [], 0.0, 0.0, False
        obs, info = (env := policy.make_env()).reset(seed=0)
        while not is_over:
            taken.append(policy.act(obs, info, greedy=True, reward=reward))
            obs, reward, *ends, info = env.step(taken[-1])
            total, is_over = total + reward, any(ends)
        assert float(said.split()[-1]) == pytest.approx(total)
        assert [line for line in said.splitlines() if line.startswith("took")] == [f"took {x}" for x in taken]


def test_bytes_stay_bytes_only_where_they_did_in_training(monkeypatch):
    sees = spaces.Dict(cat=spaces.Box(0, 255, (5, 5, 2), np.uint8), linear=spaces.Box(-1, 1, (2,)))  # operations' names
    train("--gym-id", register(monkeypatch, lambda: Noise(sees)), "--no-norm-obs", "--masked-indices=0", script=ppo)
    stir()
    compare(export(), lambda obs, *_: obs | {"linear": np.float32([np.nan, obs["linear"][1]])})  # a missing sensor


def test_the_program_copes_with_an_object_in_the_registration_and_a_mask_that_is_sometimes_absent(monkeypatch, capsys):
    class Sometimes(Guarded):
        def __init__(self, settings):
            super().__init__(acts=spaces.Discrete(4))

        def info(self):
            info = super().info()
            self.legal = self.legal if self.steps % 2 == 0 else [np.ones(4, bool)]
            return info if self.steps % 2 == 0 else {}

    train("--gym-id", register(monkeypatch, Sometimes, settings=SimpleNamespace(inner=object())))
    export()
    exec(capsys.readouterr().out.partition("\n\n")[2], names := {})
    assert names["env"].unwrapped.steps == 12


def test_the_wrappers_of_an_edited_script_are_named(capsys):
    made = "gym.make(spec, max_episode_steps=args.max_episode_steps, **kwargs)"
    wrapped = f"gym.wrappers.TransformObservation({made}, lambda x: -x, None)"
    Path("mine.py").write_text((ROOT / "ppo.py").read_text("utf-8").replace(made, wrapped), "utf-8")
    train("--gym-id=Pendulum-v1", "--max-episode-steps=9", script=import_users_script(Path("mine.py")))
    outside = export("--script=mine.py").get_modelmeta().custom_metadata_map["outside"]
    assert "wraps the task in TransformObservation" in outside
    assert "load_policy(run_dir='run', script='mine.py').make_env()" in capsys.readouterr().out


def test_the_best_weights_are_taken_on_request(monkeypatch):
    train("--gym-id", register(monkeypatch, Noise), "--eval-interval=8", script=ppo)
    stir()  # only the latest
    compare(export("--best"), best=True)


def test_a_file_that_acts_otherwise_is_not_written(monkeypatch):
    train("--gym-id", register(monkeypatch, Noise))
    stir()
    Path("policy.onnx").write_text("the last one")
    graph = sys.modules[deploy.Step.__module__]
    monkeypatch.setattr(graph.Layout, "unpack", lambda self, state, unpack=graph.Layout.unpack: unpack(self, 0 * state))
    with pytest.raises(SystemExit, match="acts otherwise than the run's agent in 3 of 3 episodes"):
        export("--out=policy.onnx")
    assert Path("policy.onnx").read_text() == "the last one"


def test_an_agent_that_magnifies_rounding_is_still_written(monkeypatch):
    class Long(Noise):
        def step(self, action):
            return *super().step(action)[:2], self.steps == 300, False, {}

    train("--gym-id", register(monkeypatch, Long), "--hidden-dim=32")
    stir()
    saved = checkpoint()
    saved["agent"]["core.rnn.weight_hh"] *= 10  # which makes it chaotic
    torch.save(saved, "run/checkpoint.pt")
    session, policy = export(), load_policy("run")
    state, gaps = blank_state(session), []
    for obs in np.random.default_rng(0).uniform(-1, 1, (300, 3)).astype(np.float32):
        action, state = session.run(None, {"obs": obs[None], "state": state})
        gaps.append(abs(action[0] - policy.act(obs, greedy=True)).max())
    assert gaps[0] < 1e-4 and max(gaps) > 0.1


def test_a_core_may_branch_on_its_starts_but_not_on_its_values(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("branching.py").write_text(BRANCHING)
    train("--gym-id", register(monkeypatch, Noise), "--core=branching:OnStarts", script=ppo_core)
    stir()
    compare(export("--core=branching:OnStarts"), core="branching:OnStarts")
    with pytest.raises(SystemExit, match=r"cannot be written as ONNX .*torch\.where"):
        export("--core=branching:OnValues")


BRANCHING = """
import torch

class OnStarts(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell = torch.nn.RNNCell(width, width)

    def initial_state(self, batch):
        return {"h": torch.ones(batch, self.cell.hidden_size)}

    def forward(self, x, state, starts):
        h, ys = state["h"], []
        for t in range(x.shape[1]):
            if starts[:, t].any().item() or starts.sum() > 0:
                h = torch.where(starts[:, t, None], 1, h)
            ys.append(h := self.cell(x[:, t], h).view(len(x), -1))
        return torch.stack(ys, 1), {"h": h}

class OnValues(OnStarts):
    def forward(self, x, state, starts):
        return super().forward(x / 2 if x.max() > 5 else x, state, starts)
"""


def test_what_cannot_be_served_is_refused_by_name():
    apex_dqn.main(
        f"{SMALL} --gym-id CartPole-v1 --num-steps 4 --num-actors 0 --learning-starts 8 --run-dir run".split()
    )
    for flags, message in (
        ([], "a run of apex_dqn.py cannot be deployed"),
        (["--best"], "no best.pt: only a run that trained with --eval-interval"),
        (["--out=run/checkpoint.pt"], "end it in .onnx"),
    ):
        with pytest.raises(SystemExit, match=message):
            deploy.main(["run", *flags])
    assert not Path("policy.onnx").exists()


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SystemExit, match=r"needs onnxruntime: .*\[deploy\]"):
        deploy.main(["run"])


def test_any_state_fits_into_float32_and_comes_back():
    parts = {"z": torch.randn(3, 2, dtype=torch.cfloat), "age": torch.tensor([0, 5, 2**24]), "none": torch.zeros(3, 0)}
    layout = deploy_graph.Layout(parts)
    assert layout.pack(parts).shape == (3, 5)
    torch.testing.assert_close(layout.unpack(layout.pack(parts)), parts, rtol=0, atol=0)


def test_inputs_are_named_by_their_keys():
    space = spaces.Tuple([spaces.Discrete(2), spaces.Dict(reward=spaces.Discrete(2))])
    assert [leaf.name for leaf in deploy_inputs.leaves_of(space)] == ["obs.0", "obs.1.reward"]
    assert [leaf.name for leaf in deploy_inputs.leaves_of(space[1])] == ["obs.reward"]
    assert [leaf.name for leaf in deploy_inputs.leaves_of(gym.make("CartPole-v1").observation_space)] == ["obs"]
