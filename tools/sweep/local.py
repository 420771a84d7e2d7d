"""Run a sweep on this machine, with its cores and GPUs shared out."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from typing import NamedTuple

import torch

from rightnet.assistant.machine.devices import suits_cpu
from rightnet.assistant.machine.limits import container_limit, gpu_limit
from rightnet.assistant.machine.needs import needs_of
from rightnet.assistant.machine.network_size import NetworkSize, network_size
from rightnet.assistant.machine.probe import large_task
from rightnet.assistant.processes import Child
from rightnet.stored.protocols import ReplayArgs, file_of

from .jobs import Job, Variant, latest_step
from .queue import Worker

MOST_THREADS = 8  # more do not speed a run up
CORES_FED = 8  # the emulators' cores that one PPO run on a GPU keeps busy while it plays
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Place(NamedTuple):
    """A run's share of the machine."""

    threads: int | None  # None leaves them to the run
    gpu: str | None

    def words(self) -> list[str]:
        return ["--threads", str(self.threads)] if self.threads else []

    def variables(self) -> dict[str, str]:
        variables = os.environ | dict.fromkeys(THREAD_VARIABLES, str(self.threads or 1))
        return variables | ({} if self.gpu is None else {"CUDA_VISIBLE_DEVICES": self.gpu})


class LocalWorker(Child):
    def __init__(self, job: Job, place: Place) -> None:
        super().__init__(file_of(job.variant.script), job.words() + place.words(), job.log, env=place.variables())
        self.folder = job.folder

    def step(self) -> int:
        return latest_step(self.folder)


class LocalPool:
    """`runs` counts the finished ones too, so that a sweep gives its runs the same threads when it is run again."""

    def __init__(self, variants: list[Variant], runs: int, jobs: int | None) -> None:
        self.cores = variants[0].script.usable_cores()
        self.gpus = visible_gpus() if any(map(takes_any_gpu, variants)) else []
        by_cores = min(map(self.runs_by_cores, variants))
        by_memory = memory_gb() / max(map(likely_gb, variants))
        by_gpus = len(self.gpus) * runs_on_a_gpu(variants) if self.gpus else math.inf
        self.slots = min(runs, jobs or max(1, int(min(by_gpus, by_cores, by_memory))))

    def emulates_for_a_gpu(self, variant: Variant) -> bool:
        """Such a run gives each game a thread, and the system shares the cores out among them."""
        args = variant.args
        has_graphs = bool(self.gpus) and takes_any_gpu(variant) and hasattr(args, "cuda_graphs")
        is_free = not args.threads and args.env_backend == "auto"
        return has_graphs and is_free and variant.script.find_task(args.gym_id)[1] == "atari"

    def runs_by_cores(self, variant: Variant) -> int:
        if not self.emulates_for_a_gpu(variant):
            # A run waits while its workers step, and they while it learns.
            return self.cores // max(variant.args.threads or 1, workers_of(variant))
        if isinstance(variant.args, ReplayArgs):  # one core learns, and the few games fill another
            return self.cores // 2
        return math.ceil(self.cores / CORES_FED) + 1  # the last plays while one of the others learns

    def place_for(self, variant: Variant, slot: int) -> Place:
        gpu = self.gpus[slot % len(self.gpus)] if self.gpus and takes_any_gpu(variant) else None
        if self.emulates_for_a_gpu(variant):
            return Place(None, gpu)
        share = min(MOST_THREADS, max(1, self.cores // self.slots))
        return Place(variant.args.threads or (share if variant.sees_images else 1), gpu)

    def start(self, job: Job, slot: int) -> Worker:
        return LocalWorker(job, self.place_for(job.variant, slot))


def takes_any_gpu(variant: Variant) -> bool:
    args = variant.args
    return args.cuda and (args.device == "cuda" or (args.device == "auto" and not suits_cpu(args, variant.sees_images)))


def workers_of(variant: Variant) -> int:
    return min(variant.args.env_workers, variant.args.num_envs * getattr(variant.args, "num_tasks", 1))


def runs_on_a_gpu(variants: list[Variant]) -> int:
    """How many of the largest run the smallest GPU holds."""
    least = min(gpu_limit(torch.device("cuda", n)).size for n in range(torch.cuda.device_count()))
    return max(1, int(least / 1e9 / max(map(likely_gpu_gb, filter(takes_any_gpu, variants)))))


def likely_gpu_gb(variant: Variant) -> float:
    """A generous guess: CUDA's own share, and four times the least that the run's tensors take."""
    script, args, task = variant.script, variant.args, variant.profile or large_task()
    needs = needs_of(script, args, task, network_size(script, args, task) or NetworkSize(), on_gpu=True)
    return 1.5 + 4 * sum(needs.gpu.values()) / 1e9


def visible_gpus() -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES would name each in a child."""
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(n) for n in range(count)]


def memory_gb() -> float:
    """The machine's, or less if a container or Slurm says so."""
    limits = [container_limit(swap=0)]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20 or math.inf)
    return min(limits) / 1e9


def likely_gb(variant: Variant) -> float:
    """A generous guess at a run's memory, with any replay of 84×84 frames."""
    frames = variant.args.buffer_size if isinstance(variant.args, ReplayArgs) else 0
    return (1.5 + 84 * 84 * frames / 1e9 if variant.sees_images else 0.75) + 0.3 * workers_of(variant)
