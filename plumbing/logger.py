"""Writes a run's metrics."""

from __future__ import annotations

import importlib
import json
import math
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from .companions import diagnose
from .files import write_atomically
from .lesson import Args


class Logger:
    """Sends each row of metrics to metrics.jsonl, TensorBoard, W&B and the progress display."""

    def __init__(self, args: Args, folder: Path, run_id: str, step: int, closing: ExitStack) -> None:
        # metrics.jsonl is the record. Cut it back to the checkpoint's step, and write TensorBoard's copy anew.
        path, rows, end = folder / "metrics.jsonl", [], 0
        lines = path.read_bytes().splitlines() if path.exists() else []
        for number, line in enumerate(lines, 1):
            with suppress(Exception):  # a damaged line stays, unless it is after the cut
                event = Event(step=(row := json.loads(line))["global_step"])
                if event.step <= step and sum(row.values(), row["metrics/train_seconds"]):
                    rows.append(row)
                    end = number
        write_atomically(path, b"".join(line + b"\n" for line in lines[:end]))
        self.file = closing.enter_context(path.open("ab"))
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()
        # SummaryWriter would write from a thread, where a full disk cannot be caught.
        self.board = closing.enter_context((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self.began = time.time() - (rows[-1]["metrics/train_seconds"] if rows else 0)
        for row in rows:
            self.plot(row)
        self.wandb = None
        if args.track:
            names = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": folder.name, "id": run_id}
            self.wandb = run = importlib.import_module("wandb").init(**names, dir=folder.resolve(), resume="allow")
            closing.push(lambda kind, *_: run.finish(exit_code=int(kind is not None)))
            self.wandb.config.update(asdict(args), allow_val_change=True)
        self.total, self.printed_at = args.total_timesteps, -math.inf
        self.bar = tqdm(total=self.total, initial=step, unit=" steps", unit_scale=True, disable=None, smoothing=0.1)
        closing.enter_context(self.bar)

    def say(self, text: str, file: Any = None) -> None:
        with suppress(OSError):  # Ctrl-C also ends the `tee` that reads this, and the run has yet to save
            print(text, file=file, flush=True)

    def plot(self, row: dict[str, Any]) -> None:
        event = Event(step=row["global_step"], wall_time=self.began + row["metrics/train_seconds"])
        for tag in row.keys() - {"global_step"}:
            event.summary.value.add(tag=tag, simple_value=row[tag])
        RecordWriter(self.board).write(event.SerializeToString())
        self.board.flush()

    def write(self, row: dict[str, Any], recent_return: float | None) -> None:
        step, speed = row["global_step"], row["charts/SPS"]
        self.file.write(json.dumps(row).encode() + b"\n")
        self.file.flush()
        self.plot(row)
        if self.wandb:
            self.wandb.log(row, step=step, commit=True)  # W&B drops the steps that it has from before a resume
        score = "return -" if recent_return is None else f"return {recent_return:.2f}"
        if not self.bar.disable:
            self.bar.set_description_str(score, refresh=False)
            self.bar.update(step - self.bar.n)
        elif time.monotonic() > self.printed_at + 10:
            left = tqdm.format_interval((self.total - step) / speed)
            self.say(f"step {step:,} of {self.total:,}, {score}, {speed:,.0f} steps/s, {left} left")
            self.printed_at = time.monotonic()


def check_wandb(project: str = "") -> None:
    diagnose("check_wandb", project)
