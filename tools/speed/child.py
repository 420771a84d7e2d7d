"""One measurement of the speed benchmark, as a process of its own: reads order.json, and writes result.json."""

from __future__ import annotations

if not __package__:
    import sys
    from pathlib import Path

    sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
    import cli

    del sys.path[0]
    del __file__  # or a worker that multiprocessing spawns would run this file again
    sys.exit(cli.load("tools.speed.child").carry_out())

import gc
import importlib
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch

from rightnet.stored.catalogue import load_script
from rightnet.stored.protocols import Json

from .cases import LEANRL
from .clock import ENDLESS, Clock, TimeIsUp, peak_rss_gb
from .earlier import load_earlier, loaded_files


def split_time(rows: list[Json], args: Json) -> Json:
    """Where the time went after the first of these rows of metrics.jsonl. A row holds the mean time of a call."""
    steps_per_update = args.get("train_frequency") or args["num_envs"] * args["num_steps"]
    acting = updating = 0.0
    for before, row in pairwise(rows):
        steps = row["global_step"] - before["global_step"]
        acting += row["metrics/inference_latency"] * steps / args["num_envs"]
        updating += row["metrics/training_time_per_update"] * steps / steps_per_update
    steps, seconds = (rows[-1][tag] - rows[0][tag] for tag in ("global_step", "metrics/train_seconds"))
    return {
        "latency_ms": 1000 * acting / (steps / args["num_envs"]),
        "environment_share": 1 - (acting + updating) / seconds,
        "acting_share": acting / seconds,
        "update_share": updating / seconds,
    }


def time_task(task: Any, clock: Clock) -> None:
    """Have the clock add up the time inside this class's step and reset."""

    def timed(method: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            began = time.perf_counter()
            result = method(*args, **kwargs)
            clock.task_seconds = time.perf_counter() - began + (clock.task_seconds or 0)
            return result

        return call

    task.step, task.reset = timed(task.step), timed(task.reset)


def import_task(name: str) -> Any:
    """The class `module:Class`, from the working folder."""
    module, _, task = name.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    return getattr(importlib.import_module(module), task)


def count_compilations() -> int:
    """How many functions Numba has compiled in this process, instead of finding them in its cache."""
    if not (numba := sys.modules.get("numba.core.dispatcher")):
        return 0
    kernels = [thing for thing in gc.get_objects() if issubclass(type(thing), numba.Dispatcher)]
    return sum(kernel.stats.cache_misses.total() for kernel in kernels)


def time_script(script: Any, order: Json, clock: Clock) -> Json:
    """Run the script from its command line, with the clock attached to the log that ends each iteration."""
    result: Json = {}

    class TimedRun(script.Run):
        def __enter__(self) -> Self:
            super().__enter__()
            result.update(idle_rss_gb=peak_rss_gb(), parameters=sum(p.numel() for p in self.agent.parameters()))
            return self

        def log(self, *args: object) -> None:
            super().log(*args)
            result["return"] = self.recent_return()
            clock.tick(self.meters.global_step)

    script.Run = TimedRun
    if order["timed_task"]:
        time_task(import_task(order["timed_task"]), clock)
    with suppress(TimeIsUp):
        script.main(
            [*order["flags"].split(), f"--device={order['device']}", f"--total-timesteps={ENDLESS}", "--run-dir=run"]
        )
    config = json.loads(Path("run/config.json").read_text())
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    about = {name: config[name] for name in ("versions", "git_commit", "hardware", "backend")}
    about["compilations"] = count_compilations()
    return result | about | split_time(rows[clock.warm_up - 1 :], config["args"])


def carry_out() -> None:
    order = json.loads(Path("order.json").read_text())
    clock = Clock(order["launched"], order["warm_up"], order["seconds"], order["device"], order["iterations"])
    if order["peer"]:
        module = ".leanrl" if order["peer"] == LEANRL else ".peers"
        result = importlib.import_module(module, __package__).time_peer(order, clock)  # only a peer pays for this
    elif order["earlier"]:
        root = Path(order["earlier_root"])
        result = time_script(load_earlier(root, order["script"]), order, clock)
        result["loaded"] = loaded_files(root)
    else:
        result = time_script(load_script(order["script"]), order, clock)
    Path("result.json").write_text(json.dumps(result | clock.results() | {"threads": torch.get_num_threads()}))
