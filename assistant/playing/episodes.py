"""Play whole episodes with a saved agent, for `evaluate` and for --eval-interval.

Each environment owes a number of episodes that is fixed beforehand. Taking the first episodes to end instead would
favour the short ones.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from rightnet.assistant.batches.batch import Batch
from rightnet.assistant.tasks.measures import measures_of
from rightnet.stored.protocols import Info, MetaLearner, ScriptEnvs, SpaceValue, Task

from .counters import keeping_counters
from .instances import MOST_ENVS, on_offer
from .order import comes_in_order, start_over
from .patience import FIXES, endless, patience
from .policy import Player, SavedRun

UNREACHED_STEP = 2**62  # Envs.reset seeds by the run's step, so no training began with these episodes
SUSPICIOUS_LENGTH = 10_000  # on a task without a time limit


class Episode(NamedTuple):
    score: float
    length: float
    cut_off: bool  # by --max-steps, not by the task
    success: float | None = None  # `is_success` in its last info, if that has it


class Referee(gym.vector.VectorWrapper):
    """Sits beneath the script's preprocessing, where rewards are raw and games whole, and collects what is owed."""

    def __init__(
        self, env: gym.vector.VectorEnv, episodes: int, max_steps: int | None, longest: int | None = None
    ) -> None:
        """An episode is cut off after `max_steps`. If one that is owed lasts `longest` steps, that is an error."""
        super().__init__(env)
        self.owed = np.bincount(np.arange(episodes) % env.num_envs)
        self.scores = np.zeros(env.num_envs)
        self.lengths = np.zeros(env.num_envs, int)
        self.max_steps = max_steps or math.inf
        self.longest = longest
        self.has_warned = False
        self.seeds: list[int] | None = None  # in place of those of a seeded reset
        self.episodes: list[Episode] = []  # in the order in which they ended
        self.players: list[int] = []  # the environment of each

    def take_lanes(self, first: int, owed: np.ndarray, seed: int) -> None:
        """From the next reset on, be the part of a larger batch that begins at its environment `first`."""
        self.owed = np.pad(owed, (0, self.num_envs - len(owed)))
        self.scores[:] = self.lengths[:] = 0
        seeds = np.random.default_rng([seed, UNREACHED_STEP]).integers(2**31, size=first + self.num_envs)
        self.seeds = seeds[first:].tolist() if first else None  # the first part's are those of `Envs.reset`

    def reset(self, *, seed: Any = None, options: Info | None = None) -> Any:
        if seed is not None and self.seeds:
            seed = self.seeds
        return self.env.reset(seed=cast(Any, seed), options=options)

    def step(self, actions: SpaceValue) -> tuple[SpaceValue, np.ndarray, np.ndarray, np.ndarray, Info]:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        self.scores += rewards
        played = ~getattr(self.unwrapped, "was_idle", np.False_)  # a batched task may spend a step on a reset
        self.lengths += played
        ended = np.logical_or(terminated, truncated) & played
        cut_off = (self.lengths >= self.max_steps) & ~ended & played
        for n in np.flatnonzero(ended | cut_off).tolist():
            if self.owed[n]:
                self.owed[n] -= 1
                episode = Episode(float(self.scores[n]), int(self.lengths[n]), bool(cut_off[n]), self.success(n))
                self.episodes.append(episode)
                self.players.append(n)
            self.scores[n] = self.lengths[n] = 0
        if self.longest:
            self.mind_the_length(self.longest)
        return obs, rewards, terminated, truncated | cut_off, info

    def by_environment(self) -> list[Episode]:
        return [episode for _, episode in sorted(zip(self.players, self.episodes))]

    def success(self, index: int) -> float | None:
        vector = self.env.unwrapped
        if isinstance(vector, Batch):
            return measures_of(vector.final_infos.get(index)).get("is_success")
        task = vector.envs[index] if isinstance(vector, gym.vector.SyncVectorEnv) else None
        return measures_of(task.info).get("is_success") if isinstance(task, Task) else None

    def mind_the_length(self, longest: int) -> None:
        length = self.lengths.max(where=self.owed > 0, initial=0)
        if length >= longest:
            raise endless(longest)
        if length >= SUSPICIOUS_LENGTH and not self.has_warned:
            self.has_warned = True
            tqdm.write(f"an episode has lasted {length:,} steps, and {longest:,} is the most: {FIXES}", sys.stderr)


