"""What the speed benchmark measures, and what it holds each measurement against."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Job:
    """A training run to time. An iteration is a rollout and its update, or with a replay --log-interval steps."""

    name: str
    script: str
    flags: str
    peer: str | None = None  # the algorithm of Stable-Baselines3 that runs instead, with the script's settings
    warm_up: int = 1  # iterations
    seconds: float = 3.0  # timing ends with the first iteration that completes this many


class Case(NamedTuple):
    job: Job
    baseline: Job | None = None
    floor: float | None = None  # the least ratio of the job's speed to the baseline's


class Group(NamedTuple):
    title: str
    cases: list[Case]
    repeats: int = 3


WORK = "--num-envs 16 --num-steps 128 --update-epochs 4"
CARTPOLE = f"--gym-id CartPole-v1 {WORK} --num-minibatches 4 --hidden-dim 64"
BREAKOUT = f"--gym-id ALE/Breakout-v5 {WORK} --num-minibatches 8"

CARTPOLE_CORES = {
    "lstm": ("ppo_lstm", "--rnn-type lstm"),
    "gru": ("ppo_lstm", "--rnn-type gru"),
    "trxl": ("ppo_trxl", "--trxl-num-layers 1 --trxl-memory-length 64"),
    "gtrxl": ("ppo_trxl", "--trxl-num-layers 1 --trxl-memory-length 64 --gating"),
    "mamba": ("ppo_mamba", "--mamba-version v1 --d-state 16 --expand 2"),
    "mamba2": ("ppo_mamba", "--mamba-version v2 --d-state 16 --expand 2"),
}
NEWER_CORES = {name: ("ppo_core", f"--core {name}") for name in ("mingru", "lru", "deltanet", "mamba3")}
BREAKOUT_CORES = {  # each with its --hidden-dim
    "lstm": ("ppo_lstm", "--rnn-type lstm --rnn-hidden-dim 256", 512),
    "gru": ("ppo_lstm", "--rnn-type gru --rnn-hidden-dim 256", 512),
    "trxl": (*CARTPOLE_CORES["trxl"], 512),
    "gtrxl": (*CARTPOLE_CORES["gtrxl"], 512),
    "mamba": ("ppo_mamba", "--mamba-version v1 --expand 1", 450),
    "mamba2": ("ppo_mamba", "--mamba-version v2 --expand 1 --d-state 64 --d-conv 4", 512),
}


def on_cartpole(architecture: str) -> Job:
    script, flags = (CARTPOLE_CORES | NEWER_CORES | {"ppo-1": ("ppo", "")})[architecture]
    return Job(architecture, script, f"{CARTPOLE} {flags}".strip())


def on_breakout(core: str) -> Job:
    script, flags, width = BREAKOUT_CORES[core]
    return Job(core, script, f"{BREAKOUT} --hidden-dim {width} {flags}")


def with_flags(job: Job, flags: str) -> Job:
    """A variant of the job. Where a flag comes twice, the later one holds."""
    return replace(job, name=f"{job.name} {flags}", flags=f"{job.flags} {flags}")


def cartpole() -> Group:
    mlp = on_cartpole("ppo-1")
    recurrent = replace(on_cartpole("lstm"), name="SB3 RecurrentPPO", peer="RecurrentPPO")
    cores = [
        Case(on_cartpole(core), recurrent, {"lstm": 5, "gru": 4}.get(core, 3)) for core in CARTPOLE_CORES | NEWER_CORES
    ]
    return Group("CartPole", [Case(mlp, replace(mlp, name="SB3 PPO", peer="PPO"), 2), *cores])


def breakout() -> Group:
    stacked = Job("ppo-4", "ppo", f"{BREAKOUT} --hidden-dim 512 --frame-stack 4")
    cases = [Case(stacked, replace(stacked, name="SB3 PPO, 4 frames", peer="PPO"), 1.6)]
    for core, (*_, width) in BREAKOUT_CORES.items():  # a core sees single frames, so its peer is spared the stack too
        memoryless = Job(f"SB3 PPO, 1 frame, width {width}", "ppo", f"{BREAKOUT} --hidden-dim {width}", peer="PPO")
        cases.append(Case(on_breakout(core), memoryless, 1.2))
    return Group("Breakout", cases)


def dqn() -> Group:
    # ε has its final value from the start, as in most of a real run: SB3 skips the network when it acts at random.
    flags = (
        "--gym-id ALE/Breakout-v5 --batch-size 32 --train-frequency 4 --start-e 0.01 --end-e 0.01 "
        "--buffer-size 10000 --learning-starts 200 --log-interval 100"
    )
    ours = Job("dqn", "dqn_atari", flags, warm_up=3, seconds=4)
    return Group("DQN on Breakout", [Case(ours, replace(ours, name="SB3 DQN", peer="DQN"), 1.4)])


def sac() -> Group:
    flags = "--gym-id HalfCheetah-v5 --buffer-size 10000 --learning-starts 200 --log-interval 100"
    ours = Job("sac", "sac", flags, warm_up=3, seconds=4)
    peer = replace(ours, name="SB3 SAC", peer="SAC")
    return Group("SAC on HalfCheetah", [Case(job, peer, 1.5) for job in (ours, with_flags(ours, "--threads 2"))])


def simulators() -> Group:
    memory = Job(
        "MemoryS11 lstm", "ppo_lstm", "--gym-id MiniGrid-MemoryS11-v0 --agent-view-size 3 --max-episode-steps 96"
    )
    cheetah = Job("HalfCheetah ppo-1", "ppo", "--gym-id HalfCheetah-v5")
    cases = [Case(job, with_flags(job, "--env-backend python"), floor) for job, floor in ((memory, 2), (cheetah, None))]
    return Group("Native simulators", cases)


def growth() -> Group:
    cases = []
    for core in CARTPOLE_CORES:
        base = replace(on_cartpole(core), seconds=1)
        tenfold = ["--num-steps 1280", "--num-envs 160"] + ["--trxl-memory-length 640"] * (base.script == "ppo_trxl")
        cases += [Case(with_flags(base, flags), base) for flags in tenfold]
    long_run = replace(on_cartpole("mamba"), name="mamba, long run", seconds=25)
    return Group("Growth on CartPole, at ten times one setting", [*cases, Case(long_run)], repeats=1)


def compiled() -> Group:
    jobs = [replace(on_cartpole(name), warm_up=2) for name in ("ppo-1", "lstm", "gtrxl", "mamba2")]
    return Group("torch.compile on CartPole", [Case(with_flags(job, "--compile"), job) for job in jobs])


def scan() -> Group:
    tasks = {"CartPole": on_cartpole, "Breakout": on_breakout}
    jobs = [replace(make(core), name=f"{task} {core}") for task, make in tasks.items() for core in ("mamba", "mamba2")]
    cases = [Case(with_flags(job, "--scan auto"), with_flags(job, "--scan torch")) for job in jobs]
    return Group("Mamba's scan", cases)


GROUPS = {
    "cartpole": cartpole(),
    "breakout": breakout(),
    "dqn": dqn(),
    "sac": sac(),
    "simulators": simulators(),
    "growth": growth(),
    "compile": compiled(),
    "scan": scan(),
}


def jobs_of(group: Group) -> list[Job]:
    """Each case's job and then its baseline. Cases that share a baseline share its measurement."""
    return list(dict.fromkeys(job for case in group.cases for job in (case.job, case.baseline) if job))
