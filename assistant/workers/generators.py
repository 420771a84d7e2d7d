"""Gives each environment its own copy of the global random generators: NumPy's, Python's and torch's.

Many tasks call `np.random.normal()` or `random.choice()`. On a shared generator, what one environment draws depends on
which others drew before it in the same process, so the number of workers would change the run. The same holds for
the generator of a space that the environments share, as they do an attribute of their class.
"""

from __future__ import annotations

import _random
import ctypes
import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rightnet.plumbing.task_seeds import spaces_of

WATCHED_STEPS = 100
States = tuple[Any, bytes, Any, torch.Tensor]  # NumPy's generator, Python's words and spare normal, and torch's state


@cache
def pythons_generator() -> tuple[Any, memoryview]:
    """The object behind `random`'s functions, and its state in memory. `getstate` takes as long as a fast step."""
    generator, header = random.seed.__self__, object.__basicsize__  # type: ignore[attr-defined]
    words = ctypes.c_char * (_random.Random.__basicsize__ - header)  # an index and 624 words, without pointers
    return generator, memoryview(words.from_address(id(generator) + header)).cast("B")


def get_states() -> States:
    """NumPy's part is the generator itself, which `set_states` puts back. Pickling makes a copy of it."""
    generator, words = pythons_generator()
    return get_bit_generator(), words.tobytes(), generator.gauss_next, torch.default_generator.get_state()


def set_states(states: States) -> None:
    generator, words = pythons_generator()
    numpys, words[:], generator.gauss_next, torchs = states
    set_bit_generator(numpys)
    torch.default_generator.set_state(torchs)


def shared_states() -> tuple[Any, ...]:
    """A whole copy, with the normal that NumPy keeps in hand, for another process."""
    return np.random.get_state(legacy=False), random.getstate(), torch.get_rng_state().numpy()


def set_shared_states(states: tuple[Any, ...]) -> None:
    np.random.set_state(states[0])
    random.setstate(states[1])
    torch.set_rng_state(torch.from_numpy(states[2]))


def keeping_shared(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, followed by putting the process's own generators back."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        shared = get_states()
        try:
            return function(*arguments, **keywords)
        finally:
            set_states(shared)

    return call


def parts_of(space: gym.Space) -> list[gym.Space]:
    """The space, and all those within it."""
    inner = getattr(space, "spaces", ())
    inner = inner.values() if isinstance(inner, dict) else inner
    return [space, *(part for each in inner for part in parts_of(each))]


class OwnGenerators(gym.Wrapper):
    """Puts its generators in place for each call, and leaves them there: call it through `keeping_shared`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.python, self.words = pythons_generator()
        self.steps_with_torch, self.seeded_torch_state = True, torch.get_rng_state()
        self.spaces = [part for space in spaces_of(env) for part in parts_of(space)]
        self.take_back()  # until a reset seeds them

    def put_in_place(self) -> None:
        set_states((self.numpy_state, self.python_state, self.spare_normal, self.torch_state))
        for space, generator in self.space_generators:
            space._np_random = generator

    def take_back(self) -> None:
        self.numpy_state, self.python_state, self.spare_normal, self.torch_state = get_states()
        self.space_generators = [(space, space._np_random) for space in self.spaces]

    def get_wrapper_attr(self, name: str) -> Any:
        value = super().get_wrapper_attr(name)
        return partial(keeping_shared(self.call), value) if name == "action_masks" and callable(value) else value

    def call(self, method: Callable[[], Any]) -> Any:
        self.put_in_place()
        result = method()
        self.take_back()
        return result

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is None:
            self.put_in_place()
        else:  # each gets another stream, and none gets that of the environment's np_random
            numpys, pythons, torchs = np.random.SeedSequence(seed, spawn_key=[1]).generate_state(3).tolist()
            set_bit_generator(np.random.MT19937(numpys))
            random.seed(pythons)
            self.seeded_torch_state = torch.default_generator.manual_seed(torchs).get_state()
        result = self.env.reset(seed=seed, options=options)
        self.take_back()
        return result

    def step(self, action: Any) -> Any:
        """`put_in_place` and `take_back` are written out, since calls would double the cost."""
        set_bit_generator(self.numpy_state)
        self.words[:] = self.python_state
        self.python.gauss_next = self.spare_normal
        for space, generator in self.space_generators:
            space._np_random = generator
        if self.steps_with_torch:
            torch.default_generator.set_state(self.torch_state)
        result = self.env.step(action)
        self.python_state = self.words.tobytes()
        self.spare_normal = self.python.gauss_next
        if self.steps_with_torch:
            self.torch_state = torch.default_generator.get_state()
        return result


class SparingStep:
    """A batch's `step` in the run's own process, which stops exchanging torch's generator if the task leaves it alone.

    That is most of the cost, and few tasks use it. One that begins late draws from the process's for a single step.
    """

    def __init__(self, step: Callable[[Any], Any], envs: list[OwnGenerators], on_late_draw: Callable[[], None]) -> None:
        self.step, self.envs, self.on_late_draw = step, envs, on_late_draw
        self.steps, self.is_sparing = 0, False

    def spare(self, is_sparing: bool) -> None:
        self.is_sparing = is_sparing
        for env in self.envs:
            env.steps_with_torch = not is_sparing

    def __call__(self, actions: Any) -> Any:
        self.steps += 1
        if self.steps == WATCHED_STEPS:
            self.spare(all(torch.equal(env.torch_state, env.seeded_torch_state) for env in self.envs))
        shared = get_states()
        try:
            return self.step(actions)
        finally:
            if self.is_sparing and torch.default_generator.get_state().numpy().tobytes() != shared[3].numpy().tobytes():
                self.spare(False)
                self.on_late_draw()
            set_states(shared)
