"""For --eval-interval: score the policy on separate episodes as it trains, and keep the best weights.

A copy of the agent plays on the CPU, in environments of its own, so the training goes on as it would have. Only where
the task allows a single instance does it borrow the run's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from rightnet.assistant.tasks.checked import warn
from rightnet.assistant.tasks.notices import plays_to_learn, say
from rightnet.fast.ledger import off_the_clock
from rightnet.plumbing.logger import show_return
from rightnet.stored.best import BEST, load_best, save_best
from rightnet.stored.protocols import Json, MetaLearner, StateDict
from rightnet.stored.settings import portable
from rightnet.stored.usage import UsageError

from .episodes import Episode, play_episodes, play_new_tasks, success_rate
from .generators import own_generators
from .instances import allows_only_one, lending_from_run
from .patience import LONGEST_IF_NONE_EVER_ENDED, patience
from .policy import SavedRun

SEED_SHIFT = 2**30  # the episodes that choose the best are neither training's nor those on which `evaluate` judges it
MEASURES = ("episodic_return", "episodic_length", "is_success")


class Scorer:
    """Adds its tags to the first row that the run logs in each interval, and to the last."""

    def __init__(self, script: Any, run: Any) -> None:
        self.script, self.run, self.logged_step = script, run, run.meters.global_step
        self.is_due = False
        self.episodes_then = -1  # the episodes that had ended at the last score
        self.best_return, self.best_step = -math.inf, 0
        self.best_episodes = run.args.eval_episodes  # that the best score is from
        with suppress(UsageError, LookupError):  # a resumed run has its own to beat
            saved = load_best(run.folder)
            self.best_episodes = saved["args"]["eval_episodes"]
            self.best_return, self.best_step = saved["score"]["eval/episodic_return"], saved["meters"]["global_step"]
        if not run.args.save_model and plays_to_learn(run.args):
            say(f"Note: with --no-save-model the scores are logged, but no {BEST} is kept.")

    @off_the_clock()
    def annotate(self, row: Json) -> None:
        tags = self.score_if_due() if plays_to_learn(self.run.args) else own_score(row)
        if tags:
            self.challenge(tags, row["global_step"])
            row |= tags | {"eval/best_return": self.best_return}

    def challenge(self, tags: Json, step: int) -> None:
        """A resume may change --eval-episodes. The side that has played fewer then plays as many as the other."""
        count = self.run.args.eval_episodes
        if count > self.best_episodes and (again := self.score(count, of_the_best=True)):
            self.best_return, self.best_episodes = again["eval/episodic_return"], count
        if count < self.best_episodes and tags["eval/episodic_return"] >= self.best_return:
            count = self.best_episodes
            tags = self.score(count)
        if tags and tags["eval/episodic_return"] >= self.best_return:  # of equals, the later has learned more
            self.best_return, self.best_step, self.best_episodes = tags["eval/episodic_return"], step, count
            if self.run.args.save_model:
                save_best(self.script, self.run, tags, count)

    def score_if_due(self) -> Json:
        args, step, before = self.run.args, self.run.meters.global_step, self.logged_step
        self.logged_step, may_be_last = step, step + (step - before) > args.total_timesteps
        self.is_due |= step // args.eval_interval > before // args.eval_interval
        if self.run.stop_signal or not (may_be_last or (self.is_due and not self.would_cut_every_episode())):
            return {}
        self.is_due = False
        self.episodes_then = self.run.envs.episodes
        return self.score(args.eval_episodes)

    def would_cut_every_episode(self) -> bool:
        """Borrowing the run's only instance drops its episode, so one must end between two scores."""
        return self.run.envs.episodes == self.episodes_then and allows_only_one(self.script, self.run.envs)

    def score(self, count: int, of_the_best: bool = False) -> Json:
        """Empty if the run is stopped meanwhile, or the scoring fails."""
        parts = {"agent": self.run.agent, "envs": self.run.envs}
        try:
            weights = load_best(self.run.folder) if of_the_best else {name: x.state_dict() for name, x in parts.items()}
            with lending_from_run(self.script, self.run), undisturbed(self.run):
                episodes = self.play(weights, count)
        except Exception as error:  # no score is worth the run
            warn(f"scoring at step {self.run.meters.global_step:,} failed: {type(error).__name__}: {error}")
            return {}
        return {} if self.run.stop_signal else tags_of(episodes)

    def play(self, weights: StateDict, count: int) -> list[Episode]:
        """The same episodes each time, so that the scores differ by the policy alone."""
        args = self.run.args
        own = portable(args, seed=(args.seed + SEED_SHIFT) % 2**63, threads=torch.get_num_threads())
        now = SavedRun(self.script, own, weights | {"args": vars(args)}).for_episodes(count)
        if isinstance(self.script, MetaLearner):
            return play_new_tasks(now, count, greedy=True)[1]
        max_steps = LONGEST_IF_NONE_EVER_ENDED if patience(self.script, args, None) else None
        return play_episodes(now, count, True, max_steps, stop=lambda: self.run.stop_signal)

    def conclude(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.best_step and self.run.args.save_model and plays_to_learn(self.run.args):
            score = show_return(self.best_return)
            say(f"The best score was {score}, at step {self.best_step:,}. {BEST} has those weights.")


def tags_of(episodes: list[Episode]) -> Json:
    tags = {
        "eval/episodic_return": float(np.mean([episode.score for episode in episodes])),
        "eval/episodic_length": float(np.mean([episode.length for episode in episodes])),
        "eval/is_success": success_rate(episodes),
        "eval/cut_off": sum(episode.cut_off for episode in episodes) or None,
    }
    return {tag: value for tag, value in tags.items() if value is not None}


def own_score(row: Json) -> Json:
    """CQL plays only to score its policy, so what it logs is such a score already."""
    tags = {f"eval/{tag}": row[f"charts/{tag}"] for tag in MEASURES if f"charts/{tag}" in row}
    return tags if "eval/episodic_return" in tags else {}


@contextmanager
def undisturbed(run: Any) -> Iterator[None]:
    """Setting up a second agent seeds every generator, a GPU's too."""
    device = run.envs.device
    gpus = torch.random.fork_rng([device], enabled=device.type != "cpu", device_type=device.type)
    with gpus, own_generators(run.args.seed):
        yield
