"""The end of `advise`: report/advice.json, the report with the advice at its top, and the same in the terminal."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from pathlib import Path

from rightnet.stored.architectures import has_core, is_variant, short_name
from rightnet.stored.protocols import Json
from rightnet.stored.runs import Run
from rightnet.stored.secrets import without_secrets
from rightnet.tools.play.look_back import measure
from rightnet.tools.report.command import publish
from rightnet.tools.report.document import listed, printable
from rightnet.tools.report.look_back_record import LookBack, finding, stored_look_back
from rightnet.tools.sweep.flags import shell_command, split_flags
from rightnet.tools.sweep.jobs import write_json
from rightnet.tools.sweep.queue import Failure, say

from .clock import Clock
from .record import Record, gather
from .stages import Contestant, Field, mean_return, runs_in
from .verdict import Evidence, Verdict, decide
from .words import minutes_to_settle, sentences

MOST_NAMED = 5


def core_to_look_at(evidence: Evidence, verdict: Verdict) -> Run | None:
    """The best run of the best core."""
    cores = [runs for who, runs in evidence.finals.items() if has_core(who.architecture)]
    if not cores or verdict.reason in ("too short", "nothing learned"):
        return None
    runs = evidence.finals[verdict.best] if verdict.best and has_core(verdict.best.architecture) else None
    return max(runs or max(cores, key=mean_return), key=lambda run: run.final_return)


def look_back(run: Run, seconds: float) -> LookBack | None:
    try:
        with redirect_stdout(sys.stderr):
            task: Json = {name: run.settings.get(name) for name in ("gym_id", "core", "encoder")}
            return stored_look_back(run) or measure(run.folder, **task, seconds=seconds)
    except Exception as error:  # a user's task may raise anything, and the advice still stands
        say(printable(f"no look-back for {run.folder}: {error}"))
        return None


def with_look_back(evidence: Evidence, seconds: float) -> tuple[Evidence, list[str]]:
    """It is worth a sentence only if the task needs memory."""
    run = core_to_look_at(evidence, decide(evidence))
    if not run or not (record := look_back(run, seconds)):
        return evidence, []
    if not record.cut_at and not is_variant(run.architecture):  # an episode that is cut off may not have paid yet
        evidence = evidence._replace(history_gain=record.shortfall(record.windows[0]).value)
    words = f"How far back the trained {run.architecture} looks: {finding(record)}"
    return evidence, [words] if decide(evidence).needs_memory == "yes" else []


def words_for(field: Field, who: Contestant, steps: int) -> list[str]:
    """They train a final run again, under another name."""
    return plain_words(field.variant(who, steps).words)


def plain_words(words: list[str]) -> list[str]:
    flags = {flag.name: flag.words for flag in split_flags(words)}  # the last of each holds
    return [word for own in flags.values() for word in (own[:1] if own[1:] == ["True"] else own)]


def name_failures(failures: list[Failure]) -> list[str]:
    """Without their errors, which may echo a credential."""
    runs = listed([f"{short_name(job.variant.architecture)} on seed {job.seed}" for job, _ in failures[:MOST_NAMED]])
    more = f", among {len(failures)}" * (len(failures) > MOST_NAMED)
    return [f"These runs crashed or hung, and are not counted: {runs}{more}. Each has a log."] if failures else []


def conclude(field: Field, record: Record, clock: Clock, least_minutes: float, failures: list[Failure]) -> None:
    """With less than `least_minutes` in all, the finals would be too short to tell much."""
    evidence, on_history = with_look_back(gather(field, record.plan["rounds"]), clock.reserve / 4)
    verdict = decide(evidence)
    finals = runs_in(evidence.finals)
    more = minutes_to_settle(verdict, clock.total / 60, least_minutes)
    said = sentences(evidence, verdict, more, on_history)
    said += name_failures(failures)
    winner = None if verdict.reason == "nothing learned" else verdict.best
    steps = finals[0].settings["total_timesteps"] if winner else field.usual.total_timesteps
    who = winner or field.usually(field.cores()[0])
    words = words_for(field, who, steps)
    advice = {
        "algorithm": "ppo",
        "needs_memory": verdict.needs_memory,
        "needs_action_and_reward": verdict.needs_action_and_reward,
        "best": verdict.best and short_name(verdict.best.architecture),
        "cheapest": verdict.cheapest and short_name(verdict.cheapest.architecture),
        "converged": verdict.converged,
        "command": shell_command(who.architecture, without_secrets(words)),
        "reason": verdict.reason,
        "minutes": round(clock.spent() / 60, 1),
        "minutes_to_settle": more,
        "sentences": said,
        "task": field.seen._asdict(),
        "finals": [run.folder.relative_to(field.out).as_posix() for run in finals],
    }
    heading = "To train it:" if winner else "Meanwhile, this is a good start:"
    deliver(field.out, record, advice, heading, shell_command(who.architecture, words))


def deliver(out: Path, record: Record, advice: Json, heading: str, command: str) -> None:
    """Unlike the advice's, this `command` has its credentials."""
    record.plan["advice"] = advice  # which outlasts advice on another task in the same folder
    record.save(record.plan["seconds"])
    write_json(out / "report" / "advice.json", advice)
    publish(out, quiet=True)
    print("", *map(printable, advice["sentences"]), "", sep="\n")
    print(heading)
    print(f"  {command}")
    print(printable(f"The report is {out / 'report' / 'index.html'}."))
