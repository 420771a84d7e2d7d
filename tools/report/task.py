"""A report's section on one task at one budget, and its rows in results.csv."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from . import figures
from .advice import Advice, on_kernels
from .baselines import describe_score
from .caveats import cautions, caveats, solved_counts, solving_steps
from .curves import best_epoch
from .document import BLANK, Block, Heading, Paragraph, Table, number, with_interval
from .groups import Comparison, Entry, describe_settings
from .intervals import Estimate, interquartile_mean, mean
from .look_back_record import sentences, stored_look_back
from .published import POPGYM_EPOCH, published_for

COSTS = {  # by their names in summary.json
    "inference_latency_ms": "Inference, ms",
    "peak_rss_gb": "Peak memory, GB",
    "gpu_allocated_gb": "GPU allocated, GB",
    "gpu_reserved_gb": "GPU reserved, GB",
    "parameters": "Parameters",
}
CSV_COLUMNS = ["task", "gym_id", "total_timesteps", "architecture", "label", "seeds", "final_return", "ci95_low"]
CSV_COLUMNS += ["ci95_high", "sps", "train_minutes", *COSTS, "hardware", "backend", "settings", "by_seed", "iqm"]
SUCCESS_COLUMNS = ("success_rate", "success_ci95_low", "success_ci95_high")  # only if a task gives `is_success`
MOST_SEEDS_SHOWN = 10


def return_rows(comparison: Comparison) -> Iterator[dict[str, str]]:
    solved = solved_counts(comparison)
    unequal = comparison.unequal_settings()
    for entry in comparison.entries:
        by_seed = " / ".join(map(number, entry.returns))
        yield {
            "Architecture": entry.label,
            "Final return (95% interval)": with_interval(entry.final_return),
            "Seeds that solved it": solved.get(entry, BLANK),
            "Steps that they took": solving_steps(comparison, entry) if solved else BLANK,
            "Success rate (95% interval)": with_interval(entry.success_rate) if entry.success_rate else BLANK,
            "Seeds": str(len(entry.runs)),
            "By seed": by_seed if len(entry.runs) <= MOST_SEEDS_SHOWN else "see results.csv",
            "Settings that differ": describe_settings(entry.settings, unequal) or BLANK,
        }
    if baseline := comparison.baseline:
        label = f"baseline {baseline.policy}".strip()
        yield {"Architecture": label, "Final return (95% interval)": describe_score(baseline)}


def cost_row(entry: Entry, with_hardware: bool) -> dict[str, str]:
    row = {"Architecture": entry.label, "Steps/s": number(entry.cost("sps")), "Training, min": number(entry.minutes)}
    row |= {column: number(entry.cost(name)) for name, column in COSTS.items()}
    return row | {"Backend": entry.timed[0].backend or BLANK, "Hardware": entry.hardware if with_hardware else BLANK}


def published_row(entry: Entry, row: dict[str, str]) -> dict[str, str]:
    steps = f"{int(row['steps']):,} steps" if row["steps"] else ""
    reading = "" if row["reading"] == "table" else f" ({row['reading']})"
    reading += f" (the {row['algorithm']} models)" if row["algorithm"] != entry.architecture else ""
    peaks = np.array([best_epoch(run, POPGYM_EPOCH) for run in entry.runs])
    return {
        "Architecture": entry.label,
        "Ours": with_interval(entry.final_return),
        "Our best epoch": with_interval(mean(peaks, entry.humps)) if row["implementation"] == "POPGym" else BLANK,
        "Published": row["value"] + reading,
        "Its protocol": "; ".join(filter(None, [row["env"], steps, row["protocol"]])),
        "Source": f"{row['implementation']}: {row['source']}",
    }


def look_back_section(comparison: Comparison, name: str) -> Iterator[Block]:
    """Whatever the run folders hold. The report itself never plays an agent."""
    lines = [
        (figures.Series(f"{entry.label}, seed {run.seed}", entry.architecture), record)
        for entry in comparison.entries
        for run in entry.runs
        if (record := stored_look_back(run))
    ]
    if not lines:
        return
    yield Heading(3, "How far back the agent looks")
    for series, record in lines:
        yield Paragraph(f"{series.label}{', greedy' * record.greedy}: {sentences(record)}")
    description = f"Return against the steps of history allowed on {comparison.title}"
    yield figures.block(f"{name}-look-back", description, figures.look_back(comparison.title, lines))
    rows = [
        {"Agent": series.label, "Steps of history": str(steps or "all"), "Return (95% interval)": with_interval(score)}
        for series, record in lines
        for steps, score in record.means().items()
    ]
    yield Table(rows, f"{name}-look-back")


def task_section(comparison: Comparison, advice: Advice, name: str) -> Iterator[Block]:
    """`name` begins the names of its figures' files."""
    title, entries = comparison.title, comparison.entries
    yield Heading(2, title)
    yield from (Paragraph(answer.long, "advice") for answer in advice if answer.long)
    yield from (Paragraph(caution, "caveat") for caution in cautions(comparison))
    yield from (Paragraph(caveat, "note") for caveat in caveats(comparison))
    curves = figures.learning_curves(title, entries, comparison.baseline)
    yield figures.block(f"{name}-curves", f"Return against steps and against wall time on {title}", curves)
    yield Table(list(return_rows(comparison)), f"{name}-returns")
    yield from look_back_section(comparison, name)

    yield Heading(3, "Cost")
    mixed = len({entry.hardware for entry in entries}) > 1
    yield Table([cost_row(entry, mixed) for entry in entries], f"{name}-cost")
    if note := on_kernels({entry.label: entry.timed[0] for entry in entries}):
        yield Paragraph(note, "note")
    if not mixed:
        yield Paragraph(f"Hardware: {entries[0].hardware}.", "note")
    costs = figures.return_against_cost(title, entries, comparison.baseline)
    yield figures.block(f"{name}-cost", f"Final return against time, latency and memory on {title}", costs)

    best = comparison.best
    if rows := [published_row(entry, row) for entry in entries for row in published_for(entry, entry is best)]:
        yield from (Heading(3, "Beside published figures"), Table(rows))


def cells(columns: tuple[str, ...], estimate: Estimate | None) -> dict[str, float]:
    return dict(zip(columns, [estimate.value, *(estimate.wide_bounds or ())])) if estimate else {}


def csv_rows(comparison: Comparison) -> Iterator[dict[str, object]]:
    unequal = comparison.unequal_settings()
    for entry in comparison.entries:
        yield {
            "task": comparison.task,
            "gym_id": entry.settings["gym_id"],
            "total_timesteps": comparison.steps,
            "architecture": entry.architecture,
            "label": entry.label,
            "seeds": len(entry.runs),
            **cells(("final_return", "ci95_low", "ci95_high"), entry.final_return),
            "iqm": interquartile_mean([entry.returns]).value,
            **{name: entry.cost(name) for name in ("sps", *COSTS)},
            "train_minutes": entry.minutes,
            "hardware": entry.hardware,
            "backend": entry.timed[0].backend,
            "settings": describe_settings(entry.settings, unequal),
            "by_seed": ", ".join(f"seed {run.seed}: {run.final_return:g}" for run in entry.runs),
            **cells(SUCCESS_COLUMNS, entry.success_rate),
            **({"baseline": comparison.baseline.mean} if comparison.baseline else {}),
            **({"task_code": comparison.version} if comparison.version else {}),
        }
