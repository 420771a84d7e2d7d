"""Every shell script in scripts/baselines, from another folder: what it would run, and a tiny real run."""

import shlex
from dataclasses import asdict
from functools import cache

import gymnasium as gym
import pytest
from made_up_runs import results
from platforms import needs
from shell_sweeps import run_shell, sweep_words
from sweeps import train_here
from tiny_runs import ROOT

from rightnet.stored.architectures import ARCHITECTURES, KNOWN
from rightnet.tools.play import collect
from rightnet.tools.sweep import command as sweep
from rightnet.tools.sweep.flags import split_flags
from rightnet.tools.sweep.plan import read_tasks, resolve
from rightnet.tools.sweep.warm import WarmPool

BASELINES = ROOT / "scripts/baselines"
MAZES = [f"TMaze-v0 (length {2**power})" for power in range(3, 9)]
GAMES = [f"{game}NoFrameskip-v4" for game in ("BeamRider", "Breakout", "Qbert", "SpaceInvaders")]
DATASETS = {
    name.format(robot.lower()): f"{robot}-v5"
    for robot in ("HalfCheetah", "Hopper")
    for name in ("mine/{}/random-v0", "mujoco/{}/medium-v0")
}
BUDGETS = {
    "atari": {"ALE/Breakout-v5 (sticky 0)": 1e7, "ALE/Pong-v5 (sticky 0)": 1e7},
    "atari_paper": {"ALE/Breakout-v5 (sticky 0)": 1e7, "ALE/Pong-v5 (sticky 0)": 1e7},
    "mujoco": {"HalfCheetah-v4": 5e6, "Hopper-v4": 5e6, "Walker2d-v4": 5e6},
    "minigrid": {"MiniGrid-DoorKey-8x8-v0 (view 3, limit 96)": 5e6, "MiniGrid-MemoryS11-v0 (view 3, limit 96)": 1.5e7},
    "classic_control": {"CartPole-v1 (masked 1,3)": 5e6, "LunarLander-v3 (masked 2,3,5)": 5e6},
    "memory": dict.fromkeys(["ProofOfMemory-v0", "PocMemory-v0", *MAZES], 1e6),
    "atari_reference": dict.fromkeys([*GAMES, "ALE/Alien-v5 (sticky 0.25, no-ops 0)"], 1e7),
    **{name: dict.fromkeys(GAMES, 1e7) for name in ("a2c", "impala", "apex")},
    "sac": {"HalfCheetah-v4": 3e6, "Hopper-v4": 1e6, "Walker2d-v4": 1e6},
    "cql": {f"{gym_id} (data {dataset_id})": 1e6 for dataset_id, gym_id in DATASETS.items()},
    "maml": {"HalfCheetahDirection-v0": 6.2e7, "AntGoal-v0": 1.24e8, "PendulumMass-v0": 1.24e8},
    "mbmpo": {"HalfCheetah-v4 (limit 200)": 1e5, "Hopper-v4 (limit 200)": 1e5},
    "dreamer": {"dm_control/walker-walk-v0": 1e6, "dm_control/cheetah-run-v0": 1e6},
    "vizdoom": {"VizdoomBasic-v1": 2e6},
    "popgym": None,  # every task that the package registers
}
TINY = "--num-envs 2 --total-timesteps 32 --max-episode-steps 5 --hidden-dim 32"
PPO, REPLAY = "--num-steps 8 --num-minibatches 2", "--buffer-size 100 --learning-starts 24"
DREAM = "--batch-size 2 --batch-length 4 --open-loop-steps 1"
TINY_SWEEPS = {  # each with more flags for its scripts, and the rows that its report has
    "atari": ("--gym-id ALE/Pong-v5 --archs mamba2", PPO, 1),
    "atari_paper": ("--gym-id ALE/Breakout-v5 --archs gru", PPO, 1),
    "mujoco": ("--gym-id Walker2d-v4 --archs gtrxl", PPO, 1),
    "minigrid": ("--gym-id MiniGrid-MemoryS11-v0 --archs lstm", PPO, 1),
    "classic_control": ("--archs gru", PPO, 2),
    "memory": ("--gym-id PocMemory-v0 --archs mamba", PPO, 1),
    "atari_reference": ("--gym-id ALE/Alien-v5 QbertNoFrameskip-v4 --archs ppo-4 c51", f"{PPO} {REPLAY}", 3),
    "a2c": (f"--gym-id {GAMES[0]}", "--num-steps 8", 1),
    "impala": (f"--gym-id {GAMES[0]}", "--num-steps 8 --num-actors 0", 1),
    "apex": (f"--gym-id {GAMES[0]}", f"--num-steps 8 --num-actors 0 {REPLAY}", 1),
    "sac": ("--gym-id Hopper-v4", REPLAY, 1),
    "cql": ("--gym-id Hopper-v5 --archs bc", "--batch-size 4", 2),
    "maml": ("--gym-id AntGoal-v0", "--num-tasks 1", 1),
    "mbmpo": ("--gym-id Hopper-v4", "--num-models 2 --meta-steps 1 --model-hidden-dim 8", 1),
    "dreamer": ("--gym-id dm_control/cheetah-run-v0", f"{REPLAY} {DREAM} --cnn-depth 1", 1),
    "vizdoom": ("", PPO, 1),
    "popgym": ("--gym-id popgym-BattleshipEasy-v0 --archs gru", PPO, 1),
}
OF_ALL_EIGHT = ["atari", "atari_paper", "mujoco", "minigrid", "classic_control", "memory"]
PACKAGES = {"classic_control": "Box2D", "dreamer": "dm_control", "vizdoom": "vizdoom", "popgym": "popgym"}
NAMES = [pytest.param(name, marks=needs(PACKAGES[name]) if name in PACKAGES else ()) for name in BUDGETS]


