"""One measurement of the speed benchmark, as a process of its own: reads order.json, and writes result.json."""

from __future__ import annotations

if not __package__:
    import sys
    from pathlib import Path

    sys.path.insert(0, str(Path(__file__).parent))
    import cli

    sys.exit(cli.import_file(cli.ROOT / "scripts" / "speed_child.py").carry_out())

import json
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from .cli import load_script
from .protocols import Json
from .speed_clock import ENDLESS, Clock, TimeIsUp, peak_rss_gb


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


def time_script(order: Json, clock: Clock) -> Json:
    """Run the script from its command line, with the clock attached to the log that ends each iteration."""
    script: Any = load_script(order["script"])  # mypy cannot follow a class that is derived at run time
    result: Json = {}

    class TimedRun(script.Run):
        def __enter__(self) -> Self:
            super().__enter__()
            result.update(idle_rss_gb=peak_rss_gb(), parameters=sum(p.numel() for p in self.agent.parameters()))
            return self

        def log(self, *args: object) -> None:
            super().log(*args)
            clock.tick(self.meters.global_step)

    script.Run = TimedRun
    with suppress(TimeIsUp):
        script.main(
            [*order["flags"].split(), f"--device={order['device']}", f"--total-timesteps={ENDLESS}", "--run-dir=run"]
        )
    config = json.loads(Path("run/config.json").read_text())
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    about = {name: config[name] for name in ("versions", "git_commit", "hardware", "backend")}
    return result | about | split_time(rows[clock.warm_up - 1 :], config["args"])


def carry_out() -> None:
    order = json.loads(Path("order.json").read_text())
    clock = Clock(order["launched"], order["warm_up"], order["seconds"], order["device"])
    if order["peer"]:
        from .speed_peers import time_peer  # so that neither side pays for the other's imports

        result = time_peer(order, clock)
    else:
        result = time_script(order, clock)
    Path("result.json").write_text(json.dumps(result | clock.results()))
