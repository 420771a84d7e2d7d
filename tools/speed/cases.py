"""What the speed benchmark measures, and what it holds each measurement against."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from rightnet.stored.architectures import ARCHITECTURES

from .edits import EDITS


@dataclass(frozen=True)
class Job:
    """A training run to time. An iteration is a rollout and its update, or with a replay --log-interval steps."""

    name: str
    script: str
    flags: str
    # a peer named below, or the algorithm of Stable-Baselines3, that runs instead, with the script's settings
    peer: str | None = None
    warm_up: int = 1  # iterations
    seconds: float = 3.0  # timing ends with the first iteration that completes this many
    iterations: int | None = None  # or after this many, if that comes first
    edits: tuple[tuple[str, str], ...] = ()  # each text in the script, and what a copy of it has instead
    times_handling: bool = False  # of a task's steps, at a small cost


class Case(NamedTuple):
    job: Job
    baseline: Job | None = None
    floor: float | None = None  # the least ratio of the job's speed to the baseline's, on equal steps
    aim: float | None = None  # the ratio that we hope for


class Group(NamedTuple):
    title: str
    cases: list[Case]
    repeats: int = 3


JAX_PEER, JAX_FILE = "PureJaxRL", "purejaxrl/ppo_rnn.py"
LEANRL, LEANRL_FILE = "LeanRL", "leanrl/ppo_atari_envpool_torchcompile.py"
POMDP_PEER, POMDP_FILE = "pomdp-baselines", "policies/models/policy_rnn.py"
ROLLOUTS = 100  # timed on a small task
PATIENCE = 12.0  # seconds, after which a slow side ends short of those
BREAKOUT_AIM = 450 / 230  # of the speed of SB3's PPO on 4 frames

WORK = "--num-envs 16 --num-steps 128 --update-epochs 4"
CARTPOLE = f"--gym-id CartPole-v1 {WORK} --num-minibatches 4 --hidden-dim 64"
PLAIN = "--no-muon --no-layer-norm --no-bfloat16 --steer-kl 0"  # no peer has these parts of our preset
AS_TYPED = "--gym-id ALE/Breakout-v5"
BREAKOUT = f"{AS_TYPED} {WORK} --num-minibatches 8 --learning-rate 2.5e-4 --clip-coef 0.1 --clip-vloss {PLAIN}"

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
    "lstm": ("ppo_lstm", "--rnn-type lstm --rnn-hidden-dim 256 --no-rnn-skip", 512),
    "gru": ("ppo_lstm", "--rnn-type gru --rnn-hidden-dim 256 --no-rnn-skip", 512),
    "trxl": (*CARTPOLE_CORES["trxl"], 512),
    "gtrxl": (*CARTPOLE_CORES["gtrxl"], 512),
    "mamba": ("ppo_mamba", "--mamba-version v1 --expand 1", 450),
    "mamba2": ("ppo_mamba", "--mamba-version v2 --expand 1 --d-state 64 --d-conv 4", 512),
}


def on_cartpole(architecture: str) -> Job:
    script, flags = (CARTPOLE_CORES | NEWER_CORES | {"ppo-1": ("ppo", "")})[architecture]
    return Job(architecture, script, f"{CARTPOLE} {flags}".strip(), seconds=PATIENCE, iterations=ROLLOUTS)


def on_own_task(architecture: str, task: str) -> Job:
    """The work of CartPole, on a task of tasks.py."""
    job = on_cartpole(architecture)
    return replace(job, flags=job.flags.replace("CartPole-v1", f"speed_tasks:{task}-v0"))


def on_breakout(architecture: str) -> Job:
    memoryless = {"ppo-1": ("ppo", "--frame-stack 1", 512), "ppo-4": ("ppo", "--frame-stack 4", 512)}
    script, flags, width = (BREAKOUT_CORES | memoryless)[architecture]
    return Job(architecture, script, f"{BREAKOUT} --hidden-dim {width} {flags}")


def with_flags(job: Job, flags: str) -> Job:
    """A variant of the job. Where a flag comes twice, the later one holds."""
    return replace(job, name=f"{job.name} {flags}", flags=f"{job.flags} {flags}")


def cartpole() -> Group:
    mlp = on_cartpole("ppo-1")
    recurrent = replace(on_cartpole("lstm"), name="SB3 RecurrentPPO", peer="RecurrentPPO")
    floors = dict.fromkeys(CARTPOLE_CORES | NEWER_CORES, 3) | {"lstm": 5, "gru": 4}
    cores = [Case(on_cartpole(core), recurrent, floor) for core, floor in floors.items()]
    return Group("CartPole", [Case(mlp, replace(mlp, name="SB3 PPO", peer="PPO"), 2, 5), *cores])


def breakout() -> Group:
    stacked = on_breakout("ppo-4")
    peer = replace(stacked, name="SB3 PPO, 4 frames", peer="PPO")
    cases = [Case(stacked, peer, 1.6, BREAKOUT_AIM)]
    for core, (*_, width) in BREAKOUT_CORES.items():  # a core sees single frames, so its peer is spared the stack too
        memoryless = Job(f"SB3 PPO, 1 frame, width {width}", "ppo", f"{BREAKOUT} --hidden-dim {width}", peer="PPO")
        cases.append(Case(on_breakout(core), memoryless, 1.2))
    return Group("Breakout", [*cases, Case(on_breakout("mamba"), peer, aim=BREAKOUT_AIM)])


def jax() -> Group:
    peer = replace(on_cartpole("gru"), name="PureJaxRL GRU", peer=JAX_PEER)
    aims = {"lstm": 2.5, "gru": 2.5, "trxl": 1.5, "gtrxl": 1, "mamba": 1.5, "mamba2": 1.5}
    cases = [Case(on_cartpole(core), peer, aim=aim) for core, aim in aims.items()]
    return Group("CartPole, beside PureJaxRL on one core", cases)


def as_typed(architecture: str) -> Job:
    script, flags = ARCHITECTURES[architecture]
    words = " ".join([AS_TYPED, *flags])
    return Job(f"{architecture} as typed", script, words, warm_up=3, seconds=PATIENCE, iterations=20)


def leanrl() -> Group:
    """Each network with LeanRL's rollouts and minibatches, and then with its own defaults."""
    equal = [replace(on_breakout(name), warm_up=3, seconds=PATIENCE, iterations=20) for name in ARCHITECTURES]
    peer = replace(equal[1], name="LeanRL, 4 frames", peer=LEANRL)
    cases = [Case(job, peer, 1) for job in equal] + [Case(as_typed(name), peer, 2) for name in ARCHITECTURES]
    return Group("Breakout, beside LeanRL (the floors are for a GPU)", cases)


