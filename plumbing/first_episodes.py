"""Scores a batch of environments by one episode of each."""

from __future__ import annotations

SCRIPTS = ("cql", "maml")


def first_episodes(ended: dict[str, list[float]], enders: list[int]) -> dict[str, list[float]]:
    """The totals of each environment's first episode. Were the later ones to count, short ones would count more often.

    `enders` holds the environment of each episode in `ended`. A measure that only some episodes report is kept whole.
    """
    firsts = [enders.index(env) for env in sorted(set(enders))]
    return {tag: [x[i] for i in firsts] if len(x) == len(enders) else x for tag, x in ended.items()}
