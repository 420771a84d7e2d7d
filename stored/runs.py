"""Find the run folders in a tree, and read what a report needs of each."""

from __future__ import annotations

import os
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from .architectures import architecture_of
from .protocols import Json
from .settings import Settings, settings_of, task_name
from .sources import Lineage, Source, TaskSource

NEWEST_FORMAT = 1
CURVE_POINTS = 100
TUNING_FOLDER = "rate-tuning"  # a sweep's runs that choose the learning rates
EARLIER_STATE = "before-"  # how the copies that an extended run keeps of itself are named
RECENT_EPISODES = 100
RUN_FILES = {"config.json", "summary.json", "metrics.jsonl", "checkpoint.pt"}

T = TypeVar("T")
Return = Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)]  # so that its square is finite
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e100)]


class Unusable(Exception):
    """Why a run is left out."""


class Format(msgspec.Struct):
    format_version: int


class Machine(msgspec.Struct, kw_only=True):
    hardware: dict[str, str | int | None] = {}
    device: str = ""
    threads: int | None = None
    backend: dict[str, str] = {}

    def processor(self) -> str:
        gpu = self.hardware.get("gpu") or self.device.partition(":")[0].replace("cpu", "")
        return ", ".join(str(part) for part in (self.hardware.get("cpu") or "an unknown CPU", gpu) if part)

    def share(self) -> str:
        return f"threads {self.threads or '?'} of {self.hardware.get('cores') or '?'}"


class RandomPlay(msgspec.Struct):
    """The mean return of random actions on the run's task, and its standard error."""

    mean: Return | None = msgspec.field(name="return", default=None)
    error: Amount | None = None


class Config(Machine):
    script: str
    args: Json
    earlier_starts: list[Machine] = []
    versions: dict[str, str] = {}
    git_commit: str | None = None
    source: Source | None = None
    task_source: TaskSource | None = None
    earlier_sources: list[Source] = []
    earlier_task_sources: list[TaskSource] = []
    random_play: RandomPlay | None = None


class Choice(msgspec.Struct):
    """An entry of sweep.json."""

    tuned: Json = {}


class Essentials(msgspec.Struct):
    """The arguments that every run has."""

    gym_id: str
    seed: int
    total_timesteps: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]


class Summary(msgspec.Struct):
    status: str
    error: str | None = None
    global_step: int = 0
    episodes: int = 0
    final_return: Return | None = None
    sps: Amount | None = None
    train_seconds: Amount | None = None
    inference_latency_ms: Amount | None = None
    peak_rss_gb: Amount | None = None
    gpu_allocated_gb: Amount | None = None
    gpu_reserved_gb: Amount | None = None
    parameters: Amount | None = None
    max_logprob_drift: Amount | None = None


class Row(msgspec.Struct, gc=False):
    global_step: Amount
    seconds: Amount = msgspec.field(name="metrics/train_seconds")
    episodic_return: Return | None = msgspec.field(name="charts/episodic_return", default=None)
    episodic_length: Amount | None = msgspec.field(name="charts/episodic_length", default=None)
    success: Return | None = msgspec.field(name="charts/is_success", default=None)
    kl: float | None = msgspec.field(name="losses/approx_kl", default=None)


class Metrics(NamedTuple):
    """What can be read of a metrics.jsonl."""

    rows: list[Row]
    damaged_lines: int = 0
    ends_in_damage: bool = False


