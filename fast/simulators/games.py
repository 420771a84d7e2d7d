"""Atari games of which none waits for another's reset, and which can be stepped a few at a time.

A reset takes as long as twenty steps, and ALE's own batch returns only when all its games have. So here each game has
an emulator and a thread to itself, and there are spare emulators. When a game is over, the spare that has waited
longest takes its place, already reset. The old emulator resets in its thread, and becomes the newest spare.

Which emulator plays which game depends on the actions alone, and not on timing, so a seed still fixes a run.
"""

import json
import os
import sys
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

Array = NDArray[Any]
FULL_STRENGTH = [1.0]  # of a paddle
NICENESS = 5  # of the emulators' threads, beyond the run's own
# With these settings, ALE's batch takes other actions, ends games elsewhere or places its threads.
ALES_OWN = {"continuous", "batch_size", "autoreset_mode", "life_loss_info", "num_threads", "thread_affinity_offset"}


def obstacle(args: Any) -> str | None:
    """The setting, if any, with which the games must share ALE's threads and wait for each other."""
    if args.threads:
        return "--threads sets ALE's own"
    names = sorted(ALES_OWN & json.loads(args.env_kwargs).keys())
    return f"--env-kwargs {names[0]} is for ALE's own batch" if names else None


class Games(VectorEnv):
    """Takes the arguments of `AtariVectorEnv`. A game that is over must be reset, by a mask or by `replace`."""

    def __init__(self, game: str, num_envs: int, **settings: Any) -> None:
        def make_emulators() -> list[Any]:
            give_way()
            count = num_envs + (num_envs + 1) // 2
            settings["num_threads"] = 1
            return [AtariVectorEnv(game, 1, **settings) for _ in range(count)]

        with ThreadPoolExecutor(1) as maker:
            singles = maker.submit(make_emulators).result()
        self.num_envs = num_envs
        self.single_observation_space = singles[0].single_observation_space
        self.single_action_space = singles[0].single_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.ale = [single.ale for single in singles]  # the emulators
        self.playing: list[Any] = []  # the emulator of each game
        self.spares: deque[Any] = deque()
        self.busy: set[Any] = set()  # the emulators whose result has yet to be fetched
        self.seeded: dict[Any, Any] = {}  # the first result of each emulator that has yet to play
        # What each game gave last.
        self.frames = np.zeros((num_envs, *singles[0].single_observation_space.shape), np.uint8)
        self.rewards = np.zeros(num_envs, np.int32)
        self.terminated = np.zeros(num_envs, bool)
        self.truncated = np.zeros(num_envs, bool)
        self.lives = np.zeros(num_envs, np.int32)

    def send(self, games: Iterable[int], actions: Array) -> None:
        """Set these games stepping, and return at once."""
        for game, action in zip(games, actions.tolist()):
            emulator = self.playing[game]
            emulator.send([action], FULL_STRENGTH)
            self.busy.add(emulator)

    def receive(self, games: Iterable[int]) -> None:
        """Wait for these games, and note what they give."""
        for game in games:
            emulator = self.playing[game]
            self.busy.remove(emulator)
            frame, reward, terminated, truncated, info = emulator.recv()
            self.frames[game] = frame
            self.rewards[game] = reward[0]
            self.terminated[game] = terminated[0]
            self.truncated[game] = truncated[0]
            self.lives[game] = info["lives"][0]

    def replace(self, games: Iterable[int]) -> None:
        """Begin new games in place of these, which are over."""
        for game in games:
            retired = self.playing[game]
            retired.send([0], FULL_STRENGTH)  # ALE answers the step after a game's last with a reset
            self.busy.add(retired)
            self.spares.append(retired)
            self.seat_spare(game)

    def seat_spare(self, game: int) -> None:
        emulator = self.playing[game] = self.spares.popleft()
        if emulator not in self.seeded:
            self.receive([game])
            return
        frame, info = self.seeded.pop(emulator)
        self.frames[game] = frame
        self.lives[game] = info["lives"][0]
        self.terminated[game] = self.truncated[game] = False

    def begin(self, seeds: Array) -> None:
        """The first games are those that ALE's batch plays with these seeds. The spares' seeds follow from them."""
        while self.busy:
            self.busy.pop().recv()
        more = np.random.default_rng(seeds).integers(2**31, size=len(self.ale) - self.num_envs)
        with ThreadPoolExecutor() as waiters:
            firsts = waiters.map(lambda ale, seed: ale.reset([0], [seed]), self.ale, [*seeds.tolist(), *more.tolist()])
        self.seeded = dict(zip(self.ale, firsts))
        self.spares = deque(self.ale)
        self.playing = [None] * self.num_envs
        for game in range(self.num_envs):
            self.seat_spare(game)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        if options and "reset_mask" in options:
            if (options["reset_mask"] & ~self.terminated & ~self.truncated).any():
                raise ValueError("a mask can reset only games that are over: give --env-backend python")
            self.replace(options["reset_mask"].nonzero()[0].tolist())
        elif seed is None or isinstance(seed, int):
            self.begin(np.random.default_rng(seed).integers(2**31, size=self.num_envs))
        else:
            self.begin(np.asarray(seed))
        return self.frames.copy(), {"lives": self.lives.copy()}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        self.send(range(self.num_envs), actions)
        self.receive(range(self.num_envs))
        frames, rewards, terminated, truncated = map(
            np.copy, (self.frames, self.rewards, self.terminated, self.truncated)
        )
        return frames, rewards, terminated, truncated, {"lives": self.lives.copy()}


def give_way() -> None:
    """Lower the priority of this thread, and so of those that it starts.

    The emulators outnumber the cores, and all of them wait for the one thread that acts, so that one must go first.
    Only Linux gives each thread a priority of its own.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may refuse
            os.nice(NICENESS)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
