"""--tune: read the flags to search, and draw up the same number of trials for every architecture."""

from __future__ import annotations

import argparse
import io
import math
import random
import re
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import fields

from rightnet.stored.architectures import KNOWN
from rightnet.stored.catalogue import load_script
from rightnet.stored.settings import INCIDENTAL, TASK_SETTINGS, Settings
from rightnet.stored.usage import UsageError, require, translated_errors
from rightnet.tools.report.groups import DEFINING

from .flags import RESERVED, Flag, as_words, check_flags, flag_names, split_flags
from .jobs import Variant
from .plan import Task, as_begun, naming_refusals, plan_task, read_tasks
from .queue import say
from .tuning import Trial

Grid = dict[str, list[object]]  # the values to try, by setting

MOST_TRIALS = 32  # unless --trials asks for more
EXAMPLE = "as in --tune ent-coef=0,0.01 gae-lambda=0.9,0.95"
UNTUNABLE = (
    (TASK_SETTINGS, "changes the task, so its returns cannot be compared: give a --task for each"),
    ({"total_timesteps"}, "is the budget, which all trials share: give one value after --"),
    (INCIDENTAL | {"exp_name", "core_version"}, "does not change what is learned: give one value after --"),
    (DEFINING, "chooses the architecture: name those to compare with --archs"),
)


def dashed(name: str) -> str:
    return name.replace("_", "-")


def split_grid(words: list[str]) -> dict[str, list[str]]:
    """The values as typed, by flag. They may follow it after = or a space, with commas or spaces between them."""
    grid: dict[str, list[str]] = {}
    name = ""
    for word in re.findall(r"[^\s,\[\]{}()]+", re.sub(r"\s+=", "=", " ".join(words))):
        head, equals, value = word.partition("=")
        flag = dashed(head.lstrip("-"))
        if equals or not name or word.startswith("--") or re.fullmatch(r"[a-z]+(-[a-z]+)+", flag):
            name, word = flag, value
        grid.setdefault(name, []).extend([word] if word else [])
    require(grid, f"--tune is empty: give flags and their values, {EXAMPLE}")
    return grid


def takers_of(flag: str, architectures: list[str]) -> list[str]:
    """The scripts of these architectures that have the flag."""
    return [name for name in dict.fromkeys(KNOWN[name].script for name in architectures) if flag in flag_names(name)]


def setting_of(flag: str, architectures: list[str]) -> str:
    """The setting that a flag stands for, under any of its names."""
    takers = takers_of(flag, architectures)
    return (load_script(takers[0]).ALIASES.get(flag, flag) if takers else flag).replace("-", "_")


def read_value(script_name: str, setting: str, word: str) -> object:
    script, flag = load_script(script_name), dashed(setting)
    try:
        with translated_errors(script), redirect_stderr(io.StringIO()):
            args = script.parse_args([f"--{flag}={word}"])
            script.check_ranges(args)
    except UsageError as error:
        raise UsageError(f"--tune {flag}: {error}") from None
    except SystemExit:
        fix = f"`python {script_name}.py --help` says what it takes"
        raise UsageError(f"--tune {flag}: {word} is no value for --{flag}: {fix}") from None
    return vars(args)[setting]


def check_tunable(flag: str, words: list[str], architectures: list[str]) -> None:
    require(flag not in RESERVED, f"--tune {flag}: the sweep sets that for each run: use its {RESERVED.get(flag)}")
    require(flag != "learning-rates", "--tune learning-rates: write learning-rate, or --learning-rates without --tune")
    require(not flag.startswith("no-"), f"--tune {flag}: write it as {flag.removeprefix('no-')}=true,false")
    check_flags([Flag(flag, [f"--tune {flag}"])], architectures)
    for settings, why in UNTUNABLE:
        require(setting_of(flag, architectures) not in settings, f"--tune {flag}: that flag {why}")
    require(words, f"--tune {flag} has no values: list them, {EXAMPLE}")


def read_grid(options: argparse.Namespace, tasks: list[Task]) -> Grid:
    architectures = list(dict.fromkeys(name for task in tasks for name in task.architectures))
    fixed = {setting_of(flag.name, architectures) for task in tasks for flag in task.flags}
    grid: Grid = {}
    for flag, words in split_grid(options.tune).items():
        check_tunable(flag, words, architectures)
        setting, script = setting_of(flag, architectures), takers_of(flag, architectures)[0]
        require(setting not in fixed, f"--{flag} contradicts --tune {flag}, which chooses it: drop one")
        values = [read_value(script, setting, word) for word in words]
        grid[setting] = list(dict.fromkeys([*grid.get(setting, []), *values]))
    if options.learning_rates:
        require("learning_rate" not in grid, "--tune learning-rate contradicts --learning-rates: drop one")
        grid["learning_rate"] = options.learning_rates
    require(
        not (options.params and "hidden_dim" in grid),
        "--tune hidden-dim contradicts --params, which fixes the size: drop one",
    )
    return dict(sorted(grid.items()))


