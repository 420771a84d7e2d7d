"""A sweep's runs: the folder that each belongs in, and how far it has got there."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from rightnet.assistant.machine.probe import Profile
from rightnet.plumbing.consent import flags_to_repeat
from rightnet.stored.architectures import KNOWN, architecture_of, short_name
from rightnet.stored.catalogue import load_script
from rightnet.stored.migrations import migrate_config
from rightnet.stored.protocols import Json, Script, ScriptArgs
from rightnet.stored.runs import Baseline, read_json
from rightnet.stored.settings import MOVABLE, Settings, differing, digest, settings_of, slug, spell, task_name
from rightnet.stored.sources import Lineage, TaskSource, recorded_lineage, recorded_source, source_of
from rightnet.stored.task_digest import task_digest
from rightnet.stored.usage import UsageError

from .flags import as_words

WANDB_NAMES = ["wandb_project_name", "wandb_entity"]


class Begun(NamedTuple):
    """A variant of which a sweep's folder holds a run."""

    architecture: str
    settings: Settings
    stem: str


class Variant(NamedTuple):
    """One architecture on one task, with all its settings but the seed."""

    architecture: str
    words: list[str]  # the script's command line
    args: ScriptArgs  # and what the script makes of it
    parameters: int | None = None
    target: int | None = None  # the count that it was sized to
    sizes: dict[str, int] | None = None  # and the settings that did so
    sees_images: bool = False
    begun: tuple[Begun, ...] = ()  # it goes on in the folders of one of these that has its settings
    profile: Profile | None = None  # of its task
    task_source: TaskSource | None = None  # the user's own code in its task, when the sweep was planned
    core_digest: str | None = None  # and in its agent

    @property
    def script(self) -> Script:
        return load_script(KNOWN[self.architecture].script)

    @property
    def settings(self) -> Settings:
        return settings_of(vars(self.args))

    @property
    def task(self) -> str:
        return task_name(self.settings)

    @property
    def label(self) -> str:
        return f"{short_name(self.architecture)} on {self.task}"

    @property
    def stem(self) -> str:
        """How its runs' paths begin. The digest leaves defaults out, so that a later release's new flags keep it."""
        settings, usual = self.settings, settings_of(vars(self.script.Args()))
        for begun in self.begun:
            if begun.architecture == self.architecture and not differing([begun.settings, settings]):
                return begun.stem
        unusual = {name: value for name, value in settings.items() if value != usual.get(name)}
        return f"{slug(self.task)}/{slug(short_name(self.architecture))}-{digest(unusual)[:8]}"

    def with_settings(self, **settings: object) -> Variant:
        return self._replace(words=[*self.words, *as_words(settings)], args=replace(self.args, **settings))

    def edited_files(self) -> str:
        """Those of its task that have changed since it was planned, in words."""
        then, now = self.task_source, task_digest(self.script, self.args)
        return then.changes(now) if then and now and then.digest != now.digest else ""


class Job(NamedTuple):
    variant: Variant
    seed: int
    root: Path
    folder: Path
    state: Literal["new", "cut off", "finished"]
    has_failed: bool  # in some attempt so far
    passed_over: tuple[Path, ...] = ()  # the folders of this very run that other code made

    @property
    def label(self) -> str:
        return f"{self.variant.label}, seed {self.seed}"

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    def words(self) -> list[str]:
        """The script's command line, which ends with the folder."""
        args, folder = vars(self.variant.args), str(self.folder.absolute())
        if self.state == "new":
            return [*self.variant.words, "--seed", str(self.seed), "--run-dir", folder]
        # The checkpoint has the settings, however they were spelt. What may change must not be inherited from it.
        names = sorted({*MOVABLE, *flags_to_repeat(args)}) + (WANDB_NAMES if args["track"] else [])
        changeable = as_words({name: args[name] for name in names if args.get(name) is not None})
        return [*changeable, "--seed", str(self.seed), "--resume", folder]

    def again(self) -> Job:
        """The job as the disk shows it now."""
        return find_job(self.variant, self.seed, self.root)


