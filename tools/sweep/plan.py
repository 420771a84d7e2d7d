"""Turn a sweep's command line into what it will train, and refuse whatever would fail at the start of a run."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from rightnet.assistant.machine.probe import profile_of
from rightnet.assistant.playing.generators import own_generators
from rightnet.assistant.runs.encoders import check_encoder
from rightnet.stored.architectures import KNOWN, architecture_of, base_of, is_known, is_script, named_flags, short_name
from rightnet.stored.catalogue import load_script
from rightnet.stored.core_digest import core_digest
from rightnet.stored.migrations import RELEASES, Release
from rightnet.stored.protocols import ScanArgs, ScriptEnvs, WithCore, WithReplay, WithSpans
from rightnet.stored.runs import TUNING_FOLDER
from rightnet.stored.secrets import HIDDEN
from rightnet.stored.settings import differing, keywords_of, portable, task_name
from rightnet.stored.sources import users_module
from rightnet.stored.task_digest import task_digest
from rightnet.stored.usage import UsageError, require, translated_errors

from .flags import Flag, as_words, check_flags, split_flags, split_text, words_for
from .jobs import Begun, Variant, begun_in
from .sizes import FINE_SIZES, count_parameters, match_size


class Task(NamedTuple):
    gym_id: str
    flags: list[Flag]  # where one comes twice, the later holds
    architectures: list[str]
    release: Release | None = None  # an earlier one, whose defaults hold
    begun: tuple[Begun, ...] = ()  # what there is of that release's sweep

    @property
    def given(self) -> set[str]:
        return {flag.name.replace("-", "_") for flag in self.flags}

    def as_for(self, architecture: str) -> Task:
        """A named set's flags come last, as they are what sets it apart."""
        own = split_flags(named_flags(architecture))
        check_flags(own, [architecture])
        return self._replace(flags=self.flags + own)


def read_tasks(options: argparse.Namespace, flags: list[Flag]) -> list[Task]:
    """--gym-id chooses the tasks, or else --task does. An id has a task for each --task that names it."""
    base = [flag for text in options.base_flags for flag in split_flags(split_text(text, "--base-flags"))]
    described = [split_text(text, "--task") for text in options.task]
    require(all(described), "--task is empty: give an id and its flags, as in 'CartPole-v1 --masked-indices 1,3'")
    tasks = []
    for gym_id in dict.fromkeys(options.gym_id or [words[0] for words in described]):
        for words in [words[1:] for words in described if words[0] == gym_id] or [[]]:
            own = split_flags(words)
            limit = [name for flag in own if flag.name == "archs" for name in read_architectures(flag)]
            own = [flag for flag in own if flag.name != "archs"]
            check_flags(base + own, [*KNOWN, *options.archs])
            chosen = [name for name in options.archs if name in limit or not limit]
            tasks.append(Task(gym_id, base + own + flags, chosen))
    require(tasks, "there is no task: give --gym-id, as in --gym-id CartPole-v1")
    swept = {name for task in tasks for name in task.architectures}
    require(swept, f"no task is for --archs {' '.join(options.archs)}: name those that a --task lists")
    check_flags(flags, swept)
    return [task for task in tasks if task.architectures]


def read_architectures(flag: Flag) -> list[str]:
    names = " ".join(flag.words).replace("=", " ").split()[1:]
    require(names and all(map(is_known, names)), f"{' '.join(flag.words)}: choose from {', '.join(KNOWN)}")
    return names


def is_ppo(architecture: str) -> bool:
    """Only PPO's networks are brought to one size."""
    return hasattr(load_script(KNOWN[architecture].script), "PPOSettings")


def check_conflicts(task: Task, options: argparse.Namespace) -> None:
    if options.learning_rates and "learning_rate" in task.given:
        raise UsageError("--learning-rate contradicts --learning-rates, which chooses it: drop one")
    for name in {flag.name for flag in task.flags} & ({"trxl-dim", "hidden-dim"} if options.params else {"trxl-dim"}):
        fix = "drop it, or use --no-match-params"
        require(not options.match_params, f"--{name} would be overruled, as the sweep chooses the widths: {fix}")