def size_of(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def in_rounds(name: str, values: list[object]) -> Iterator[object]:
    """Each value once in a random order, and so on for ever. The order is the same in every process."""
    generator = random.Random(name)
    while True:
        yield from sorted(values, key=lambda _: generator.random())


def sample(grid: Grid, number: int) -> list[Settings]:
    """Different points that use each setting's values about equally. A larger sample holds a smaller one."""
    draws = zip(*(in_rounds(name, values) for name, values in grid.items())) if grid else iter([()])
    points: dict[tuple[object, ...], None] = {}
    while len(points) < min(number, size_of(grid)):
        points[next(draws)] = None
    return [dict(zip(grid, point)) for point in points]


def count_trials(grids: dict[str, Grid], cap: int | None) -> int:
    """As many as the architecture with the smallest grid can have."""
    sizes = {name: size_of(grid) for name, grid in grids.items()}
    least, most = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    number = sizes[least]
    require(
        number > 1 or sizes[most] == 1,
        f"--tune gives {most} {sizes[most]} trials and {least} nothing to choose, which would favour {most}: "
        f"also tune a flag that {least} has, such as learning-rate, or leave it out of --archs",
    )
    require(
        cap or number <= MOST_TRIALS,
        f"--tune makes {number:,} trials for each architecture: try a sample with --trials 16, or all of them with "
        f"--trials {number}",
    )
    return min(number, cap or number)


def draw_trials(grid: Grid, architectures: list[str], cap: int | None) -> dict[str, list[Settings]]:
    """All get the same values of the flags that all have. Flags that only some have vary within those trials."""
    grids = {
        name: {setting: values for setting, values in grid.items() if takers_of(dashed(setting), [name])}
        for name in architectures
    }
    number = count_trials(grids, cap)
    shared = {setting: values for setting, values in grid.items() if all(setting in own for own in grids.values())}
    common, trials = sample(shared, number), {}
    for name, whole in grids.items():
        own = sample({setting: values for setting, values in whole.items() if setting not in shared}, number)
        period = math.lcm(len(common), len(own))  # after which the pairs would repeat, but for a shift
        trials[name] = [common[n % len(common)] | own[(n + n // period) % len(own)] for n in range(number)]
    return trials


def is_real(setting: str, architecture: str) -> bool:
    """Whether it is a real number, such as a rate or a weight. Those leave the network's size alone."""
    kinds = {field.name: str(field.type) for field in fields(load_script(KNOWN[architecture].script).Args())}
    return kinds[setting].startswith(("float", "Fraction", "Signed"))


def plan_trials(task: Task, architecture: str, points: list[Settings], options: argparse.Namespace) -> list[Trial]:
    """A trial is sized as if its flags stood after --. So a width is the LSTM's, and the others are matched to it."""
    sized: dict[tuple[str, ...], Variant] = {}
    trials: dict[str, Trial] = {}
    for point in points:
        reals = {name: value for name, value in point.items() if is_real(name, architecture)}
        words = tuple(as_words({name: value for name, value in point.items() if name not in reals}))
        if words not in sized:
            own = task._replace(flags=task.flags + split_flags(list(words)), architectures=[architecture])
            (sized[words],) = plan_task(own, options)
        variant = sized[words].with_settings(**reals)
        with naming_refusals(task, architecture):
            variant.script.check_args(variant.args)
        trials.setdefault(variant.stem, Trial(point, variant))  # two widths may be matched to the same one
    return list(trials.values())


def plan_search(options: argparse.Namespace, words: list[str]) -> list[list[Trial]]:
    """The trials of every task with each of its architectures, once."""
    tasks = read_tasks(options, split_flags(words))
    grid, searches = read_grid(options, tasks), {}
    for task in as_begun(tasks, options, searched=set(grid)):
        drawn = draw_trials(grid, task.architectures, options.trials)
        say(f"{task.gym_id}: trials for each architecture: {len(drawn[task.architectures[0]])}")
        for architecture, points in drawn.items():
            trials = plan_trials(task, architecture, points, options)
            searches[trials[0].variant.stem] = trials
    return list(searches.values())
