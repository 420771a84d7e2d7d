"""Run a sweep on a Ray cluster. The driver's folder is the record: nodes get a copy, and send each checkpoint back."""

from __future__ import annotations

import argparse
import importlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from rightnet.stored.architectures import KNOWN
from rightnet.stored.catalogue import ROOT, load_script
from rightnet.stored.core_digest import core_files
from rightnet.stored.sources import users_modules
from rightnet.stored.task_digest import task_files
from rightnet.stored.usage import UsageError, require

from .host import RUN_FOLDER, Host, Snapshot, list_files
from .jobs import Job, Variant
from .local import MOST_THREADS, takes_any_gpu, workers_of
from .queue import say

RETRIES = 5  # for each run, after the loss of its node


class RayWorker:
    def __init__(self, pool: RayPool, job: Job) -> None:
        self.pool = pool
        self.ray = pool.ray
        self.job = job
        self.retries = 0
        self.stopping = False
        self.launch()

    def launch(self) -> None:
        self.host = self.pool.make_host(self.job)
        self.answer = self.host.poll.remote()
        self.reached: int | None = None

    def poll(self) -> int | None:
        if not self.ray.wait([self.answer], timeout=0)[0]:
            return 1 if self.stopping and self.reached is None else None
        try:
            update = self.ray.get(self.answer)
        except self.ray.exceptions.RayError as error:
            return self.retry(error)
        self.reached = update.step
        self.write_log(update.output)
        if update.snapshot:
            store(update.snapshot, self.job.folder)
        if update.status is None:
            self.answer = self.host.poll.remote()
        else:
            self.kill()
        return update.status

    def retry(self, error: Exception) -> int | None:
        self.write_log(f"\n{error}\n".encode())
        self.kill()
        self.job = self.job.again()
        self.retries += 1
        own_fault = isinstance(error, (self.ray.exceptions.RayTaskError, self.ray.exceptions.RuntimeEnvSetupError))
        if own_fault or self.job.state == "finished" or self.stopping or self.retries > RETRIES:
            return 1
        say(f"{self.job.label}: its node was lost, so it goes on from its last checkpoint")
        self.launch()
        return None

    def write_log(self, output: bytes) -> None:
        with self.job.log.open("ab") as log:
            log.write(output)

    def step(self) -> int | None:
        return self.reached

    def stop(self) -> None:
        self.stopping = True
        if self.reached is None:
            self.kill()
        else:
            self.host.stop.remote()

    def kill(self) -> None:
        self.ray.kill(self.host)  # which closes the run's input, so that it ends too


def store(snapshot: Snapshot, folder: Path) -> None:
    """Whenever this is cut short, the folder can still be resumed, and is finished only if it is whole."""
    if "summary.json" not in snapshot.names:
        (folder / "summary.json").unlink(missing_ok=True)
    for name in sorted(snapshot.changed, key=lambda name: (name == "summary.json", name == "checkpoint.pt")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        load_script("ppo").write_atomically(folder / name, snapshot.changed[name])
    for name in list_files(folder).keys() - snapshot.names:
        (folder / name).unlink()


class RayPool:
    def __init__(self, ray: ModuleType, variants: list[Variant], runs: int, options: argparse.Namespace) -> None:
        self.ray = ray
        self.hosts = ray.remote(Host)
        self.slots = options.jobs or runs
        self.cpus = options.cpus_per_run or max(1, *map(workers_of, variants))
        self.gpus = options.gpus_per_run
        if self.gpus is None:
            self.gpus = int(any(node.get("GPU") for node in self.nodes()) and any(map(takes_any_gpu, variants)))
        wanted = f"--cpus-per-run {self.cpus} and --gpus-per-run {self.gpus:g}"
        require(self.capacity(), f"no node has {wanted}: ask for less, or add one")

    def nodes(self) -> list[dict[str, float]]:
        return [node["Resources"] for node in self.ray.nodes() if node["Alive"]]

    def capacity(self) -> int:
        """How many runs the nodes that are up can train at a time."""
        needs = {name: amount for name, amount in {"CPU": self.cpus, "GPU": self.gpus}.items() if amount}
        return int(sum(min(node.get(name, 0) // amount for name, amount in needs.items()) for node in self.nodes()))

    def start(self, job: Job, slot: int) -> RayWorker:
        return RayWorker(self, job)

    def make_host(self, job: Job) -> Any:
        variant = job.variant
        threads = variant.args.threads or (min(self.cpus, MOST_THREADS) if variant.sees_images else 1)
        words = [*job.words()[:-1], RUN_FOLDER, "--threads", str(threads)]
        files = {name: (job.folder / name).read_bytes() for name in list_files(job.folder)}
        variables = {name: value for name, value in os.environ.items() if name == "WANDB_MODE"}
        variables |= {} if self.gpus else {"CUDA_VISIBLE_DEVICES": ""}
        hosts = self.hosts.options(num_cpus=self.cpus, num_gpus=self.gpus)
        return hosts.remote(KNOWN[variant.architecture].script, words, job.folder.name, files, variables)


def stage_code(folder: Path, variants: list[Variant], extras: list[Path]) -> None:
    """The nodes' working directory: this very rightnet, the modules of the tasks and the cores, and --ray-files."""
    packages = ("assistant", "cores", "encoders", "envs", "fast", "plumbing", "scripts", "stored", "tools")
    for path in [*ROOT.glob("*.py"), *(path for name in packages for path in (ROOT / name).rglob("*.py"))]:
        copy(path, folder / "rightnet" / path.relative_to(ROOT))
    (folder / "rightnet" / "__init__.py").touch()  # so that it comes before any installed one
    named = [name for v in variants for name in (v.args.gym_id.rpartition(":")[0], *users_modules(v.args))]
    modules = {name.partition(".")[0] for name in named} - {"", "rightnet"}
    for path in (Path(module + suffix) for module in modules for suffix in ("", ".py")):
        if path.exists():
            copy(path, folder / path)
    sources = {path for variant in variants for path in users_files(variant)}
    for path in [*extras, *(path for path in sources if path.is_relative_to(Path.cwd()))]:  # for equal digests there
        inside = Path(os.path.relpath(path))
        require(
            path.exists() and inside.parts[:1] not in ((), ("..",)),
            f"--ray-files {path} is no file or folder below the working directory: name one that is",
        )
        copy(path, folder / inside)


def users_files(variant: Variant) -> list[Path]:
    return [path for files in (task_files, core_files) for path in files(variant.script, variant.args).values()]


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def check_address(address: str) -> None:
    """Ray would keep trying a wrong address for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--ray-address {address} does not answer ({error}): give the one that `ray start --head` printed, or auto"
        ) from None


@contextmanager
def ray_pool(variants: list[Variant], runs: int, options: argparse.Namespace) -> Iterator[RayPool]:
    with tempfile.TemporaryDirectory(prefix="rightnet-") as code:
        stage_code(Path(code), variants, options.ray_files)
        check_address(options.ray_address)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # a sweep only joins a cluster, and starts none
        try:
            ray = importlib.import_module("ray")
        except ImportError:
            raise UsageError("--ray-address needs Ray: in rightnet's checkout, pip install '.[ray]'") from None
        try:
            ray.init(options.ray_address, runtime_env={"working_dir": code}, logging_level="error", log_to_driver=False)
        except ConnectionError as error:
            raise UsageError(f"--ray-address {options.ray_address} leads to no cluster: {error}") from None
        try:
            yield RayPool(ray, variants, runs, options)
        finally:
            ray.shutdown()
