"""What a reader must know before trusting a comparison."""

from __future__ import annotations

from collections.abc import Iterator

from .report_advice import LEAST_SEEDS
from .report_document import listed
from .report_groups import Comparison, Entry, group_by, machine_of
from .settings import differing

CHOSEN_BY_SWEEPS = {"hidden_dim", "rnn_hidden_dim", "trxl_ff_dim", "d_state", "learning_rate"}
FEW_EPISODES = 300
UNEQUAL_SIZES = 1.05 / 0.95


def caveats(comparison: Comparison) -> Iterator[str]:
    entries = comparison.entries
    few = [entry.label for entry in entries if len(entry.runs) < LEAST_SEEDS]
    if few and len(entries) - len(few) >= 2:
        yield f"With too few seeds to be considered: {listed(few)}."
    if names := [name for name in comparison.unequal_settings() if name not in CHOSEN_BY_SWEEPS]:
        yield f"The rows differ in more than their architecture: {listed(names)}."
    if 0 < len(legacy := [entry.label for entry in entries if entry.settings["legacy_envs"]]) < len(entries):
        yield (
            f"Trained with rightnet 0.1's treatment of the task, unlike the other rows: {listed(legacy)}. A difference "
            "in return may come from that, so train them again before trusting the advice."
        )
    if edited := [entry.label for entry in entries if entry.edit is not None]:
        yield f"Trained by an edited script, which may differ in more than its network: {listed(edited)}."
    sizes = [size for entry in entries if (size := entry.cost("parameters"))]
    if sizes and max(sizes) > UNEQUAL_SIZES * min(sizes):
        yield f"The sizes are not matched: they run from {min(sizes):,.0f} to {max(sizes):,.0f} parameters."
    if (episodes := min(run.summary.episodes for run in comparison.runs)) < FEW_EPISODES:
        yield f"A run had only {episodes} episodes, so its final return, of the last 100, spans much of its training."
    if len({entry.hardware for entry in entries}) > 1:
        yield "The rows ran on different hardware, so their times cannot be compared directly."
    for name, namesakes in group_by(entries, lambda entry: entry.name).items():
        if any(not differing([a.settings, b.settings]) for a in namesakes for b in namesakes if a is not b):
            yield f"Runs of {name} on other hardware or backends are kept apart; --pool-machines joins them."
    yield from software_caveats(entries)
    for entry in entries:
        yield from entry_caveats(entry)


def software_caveats(entries: list[Entry]) -> Iterator[str]:
    if names := differing([run.software for entry in entries for run in entry.runs]):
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
