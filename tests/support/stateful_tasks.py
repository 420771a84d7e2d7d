"""Tasks that allow one open instance, walk through a list of cases, or count in their class."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Plain(gym.Env):
    """Three steps that each show noise and pay `pay`. It notes how many of its kind have been open at once."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    observation_space = spaces.Box(-1, 1, (1,))
    open_now, most_open = [], [0]

    def __init__(self, render_mode=None, box=False, pay=1.0, length=3, **_):
        self.render_mode, self.pay, self.length = render_mode, pay, length
        self.action_space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)
        self.open_now.append(self)
        self.most_open[0] = max(self.most_open[0], len(self.open_now))

    def show(self):
        return np.float32([self.np_random.uniform(-1, 1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        assert self in self.open_now and self.steps < self.length
        self.steps += 1
        return self.show(), self.pay, self.steps == self.length, False, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8) if self.render_mode else None

    def close(self):
        if self in self.open_now:
            self.open_now.remove(self)


class Still(Plain):
    """All its episodes are alike."""

    def show(self):
        return np.float32([self.steps / 10])


class Rig(Plain):
    def __init__(self, **kwargs):
        if self.open_now:
            raise RuntimeError("the rig is already in use")
        super().__init__(**kwargs)


class Cases(Still):
    """Episode n lasts one step, and pays n // `repeats`. The case is hidden."""

    def __init__(self, repeats=1, rewinds=False, counts_ends=False, **kwargs):
        super().__init__(length=1, **kwargs)
        self.repeats, self.rewinds, self.counts_ends, self.count = repeats, rewinds, counts_ends, 0

    def reset(self, *, seed=None, options=None):
        self.count *= seed is None or not self.rewinds
        self.pay = self.count // self.repeats
        self.count += not self.counts_ends
        return super().reset(seed=seed)

    def step(self, action):
        self.count += self.counts_ends
        return super().step(action)


class NoisyCases(Cases):
    show = Plain.show


class SharedCases(Still):
    count = 0

    def reset(self, *, seed=None, options=None):
        self.length, self.pay = 1, SharedCases.count
        SharedCases.count += 1
        return super().reset(seed=seed)


class Course(Plain):
    """Pays the number of steps that all instances have taken."""

    taken = 0

    def step(self, action):
        Course.taken += 1
        self.pay = Course.taken
        return super().step(action)


for task in (Plain, Still, Rig, Cases, NoisyCases, SharedCases, Course):
    gym.register(f"Stateful{task.__name__}-v0", task)
