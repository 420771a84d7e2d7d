"""One measurement, as a process of its own: reads order.json, and writes result.json."""

from __future__ import annotations

import json
from pathlib import Path

from .cases import JAX_PEER, LEANRL, POMDP_PEER
from .clock import Clock


def main(argv: list[str]) -> None:
    """Only the side that is timed gets imported. It alone counts toward the start-up and the memory."""
    order = json.loads(Path("order.json").read_text())
    if order["peer"] is None:
        from .ours import time_training
    elif order["peer"] == JAX_PEER:
        from .purejaxrl import time_training
    elif order["peer"] == LEANRL:
        from .leanrl import time_training
    elif order["peer"] == POMDP_PEER:
        from .pomdp_baselines import time_training
    else:
        from .sb3 import time_training
    clock = Clock(order["launched"], order["warm_up"], order["seconds"], order["device"], order["iterations"])
    result = time_training(order, clock)
    Path("result.json").write_text(json.dumps(result | clock.results()))
