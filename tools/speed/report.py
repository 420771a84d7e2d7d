"""The arithmetic and the Markdown tables of the speed benchmark.

A record is one measurement. Its `marks` are the ends of iterations, of which the first is the end of the warm-up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from statistics import median

from rightnet.stored.protocols import Json

from .cases import Case, Group, Job, jobs_of

Record = Json
Row = dict[str, str]  # a table's cells, by column
Figure = Callable[[Record], float | None]
BLANK = "–"
UNCACHED = "compiled kernels on its second try too, so its times include that: was fast/ edited, or is it read-only?"


def timed_steps(record: Record) -> int:
    return record["marks"][-1]["step"] - record["marks"][0]["step"]


def speed(record: Record, steps: int | None = None) -> float:
    """Steps a second, over all the timed iterations or over the first that make up `steps`."""
    first, *later = record["marks"]
    last = next(mark for mark in later if mark["step"] - first["step"] >= (steps or timed_steps(record)))
    return (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def peak_memory(record: Record) -> float | None:
    return record["marks"][-1]["peak_rss_gb"]


def added_memory(record: Record) -> float | None:
    """What training added to the peak. Most of a small run's memory is its libraries, which would hide any growth."""
    peak = peak_memory(record)
    return peak and peak - record["idle_rss_gb"]


def best_threads(records: list[Record]) -> int | None:
    """The thread count of the fastest measurement in the first repeat."""
    trials = [record for record in records if record["repeat"] == 0 and "error" not in record]
    return max(trials, key=speed)["threads"] if trials else None


def counted(job: Job | None, records: list[Record]) -> list[Record]:
    """The job's measurements, less the failures and the thread count that lost."""
    own = [record for record in records if job and record["name"] == job.name and "error" not in record]
    return [record for record in own if not record["peer"] or best_threads(own) in (record["threads"], None)]


def values(figure: Figure, records: list[Record]) -> list[float]:
    return [value for value in map(figure, records) if value is not None]


def spread(figure: Figure, records: list[Record], form: str) -> str:
    """The median over the repeats, and their range if there is one."""
    if not (found := values(figure, records)):
        return BLANK
    low, middle, high = (format(pick(found), form) for pick in (min, median, max))
    return middle if low == high else f"{middle} ({low}–{high})"


def ratio(figure: Figure, records: list[Record], baseline: list[Record]) -> float | None:
    above, below = values(figure, records), values(figure, baseline)
    return median(above) / median(below) if above and below and median(below) else None


def times(factor: float | None) -> str:
    return BLANK if factor is None else f"{factor:.2f}×"


def verdict(factor: float | None, target: float | None, failure: str = "**missed**") -> str:
    if target is None:
        return BLANK
    return f"{target:.3g}× " + ("not measured" if factor is None else "met" if factor >= target else failure)


def comparison_row(case: Case, records: list[Record]) -> Row:
    """With more steps a side learns more, and its episodes grow. So targets are judged on the steps that both made."""
    ours, theirs = counted(case.job, records), counted(case.baseline, records)
    shared = min(map(timed_steps, ours + theirs), default=0)
    equal = ratio(lambda record: speed(record, shared), ours, theirs)
    return {
        "Case": case.job.name,
        "Steps/s": spread(speed, ours, ",.0f"),
        "Baseline": case.baseline.name if case.baseline else BLANK,
        "Its steps/s": spread(speed, theirs, ",.0f"),
        "Ratio": times(ratio(speed, ours, theirs)),
        "Equal steps": f"{shared:,}" if equal else BLANK,
        "On equal steps": times(equal),
        "Floor": verdict(equal, case.floor),
        "Aim": verdict(equal, case.aim, "not reached"),
    }


def growth_row(case: Case, records: list[Record]) -> Row:
    grown, base = counted(case.job, records), counted(case.baseline, records)
    return {
        "Case": case.job.name,
        "Time per step": times(ratio(lambda record: 1 / speed(record), grown, base)),
        "Peak memory": times(ratio(peak_memory, grown, base)),
        "Memory added by training": times(ratio(added_memory, grown, base)),
        "Peak GPU memory": times(ratio(lambda record: record["peak_gpu_gb"], grown, base)),
    }