@contextmanager
def one_episode_each(envs: ScriptEnvs, max_steps: int | None = None) -> Iterator[Referee]:
    """Put a referee beneath `envs` for the block."""
    vector = envs.vector
    envs.vector = referee = Referee(vector, vector.num_envs, max_steps)
    try:
        yield referee
    finally:
        envs.vector = vector


@contextmanager
def opened(run: SavedRun, count: int) -> Iterator[tuple[ScriptEnvs, bool]]:
    """Environments for so many episodes, and whether those may come in an order. Then there is one, at its first."""
    script, args = run.script, run.args
    with keeping_counters(script, args) as counters:
        is_ordered = not on_offer and comes_in_order(script, args, count)
        envs = script.set_up(replace(args, num_envs=1) if is_ordered else args)
        with closing(envs.vector):
            if is_ordered:
                start_over(script, envs, counters)
            yield envs, is_ordered or bool(on_offer)


def play_episodes(
    run: SavedRun,
    count: int,
    greedy: bool,
    max_steps: int | None,
    stop: Callable[[], object] = bool,
    lanes: int | None = None,
) -> list[Episode]:
    """The episodes are dealt to `lanes`, which have a seed each. Fewer environments play the same lanes in turns."""
    longest = None if max_steps else patience(run.script, run.args, run.checkpoint)
    with (
        opened(run, count) as (envs, is_ordered),
        tqdm(total=count, unit=" episodes", disable=None, leave=False) as bar,
    ):
        envs.vector = referee = Referee(envs.vector, count, max_steps, longest)
        player = Player(run, envs)
        lanes = 1 if is_ordered else min(count, lanes or MOST_ENVS)
        if isinstance(referee.unwrapped, Batch):  # it may be unable to start one environment over, after --max-steps
            lanes = count
        shares = np.bincount(np.arange(count) % lanes)
        for first in range(0, lanes, referee.num_envs):
            referee.take_lanes(first, shares[first : first + referee.num_envs], run.args.seed)
            envs.reset(UNREACHED_STEP)
            while referee.owed.any() and not stop():
                envs.step(player.act(envs.obs, envs.starts, greedy))
                bar.update(len(referee.episodes) - bar.n)
    return referee.episodes


def play_new_tasks(run: SavedRun, count: int, greedy: bool) -> tuple[list[Episode], list[Episode]]:
    """MAML: for each of `count` held-out tasks, the mean of its episodes before adapting, and of new ones after."""
    script = cast(MetaLearner, run.script)
    trained_with = run.checkpoint["args"]
    args = replace(run.args, num_envs=trained_with["num_envs"], num_tasks=min(trained_with["num_tasks"], count))
    before: list[Episode] = []
    after: list[Episode] = []
    with keeping_counters(run.script, args), closing((world := script.make_world(args)).envs.vector):
        agent = Player(run, world.envs).agent
        while len(after) < count:
            script.draw_tasks(world, args.seed, len(after), held_out=True)
            first, *_, last = script.adapt(agent, world, args)[0]
            for weights, means in ((first, before), (last, after)):
                with one_episode_each(world.envs) as referee:
                    played = script.run_episodes(agent, weights, world, args, greedy)
                for task, (returns, lengths) in enumerate(zip(played.returns, played.lengths)):
                    rate = success_rate(
                        [x for n, x in zip(referee.players, referee.episodes) if n // args.num_envs == task]
                    )
                    means.append(Episode(returns.mean().item(), lengths.float().mean().item(), False, rate))
    return before[:count], after[:count]


def success_rate(episodes: list[Episode]) -> float | None:
    """If any episode says whether it was a success, one that does not say was none."""
    said = [episode.success for episode in episodes if episode.success is not None]
    return sum(said) / len(episodes) if said else None
