"""Small tasks whose need for memory is known from how they are built. scripts/advise_check.py uses them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray


class Rounds(gym.Env[NDArray[np.float32], Any]):
    """An episode of a fixed number of steps. A task says how it begins, what it shows and what it pays."""

    steps, options, entries = 16, 2, 1

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.entries,), np.float32)
        self.action_space: Any = spaces.Discrete(self.options) if self.options else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.t, self.secret, self.shown = 0, int(self.np_random.integers(self.options or 1)), list[Any]()
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        reward = float(self.pay(action))
        self.t += 1
        return self.observe(), reward, self.t == self.steps, False, {}

    def observe(self) -> NDArray[np.float32]:
        self.shown.append(np.array(self.show(), np.float32).reshape(-1))
        return self.shown[-1]

    def show(self) -> Any:
        return self.np_random.standard_normal(self.entries)

    def pay(self, action: Any) -> Any:
        raise NotImplementedError


class Largest(Rounds):
    """No memory: name the largest of three numbers, which are drawn anew at each step."""

    options = entries = 3

    def pay(self, action: Any) -> Any:
        return action == self.shown[-1].argmax()


class Aim(Rounds):
    """No memory, and noisy pay: give the tanh of the number in view."""

    options = 0

    def pay(self, action: Any) -> Any:
        return -abs(action[0] - np.tanh(self.shown[-1][0])) + 0.3 * self.np_random.standard_normal()


class Gate(Rounds):
    """No memory, and nearly all that it shows is noise. Only the last step pays, for the sign of the first entry."""

    steps, entries = 8, 6

    def pay(self, action: Any) -> Any:
        return self.t == self.steps - 1 and action == (self.shown[-1][0] > 0)


class Trend(Rounds):
    """Two frames: say whether a random walk has just risen. It wraps round, so its place tells nothing of that."""

    entries = 2

    def show(self) -> Any:
        self.secret = int(self.np_random.integers(2))
        before = np.arctan2(*self.shown[-1]) if self.t else self.np_random.uniform(-np.pi, np.pi)
        return np.sin(before + self.secret - 0.5), np.cos(before + self.secret - 0.5)

    def pay(self, action: Any) -> Any:
        return self.t and action == self.secret


class LongCue(Rounds):
    """A long cue: the first step shows a side, and 40 steps later that side pays. Noise fills the way."""

    steps, entries = 41, 3

    def show(self) -> Any:
        return (2 * self.secret - 1) * (self.t == 0), self.t == self.steps - 1, self.np_random.standard_normal()

    def pay(self, action: Any) -> Any:
        return self.t == self.steps - 1 and action == self.secret


class Evidence(Rounds):
    """Many frames: each is a faint and noisy hint of the side that pays at the end."""

    steps, entries = 24, 2

    def show(self) -> Any:
        return 0.4 * (2 * self.secret - 1) + self.np_random.standard_normal(), self.t == self.steps - 1

    def pay(self, action: Any) -> Any:
        return self.t == self.steps - 1 and action == self.secret


class Arms(Rounds):
    """The reward is needed: one of three arms pays nine times in ten, and the others once. Nothing shows which."""

    steps, options = 20, 3

    def show(self) -> Any:
        return self.t / self.steps

    def pay(self, action: Any) -> Any:
        return self.np_random.random() < (0.9 if action == self.secret else 0.1)


class Lottery(Rounds):
    """Nothing can be learned: the pay is noise."""

    def pay(self, action: Any) -> Any:
        return self.np_random.standard_normal()


# What advice.json should give as needs_memory and needs_action_and_reward. Where nothing can be learned, no amount of
# training can tell that from a task that is too hard, so the right answer is "open".
ANSWERS = {
    Largest: ("no", False),
    Aim: ("no", False),
    Gate: ("no", False),
    Trend: ("yes", False),
    LongCue: ("yes", False),
    Evidence: ("yes", False),
    Arms: ("yes", True),
    Lottery: ("open", False),
}
for task in ANSWERS:
    gym.register(f"Known{task.__name__}-v0", f"{__name__}:{task.__name__}")