def own_task() -> Group:
    return Group("A user's own Python task", [Case(on_own_task(name, "Puck")) for name in ("ppo-1", *CARTPOLE_CORES)])


def own_code() -> Group:
    gru = on_cartpole("gru")
    cell = replace(gru, name="nn.GRUCell in step", script="ppo_core", flags=f"{CARTPOLE} --core speed_tasks:Cell")
    cases = [Case(job, gru, aim=0.5) for job in (cell, *map(on_cartpole, NEWER_CORES))]
    cases.append(Case(with_flags(gru, "--encoder speed_tasks:Residual"), gru, aim=0.7))
    cases += [Case(replace(gru, name=name, edits=edits), gru, aim=aim) for name, (aim, edits) in EDITS.items()]
    return Group("A user's own core, encoder or edit", cases)


def handling() -> Group:
    jobs = [replace(on_cartpole("gru"), name=task, times_handling=True) for task in ("Taxi-v4", "Acrobot-v1")]
    taxi, acrobot = (replace(job, flags=job.flags.replace("CartPole-v1", job.name)) for job in jobs)
    puck = replace(on_own_task("gru", "Puck"), name="Puck", times_handling=True)
    cases = [Case(taxi, with_flags(taxi, "--no-action-mask"), aim=0.9), Case(acrobot), Case(puck)]
    return Group("Masks, and the handling of a Python task's steps", cases)


def seeds() -> Group:
    """Five seeds with batched weights would do all this work, and also keep five sets of weights and statistics."""
    jobs = [on_cartpole("gru"), on_cartpole("mamba"), replace(on_own_task("gru", "Puck"), name="gru on Puck")]
    cases = [Case(with_flags(job, "--num-envs 80"), job, aim=1 / 0.6) for job in jobs]
    return Group("Five times the environments, as a bound for five seeds in one process", cases)


def batched() -> Group:
    cases = []
    for (name, script), count in product((("ppo-1", "ppo"), ("lstm", "ppo_lstm")), (16, 1024, 4096)):
        flags = f"--gym-id vector/CartPole-v1 --num-envs {count} --num-steps {128 if count == 16 else 32}"
        cases.append(Case(Job(f"{name}, {count:,} environments", script, flags, warm_up=2)))
    return Group("Gymnasium's batched CartPole", cases)


def own_parts() -> Group:
    masked = with_flags(on_cartpole("gru"), "--masked-indices 1,3")
    pixels = replace(on_breakout("ppo-4"), flags=f"{AS_TYPED} --frame-stack 4 --num-envs 16")
    sizes = (masked, with_flags(masked, "--num-envs 256"))
    cases = [Case(with_flags(job, "--critic-keys masked"), job) for job in sizes]
    return Group("A privileged critic, and an encoder", [*cases, Case(with_flags(pixels, "--encoder resnet"), pixels)])


