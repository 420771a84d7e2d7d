"""Finds the tasks whose episodes come in an order, such as those that walk through a list of cases.

Copies of such a task would repeat each other, so it is played in one new instance, which is seeded only once.
"""

from __future__ import annotations

import copy
import hashlib
import pickle
from contextlib import closing
from typing import Any

from rightnet.assistant.batches.registry import is_batched
from rightnet.stored.protocols import Script, ScriptArgs
from rightnet.stored.settings import portable

from .counters import Counters, keeping_counters
from .generators import own_generators
from .inputs import sample_legal
from .instances import can_reopen, closed_meanwhile, is_stock, on_offer

LONGEST_TRIAL = 1000  # steps
MOST_RESETS = 100
OTHER_SEEDS = range(1, 9)


def comes_in_order(script: Script, args: ScriptArgs, episodes: int = MOST_RESETS) -> bool:
    """Whether, within so many episodes, anything but its seed shapes one. A wrong yes costs only time."""
    if episodes < 2 or is_stock(script, args) or is_batched(script, args):
        return False
    with keeping_counters(script, args), own_generators(args.seed):
        vector: Any = script.make_vector_env(portable(args, num_envs=1))
        with closing(vector):
            try:
                return hasattr(vector, "envs") and shows_an_order(vector.envs[0], min(episodes, MOST_RESETS))
            except Exception:  # its list may have run out; a fault in the task will be met again, and explained
                return True


def shows_an_order(task: Any, resets: int) -> bool:
    first = trace(task, 0)
    opening = first[:1]
    if trace(task, 0) != first:
        return True
    # Each case may come several times before the next.
    if any(trace(task, 0, steps=0) != opening for _ in range(resets)) or trace(task, 0) != first:
        return True
    if any(trace(task, seed, steps=0) != opening for seed in OTHER_SEEDS) or trace(task, 1) != first:
        return False
    # Every seed gives the same episode. So either all episodes are alike, or a seed goes back to the first case.
    return any(trace(task, None, steps=0) != opening for _ in range(resets - 1)) or trace(task, None) != first


def trace(task: Any, seed: int | None, steps: int = LONGEST_TRIAL) -> list[bytes]:
    """A digest of each step of an episode, always with the same random actions."""
    with own_generators(seed or 0):
        digests = [digest(task.reset(seed=seed)[0])]
        if steps:
            actions = copy.deepcopy(task.action_space)
            actions.seed(0)
        for _ in range(steps):
            obs, reward, terminated, truncated, _ = task.step(sample_legal(actions, task.legal()))
            digests.append(digest((obs, reward)))
            if terminated or truncated:
                break
    return digests


def digest(value: Any) -> bytes:
    return hashlib.sha256(pickle.dumps(value)).digest()


def start_over(script: Script, envs: Any, counters: Counters) -> None:
    """Go back to the first case, which setting `envs` up has used. `counters` are from before that."""
    if can_reopen(envs) and not on_offer:
        with closed_meanwhile(script, envs):
            counters.restore()


def spread_out(envs: Any, first: int = 0) -> None:
    """Skip cases, so that the batch's next episodes are those from `first` on."""
    for number, task in enumerate(getattr(envs.vector, "envs", ()), first):
        for _ in range(number):
            task.reset()
