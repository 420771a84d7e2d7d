"""Find the runs in a tree, and read what a report needs of each.

A run is a folder, or one line of a TASK.runs.jsonl that `export` has written. Some runs belong to a *part* of the tree
that is reported by itself: a sweep's rate-tuning/, or whatever was exported with --part.
"""

from __future__ import annotations

import json
import os
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from .architectures import architecture_of
from .metrics import Amount, Curve, Metrics, Return, read_metrics
from .migrations import migrate_config
from .protocols import Json
from .secrets import without_echoes
from .settings import FORMAT_VERSION, Settings, settings_of, task_name
from .sources import Lineage, Source, TaskSource

TUNING_FOLDER = "rate-tuning"  # a sweep's runs that choose the learning rates
EARLIER_STATE = "before-"  # how the copies that an extended run keeps of itself are named
RUN_FILES = {"config.json", "summary.json", "metrics.jsonl", "checkpoint.pt"}
LOOK_BACK = "look_back.json"
PACKED = ".runs.jsonl"

T = TypeVar("T")


class Unusable(Exception):
    """Why a run is left out."""


class Format(msgspec.Struct):
    format_version: int


class Machine(msgspec.Struct, kw_only=True):
    """Where a run was started or resumed, and with which code."""

    hardware: dict[str, str | int | None] = {}
    device: str = ""
    threads: int | None = None
    backend: dict[str, str] = {}
    source: Source | None = None

    def backends(self) -> str:
        return ", ".join(self.backend.values())

    def processor(self) -> str:
        gpu = self.hardware.get("gpu") or self.device.partition(":")[0].replace("cpu", "")
        return ", ".join(str(part) for part in (self.hardware.get("cpu") or "an unknown CPU", gpu) if part)

    def share(self) -> str:
        return f"threads {self.threads or '?'} of {self.hardware.get('cores') or '?'}"


class RandomPlay(msgspec.Struct):
    """The mean return of random actions on the run's task, and its standard error."""

    mean: Return | None = msgspec.field(name="return", default=None)
    error: Amount | None = None


class Baseline(msgspec.Struct, frozen=True):
    """What --baseline scores on the run's task. A plain score has no policy and no episodes."""

    mean: Return = msgspec.field(name="return")
    policy: str = ""
    error: Amount = 0.0  # the standard error
    episodes: int = 0
    since: float = 0.0  # when it was given, in seconds since 1970


class Config(Machine):
    script: str
    args: Json
    earlier_starts: list[Machine] = []
    versions: dict[str, str] = {}
    git_commit: str | None = None
    task_source: TaskSource | None = None
    earlier_sources: list[Source] = []
    earlier_task_sources: list[TaskSource] = []
    core_digest: str | None = None
    earlier_core_digests: list[str] = []
    random_play: RandomPlay | None = None
    baseline: Baseline | None = None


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
    final_return_std: Amount | None = None
    sps: Amount | None = None
    train_seconds: Amount | None = None
    inference_latency_ms: Amount | None = None
    peak_rss_gb: Amount | None = None
    gpu_allocated_gb: Amount | None = None
    gpu_reserved_gb: Amount | None = None
    parameters: Amount | None = None
    max_logprob_drift: Amount | None = None


class Record(msgspec.Struct, omit_defaults=True):
    """What a finished run leaves, but for its weights. The config and the summary are as the run wrote them."""

    config: Json
    summary: Json
    metrics: Metrics
    look_back: Json | None = None


class Line(msgspec.Struct, omit_defaults=True, kw_only=True):
    """One run in a TASK.runs.jsonl. Its paths lead from that file's folder."""

    part: str = ""
    folder: str
    run: Record

    def __post_init__(self) -> None:
        if not (stays_inside(self.folder) and Path(self.part) in Path(self.folder).parents):
            raise ValueError(f"{self.folder!r} is no place for a run")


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
    starts: tuple[Machine, ...] = ()
    part: Path = Path()  # from the top of the tree
    record: Record | None = None
    baseline: Baseline | None = None
    core_code: str = ""  # which version of the user's modules its agent had


