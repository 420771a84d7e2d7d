"""A report's sections that span tasks: normalised scores, and the memory horizon."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from rightnet.stored.architectures import rank
from rightnet.stored.settings import spell

from . import figures
from .advice import Judge
from .document import BLANK, Block, Heading, Paragraph, Table, listed, with_interval
from .groups import Comparison, Entry
from .intervals import LEAST_SEEDS, Estimate, interquartile_mean, probability_of_improvement

TMAZE, TMAZE_LENGTH = "TMaze-v0", 8


def sole_entries(comparison: Comparison) -> dict[str, Entry]:
    """By architecture and edit. Of one with several settings none is taken, as taking the best would flatter it."""
    counts = Counter(entry.name for entry in comparison.entries)
    return {entry.name: entry for entry in comparison.entries if counts[entry.name] == 1}


def common_ground(comparisons: list[Comparison]) -> tuple[list[str], list[Comparison]]:
    """As many architectures and tasks as can be found with each run on each.

    A task counts once, at the top budget that has all those architectures.
    """
    tasks = sorted(comparisons, key=lambda comparison: comparison.steps)
    tasks = [task for task in tasks if not Judge(task).nothing_learned()]  # scaling would blow their noise up
    present = [frozenset(sole_entries(task)) for task in tasks]
    distinct = list(dict.fromkeys(present))
    options = []
    for names in dict.fromkeys(a & b for a in distinct for b in distinct):
        covered = list({task.task: task for task, own in zip(tasks, present) if names <= own}.values())
        if len(names) >= 2 and len(families(covered)) >= 2:
            options.append((sorted(names, key=rank), covered))
    return max(options, key=lambda option: len(option[0]) * len(families(option[1])), default=([], []))


def families(tasks: list[Comparison]) -> list[list[Comparison]]:
    """Each task by itself, but the T-mazes together: six lengths of one task should not outvote five others."""
    mazes = [task for task in tasks if maze_length(task)]
    others = [[task] for task in tasks if not maze_length(task)]
    return [*others, mazes] if mazes else others


def normalised(comparison: Comparison, names: list[str]) -> dict[str, np.ndarray]:
    """0 is the return before learning, or the worst run if that is lower. 1 is the best run."""
    entries = [sole_entries(comparison)[name] for name in names]
    finals = np.concatenate([entry.returns for entry in entries])
    low = min(replace(comparison, entries=entries).first_returns.mean(), finals.min())
    return {entry.name: (entry.returns - low) / (finals.max() - low or 1) for entry in entries}


def family_scores(family: list[Comparison], names: list[str]) -> dict[str, np.ndarray]:
    """Each seed's mean over the family. Only seeds that ran on all of it count, or else there is just the mean."""
    by_task, scores = [normalised(task, names) for task in family], {}
    for name in names:
        seeds = [[run.seed for run in sole_entries(task)[name].runs] for task in family]
        by_seed = [dict(zip(own, task[name])) for own, task in zip(seeds, by_task)]
        common = [[task[seed] for task in by_seed] for seed in seeds[0] if all(seed in task for task in by_seed)]
        scores[name] = np.mean(common or [[task[name].mean() for task in by_task]], axis=1)
    return scores


def across_section(comparisons: list[Comparison]) -> Iterator[Block]:
    names, tasks = common_ground(comparisons)
    if not tasks:
        if len({comparison.task for comparison in comparisons}) > 1:
            yield Heading(2, "Across tasks")
            yield Paragraph(
                "This takes two tasks on which something learned, and two architectures with exactly one row on each. "
                "The T-mazes count as one task. "
                "Where an architecture has several settings, report a folder that holds only one of them."
            )
        return
    by_task = [family_scores(family, names) for family in families(tasks)]
    scores = {name: [task[name] for task in by_task] for name in names}
    is_split = any(entry.humps for task in tasks for entry in task.entries)
    means = {name: interquartile_mean(scores[name], is_split) for name in names}
    yield Heading(2, "Across tasks")
    on_mazes = " The T-mazes count as one task." if len(by_task) < len(tasks) else ""
    yield Paragraph(
        f"Over {len(by_task)} tasks, each scaled from its return before learning (0) to its best run (1). The 95% "
        f"intervals hold for these very tasks, and need {LEAST_SEEDS} seeds on each.{on_mazes}"
    )
    yield from (Paragraph(note, "note") for note in across_notes(comparisons, names, tasks))
    description = "Interquartile mean of the normalised scores of each architecture"
    yield figures.block("across-tasks", description, figures.scores_across_tasks(means))
    yield Table(
        [{"Architecture": name, "Interquartile mean": with_interval(means[name])} for name in names], "across-tasks"
    )
    yield Heading(3, "Probability of improvement")
    yield Paragraph("The chance that a run of the row's architecture beats one of the column's, on a random task.")
    yield improvement_table(scores)


