"""An agent's returns by the history that it was allowed, as its run folder stores them. This imports no torch."""

from __future__ import annotations

from typing import Annotated

import msgspec
import numpy as np

from rightnet.stored.metrics import Return
from rightnet.stored.runs import Run

from .document import number
from .intervals import Estimate, student_mean

PICTURE = "look_back.png"
ENOUGH, NEARLY_ENOUGH = 0.95, 0.75  # shares of what the whole history adds

Steps = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Returns = Annotated[list[Return], msgspec.Meta(min_length=1)]


class Window(msgspec.Struct):
    steps: Steps
    returns: Returns


class LookBack(msgspec.Struct):
    """Every list of returns has the same episodes, in the same order."""

    global_step: int  # of the checkpoint
    windows: Annotated[list[Window], msgspec.Meta(min_length=1)]  # from one step up
    unlimited: Returns
    history: Steps  # the most that there was to see: the longest episode, or a memoryless agent's stack
    greedy: bool = False
    cut_at: Steps | None = None  # the length at which episodes were cut off, if any was

    def __post_init__(self) -> None:
        if any(len(window.returns) != len(self.unlimited) for window in self.windows):
            raise ValueError("its windows differ in their episodes")

    def means(self) -> dict[int | None, Estimate]:
        """By the steps allowed. The last key, None, is for no limit."""
        returns = [*((window.steps, window.returns) for window in self.windows), (None, self.unlimited)]
        return {steps: student_mean(own) for steps, own in returns}

    def shortfall(self, window: Window) -> Estimate:
        return student_mean(np.subtract(self.unlimited, window.returns))

    def history_helps(self) -> bool:
        return (self.shortfall(self.windows[0]).low or 0) > 0

    def share(self, window: Window) -> float:
        """Of what the whole history adds to a single step, if it helps."""
        return 1 - self.shortfall(window).value / self.shortfall(self.windows[0]).value

    def is_enough(self, window: Window) -> bool:
        within_noise = (self.shortfall(window).low or 0) <= 0
        return self.share(window) >= (NEARLY_ENOUGH if within_noise else ENOUGH)

    def shortest_enough(self) -> Window | None:
        return next(filter(self.is_enough, self.windows), None) if self.history_helps() else None

    def needed(self) -> tuple[int, int] | None:
        """The agent uses more steps than the first number, and at most the second. None if history does not help."""
        if not self.history_helps():
            return None
        enough = window.steps if (window := self.shortest_enough()) else self.history
        return max((window.steps for window in self.windows if window.steps < enough), default=1), enough


def stored_look_back(run: Run) -> LookBack | None:
    """None if there is none, or it is damaged, or the run has been trained further since."""
    try:
        record = msgspec.convert(run.record and run.record.look_back, LookBack)
    except msgspec.ValidationError:
        return None
    return record if record.global_step == run.summary.global_step else None


def finding(record: LookBack) -> str:
    one, *_, whole = (number(mean.value) for mean in record.means().values())
    scores = f"the return is {one} with one step and {whole} with all"
    if not record.history_helps():
        return f"History makes no clear gain in {len(record.unlimited)} episodes: {scores}."
    if window := record.shortest_enough():
        share = min(record.share(window), 1)
        doubt = f", and {len(record.unlimited)} episodes cannot tell that from all of it" * (share < ENOUGH)
        return f"{window.steps} steps give {share:.0%} of what the whole history adds{doubt}: {scores}."
    longest = record.windows[-1].steps
    return f"The agent uses more than {longest} step{'s' * (longest > 1)} of history, of {record.history}: {scores}."


def sentences(record: LookBack) -> str:
    words = [finding(record)]
    if 2 * record.windows[-1].steps < record.history:
        words.append(f"Windows of more than {record.windows[-1].steps} did not fit in the time or the memory.")
    if record.cut_at:
        words.append(f"Episodes were cut off after {record.cut_at:,} steps.")
    return " ".join(words)
