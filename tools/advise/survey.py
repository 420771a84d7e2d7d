"""Look at a task by playing it at random, and choose the rollout and the attention window from what is seen."""

from __future__ import annotations

import math
import time
from contextlib import closing
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from rightnet.assistant.playing.counters import keeping_counters
from rightnet.assistant.playing.episodes import UNREACHED_STEP, Episode, Referee
from rightnet.assistant.playing.generators import own_generators
from rightnet.assistant.tasks.notices import time_limit
from rightnet.plumbing.actions import count_numbers, count_options
from rightnet.stored.metrics import RECENT_EPISODES
from rightnet.stored.protocols import Script, ScriptArgs
from rightnet.stored.runs import Run
from rightnet.stored.settings import portable
from rightnet.stored.usage import require, translated_errors
from rightnet.tools.report.document import number

EPISODES = 2048  # at most
ENDLESS = 10_000  # steps of each environment, after which a task without a time limit is taken to have no end


class Survey(NamedTuple):
    step_seconds: float  # of one environment, with its preprocessing
    episodes: int
    mean_length: float  # if no episode ended, this and the next are the steps played
    long_length: int  # that 95% of the episodes keep within
    lengths_vary: bool
    random_return: float | None
    random_error: float | None  # its standard error
    best_return: float | None
    pays: bool
    has_mask: bool

    def baseline(self, runs: list[Run]) -> float:
        """The return of random play; if the look was too short for that, what these runs began with."""
        return fmean(run.curve.returns[0] for run in runs) if self.random_return is None else self.random_return

    def noise(self, runs: list[Run]) -> float:
        """The standard error of a run's gain on random play, if it has learned nothing."""
        if self.random_error is None:
            return float(np.mean([np.std(np.diff(run.curve.returns, prepend=run.final_return)) for run in runs]))
        episodes = min(RECENT_EPISODES, *(run.summary.episodes for run in runs))
        rounding = 1e-9 * abs(self.baseline(runs))
        return max(rounding, self.random_error * math.sqrt(1 + self.episodes / max(episodes, 1)))

    def describe(self) -> str:
        speed = f"The task makes {number(1 / self.step_seconds)} steps a second"
        speed += " and has an action mask." if self.has_mask else " and has no action mask."
        if self.random_return is None:
            play = f"Played at random, its episodes last more than {self.long_length:,} steps."
        else:
            length = f"{self.mean_length:,.0f} steps{' on average' * self.lengths_vary}"
            play = f"Played at random, an episode lasts {length} and returns {number(self.random_return)}."
        return f"{speed} {play}" + " Nothing paid, so there may be nothing to learn from." * (not self.pays)


def random_actions(script: Any, envs: Any) -> torch.Tensor:
    """In the agent's units, and legal."""
    space, count = envs.action_space, envs.args.num_envs
    numbers = 2 * torch.rand(count, count_numbers(space)) - 1
    choices = len(count_options(space))
    if not choices:
        return numbers
    legal = envs.obs["mask"] if "mask" in envs.obs else torch.from_numpy(script.legal_actions(space, [None] * count))
    legal = legal[:, numbers.shape[1] :].reshape(count, choices, -1)
    picks = (torch.rand(legal.shape) + legal).argmax(-1)
    return torch.cat([numbers, picks], 1) if numbers.numel() else picks


def fair_sample(referee: Referee) -> list[Episode]:
    """Equally many from each environment, as the first episodes to end are the short ones."""
    played: list[list[Episode]] = [[] for _ in range(referee.num_envs)]
    for index, episode in zip(referee.players, referee.episodes):
        played[index].append(episode)
    return [episode for own in played for episode in own[: min(map(len, played))]]


def survey(script: Script, args: ScriptArgs, seconds: float) -> Survey:
    """Plays for this long, or up to three times as long for the sake of one episode in each environment."""
    args = portable(args, env_backend=vars(args)["env_backend"], threads=1)
    with translated_errors(script), own_generators(args.seed), keeping_counters(script, args):
        envs: Any = script.Envs(args, torch.device("cpu"))
        limit = time_limit(envs)
        envs.vector = referee = Referee(envs.vector, max(EPISODES, args.num_envs), None)
        with closing(referee):
            envs.reset(UNREACHED_STEP)
            envs.step(random_actions(script, envs))  # a first step may load or compile
            began, steps, pays = time.perf_counter(), 0, False
            while not steps or (referee.owed.any() and time.perf_counter() < began + seconds * patience(referee)):
                envs.step(random_actions(script, envs))
                steps += 1
                pays |= bool(referee.scores.any())
            step_seconds = (time.perf_counter() - began) / steps / args.num_envs
    require(
        referee.episodes or steps < ENDLESS or limit < math.inf,
        f"no episode of {args.gym_id} ended in {steps:,} steps, so there is no return to compare: give it a time "
        "limit, as in `-- --max-episode-steps 1000`",
    )
    pays = pays or any(episode.score for episode in referee.episodes)
    return summarise(fair_sample(referee), steps, step_seconds, pays, "mask" in envs.obs)


def patience(referee: Referee) -> int:
    return 1 if len(set(referee.players)) == referee.num_envs else 3


def summarise(episodes: list[Episode], steps: int, step_seconds: float, pays: bool, has_mask: bool) -> Survey:
    if len(episodes) < 2:
        return Survey(step_seconds, 0, steps, steps, True, None, None, None, pays, has_mask)
    returns, lengths = np.array([(episode.score, episode.length) for episode in episodes]).T
    return Survey(
        step_seconds,
        len(episodes),
        mean_length=float(lengths.mean()),
        long_length=math.ceil(np.percentile(lengths, 95)),
        lengths_vary=bool(np.ptp(lengths)),
        random_return=float(returns.mean()),
        random_error=float(returns.std(ddof=1)) / math.sqrt(len(returns)),
        best_return=float(returns.max()),
        pays=pays,
        has_mask=has_mask,
    )


def describe_spans(seen: Survey, rollout: int, window: int | None) -> str:
    spans = f"Rollouts are {rollout:,} steps" + (f" and the attention window is {window:,}" if window else "")
    if (reach := min(rollout, window or rollout)) < seen.long_length - 1:
        return f"{spans}. That is less than an episode, so a need to remember beyond {reach:,} steps would not show."
    return f"{spans}, to span such an episode." if seen.episodes else f"{spans}, which may be less than an episode."
