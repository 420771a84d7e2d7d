"""Pools what several actors learn about a task's units, so that all of them scale it alike.

Each function takes three saved states: the learner's `known`, and an actor's `before` and `after` a rollout.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .rewards import centre

SCRIPTS = ("impala", "apex_dqn")
Saved = dict[str, Any]  # a state_dict


def pool(known: Saved, before: Saved, after: Saved, args: Any) -> Saved:
    """The learner's Envs.state_dict, with what that rollout has added."""
    pooled = known | {"centring": pool_centring(known["centring"], before["centring"], after["centring"], args)}
    for name in known:
        if name.endswith("_stats") and after[name]["count"] > before[name]["count"]:
            states = known[name], before[name], after[name]
            pooled[name] = pool_moments(*states)
            if "ever" in after[name]:  # only Ape-X keeps ranges
                pooled[name] |= pool_ranges(*states, args.num_envs)
    return pooled


def pool_moments(known: Saved, before: Saved, after: Saved) -> Saved:
    """The sums are known + after - before. They are taken about a point within the data, which spares their digits."""
    origin = np.array(after["mean"])
    count = 0
    first = 0
    second = 0
    for state, sign in ((known, 1), (after, 1), (before, -1)):
        weight = sign * state["count"]
        distance = state["mean"] - origin
        count += weight
        first += weight * distance
        second += weight * (state["var"] + np.square(distance))
    shift = np.divide(first, count)
    return {"mean": origin + shift, "var": np.divide(second, count) - np.square(shift), "count": count}


def pool_ranges(known: Saved, before: Saved, after: Saved, num_envs: int) -> Saved:
    """Once the learner's early range has settled, it holds for every actor."""
    ends = np.concatenate([state["ever"] for state in (known, after) if "ever" in state])
    ever = np.array([ends.min(0), ends.max(0)])
    age = known.get("age", 0)
    steps = (after["count"] - before["count"]) // num_envs
    early = ever if age < 1000 else known["early"]
    return {"early": early, "ever": ever, "age": min(age + steps * min(num_envs, 10), 1000)}


def pool_centring(known: Saved, before: Saved, after: Saved, args: Any) -> Saved:
    """The constant part of the rewards comes from the first that reach the learner, whichever actor they are from."""
    ends = known["ends"] + after["ends"][len(before["ends"]) :]
    pooled = known | {"ends": ends[:1000], "bonus": after["bonus"]}  # the actor's sample began with the learner's
    if after["rewards"]:
        rewards = np.array(after["rewards"][len(before["rewards"]) :])
        centre(rewards, np.zeros(len(rewards), bool), np.array(after["lengths"]), pooled, args)
    return pooled
