"""Proof of memory: see which end of a line pays, then walk there with the cue hidden.

The task and its keyword names are those of `PocMemoryEnv` in
https://github.com/MarcoMeter/episodic-transformer-memory-ppo.
"""

import math
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

CUE_STEPS = 2  # the cue shows at the reset and after each of this many steps
STEP_COST = 0.1
WHITE, GREY, BLUE, GREEN, RED = (255, 255, 255), (190, 190, 190), (40, 90, 220), (40, 170, 80), (220, 60, 50)


def count_cells(step_size: float) -> int:
    """The number of moves from the centre to an end."""
    cells = 1 / step_size if isinstance(step_size, Real) and step_size > 0 else 0
    if not (2 <= cells < math.inf and math.isclose(cells, round(cells), rel_tol=1e-6)):
        raise ValueError(f"step_size={step_size!r} is not 1/n for a whole n >= 2; use a value such as 0.1 or 0.02")
    return round(cells)


def check_flag(name: str, value: bool) -> bool:
    """Refuse look-alikes such as the string "false", which Python would read as true."""
    if value not in (False, True):
        raise ValueError(f"{name}={value!r} is not a boolean; use True or False (in JSON, true or false unquoted)")
    return bool(value)


class ProofOfMemory(gym.Env[NDArray[np.float32], np.int64]):
    """A line from -1 to 1, of which one end pays and the other punishes.

    Observation: [left cue, position, right cue]; a cue is 1 (pays), -1 (punishes) or 0 (hidden).
    Actions: 0 moves left, 1 moves right.

    Args:
        step_size: the length of a move, 1/n for a whole n >= 2.
        freeze: ignore the actions of the first two steps, which then cost nothing.
        glob: start anywhere between the ends, not only within ±0.4.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(
        self, *, step_size: float = 0.1, freeze: bool = True, glob: bool = False, render_mode: str | None = None
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode={render_mode!r} is not supported; use 'rgb_array' or None")
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(-1.0, 1.0, (3,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self._end_cell = count_cells(step_size)  # cells run from -end_cell to end_cell
        self._end_reward = 1 + STEP_COST * (self._end_cell + 1)
        self._frozen_steps = CUE_STEPS if check_flag("freeze", freeze) else 0
        self._farthest_start = self._end_cell - 1 if check_flag("glob", glob) else self._end_cell * 2 // 5

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self._cell = int(self.np_random.integers(-self._farthest_start, self._farthest_start, endpoint=True))
        self._paying_side = 1 if self.np_random.random() < 0.5 else -1
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int | np.int64) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        if action not in (0, 1):
            raise ValueError(f"action={action!r} does not exist; use 0 (left) or 1 (right)")
        self._steps += 1
        if self._steps <= self._frozen_steps:
            return self._observe(), 0.0, False, False, {}
        side = 1 if action else -1
        self._cell += side
        terminated = abs(self._cell) == self._end_cell
        reward = self._end_reward * side * self._paying_side if terminated else -STEP_COST
        return self._observe(), reward, terminated, False, {}

    def _observe(self) -> NDArray[np.float32]:
        cue = self._paying_side if self._steps <= CUE_STEPS else 0
        return np.array((-cue, self._cell / self._end_cell, cue), np.float32)

    def render(self) -> Any:
        return draw(*self._observe()) if self.render_mode else None


def draw(left_cue: float, position: float, right_cue: float) -> NDArray[np.uint8]:
    """Draw an observation and no more, so that the task needs memory from pixels too."""
    frame = np.full((64, 448, 3), WHITE, np.uint8)

    def square(at: float, radius: int, colour: tuple[int, int, int]) -> None:
        x = 224 + round(200 * at)
        frame[32 - radius : 32 + radius, x - radius : x + radius] = colour

    frame[30:34, 24:424] = GREY
    for end, cue in ((-1, left_cue), (1, right_cue)):
        square(end, 16, {1: GREEN, -1: RED, 0: GREY}[int(cue)])
    square(position, 8, BLUE)
    return frame