def find_job(variant: Variant, seed: int, root: Path) -> Job:
    """A run that was cut off without a checkpoint cannot go on. It is left as it is, and gets a new folder.

    So is a run that other code made. Each edit of a script or a task thus has its own runs, and finds them again.
    """
    stem = f"{variant.stem}-seed-{seed}"
    has_failed = False
    passed_over: tuple[Path, ...] = ()
    for attempt in itertools.count(1):
        folder = root / (stem if attempt == 1 else f"{stem}-attempt-{attempt}")
        if is_of_other_code(folder, variant.script) or edit_since(folder, variant):
            passed_over += (folder,)
            continue
        status = read_json(folder / "summary.json").get("status")
        has_failed |= status == "failed"
        if check_settings(folder, variant, seed) and status == "finished":
            return Job(variant, seed, root, folder, "finished", has_failed, passed_over)
        if (folder / "checkpoint.pt").exists():
            return Job(variant, seed, root, folder, "cut off", has_failed, passed_over)
        if not any(folder.glob("*")):
            break
    return Job(variant, seed, root, folder, "new", has_failed, passed_over)


def begun_in(root: Path, gym_id: str) -> Iterator[Begun]:
    """Of a task's runs in a folder, those whose config.json is whole."""
    for path in sorted(root.glob(f"{slug(gym_id)}*/*-seed-*/config.json")):
        stem = path.parent.relative_to(root).as_posix().rpartition("-seed-")[0]
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            config = migrate_config(read_json(path))
            yield Begun(architecture_of(config["script"], config["args"]), settings_of(config["args"]), stem)


def is_of_other_code(folder: Path, script: Script) -> bool:
    """Whether an edit lies between the script and the run in the folder. An upgrade is none."""
    made_by = recorded_source(read_json(folder / "config.json"), folder / "config.json")
    if made_by is None:  # as for most of advise's seeds, and the script's digest is slow to take
        return False
    now = source_of(script)
    return made_by.digest != now.digest and (made_by.edited or now.edited)


def lineage_of(folder: Path) -> Lineage:
    return recorded_lineage(read_json(folder / "config.json"), folder / "config.json")


def edit_since(folder: Path, variant: Variant) -> str:
    """In words, the edit that sets the folder's run apart, other than one of the script since. Empty if none does."""
    lineage, now = lineage_of(folder), variant.task_source
    if lineage.earlier_sources or lineage.earlier_task_sources or lineage.earlier_core_digests:
        return f"{folder} was resumed across an edit"
    if lineage.core_digest and variant.core_digest and lineage.core_digest != variant.core_digest:
        return f"a module of yours in the agent has been edited since {folder} was made"
    if not (now and (folder / "config.json").exists()):
        return ""
    then = lineage.task_source or first_task_source(folder.parent)
    if then and then.digest != now.digest:
        return f"the task has been edited since {folder} was made, in {then.changes(now)}"
    return ""


def first_task_source(task_folder: Path) -> TaskSource | None:
    """The earliest version on record, which runs that are older than digests are taken to have had."""
    sources = [source for path in task_folder.glob("*/config.json") for source in lineage_of(path.parent).task_sources]
    return min(sources, key=lambda source: source.since, default=None)


def check_settings(folder: Path, variant: Variant, seed: int) -> bool:
    """Whether the folder says what it holds. If it does, that must be this very run."""
    try:
        saved = vars(variant.script.Args()) | migrate_config(read_json(folder / "config.json"))["args"]
        found = settings_of(saved) | {"seed": saved["seed"]}
    except (KeyError, TypeError, ValueError):
        return False
    wanted = variant.settings | {"seed": seed}
    for name in differing([found, wanted]):
        raise UsageError(
            f"{folder} holds a run with {name} {spell(found.get(name))}, not {spell(wanted.get(name))}: move it "
            "elsewhere, or choose another --out"
        )
    return True


def write_json(path: Path, contents: Json) -> None:
    path.parent.mkdir(exist_ok=True)
    load_script("ppo").write_atomically(path, json.dumps(contents, indent=2).encode())


def note_baseline(jobs: list[Job], baseline: Baseline) -> None:
    """In each finished run's config.json, so that it goes wherever the runs go."""
    for job in jobs:
        if (job := job.again()).state == "finished":
            path = job.folder / "config.json"
            write_json(path, read_json(path) | {"baseline": msgspec.to_builtins(baseline)})


def latest_step(folder: Path) -> int:
    with suppress(OSError, IndexError), (folder / "metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 8192))
        return int(re.findall(rb'"global_step": (\d+),', file.read())[-1])
    return 0