def resolve(task: Task, architecture: str) -> Variant:
    name, own_flags = KNOWN[architecture]
    task = task.as_for(architecture)
    preset = task.release.preset(name, task.gym_id) if task.release and not is_script(name) else {}
    words = ["--gym-id", task.gym_id, *own_flags, *as_words(preset), *words_for(name, task.flags)]
    variant = Variant(architecture, words, load_script(name).parse_args(words), begun=task.begun)
    if task.release and not is_script(name):
        return variant.with_settings(**task.release.changes(asdict(variant.args), task.given))
    return variant


def with_spans(variant: Variant, lengths: dict[str, int]) -> Variant:
    """Settle the rollout that a run would size for itself. `lengths` keeps each task's, so that it is played once."""
    script, args = variant.script, variant.args
    if not (isinstance(script, WithSpans) and script.is_to_be_sized(args)):
        return variant
    if variant.task not in lengths:
        with own_generators(0):
            envs = script.Envs(replace(args, device="cpu"), torch.device("cpu"))
            with closing(envs.vector):
                lengths[variant.task] = script.measure_episodes(envs)
    usual = {"num_steps": int(vars(args)["num_steps"])}
    return variant.with_settings(**usual | script.fitted_spans(args, lengths[variant.task]))


def open_envs(variant: Variant) -> ScriptEnvs:
    """One plain environment, to learn the task's shapes from. It is closed again."""
    args = portable(variant.args, num_envs=1, threads=variant.args.threads)
    kind = getattr(variant.script, "RawEnvs", variant.script.Envs)  # a replay is built from the first
    envs = kind(args, variant.script.pick_device(args))
    with closing(envs.vector):
        return envs


def check_machine(variant: Variant, envs: ScriptEnvs) -> None:
    """What a run would refuse on this machine: a missing device, kernel, renderer or account, or too little memory."""
    script, args = variant.script, variant.args
    script.pick_device(args)
    if isinstance(script, WithCore) and isinstance(args, ScanArgs) and args.scan != "auto":
        script.Core(args)
    if isinstance(script, WithReplay):
        script.Replay(args, envs)
    if args.track or args.capture_video:
        script.Run(args, envs, nn.Identity())  # touches no folder until it is entered


def plan_variant(
    task: Task, architecture: str, target: int | None, options: argparse.Namespace, lengths: dict[str, int]
) -> Variant:
    variant = resolve(task, architecture)
    found = architecture_of(KNOWN[architecture].script, asdict(variant.args))
    is_itself = found == short_name(architecture) or is_script(base_of(architecture))
    require(is_itself, f"the flags turn it into {found}: drop them, and choose with --archs")
    check_conflicts(task.as_for(architecture), options)
    for rate in options.learning_rates or [variant.args.learning_rate]:
        variant.script.check_args(replace(variant.args, learning_rate=rate))
    if encoder := vars(variant.args).get("encoder"):
        cast(Any, variant.script).find_encoder(encoder)  # its code is found once it is imported
    digest = core_digest(variant.script, variant.args)
    if digest and users_module(variant.args) and not vars(variant.args)["core_version"]:
        variant = variant.with_settings(core_version=digest[:8])  # so that an edit of a user's core gets new runs
    envs = open_envs(variant)
    variant = with_spans(variant, lengths)
    has_own_width = "hidden-dim" in {flag.name for flag in split_flags(named_flags(architecture))}
    if target and is_ppo(architecture) and not has_own_width:
        sizes = match_size(variant.script, variant.args, envs, target, task.as_for(architecture).given)
        variant = variant.with_settings(**sizes)._replace(sizes=sizes, target=target)
    if encoder:
        check_encoder(UsageError, variant.script, variant.args, envs.shapes)
    if not (options.ray_address or options.dry_run):
        check_machine(variant, envs)
    return variant._replace(
        parameters=count_parameters(variant.script, variant.args, envs),
        sees_images="image0" in envs.shapes,
        profile=profile_of(envs),
        task_source=task_digest(variant.script, variant.args),
        core_digest=digest,
    )


