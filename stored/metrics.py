"""Boil a run's metrics.jsonl down to what a report needs: a short curve, and a few figures of the run's end."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

CURVE_POINTS = 100
RECENT_EPISODES = 100
DAMAGE = (ValueError, RecursionError, msgspec.DecodeError)

Return = Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)]  # so that its square is finite
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e100)]


class Row(msgspec.Struct, gc=False, omit_defaults=True):
    global_step: Amount
    seconds: Amount = msgspec.field(name="metrics/train_seconds")
    episodic_return: Return | None = msgspec.field(name="charts/episodic_return", default=None)
    episodic_length: Amount | None = msgspec.field(name="charts/episodic_length", default=None)
    success: Return | None = msgspec.field(name="charts/is_success", default=None)
    kl: float | None = msgspec.field(name="losses/approx_kl", default=None)


class Curve(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray


class Metrics(msgspec.Struct, omit_defaults=True):
    """The first three fields are the curve."""

    steps: list[Amount]
    seconds: list[Amount]
    returns: list[Return]
    success_rate: Return | None = None  # at the run's end, if its task gives `is_success`
    episode_length: Amount | None = None  # at the run's end
    update_kl: float | None = None  # how far an update moved the policy: the median of `approx_kl`
    damaged_lines: int = 0

    def __post_init__(self) -> None:
        if not 0 < len(self.steps) == len(self.seconds) == len(self.returns):
            raise ValueError("lacks some of the run")
        if (np.diff(self.steps) <= 0).any():
            raise ValueError("has its steps out of order")

    def curve(self) -> Curve:
        return Curve(np.array(self.steps, float), np.array(self.seconds), np.array(self.returns))

    def as_lines(self, last_step: int, seconds: float) -> bytes:
        """A metrics.jsonl from which `read_metrics` gets this again. A row at the run's end shows it to be whole."""
        rows = [Row(round(step), *point) for step, *point in zip(self.steps, self.seconds, self.returns)]
        rows[-1].success = self.success_rate
        rows[-1].episodic_length = self.episode_length
        rows[-1].kl = self.update_kl
        if rows[-1].global_step < last_step:
            rows.append(Row(last_step, seconds))
        return msgspec.json.Encoder().encode_lines(rows)


def read_lines(text: bytes) -> list[Row | None]:
    """None stands for a damaged line."""
    decoder = msgspec.json.Decoder(Row)
    with suppress(*DAMAGE):
        return [*decoder.decode_lines(text)]  # all at once is faster
    lines: list[Row | None] = []
    for line in filter(bytes.strip, text.splitlines()):
        try:
            lines.append(decoder.decode(line))
        except DAMAGE:
            lines.append(None)
    return lines


def read_metrics(text: bytes, last_step: int) -> Metrics:
    """A damaged line is passed over. Raises ValueError if the rest is not the whole of a run to `last_step`."""
    lines = read_lines(text)
    rows = [row for row in lines if row is not None]
    damaged_lines = len(lines) - len(rows)
    steps = [0, *(row.global_step for row in rows)]
    lost_steps = np.diff(steps).max(initial=0) if lines[-1:] == [None] else 0
    points = np.array([(r.global_step, r.seconds, r.episodic_return) for r in rows if r.episodic_return is not None])
    if not len(points) or steps[-1] + lost_steps < last_step:
        raise ValueError("lacks some of the run")
    if (np.diff(points[:, 0]) <= 0).any():
        raise ValueError("has its steps out of order")

    kls = [row.kl for row in rows if row.kl is not None]
    steps, seconds, returns = thinned(points).T.tolist()
    median_kl = float(np.median(kls)) if kls else None
    return Metrics(steps, seconds, returns, success_rate(rows), episode_length(rows), median_kl, damaged_lines)


def thinned(points: np.ndarray) -> np.ndarray:
    """The first of the points [n, 3] as it is, and then their means over equal stretches of the run."""
    if len(points) <= CURVE_POINTS + 1:
        return points
    stretch = np.ceil(CURVE_POINTS * points[1:, 0] / points[-1, 0])
    firsts = np.append(0, 1 + np.unique(stretch, return_index=True)[1])
    return np.add.reduceat(points, firsts) / np.diff(firsts, append=len(points))[:, None]


def success_rate(rows: list[Row]) -> float | None:
    if all(row.success is None for row in rows):
        return None
    rows = [row for row in rows if row.episodic_return is not None or row.success is not None]
    return recent_mean(rows, [row.success for row in rows])


def episode_length(rows: list[Row]) -> float | None:
    rows = [row for row in rows if row.episodic_length]
    return recent_mean(rows, [row.episodic_length for row in rows])


def recent_mean(rows: list[Row], values: list[float | None]) -> float | None:
    """Over the last rows that hold about 100 episodes. A row's episodes are its steps over their length."""
    episodes = total = 0.0
    for index in reversed(range(len(rows))):
        row, value = rows[index], values[index]
        if episodes >= RECENT_EPISODES:
            break
        if value is not None:
            steps = row.global_step - (rows[index - 1].global_step if index else 0)
            count = max(steps / row.episodic_length, 1) if row.episodic_length else 1
            episodes += count
            total += count * value
    return total / episodes if episodes else None
