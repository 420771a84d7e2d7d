"""What a reader must know before trusting a comparison."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations
from statistics import fmean, median

from rightnet.stored.architectures import has_core
from rightnet.stored.settings import differing

from . import curves
from .advice import labels
from .baselines import against_baseline
from .document import BLANK, listed, number
from .groups import Comparison, Entry, group_by, machine_of
from .intervals import LEAST_SEEDS
from .look_back_record import stored_look_back

CHOSEN_BY_SWEEPS = {"hidden_dim", "rnn_hidden_dim", "trxl_ff_dim", "d_state", "learning_rate"}
FEW_EPISODES = 300
UNEQUAL_SIZES = 1.05 / 0.95
LARGE_KL = 0.05
FEW_ROLLOUTS = 2  # in a minibatch


def cautions(comparison: Comparison) -> list[str]:
    """The caveats that bear on the advice itself, and so go right under it, also in the terminal."""
    kinds = (on_baseline, Comparison.notes, curve_cautions, reach_cautions, rate_cautions, minibatch_cautions)
    return [caution for kind in kinds for caution in kind(comparison)]


def on_baseline(comparison: Comparison) -> Iterator[str]:
    if comparison.baseline:
        yield against_baseline(comparison.baseline, {comparison.best.label: comparison.best.returns})


def solved_counts(comparison: Comparison) -> dict[Entry, str]:
    """Such as "4 of 5" for every row, if any row has both seeds that solved the task and seeds at chance."""
    entries = comparison.entries
    if not any(curves.is_split(entry.runs, comparison.chance, comparison.goal) for entry in entries):
        return {}
    return {entry: f"{len(comparison.solvers(entry))} of {len(entry.runs)}" for entry in entries}


def solving_steps(comparison: Comparison, entry: Entry) -> str:
    """The median steps that a row's successful seeds took."""
    steps = [curves.steps_to_solve(run, comparison.chance, comparison.goal) for run in comparison.solvers(entry)]
    return f"{median(steps):,.0f}" if steps else BLANK


def curve_cautions(comparison: Comparison) -> Iterator[str]:
    entries, chance, goal = comparison.entries, comparison.chance, comparison.goal
    if rising := [entry for entry in entries if curves.is_rising(entry.runs)]:
        yield f"Still rising at the end: {labels(rising)}. The order may change with a larger --total-timesteps."
    if idle := [entry for entry in entries if not curves.beats_chance(entry.runs, chance)]:
        baseline = "random play" if chance.is_measured else "the untrained policy"
        yield f"Not clearly better than {baseline} ({number(chance.value)}): {labels(idle)}."
    if split := [entry for entry in entries if curves.is_split(entry.runs, chance, goal)]:
        counts = solved_counts(comparison)
        rows = listed([f"{entry.label} solved it on {counts[entry]}" for entry in split])
        yield f"Solved on some seeds and near chance on others, so the mean describes no run: {rows}."
    lost = {entry: sum(curves.was_lost(run, goal) for run in entry.runs) for entry in entries}
    if losers := [f"{entry.label} on {count} of {len(entry.runs)}" for entry, count in lost.items() if count]:
        yield f"Learned and then lost on some seeds: {listed(losers)}. A lower --learning-rate may keep it."


def window_of(entry: Entry) -> int | None:
    """The observations that attention can reach, the newest included. Each layer reaches one window further."""
    window, layers = entry.settings.get("trxl_memory_length"), entry.settings.get("trxl_num_layers", 1)
    return window * layers + 1 if isinstance(window, int) and isinstance(layers, int) else None


def rollout_of(entry: Entry) -> int | None:
    steps = entry.settings.get("num_steps")
    return steps if has_core(entry.architecture) and isinstance(steps, int) else None


def reach_cautions(comparison: Comparison) -> Iterator[str]:
    """Long episodes alone are no sign of a long memory, so only rows that did badly are named."""
    chance = comparison.chance
    solving = [entry for entry in comparison.entries if len(comparison.solvers(entry)) == len(entry.runs)]
    needs = [need for run in comparison.runs if (record := stored_look_back(run)) and (need := record.needed())]
    limits = {"attention window": (window_of, "--trxl-memory-length"), "rollout": (rollout_of, "--num-steps")}
    for name, (reach_of, flag) in limits.items():
        proven = min((reach for entry in solving if (reach := reach_of(entry))), default=math.inf)
        short = [entry for entry in comparison.entries if (reach_of(entry) or math.inf) < proven]
        if needs:
            more_than, enough = max(needs)
            short = [entry for entry in short if (reach_of(entry) or 0) < min(enough, 2 * more_than)]
            reason = f"an agent here uses between {more_than + 1:,} and {enough:,} steps of history"
        else:
            stuck = [entry for entry in short if not all(curves.beats_chance([run], chance) for run in entry.runs)]
            short = [entry for entry in stuck if (reach_of(entry) or 0) < episode_length(entry)]
            reason = f"episodes last about {max(map(episode_length, short), default=0):,.0f} steps"
        if short:
            rows = listed([f"{entry.label} ({reach_of(entry):,} steps)" for entry in short])
            yield f"The {name} may be too short for {rows}, as {reason}: raise {flag}."