def slow_task() -> Group:
    jobs = [replace(on_own_task(name, "SlowPuck"), iterations=1) for name in ("ppo-1", "lstm")]
    return Group("A task that takes 2 ms a step", [Case(with_flags(job, "--env-workers 2"), job, 1.6) for job in jobs])


def cuda_graphs() -> Group:
    names = ("ppo-1", "ppo-4", *BREAKOUT_CORES)
    jobs = [replace(on_breakout(name), warm_up=3, seconds=PATIENCE, iterations=10) for name in names]
    return Group("CUDA graphs on Breakout", [Case(job, with_flags(job, "--no-cuda-graphs")) for job in jobs])


def gpu_or_cpu() -> Group:
    """Both sides of the width at which --device auto takes the GPU."""
    cases = []
    for name, width in product(("ppo-1", "lstm", "mamba"), (64, 256)):
        job = with_flags(replace(on_cartpole(name), warm_up=2), f"--hidden-dim {width}")
        on_cpu = with_flags(job, "--cuda false")
        cases += [Case(on_gpu, on_cpu) for on_gpu in (job, with_flags(job, "--no-cuda-graphs"))]
    return Group("CartPole on a GPU, beside one core", cases)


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
    others = [Case(with_flags(ours, f"--threads {count}"), peer) for count in (1, 2)]
    return Group("SAC on HalfCheetah", [Case(ours, peer, 1.5), *others])


def sac_core() -> Group:
    """Our default sizes, and the batch and the width of Ni et al. A step has one update."""
    small = "8 × 64", "--log-interval 50", 5  # with the iterations that fill the replay
    large = "32 × 200", "--batch-size 32 --batch-length 200 --hidden-dim 128 --log-interval 5", 42
    cases = []
    for (size, flags, filling), core in product((small, large), ("gru", "lstm")):
        ours = Job(f"{core}, {size}", "sac_core", f"--core {core} --learning-starts 200 {flags}", warm_up=filling)
        cases.append(Case(ours, replace(ours, name=f"Ni et al.'s {ours.name}", peer=POMDP_PEER, warm_up=1), aim=2))
    return Group("Recurrent SAC on Pendulum", cases)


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
        base = replace(on_cartpole(core), seconds=1, iterations=None)
        tenfold = ["--num-steps 1280", "--num-envs 160"] + ["--trxl-memory-length 640"] * (base.script == "ppo_trxl")
        cases += [Case(with_flags(base, flags), base) for flags in tenfold]
    long_run = replace(on_cartpole("mamba"), name="mamba, long run", seconds=25, iterations=None)
    return Group("Growth on CartPole, at ten times one setting", [*cases, Case(long_run)], repeats=1)


def compiled() -> Group:
    jobs = [replace(on_cartpole(name), warm_up=2) for name in ("ppo-1", "lstm", "gtrxl", "mamba2")]
    return Group("torch.compile on CartPole", [Case(with_flags(job, "--compile"), job) for job in jobs], repeats=1)


def scan() -> Group:
    tasks = {"CartPole": on_cartpole, "Breakout": on_breakout}
    jobs = [replace(make(core), name=f"{task} {core}") for task, make in tasks.items() for core in ("mamba", "mamba2")]
    cases = [Case(with_flags(job, "--scan auto"), with_flags(job, "--scan torch")) for job in jobs]
    return Group("Mamba's scan", cases, repeats=1)


GROUPS = {
    "cartpole": cartpole(),
    "jax": jax(),
    "breakout": breakout(),
    "leanrl": leanrl(),
    "own-task": own_task(),
    "own-code": own_code(),
    "handling": handling(),
    "seeds": seeds(),
    "slow-task": slow_task(),
    "batched": batched(),
    "own-parts": own_parts(),
    "dqn": dqn(),
    "sac": sac(),
    "sac-core": sac_core(),
    "simulators": simulators(),
    "growth": growth(),
    "compile": compiled(),
    "scan": scan(),
    "cuda-graphs": cuda_graphs(),
    "gpu-or-cpu": gpu_or_cpu(),
}


def jobs_of(group: Group) -> list[Job]:
    """Each job and then its baselines. Cases that share a job or a baseline share its measurement."""
    jobs = [case.job for case in group.cases]
    cases = sorted(group.cases, key=lambda case: jobs.index(case.job))
    return list(dict.fromkeys(job for case in cases for job in (case.job, case.baseline) if job))