def long_run_row(case: Case, records: list[Record]) -> Row:
    def mark(fraction: float, field: str, form: str) -> str:
        def figure(record: Record) -> float | None:
            return record["marks"][round(fraction * (len(record["marks"]) - 1))][field]

        return spread(figure, counted(case.job, records), form)

    row = {"Case": case.job.name}
    for moment, fraction in (("Early", 0.1), ("Midway", 0.5), ("Late", 1)):
        row[f"{moment}: step"] = mark(fraction, "step", ",.0f")
        row[f"{moment}: peak GB"] = mark(fraction, "peak_rss_gb", ".3f")
    return row


def detail_row(job: Job, records: list[Record]) -> Row:
    own = counted(job, records)

    def field(name: str, form: str) -> str:
        return spread(lambda record: record.get(name), own, form)

    return {
        "Run": job.name,
        "Repeats": str(len(own)),
        "Steps/s": spread(speed, own, ",.0f"),
        "Start-up, s": spread(lambda record: record["marks"][0]["seconds"], own, ".1f"),
        "Acting, ms": field("latency_ms", ".3f"),
        "Peak GB": spread(peak_memory, own, ".2f"),
        "GPU GB": field("peak_gpu_gb", ".2f"),
        "Environment": field("environment_share", ".0%"),
        "Of which ours": field("handling_share", ".1%"),
        "Acting": field("acting_share", ".0%"),
        "Update": field("update_share", ".0%"),
        "Parameters": field("parameters", ",.0f"),
        "Return": field("return", ",.5g"),
        "Threads": field("threads", ".0f"),
        "Backend": ", ".join(own[0]["backend"].values()) if own and "backend" in own[0] else BLANK,
    }


def table(rows: list[Row]) -> str:
    """Markdown, without the columns that hold nothing."""
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] != BLANK for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))


def describe_group(name: str, group: Group, records: list[Record]) -> str:
    compare = growth_row if name == "growth" else comparison_row
    tables = [
        [compare(case, records) for case in group.cases if case.baseline],
        [long_run_row(case, records) for case in group.cases if name == "growth" and not case.baseline],
        [detail_row(job, records) for job in jobs_of(group)],
    ]
    failures = dict.fromkeys(f"- **{r['name']} failed**: {r['error']}" for r in records if "error" in r)
    compiling = dict.fromkeys(f"- **{r['name']}** {UNCACHED}" for r in records if r.get("compilations"))
    return paragraphs([f"## {group.title}", *map(table, tables), "\n".join(failures | compiling)])


def describe_machine(records: list[Record]) -> str:
    ours = next((record for record in records if "hardware" in record), None)
    if ours is None:
        return ""
    hardware = ours["hardware"]
    parts = [hardware["cpu"], f"{hardware['cores']} cores", hardware["gpu"], hardware["system"]]
    versions = {package: number for record in records for package, number in record.get("versions", {}).items()}
    versions |= {"commit": ours["git_commit"]} if ours["git_commit"] else {}
    software = ", ".join(f"{package} {number}" for package, number in versions.items())
    return f"Hardware: {', '.join(filter(None, parts))}.\nVersions: {software}."


LEGEND = """\
Figures are medians over the repeats, with their range. Steps/s counts whole iterations after the warm-up, and start-up
runs from the launch of the process to the end of the warm-up. Acting is for one batch. The environment's share is all
that is neither acting nor update, so it includes preprocessing, advantages and logging. Floors and aims are judged on
equal steps, which are those that both sides made."""


def describe(groups: dict[str, Group], records: list[Record]) -> str:
    by_group = {name: [record for record in records if record["group"] == name] for name in groups}
    sections = [describe_group(name, groups[name], own) for name, own in by_group.items() if own]
    return paragraphs([*sections, LEGEND, describe_machine(records)]) if sections else ""
