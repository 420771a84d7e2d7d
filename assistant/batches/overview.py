"""What the start-up line says of a batched task."""

from __future__ import annotations

from gymnasium.vector import AutoresetMode

from .batch import Batch
from .simulator import GYMNASIUMS


def describe_batch(batch: Batch) -> str:
    simulator = batch.simulator
    if type(simulator.env) in GYMNASIUMS:
        return f"a batch of {batch.num_envs:,} that Gymnasium steps one by one"
    place = "" if simulator.device.type == "cpu" else f" on {simulator.device}"
    return f"its own batch of {batch.num_envs:,} in {simulator.library}{place} ({describe_resets(batch)})"


def describe_resets(batch: Batch) -> str:
    if batch.may_idle:
        return "it spends a step on each reset, which is not trained on"
    if batch.simulator.mode is not AutoresetMode.SAME_STEP:
        return "reset as each episode ends"
    return "it resets within a step, so a time limit is valued from info's final observation, or else the one before"
