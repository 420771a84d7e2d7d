"""Times one of our scripts, as its command line runs it."""

from __future__ import annotations

import gc
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch

from rightnet.assistant.batches.batch import Batch
from rightnet.stored.catalogue import import_users_script, load_script
from rightnet.stored.protocols import Json

from .clock import ENDLESS, Clock, TimeIsUp, peak_rss_gb
from .edits import write_edited

HANDLING = "metrics/handling_seconds"


def split_time(rows: list[Json], args: Json) -> Json:
    """Where the time went after the first of these rows of metrics.jsonl. A row holds the mean time of a call."""
    steps_per_update = args.get("train_frequency") or args["num_envs"] * args["num_steps"]
    acting = updating = 0.0
    for before, row in pairwise(rows):
        steps = row["global_step"] - before["global_step"]
        acting += row["metrics/inference_latency"] * steps / args["num_envs"]
        updating += row["metrics/training_time_per_update"] * steps / steps_per_update
    steps, seconds = (rows[-1][tag] - rows[0][tag] for tag in ("global_step", "metrics/train_seconds"))
    handling = {"handling_share": (rows[-1][HANDLING] - rows[0][HANDLING]) / seconds} if HANDLING in rows[0] else {}
    return handling | {
        "latency_ms": 1000 * acting / (steps / args["num_envs"]),
        "environment_share": 1 - (acting + updating) / seconds,
        "acting_share": acting / seconds,
        "update_share": updating / seconds,
    }


def timing_steps(envs: Any) -> Callable[[Json], None]:
    """Returns a function that adds to a row the seconds so far in `Envs.step`, other than the simulator's own."""
    seconds = 0.0

    def timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            nonlocal seconds
            began = time.perf_counter()
            result = function(*arguments, **keywords)
            seconds += sign * (time.perf_counter() - began)
            return result

        return call

    if isinstance(envs.vector, Batch):
        envs.vector.simulator.env.step = timed(envs.vector.simulator.env.step, -1)
    else:
        for task in map(as_made, envs.vector.envs):
            task.step = timed(task.step, -1)
            task.reset = timed(task.reset, -1)
    envs.step = timed(envs.step, 1)
    return lambda row: row.update({HANDLING: seconds})


def as_made(env: Any) -> Any:
    """What `gym.make` gave, under our own layers."""
    while type(env).__name__ == "Task" or type(env).__module__.startswith("rightnet."):
        env = env.env
    return env


def count_compilations() -> int:
    """How many functions Numba has compiled in this process, instead of finding them in its cache."""
    if not (numba := sys.modules.get("numba.core.dispatcher")):
        return 0
    kernels = [thing for thing in gc.get_objects() if issubclass(type(thing), numba.Dispatcher)]
    return sum(kernel.stats.cache_misses.total() for kernel in kernels)


def time_training(order: Json, clock: Clock) -> Json:
    """The clock is attached to the log that ends each iteration."""
    script: Any = load_script(order["script"])
    if order["edits"]:
        script = import_users_script(write_edited(Path(script.__file__), order["edits"]))
    result: Json = {}

    class TimedRun(script.Run):
        def __enter__(self) -> Self:
            super().__enter__()
            result.update(idle_rss_gb=peak_rss_gb(), parameters=sum(p.numel() for p in self.agent.parameters()))
            if isinstance(self.envs.vector, Batch) or order["times_handling"]:
                self.annotators.append(timing_steps(self.envs))
            return self

        def log(self, *args: object) -> None:
            super().log(*args)
            result["return"] = self.recent_return()
            clock.tick(self.meters.global_step)

    script.Run = TimedRun
    flags = [*order["flags"].split(), f"--device={order['device']}", f"--total-timesteps={ENDLESS}", "--run-dir=run"]
    with suppress(TimeIsUp):
        script.main(flags)
    config = json.loads(Path("run/config.json").read_text())
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    result |= {name: config[name] for name in ("versions", "git_commit", "hardware", "backend")}
    result |= {"compilations": count_compilations(), "threads": torch.get_num_threads()}
    return result | split_time(rows[clock.warm_up - 1 :], config["args"])