def default_target(task: Task) -> int:
    lstm = resolve(task, "lstm")
    lstm.script.check_ranges(lstm.args)
    return count_parameters(lstm.script, lstm.args, open_envs(lstm))


@contextmanager
def naming_refusals(task: Task, architecture: str) -> Iterator[None]:
    try:
        with translated_errors(load_script(KNOWN[architecture].script)):
            yield
    except UsageError as error:
        raise UsageError(f"{short_name(architecture)} on {task.gym_id}: {error}") from None


def plan_task(task: Task, options: argparse.Namespace) -> list[Variant]:
    check_conflicts(task, options)
    target, variants = None, []
    lengths: dict[str, int] = {}
    if options.match_params and any(map(is_ppo, task.architectures)):
        with translated_errors(load_script(KNOWN["lstm"].script)):
            target = options.params or default_target(task)
    for name in task.architectures:
        with naming_refusals(task, name):
            variants.append(plan_variant(task, name, target, options, lengths))
    return variants


def has_run(task: Task, architecture: str, begun: tuple[Begun, ...], free: set[str]) -> bool:
    """Whether one of these is the task's with this architecture, but for the settings in `free`."""
    with suppress(load_script(KNOWN[architecture].script).UsageError):  # planning the task will report it
        wanted = resolve(task, architecture).settings
        return any({*differing([x.settings, wanted])} <= free for x in begun if x.architecture == architecture)
    return False


def release_of(task: Task, begun: tuple[Begun, ...], free: set[str]) -> Release | None:
    """The earlier release by whose defaults, and not by today's, the task has a run with any architecture."""
    for architecture in dict.fromkeys(x.architecture for x in begun if x.architecture in KNOWN):
        if has_run(task, architecture, begun, free):
            continue
        for release in RELEASES:
            is_possible = not (task.given | free) & release.later_settings
            if is_possible and has_run(task._replace(release=release), architecture, begun, free):
                return release
    return None


def as_begun(tasks: list[Task], options: argparse.Namespace, searched: Collection[str] = ()) -> list[Task]:
    """The tasks, all with an earlier release's defaults if that began this sweep on any of them. So are the seeds."""
    free = set(searched)
    free |= {"learning_rate"} if options.learning_rates else set()
    free |= {"hidden_dim", *FINE_SIZES} if options.match_params else set()
    roots = (options.out, options.out / TUNING_FOLDER)
    begun = {task.gym_id: tuple(x for root in roots for x in begun_in(root, task.gym_id)) for task in tasks}
    for task in tasks:
        if release := release_of(task, begun[task.gym_id], free):
            print(f"note: {release.note}", file=sys.stderr)
            if options.has_default_seeds:
                options.seeds = [*release.seeds]
            return [task._replace(release=release, begun=begun[task.gym_id]) for task in tasks]
    return [task._replace(begun=tuple(filter(has_credentials, begun[task.gym_id]))) for task in tasks]


def has_credentials(begun: Begun) -> bool:
    """Such runs are found by their settings, since an earlier release gave their folders other names."""
    return HIDDEN in task_name(begun.settings)


def plan(options: argparse.Namespace, words: list[str]) -> list[Variant]:
    """Every task with each of its architectures, once."""
    tasks = as_begun(read_tasks(options, split_flags(words)), options)
    variants = [variant for task in tasks for variant in plan_task(task, options)]
    distinct = {variant.stem: variant for variant in variants}
    for variant in variants:
        require(
            keywords_of(vars(variant.args)) == keywords_of(vars(distinct[variant.stem].args)),
            f"two tasks are both {variant.task}, as they differ only in what looks like a credential: drop one, or "
            "give that keyword another name",
        )
    return list(distinct.values())