class LeftOut(NamedTuple):
    folder: Path
    reason: str


def stays_inside(path: str) -> bool:
    """Whether, on any system, it leads to something below the folder from which it starts."""
    anywhere = PureWindowsPath(path)  # which knows both kinds of slash
    return not anywhere.anchor and ".." not in anywhere.parts and "\0" not in path


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(BOM_UTF8)
    except OSError as error:
        raise Unusable(f"damaged: {path.name} cannot be read ({error.strerror})") from None


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Unusable(f"damaged: {name}: {error}") from None


def decode(path: Path, kind: type[T]) -> T:
    with blaming(path.name):
        return msgspec.json.decode(read_file(path), type=kind)


def read_json(path: Path) -> Json:
    """Nothing, if the file is absent or damaged."""
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(contents := json.loads(path.read_bytes()), dict):
            return contents
    return {}


def parse_config(config: Json) -> Config:
    with blaming("config.json"):
        if (version := msgspec.convert(config, Format).format_version) > FORMAT_VERSION:
            raise Unusable(f"its format, {version}, is newer than {FORMAT_VERSION}: update rightnet")
        return msgspec.convert(migrate_config(config), Config)


def parse_summary(contents: Json) -> Summary:
    """Only a finished run's passes."""
    with blaming("summary.json"):
        summary = msgspec.convert(contents, Summary)
    if summary.status == "failed":
        raise Unusable(f"failed at step {summary.global_step:,}: {summary.error or 'no cause is recorded'}")
    if summary.status != "finished":
        raise Unusable(f"unfinished: {summary.status} at step {summary.global_step:,}")
    if summary.final_return is None:
        raise Unusable("no episode ended, so it has no return: train for longer")
    return summary


def read_run(folder: Path) -> Run:
    config = decode(folder / "config.json", dict[str, Any])
    parse_config(config)  # first, as a newer format explains any other fault
    if not (folder / "summary.json").exists():
        raise Unusable("unfinished: it is still running, or was killed")
    summary = decode(folder / "summary.json", dict[str, Any])
    if isinstance(summary.get("error"), str):
        summary["error"] = without_echoes(summary["error"], config)
    last_step = parse_summary(summary).global_step
    with blaming("metrics.jsonl"):
        metrics = read_metrics(read_file(folder / "metrics.jsonl"), last_step)
    return run_of(folder, Record(config, summary, metrics, read_json(folder / LOOK_BACK) or None))


def run_of(folder: Path, record: Record) -> Run:
    config = parse_config(record.config)
    summary = parse_summary(record.summary)
    assert summary.final_return is not None
    with blaming("the args in config.json"):
        seed = msgspec.convert(config.args, Essentials).seed
        settings = settings_of(config.args)
        architecture = architecture_of(config.script, config.args)
    starts = (*config.earlier_starts, config)
    lineage = msgspec.convert(config, Lineage, from_attributes=True)
    return Run(
        folder=folder,
        architecture=architecture,
        task=task_name(settings),
        settings=settings,
        seed=seed,
        processor=over_starts(starts, Machine.processor),
        hardware=over_starts(starts, lambda machine: f"{machine.processor()}, {machine.share()}"),
        backend=over_starts(starts, Machine.backends),
        software=config.versions | {"system": config.hardware.get("system"), "commit": config.git_commit},
        final_return=summary.final_return,
        summary=summary,
        curve=record.metrics.curve(),
        edit=lineage.edit,
        script=config.script,
        task_sources=lineage.task_sources,
        success_rate=record.metrics.success_rate,
        damaged_lines=record.metrics.damaged_lines,
        episode_length=record.metrics.episode_length,
        random_return=config.random_play.mean if config.random_play else None,
        random_error=config.random_play.error if config.random_play else None,
        update_kl=record.metrics.update_kl,
        starts=starts,
        record=record,
        baseline=config.baseline,
        core_code=lineage.core_code,
    )