@pytest.fixture
def stand_in_datasets(name):
    for dataset_id, gym_id in DATASETS.items() if name == "cql" else ():
        collect.main(["--gym-id", gym_id, "--dataset-id", dataset_id, "--steps", "5"])


@cache
def variants_of(name, *options):
    """As the sweep reads the words that the shell hands it."""
    options, words = sweep.parse_options(sweep_words(BASELINES / f"{name}.sh", *options))
    return [resolve(task, name) for task in read_tasks(options, split_flags(words)) for name in task.architectures]


def test_every_script_is_covered():
    assert {path.stem for path in BASELINES.glob("*.sh")} == BUDGETS.keys() == TINY_SWEEPS.keys()


@pytest.mark.parametrize("name", NAMES)
def test_the_tasks_and_budgets(name, stand_in_datasets):
    if name == "popgym":  # its 42 tasks have the same flags, so one of them stands for all with each architecture
        variants = variants_of(name, "--archs", "gru") + variants_of(name, "--gym-id", "popgym-BattleshipEasy-v0")
    else:
        variants = variants_of(name)
    wanted = BUDGETS[name] or {gym_id: 1.5e7 for gym_id in gym.registry if gym_id.startswith("popgym-")}
    assert {variant.task: variant.args.total_timesteps for variant in variants} == wanted
    for variant in variants:
        variant.script.check_args(variant.args)
    if name in OF_ALL_EIGHT:
        assert [variant.architecture for variant in variants] == list(ARCHITECTURES) * len(BUDGETS[name])


def test_atari_has_our_preset_and_the_paper_its_own():
    """The paper's are in exp_utils.py and scripts/ours/atari.sh of github.com/SafeRL-Lab/BenchNetRL."""
    papers = {"num_envs": 16, "num_steps": 128, "num_minibatches": 8, "update_epochs": 4, "learning_rate": 2.5e-4}
    papers |= {"gae_lambda": 0.95, "clip_coef": 0.1, "clip_vloss": True, "vf_coef": 0.5, "hidden_dim": 512}
    for ours, theirs in zip(variants_of("atari"), variants_of("atari_paper"), strict=True):
        own = KNOWN[ours.architecture].flags
        assert ours.args == ours.script.parse_args(["--gym-id", ours.args.gym_id, "--sticky-actions=0", *own])
        assert papers.items() <= asdict(theirs.args).items()
        additions = ("muon", "steer_kl", "layer_norm", "bfloat16", "rnn_skip", "amsgrad", "adv_floor")
        assert not any(getattr(theirs.args, name, False) for name in additions)


def test_the_reference_settings():
    *games, alien = variants_of("atari_reference")
    assert [variant.architecture for variant in games] == ["ppo-4", "dqn", "dueling-ddqn", "c51", "rainbow"] * 4
    expected = {"episodic_life": False, "num_envs": 8, "update_epochs": 3, "vf_coef": 2, "norm_adv": False}
    assert (expected | {"clip_vloss": False, "max_grad_norm": 0}).items() <= asdict(alien.args).items()


@pytest.mark.parametrize("name", NAMES)
def test_a_tiny_run_ends_in_a_report(name, stand_in_datasets, monkeypatch):
    options, more, rows = TINY_SWEEPS[name]
    words = [*shlex.split(options), "--seeds", "1", "--out", "my runs", "--", *f"{TINY} {more}".split()]
    if name in ("dreamer", "vizdoom"):  # these load OpenGL or start a game, so they get a process of their own
        run_shell(BASELINES / f"{name}.sh", *words)
    else:
        monkeypatch.setattr(WarmPool, "start", train_here)
        monkeypatch.setattr(sweep, "LOOK_BACK_SECONDS", 1)
        assert sweep.main(sweep_words(BASELINES / f"{name}.sh", *words)) == 0
    assert [row["total_timesteps"] for row in results("my runs")] == ["32"] * rows
    assert {row["architecture"] for row in results("my runs")} <= KNOWN.keys()
