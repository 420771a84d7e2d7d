"""The published returns that belong beside a comparison's."""

from __future__ import annotations

import csv
import re
from functools import cache
from pathlib import Path

from rightnet.stored.settings import Settings

from .groups import Entry

POPGYM_EPOCH = 65_536  # the steps in a batch of that paper's PPO. Its figure is the best batch's mean return


@cache
def published_returns() -> list[dict[str, str]]:
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file) if row["unit"] == "return"]


def game(gym_id: str) -> str:
    """The name without its version, so that LunarLander-v2 meets v3, and both ids of an Atari game meet."""
    return re.sub(r"^ALE/|(NoFrameskip)?-v\d+$", "", gym_id)


def is_sticky(settings: Settings) -> bool:
    if settings.get("sticky_actions") is None:
        return bool(re.search(r"^ALE/|NoFrameskip-v0$", settings["gym_id"]))
    return bool(settings["sticky_actions"])


def same_task(row: dict[str, str], settings: Settings) -> bool:
    """The same game, with the same masking, sticky actions, view and time limit."""
    terms, masked = row["protocol"].split("; "), settings["masked_indices"]
    view_and_limit = (3, 96) if "96-step limit" in terms else (None, None)
    return (
        game(row["env"]) == game(settings["gym_id"])
        and not settings["env_kwargs"]
        and (masked == [1, 3] if terms == ["masked"] else bool(masked) == ("masked" in terms))
        and is_sticky(settings) == ("sticky actions" in terms)
        and (settings.get("agent_view_size"), settings.get("max_episode_steps")) == view_and_limit
    )


def published_for(entry: Entry, is_best: bool = False) -> list[dict[str, str]]:
    """The best row of a comparison also meets the best of a paper's models."""
    algorithms = [entry.architecture, *["best of 13"] * is_best]
    rows = [row for row in published_returns() if row["algorithm"] in algorithms]
    return [row for row in rows if same_task(row, entry.settings)]