def over_starts(starts: tuple[Machine, ...], describe: Callable[[Machine], str]) -> str:
    """A run that was resumed elsewhere is of neither machine."""
    return " then ".join(dict.fromkeys(map(describe, starts)))


# ---------------------------------------------------- A whole tree ----------------------------------------------------


class Found(NamedTuple):
    folder: Path
    part: Path
    sweep_file: Path  # where a sweep would have recorded how it chose the run's settings
    sweep_key: str
    record: Record | None = None  # None for a real folder, which has not been read yet


def tuning_part(path: Path) -> Path:
    """As much of a relative path as leads into a sweep's tuning, if it does."""
    return Path(*path.parts[: path.parts.index(TUNING_FOLDER) + 1]) if TUNING_FOLDER in path.parts else Path()


def without_seed(folder: str) -> str:
    """A sweep's run lies in <out>/<task>/<name>-seed-<n>, and sweep.json knows it as <task>/<name>."""
    return folder.rpartition("-seed-")[0]


def find_runs(root: Path, left_out: list[LeftOut]) -> Iterator[Found]:
    """Links are followed, and each folder is met once. A run's copies of its earlier states are no runs."""
    seen = set()

    def unreadable(error: OSError) -> None:
        left_out.append(LeftOut(Path(error.filename), f"cannot be read ({error.strerror})"))

    for name, children, files in os.walk(root, onerror=unreadable, followlinks=True):
        folder = Path(name)
        real = folder.resolve()
        part = tuning_part(folder.relative_to(root))
        if (real, part) in seen:
            children.clear()
            continue
        seen.add((real, part))
        children.sort()
        if RUN_FILES.intersection(files):
            children[:] = [child for child in children if not child.startswith(EARLIER_STATE)]
            key = without_seed(f"{real.parent.name}/{real.name}")
            yield Found(folder, part, real.parent.parent / "sweep.json", key)
        for file in sorted(file for file in files if file.endswith(PACKED)):
            for line in read_lines(folder / file, left_out):
                own_part = folder.relative_to(root) / line.part if line.part else part
                yield Found(folder / line.folder, own_part, folder / "sweep.json", without_seed(line.folder), line.run)


def read_lines(path: Path, left_out: list[LeftOut]) -> Iterator[Line]:
    try:
        lines = read_file(path).splitlines()
    except Unusable as reason:
        left_out.append(LeftOut(path, str(reason)))
        return
    for number, text in enumerate(lines, 1):
        try:
            with blaming(f"line {number}"):
                if text.strip():
                    yield msgspec.convert(json.loads(text), Line)  # only json takes a file name that is not UTF-8
        except Unusable as reason:
            left_out.append(LeftOut(path, str(reason)))


def read_runs(root: Path, part: Path | None = Path()) -> tuple[list[Run], list[LeftOut]]:
    """Those of one part, by default the main one, in the order of their folders. None stands for all parts."""
    runs: list[Run] = []
    left_out: list[LeftOut] = []
    read_choices = cache(read_sweep)
    all_found = sorted(find_runs(root, left_out), key=lambda found: found.folder.parts)
    for found in all_found:
        if part not in (None, found.part):
            continue
        try:
            run = run_of(found.folder, found.record) if found.record else read_run(found.folder)
        except Unusable as reason:
            left_out.append(LeftOut(found.folder, str(reason)))
            continue
        choice = read_choices(found.sweep_file).get(found.sweep_key, Choice())
        runs.append(run._replace(part=found.part, tuned=tuple(choice.tuned)))
    if part == Path():
        for other in sorted({found.part for found in all_found} - {part}):
            is_tuning = other.name == TUNING_FOLDER
            why = "these runs chose the learning rates, or other settings" if is_tuning else "these runs are kept apart"
            left_out.append(LeftOut(root / other, f"{why}: see them with --part {other.as_posix()}"))
    return runs, left_out


def read_sweep(path: Path) -> dict[str, Choice]:
    with suppress(Unusable):
        return decode(path, dict[str, Choice])
    return {}
