"""The task's own measures: the numbers in the last `info` of an episode."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from .checked import NUMBERS, warn

LARGEST = float(np.finfo(np.float32).max)  # TensorBoard stores float32
MOST_MEASURES = 64
# The names under charts/ that the scripts log themselves. A task's measure of such a name gets the prefix task_.
OWN_NAMES = re.compile(
    r"SPS|learning_rate|epsilon|ent_coef|mean_value|model_epochs|policy_lag|actor_restarts|episodic_length"
    r"|(episodic|clipped|life|exploring|dataset)_return|(open_loop|last_frame|mean_frame)_error"
    r"|(imagined_)?(adaptation_delta|return_step_\d+)"
)


class Measures:
    """Adds the measures of each episode that ends to `envs.ended`, whose lists the run averages and logs."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self.tags: dict[str, str] = {}  # by the measure's name
        self.reports_success, self.is_full = False, False

    def record(self, final_infos: Mapping[int, object]) -> None:
        """Takes the last infos of one step's episodes, by environment, before `envs` has counted their returns."""
        ended = self.envs.ended
        for number, info in enumerate(final_infos.values()):
            measures = measures_of(info)
            success = measures.pop("is_success", None)
            self.reports_success |= success is not None
            if self.reports_success:  # many tasks give the key only when they succeed, so its absence is a failure
                successes = ended.setdefault("charts/is_success", [])
                earlier = len(ended.get("charts/episodic_return", ())) + number
                successes += [0.0] * (earlier - len(successes)) + [success or 0.0]
            for name, value in measures.items():
                if tag := self.tags.get(name) or self.new_tag(name):
                    ended.setdefault(tag, []).append(value)

    def new_tag(self, name: str) -> str | None:
        if len(self.tags) < MOST_MEASURES:
            self.tags[name] = f"charts/task_{name}" if OWN_NAMES.fullmatch(name) else f"charts/{name}"
            return self.tags[name]
        if not self.is_full:
            self.is_full = True
            warn(
                f"the task's infos hold more than {MOST_MEASURES} measures, so {name!r} and later ones are not logged: "
                "begin the keys that you can do without with an underscore"
            )
        return None


def measures_of(info: object) -> dict[str, float]:
    """The finite numbers and booleans in an info, by key. Those in a nested dict are named `outer/inner`."""
    return dict(named_numbers(info, depth=3))


def named_numbers(info: object, depth: int) -> list[tuple[str, float]]:
    if not isinstance(info, (dict, Mapping)) or not depth:
        return []
    found = []
    for key, value in info.items():
        if (name := name_of(key)) is None:
            continue
        if (number := as_number(value)) is not None:
            found.append((name, number))
        else:
            found += [(f"{name}/{inner}", x) for inner, x in named_numbers(value, depth - 1)]
    return found


@lru_cache(1024, typed=True)
def name_of(key: object) -> str | None:
    """A key as part of a tag. Private keys, and masks, have none."""
    if not isinstance(key, (str, numbers.Integral)):
        return None
    name = re.sub(r"[^\w./-]+", "_", str(key).strip())[:80]
    return name if name and not str(key).startswith("_") and name != "action_mask" else None


def as_number(value: Any) -> float | None:
    """One finite real number, which may be a boolean, or be alone in an array or a tensor."""
    if type(value) in NUMBERS:  # the usual case, and the rest is slow
        return float(value) if -LARGEST <= value <= LARGEST else None
    if hasattr(value, "item") and all(side == 1 for side in getattr(value, "shape", (0,))):
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and abs(value) <= LARGEST else None  # type: ignore[operator]
