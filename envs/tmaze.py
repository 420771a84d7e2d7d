"""T-maze: see a cue, be carried down a corridor, then turn the way the cue pointed.

The corridor walks itself, so there is nothing to explore, and the agent cannot store the cue in its own movement.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

WHITE, GREY, BLUE, GREEN = (255, 255, 255), (190, 190, 190), (40, 90, 220), (40, 170, 80)


class TMaze(gym.Env[NDArray[np.float32], np.int64]):
    """An episode is `length` steps whose actions are ignored, then one choice that pays 1 or 0.

    Observation: [cue, junction]. The cue is -1 (left) or 1 (right) at the reset and 0 afterwards;
    junction is 1 when the next action is the choice. Actions: 0 turns left, 1 turns right.

    Args:
        length: the number of steps from the cue to the junction.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(self, *, length: int = 8, render_mode: str | None = None) -> None:
        if isinstance(length, bool) or not isinstance(length, int | np.integer) or length < 1:
            raise ValueError(f"length={length!r} is not a positive integer; use a number of steps such as 8")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode={render_mode!r} is not supported; use 'rgb_array' or None")
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(np.array((-1, 0), np.float32), np.ones(2, np.float32))
        self.action_space = gym.spaces.Discrete(2)
        self._length = int(length)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self._paying_side = 1 if self.np_random.random() < 0.5 else -1
        self._chosen_side = 0
        self._cell = 0
        return self._observe(), {}

    def step(self, action: int | np.int64) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        if action not in (0, 1):
            raise ValueError(f"action={action!r} does not exist; use 0 (left) or 1 (right)")
        if self._cell < self._length:
            self._cell += 1
            return self._observe(), 0.0, False, False, {}
        self._chosen_side = 1 if action else -1
        return self._observe(), float(self._chosen_side == self._paying_side), True, False, {}

    def _visible_cue(self) -> int:
        return self._paying_side if self._cell == 0 else 0

    def _observe(self) -> NDArray[np.float32]:
        at_junction = self._cell == self._length and not self._chosen_side
        return np.array((self._visible_cue(), at_junction), np.float32)

    def render(self) -> Any:
        return draw(self._visible_cue(), self._cell / self._length, self._chosen_side) if self.render_mode else None


def draw(cue: int, progress: float, chosen_side: int) -> NDArray[np.uint8]:
    """Draw an upright T of one size for every length. The paying arm is green only while the cue shows."""
    frame = np.full((256, 160, 3), WHITE, np.uint8)

    def square(side: int, height: float, radius: int, colour: tuple[int, int, int]) -> None:
        x, y = 80 + 48 * side, 32 + int(np.ceil(192 * (1 - height)))  # rounded so that only height 1 is the junction
        frame[y - radius : y + radius, x - radius : x + radius] = colour

    frame[16:48, 16:144] = frame[48:240, 64:96] = GREY
    if cue:
        square(cue, 1, 16, GREEN)
    square(chosen_side, progress, 8, BLUE)
    return frame