def across_notes(comparisons: list[Comparison], names: list[str], tasks: list[Comparison]) -> Iterator[str]:
    if others := [comparison.title for comparison in comparisons if all(comparison is not task for task in tasks)]:
        reasons = "they lack an architecture, were also run for longer, or saw no learning"
        yield f"Not included, as {reasons}: {'; '.join(others)}."
    absent = {entry.name for task in tasks for entry in task.entries} - set(names)
    if absent:
        yield f"Not included, for lack of exactly one setting on each task: {listed(sorted(absent, key=rank))}."
    if len({entry.hardware for task in tasks for entry in task.entries}) > 1:
        yield "These scores combine returns from different hardware; each task's section says which."


def improvement_table(scores: dict[str, list[np.ndarray]]) -> Table:
    rows = {name: {"Row beats column": name} | dict.fromkeys(scores, BLANK) for name in scores}
    for first, second in combinations(scores, 2):
        chance = probability_of_improvement(scores[first], scores[second])
        rows[first][second] = f"{chance.value:.2f}"
        rows[second][first] = f"{abs(1 - chance.value):.2f}"  # rounding may take it past 1
        if chance.bounds:
            low, high = chance.bounds
            rows[first][second] += f" ({low:.2f}–{high:.2f})"
            rows[second][first] += f" ({abs(1 - high):.2f}–{abs(1 - low):.2f})"
        else:
            rows[first][second] += " (too few seeds)"
            rows[second][first] += " (too few seeds)"
    return Table(list(rows.values()), "improvement")


def maze_length(comparison: Comparison) -> int | None:
    settings = comparison.entries[0].settings
    length = settings["env_kwargs"].get("length", TMAZE_LENGTH)
    is_maze = settings["gym_id"] in (TMAZE, f"rightnet.envs:{TMAZE}", f"envs:{TMAZE}")
    changed = settings["masked_indices"] or settings.get("max_episode_steps")
    return length if is_maze and not changed and isinstance(length, int) and 0 < length < 2**63 else None


def horizon_section(comparisons: list[Comparison]) -> Iterator[Block]:
    mazes = sorted(((length, c) for c in comparisons if (length := maze_length(c))), key=lambda maze: maze[0])
    if not mazes:
        return
    several_budgets = len({length for length, _ in mazes}) < len(mazes)
    lines: dict[figures.Series, dict[int, Estimate]] = {}
    rows = []
    for length, comparison in mazes:
        rollouts = dict.fromkeys(spell(entry.settings.get("num_steps", BLANK)) for entry in comparison.entries)
        rows.append({"Length": str(length), "Steps": f"{comparison.steps:,}", "Rollout": ", ".join(rollouts)})
        for entry in comparison.entries:
            label = entry.label + f", {comparison.steps:,} steps" * several_budgets
            lines.setdefault(figures.Series(label, entry.architecture), {})[length] = entry.final_return
            rows[-1][entry.label] = f"{entry.final_return.value:.2f}"
    yield Heading(2, "Memory horizon")
    yield Paragraph(
        "Success on the T-maze, where chance is 0.5. No gradient crosses the start of a rollout, so a cue that lies "
        "further back than the rollout is long cannot be learned directly."
    )
    drawing = figures.memory_horizon(sorted(lines.items(), key=lambda line: rank(line[0].architecture)))
    yield figures.block("memory-horizon", "Success against the length of the T-maze", drawing)
    yield Table(rows, "memory-horizon")