def episode_length(entry: Entry) -> float:
    return fmean([run.episode_length for run in entry.runs if run.episode_length] or [0])


def update_kl(entry: Entry) -> float:
    """The mean over a PPO row's seeds, or 0. The limit says nothing of the outer steps that MAML logs."""
    return fmean([run.update_kl for run in entry.runs if run.update_kl and run.script.startswith("ppo")] or [0])


def rate_cautions(comparison: Comparison) -> Iterator[str]:
    """One rate moves some networks much further than others. The best row's updates cannot explain a gap."""
    behind = comparison.behind
    if large := [f"{entry.label} ({update_kl(entry):.2g})" for entry in behind if update_kl(entry) > LARGE_KL]:
        yield (
            f"The learning rate may be too high for {listed(large)}, whose approx_kl is over {LARGE_KL}. So the order "
            "may be the rate's and not the networks': sweep again with --learning-rates, and offer a third of it."
        )


def has_narrow_minibatches(entry: Entry) -> bool:
    envs, count = entry.settings.get("num_envs"), entry.settings.get("num_minibatches")
    is_narrow = isinstance(envs, int) and isinstance(count, int) and envs <= FEW_ROLLOUTS * count
    return is_narrow and has_core(entry.architecture)


def minibatch_cautions(comparison: Comparison) -> Iterator[str]:
    """With the same flags, ppo.py mixes the steps of all environments, and a core cannot."""
    best = comparison.best
    narrow = [entry for entry in comparison.behind if has_narrow_minibatches(entry)]
    if narrow and best.runs[0].script == "ppo":
        yield (
            f"The minibatches may favour {best.label}, which mixes the steps of all environments. Those of "
            f"{labels(narrow)} hold at most {FEW_ROLLOUTS} environments each, which may be part of the gap."
        )


def caveats(comparison: Comparison) -> Iterator[str]:
    entries = comparison.entries
    few = [entry.label for entry in entries if len(entry.runs) < LEAST_SEEDS]
    if few and len(entries) - len(few) >= 2:
        yield f"With too few seeds to be considered: {listed(few)}."
    if names := [name for name in comparison.unequal_settings() if name not in CHOSEN_BY_SWEEPS]:
        yield f"The rows differ in more than their architecture: {listed(names)}."
    if edited := [entry.label for entry in entries if entry.edit is not None]:
        yield f"Trained by an edited script, which may differ in more than its network: {listed(edited)}."
    sizes = [size for entry in entries if (size := entry.cost("parameters"))]
    if sizes and "hidden_dim" not in comparison.tuned_settings() and max(sizes) > UNEQUAL_SIZES * min(sizes):
        yield f"The sizes are not matched: they run from {min(sizes):,.0f} to {max(sizes):,.0f} parameters."
    if (episodes := min(run.summary.episodes for run in comparison.runs)) < FEW_EPISODES:
        yield f"A run had only {episodes} episodes, so its final return, of the last 100, spans much of its training."
    if len({entry.hardware for entry in entries}) > 1:
        yield "The rows ran on different hardware, so their times cannot be compared directly."
    for name, namesakes in group_by(entries, lambda entry: entry.name).items():
        twins = [(a, b) for a, b in combinations(namesakes, 2) if not differing([a.settings, b.settings])]
        if any(a.runs[0].core_code != b.runs[0].core_code for a, b in twins):
            yield f"A module of yours in {name} was edited between its runs, so they are kept apart."
        if any(a.runs[0].core_code == b.runs[0].core_code for a, b in twins):
            yield f"Runs of {name} on other hardware or backends are kept apart; --pool-machines joins them."
    yield from software_caveats(entries)
    for entry in entries:
        yield from entry_caveats(entry)


def software_caveats(entries: list[Entry]) -> Iterator[str]:
    stock = [run.software for entry in entries for run in entry.runs if not run.edit]
    names = differing([run.software for entry in entries for run in entry.runs])
    if "commit" in names and "commit" not in differing(stock):  # an edited script has the commit of its own folder
        names.remove("commit")
    if names:
        mixed = [entry.label for entry in entries if differing([run.software for run in entry.runs])]
        within = f", also among the seeds that are averaged for {listed(mixed)}" if mixed else ""
        yield f"The runs differ in their software ({', '.join(names)}){within}."


def entry_caveats(entry: Entry) -> Iterator[str]:
    if len(machines := group_by(entry.runs, machine_of)) > 1:
        names = " and ".join(f"[{hardware}; {backend}]" for hardware, backend in machines)
        yield f"{entry.label} pools its returns over {names}. Its costs are from {len(entry.timed)} runs on one."
    if damaged := [run.folder.name for run in entry.runs if run.damaged_lines]:
        yield f"The curve of {entry.label} passes over damaged lines in the metrics.jsonl of {listed(damaged)}."
    if entry.success_rate is None and any(run.success_rate is not None for run in entry.runs):
        yield f"{entry.label} has no success rate, as only some of its runs logged is_success."
    if (drift := max(run.summary.max_logprob_drift or 0 for run in entry.runs)) > 1e-3:
        yield f"{entry.label} did not train the policy that it acted with: its logprob_drift reached {drift:.2g}."
