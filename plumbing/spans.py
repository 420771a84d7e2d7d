"""Sizes a memory's rollout and window from the task's episodes, so that a gradient reaches from end to start."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from .action_units import action_units
from .envs import Envs, set_up
from .lesson import Args
from .reach import random_step
from .seam import assistant

SCRIPTS = ("ppo_lstm", "ppo_mamba", "ppo_trxl", "ppo_core")
LEAST_SPAN = 16  # steps; a window is a multiple of this
LONGEST_ROLLOUT = 1024
LONGEST_WINDOW = 512
FEWEST_UPDATES = 30  # that a longer rollout must leave to a run
SIZED_SUITES = ("other", "popgym", "batched")  # the others' episodes are known, and their presets suit them


class Open(int):
    """A default that the task's episodes may still change. A run's records get a copy, which is a plain number."""

    def __deepcopy__(self, memo: Any) -> int:
        return int(self)


def leave_open(args: Args, flags: list[str], suite: str) -> Args:
    given = {word.partition("=")[0][2:].replace("-", "_") for word in flags}
    if suite in SIZED_SUITES and "num_steps" not in given:
        for name in {"num_steps", "num_envs", "trxl_memory_length"} & vars(args).keys() - given:
            setattr(args, name, Open(getattr(args, name)))
    return args


def choose_spans(length: int, lengths_vary: bool, usual: Any, longest: int = LONGEST_ROLLOUT) -> dict[str, int]:
    """A rollout of one and a half episodes, so that many lie whole in one, and a window of one episode.

    Episodes whose length varies may grow as the agent learns, so for them neither is made shorter than usual.
    """
    least_rollout = usual.num_steps if lengths_vary else 4 * LEAST_SPAN
    least_window = getattr(usual, "trxl_memory_length", 64) if lengths_vary else LEAST_SPAN
    rollout = 2 ** math.ceil(math.log2(max(1.5 * length, 1)))
    window = LEAST_SPAN * math.ceil(length / LEAST_SPAN)
    return {
        "num_steps": max(least_rollout, min(rollout, longest)),
        "trxl_memory_length": max(least_window, min(window, LONGEST_WINDOW)),
    }


def fewer_envs(usual: Any, rollout: int) -> int:
    """A long rollout would leave a short run few updates, so it gets fewer environments, down to eight."""
    count = usual.num_envs
    while count * rollout > 2 * usual.batch_size and count >= 16 and count % (2 * usual.num_minibatches) == 0:
        count //= 2
    return count


def longest_rollout(usual: Any, batch: float, may_drop_envs: bool = True) -> int:
    """The longest whose batch is within `batch` steps, or else the usual one."""
    rollout = LONGEST_ROLLOUT
    while rollout > usual.num_steps:
        count = fewer_envs(usual, rollout) if may_drop_envs else usual.num_envs
        if count * rollout <= batch:
            return rollout
        rollout //= 2
    return usual.num_steps


def episode_length(envs: Envs, most_steps: int) -> int:
    """The length that 95% of random episodes keep within, or 0 unless the task itself ends most of them.

    An episode that a time limit cuts off tells nothing of how far a cue lies from its use.
    """
    count = envs.args.num_envs
    units = action_units(envs.ranges, np.ones(len(envs.ranges.radius)))
    rng = np.random.default_rng(0)  # every seed of a task gets the same answer
    envs.vector.reset(seed=list(range(count)))
    lengths = np.zeros(count, int)  # of each environment's first episode, if the task ended it
    is_first = np.ones(count, bool)
    for step in range(1, most_steps + 1):
        _, terminated, truncated = random_step(envs, units, rng)
        lengths[is_first & terminated] = step
        is_first &= ~(terminated | truncated)
        if np.count_nonzero(is_first | (lengths > 0)) <= count / 2 or not is_first.any():
            break
    envs.ended.clear()
    if np.count_nonzero(lengths) <= count / 2:
        return 0
    lengths[is_first] = most_steps
    return math.ceil(np.percentile(lengths[lengths > 0], 95))


def is_to_be_sized(args: Any) -> bool:
    return isinstance(args.num_steps, Open) and affordable_rollout(args) > args.num_steps


def affordable_rollout(args: Any) -> int:
    return longest_rollout(args, args.total_timesteps / FEWEST_UPDATES, isinstance(args.num_envs, Open))


def fitted_spans(args: Any, length: int) -> dict[str, int]:
    """The open settings that change for episodes of this length."""
    spans = choose_spans(length, True, args, affordable_rollout(args))
    spans["num_envs"] = fewer_envs(args, spans["num_steps"])
    usual = {name: size for name, size in vars(args).items() if isinstance(size, Open)}
    return {name: int(size) for name, size in spans.items() if name in usual and size != usual[name]}


def measure_episodes(envs: Envs) -> int:
    with assistant().keeping_counters(envs.args):
        return episode_length(envs, 2 * affordable_rollout(envs.args))


def set_up_for_memory(args: Args) -> Envs:
    """`set_up`, which also changes `args` to span the task's episodes, unless the command line gave --num-steps."""
    envs = set_up(args)
    length = measure_episodes(envs) if is_to_be_sized(args) else 0
    fitted = fitted_spans(args, length)
    if not fitted:
        return envs
    flags = " ".join(f"--{name.replace('_', '-')} {size}" for name, size in fitted.items())
    vars(args).update(fitted)
    is_short = vars(args)["num_steps"] < length
    caveat = ". Gradients still span less than an episode: --num-steps sets a longer rollout" if is_short else ""
    print(f"note: a random episode lasts up to {length:,} steps, so this run has {flags}{caveat}", file=sys.stderr)
    envs.vector.close()
    assistant().check_settings(args)
    callers_defaults = envs.callers_defaults
    envs = set_up(args)
    envs.callers_defaults = callers_defaults
    return envs