class Curve(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray


class Run(NamedTuple):
    folder: Path
    architecture: str
    task: str
    settings: Settings
    seed: int
    processor: str
    hardware: str  # the processor, and the share of it
    backend: str
    software: Json
    final_return: float
    summary: Summary
    curve: Curve
    edit: str | None = None  # the digest of its script, if that was edited
    success_rate: float | None = None  # if its task gives `is_success`
    damaged_lines: int = 0  # in metrics.jsonl
    episode_length: float | None = None  # the mean at the run's end
    random_return: float | None = None  # of random play, if that was measured
    random_error: float | None = None  # and its standard error
    script: str = ""
    task_sources: tuple[TaskSource, ...] = ()  # the versions of the user's task that it trained on, in order
    tuned: tuple[str, ...] = ()  # the settings that a sweep's --tune chose for it
    update_kl: float | None = None  # how far an update moved the policy: the median of `approx_kl`


class LeftOut(NamedTuple):
    folder: Path
    reason: str


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(BOM_UTF8)
    except OSError as error:
        raise Unusable(f"damaged: {path.name} cannot be read ({error.strerror})") from None


def decode(path: Path, kind: type[T], lines: bool = False) -> Any:
    decoder = msgspec.json.Decoder(kind)
    try:
        return (decoder.decode_lines if lines else decoder.decode)(read_file(path))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Unusable(f"damaged: {path.name}: {error}") from None


def read_summary(folder: Path) -> Summary:
    if not (folder / "summary.json").exists():
        raise Unusable("unfinished: it is still running, or was killed")
    summary = decode(folder / "summary.json", Summary)
    if summary.status == "failed":
        raise Unusable(f"failed at step {summary.global_step:,}: {summary.error or 'no cause is recorded'}")
    if summary.status != "finished":
        raise Unusable(f"unfinished: {summary.status} at step {summary.global_step:,}")
    return summary


def read_metrics(path: Path) -> Metrics:
    """A damaged line is passed over."""
    with suppress(Unusable):
        return Metrics(decode(path, Row, lines=True))
    decoder, lines = msgspec.json.Decoder(Row), [line for line in read_file(path).splitlines() if line.strip()]
    rows: dict[int, Row] = {}
    for number, line in enumerate(lines, 1):
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            rows[number] = decoder.decode(line)
    return Metrics(list(rows.values()), len(lines) - len(rows), ends_in_damage=len(lines) not in rows)


def reaches(metrics: Metrics, last_step: int) -> bool:
    """Whether the rows go on to the run's end, or would if the last line were whole."""
    steps = [row.global_step for row in metrics.rows]
    missing = np.diff(steps, prepend=0).max() if metrics.ends_in_damage else 0
    return steps[-1] + missing >= last_step


def final_success_rate(rows: list[Row]) -> float | None:
    """The mean over the last rows, which hold about 100 episodes. A row's episodes are its steps over their length."""
    if all(row.success is None for row in rows):
        return None
    rows = [row for row in rows if row.episodic_return is not None or row.success is not None]
    episodes = successes = 0.0
    for before, row in reversed(list(zip([None, *rows], rows))):
        if row.success is not None and episodes < RECENT_EPISODES:
            steps = row.global_step - (before.global_step if before else 0)
            number = max(steps / row.episodic_length, 1) if row.episodic_length else 1
            episodes += number
            successes += number * row.success
    return successes / episodes


def final_episode_length(rows: list[Row]) -> float | None:
    """The mean over the last rows, which hold about 100 episodes."""
    ends = [(row.global_step, row.episodic_length) for row in rows if row.episodic_length]
    episodes = steps = 0.0
    for before, (step, length) in reversed(list(zip([0.0, *(step for step, _ in ends)], ends))):
        if episodes < RECENT_EPISODES:
            number = max((step - before) / length, 1)
            episodes += number
            steps += number * length
    return steps / episodes if episodes else None


def median_kl(rows: list[Row]) -> float | None:
    logged = [row.kl for row in rows if row.kl is not None]
    return float(np.median(logged)) if logged else None


def read_curve(path: Path, last_step: int, metrics: Metrics | None = None) -> Curve:
    """The first logged return as it is, and then the means over equal stretches of the run."""
    metrics = metrics or read_metrics(path)
    rows = metrics.rows
    points = np.array([(r.global_step, r.seconds, r.episodic_return) for r in rows if r.episodic_return is not None])
    if not len(points) or not reaches(metrics, last_step):
        raise Unusable(f"damaged: {path.name} lacks some of the run")
    if (np.diff(points[:, 0]) <= 0).any():
        raise Unusable(f"damaged: the steps in {path.name} are out of order")
    if len(points) > CURVE_POINTS + 1:
        stretch = np.ceil(CURVE_POINTS * points[1:, 0] / points[-1, 0])
        firsts = np.append(0, 1 + np.unique(stretch, return_index=True)[1])
        points = np.add.reduceat(points, firsts) / np.diff(firsts, append=len(points))[:, None]
    return Curve(*points.T)


def over_starts(config: Config, describe: Callable[[Machine], str]) -> str:
    """A run that was resumed elsewhere is of neither machine."""
    return " then ".join(dict.fromkeys(map(describe, [*config.earlier_starts, config])))


def read_run(folder: Path) -> Run:
    if (version := decode(folder / "config.json", Format).format_version) > NEWEST_FORMAT:
        raise Unusable(f"its format, {version}, is newer than {NEWEST_FORMAT}: update rightnet")
    config, summary = decode(folder / "config.json", Config), read_summary(folder)
    if summary.final_return is None:
        raise Unusable("no episode ended, so it has no return: train for longer")
    try:
        seed, settings = msgspec.convert(config.args, Essentials).seed, settings_of(config.args)
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise Unusable(f"damaged: the args in config.json: {error}") from None
    metrics, lineage = read_metrics(folder / "metrics.jsonl"), msgspec.convert(config, Lineage, from_attributes=True)
    return Run(
        folder=folder,
        architecture=architecture_of(config.script, config.args),
        task=task_name(settings),
        settings=settings,
        seed=seed,
        processor=over_starts(config, Machine.processor),
        hardware=over_starts(config, lambda machine: f"{machine.processor()}, {machine.share()}"),
        backend=over_starts(config, lambda machine: ", ".join(machine.backend.values())),
        software=config.versions | {"system": config.hardware.get("system"), "commit": config.git_commit},
        final_return=summary.final_return,
        summary=summary,
        curve=read_curve(folder / "metrics.jsonl", summary.global_step, metrics),
        edit=lineage.edit,
        script=config.script,
        task_sources=lineage.task_sources,
        success_rate=final_success_rate(metrics.rows),
        damaged_lines=metrics.damaged_lines,
        episode_length=final_episode_length(metrics.rows),
        random_return=config.random_play.mean if config.random_play else None,
        random_error=config.random_play.error if config.random_play else None,
        update_kl=median_kl(metrics.rows),
    )


def find_folders(root: Path, left_out: list[LeftOut]) -> Iterator[Path]:
    """Links are followed, and each folder is met once. A run's copies of its earlier states are no runs."""
    seen = set()

    def unreadable(error: OSError) -> None:
        left_out.append(LeftOut(Path(error.filename), f"cannot be read ({error.strerror})"))

    for name, children, files in os.walk(root, onerror=unreadable, followlinks=True):
        folder = Path(name)
        if (real := folder.resolve()) in seen:
            children.clear()
        elif folder.name == TUNING_FOLDER and folder != root:
            left_out.append(LeftOut(folder, "these runs chose the learning rates, or other settings"))
            children.clear()
        elif RUN_FILES.intersection(files):
            children[:] = [child for child in children if not child.startswith(EARLIER_STATE)]
            yield folder
        seen.add(real)
        children.sort()


def read_choices(out: Path) -> dict[str, Choice]:
    with suppress(Unusable):
        return dict(decode(out / "sweep.json", dict[str, Choice]))
    return {}


def with_tuned(runs: list[Run]) -> list[Run]:
    """A sweep's run lies in <out>/<task>/<name>-seed-<n>, and sweep.json knows it as <task>/<name>."""
    choices, marked = cache(read_choices), []
    for run in runs:
        folder = run.folder.resolve()
        choice = choices(folder.parent.parent).get(f"{folder.parent.name}/{folder.name.rpartition('-seed-')[0]}")
        marked.append(run._replace(tuned=tuple(choice.tuned)) if choice else run)
    return marked


def read_runs(root: Path) -> tuple[list[Run], list[LeftOut]]:
    runs: list[Run] = []
    left_out: list[LeftOut] = []
    for folder in find_folders(root, left_out):
        try:
            runs.append(read_run(folder))
        except Unusable as reason:
            left_out.append(LeftOut(folder, str(reason)))
    return with_tuned(runs), left_out
