"""Pools what several actors learn about a task's units, so that all of them scale it alike.

`known` is a saved state of the learner's. `before` and `after` are an actor's, round one rollout.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .rewards import centre

SCRIPTS = ("impala", "apex_dqn")
Saved = dict[str, Any]  # a state_dict


def pool(envs: Any, report: dict[str, Any]) -> None:
    """Add what an actor's report tells of the units to the learner's environments."""
    before, after = report["envs_before"], report["envs"]
    for name, stats in envs.normalisers.items():
        key = f"{name}_stats"
        if name in report["held"]:  # it takes the rows themselves to tell outliers
            for batch in report["held"][name]:
                stats.update(batch)
        elif after[key]["count"] > before[key]["count"]:
            stats.load_state_dict(pool_moments(stats.state_dict(), before[key], after[key]))
    envs.ceiling.largest = np.maximum(envs.ceiling.largest, after["ceiling"]["largest"])
    envs.ceiling.count += after["ceiling"]["count"] - before["ceiling"]["count"]

    rollout = report["rollout"]
    if hasattr(envs, "note_rewards"):  # the rollout's rewards are raw
        terminated = rollout["dones"] & ~rollout["cut_off"]
        lengths = np.array(after["centring"]["lengths"]) if envs.centres else None
        envs.note_rewards(rollout["rewards"].ravel(), terminated.ravel(), lengths)
        return
    envs.centring = pool_centring(envs.centring, before["centring"], after["centring"], envs.args)
    excess = after["centring"]["offset"] - envs.centring["offset"]
    if excess and not envs.args.norm_reward:  # the order went out before the learner's offset had settled
        rollout["rewards"] = rollout["rewards"] + excess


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


def pool_centring(known: Saved, before: Saved, after: Saved, args: Any) -> Saved:
    """The constant part of the rewards comes from the first that reach the learner, whichever actor they are from."""
    ends = known["ends"] + after["ends"][len(before["ends"]) :]
    pooled = known | {"ends": ends[:1000], "bonus": after["bonus"]}  # the actor's sample began with the learner's
    if after["rewards"]:
        rewards = np.array(after["rewards"][len(before["rewards"]) :])
        centre(rewards, np.zeros(len(rewards), bool), np.array(after["lengths"]), pooled, args)
    return pooled
