"""Writes a run's metrics."""

from __future__ import annotations

import json
import math
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from .files import write_atomically
from .lesson import Args


def cut_metrics(path: Path, step: int) -> list[dict[str, Any]]:
    """Cut metrics.jsonl back to a checkpoint's step, and return its rows. A damaged line before the cut stays."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows = []
    kept = 0
    for number, line in enumerate(lines, 1):
        with suppress(Exception):  # each kind of damage raises an error of its own
            row = json.loads(line)
            if as_event(row, 0).step <= step:
                rows.append(row)
                kept = number
    write_atomically(path, b"".join(line + b"\n" for line in lines[:kept]))
    return rows


def show_return(score: float) -> str:
    """Two decimals, or three digits of a return that those would hide or drown."""
    return f"{score:.2f}" if score == 0 or 0.1 <= abs(score) < 1e6 else f"{score:.3g}"


def as_event(row: dict[str, Any], began: float) -> Event:
    """A row of metrics as TensorBoard stores it."""
    event = Event(step=row["global_step"], wall_time=began + row["metrics/train_seconds"])
    for tag in row.keys() - {"global_step"}:
        event.summary.value.add(tag=tag, simple_value=float(row[tag]))
    return event


class Logger:
    """Sends each row of metrics to metrics.jsonl, which is the record, to TensorBoard and to the progress display."""

    def __init__(self, args: Args, folder: Path, step: int, closing: ExitStack) -> None:
        rows = cut_metrics(folder / "metrics.jsonl", step)
        self.file = closing.enter_context((folder / "metrics.jsonl").open("ab"))

        # TensorBoard's copy is written anew. SummaryWriter would use a thread, where a full disk cannot be caught.
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()
        self.board = closing.enter_context((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self.began = time.time() - (rows[-1]["metrics/train_seconds"] if rows else 0)
        for row in rows:
            self.plot(row)

        self.total = args.total_timesteps
        self.printed_at = -math.inf
        self.bar = tqdm(total=self.total, initial=step, unit=" steps", unit_scale=True, disable=None, smoothing=0.1)
        closing.enter_context(self.bar)

    def say(self, text: str, file: Any = None) -> None:
        with suppress(OSError):  # Ctrl-C also ends the `tee` that reads this, and the run has yet to save
            print(text, file=file, flush=True)

    def plot(self, row: dict[str, Any]) -> None:
        RecordWriter(self.board).write(as_event(row, self.began).SerializeToString())
        self.board.flush()

    def write(self, row: dict[str, Any], recent_return: float | None) -> None:
        self.file.write(json.dumps(row).encode() + b"\n")
        self.file.flush()
        self.plot(row)
        self.show_progress(row["global_step"], row["charts/SPS"], recent_return)

    def show_progress(self, step: int, speed: float, recent_return: float | None) -> None:
        """A bar on a terminal, and elsewhere a line every ten seconds."""
        score = "return -" if recent_return is None else f"return {show_return(recent_return)}"
        if not self.bar.disable:
            self.bar.set_description_str(score, refresh=False)
            self.bar.update(step - self.bar.n)
        elif time.monotonic() > self.printed_at + 10:
            left = tqdm.format_interval((self.total - step) / speed)
            self.say(f"step {step:,} of {self.total:,}, {score}, {speed:,.0f} steps/s, {left} left")
            self.printed_at = time.monotonic()
