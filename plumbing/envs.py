"""The batch of environments that an agent plays in."""

from __future__ import annotations

from collections import deque
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .action_units import IS_SQUASHED, Ranges, action_units
from .actions import boxes_of, to_env_actions
from .devices import pick_device, usable_cores
from .lesson import Args, Tensors
from .observations import Observer, check_finite
from .registry import choices_of, find_task
from .rewards import Ceiling, centre, in_deviations, scale_rewards
from .seam import assistant, faster
from .statistics import RunningStats
from .surroundings import USUAL_DEFAULTS, change_process, seed_torch
from .task_seeds import seed_globals, seed_of_task
from .tasks import make_vector_env
from .tensors import to_device


class Envs:
    """A batch of environments as the agent meets them. Call `reset`, and then `step` with actions for `obs`.

    An environment whose episode ends is reset within the same step, so `obs` is always one to act on. `starts` marks
    those that begin an episode. The agent learns from shaped rewards, while the scores add up the raw ones.
    """

    observer_kind = Observer

    def __init__(self, args: Args, device: torch.device, render_mode: str | None = None) -> None:
        self.args = args
        self.device = device
        self.callers_defaults: dict[str, Any] = {}  # of torch, which a run puts back as it ends
        self.deliver_to = device  # where observations and rewards are wanted
        self.shows_true_ends = False  # whether `step` gives the last observation of an episode that terminates, too

        self.vector = make_vector_env(args, render_mode)  # the raw environments
        self.atari = hasattr(self.vector, "ale")
        self.action_space = self.vector.single_action_space
        self.ranges = Ranges(boxes_of(self.action_space))
        self.set_reach(None)
        assistant().guard(self)

        self.observer = self.observer_kind(args, self.vector)
        self.shapes = {name: x.shape[1:] for name, x in self.observer.stacks.items() if name != "mask"}
        self.privileged_size = self.observer.privileged.size if self.observer.privileged else 0

        self.return_stats = RunningStats(())
        self.ceiling = Ceiling()
        self.scale_rewards = faster(scale_rewards, args)
        self.centres = args.centre_rewards and not args.clip_rewards
        self.centring: dict[str, Any] = {
            "lengths": [],  # of the episodes so far; only whether they differ matters
            "rewards": [],  # the first thousand
            "offset": 0.0,  # their constant part
            "ends": [],  # the first thousand of an episode's last step
            "bonus": 0.0,  # the constant part of those
        }

        # All the statistics that a checkpoint holds.
        self.normalisers = {"obs": self.observer.stats, "return": self.return_stats, **self.observer.image_stats}
        if self.observer.last.size:  # the last action or reward is shown
            self.normalisers["last"] = self.observer.last_stats
        if self.observer.privileged:
            self.normalisers["privileged"] = self.observer.privileged.stats

        self.episodes = 0  # that have ended
        self.recent_returns = deque[float](maxlen=100)
        self.ended: dict[str, list[float]] = {}  # by tag, the totals of what has ended since the last log

    def set_reach(self, reach: Any) -> None:
        """How far the agent's ±1 goes in each entry of a Box action. None until a run has chosen."""
        self.reach = reach
        self.units = action_units(self.ranges, reach, IS_SQUASHED) if self.args.rescale_actions else (0, 1, None)

    def reset(self, step: int = 0) -> None:
        """Begin new episodes everywhere, seeded by the run's seed and the step that it has reached."""
        count = self.args.num_envs
        seeds = np.random.default_rng([self.args.seed, step]).integers(2**31, size=count)
        seed_globals(int(seeds[0]))  # for environments that draw from them
        raw, self.info = self.vector.reset(seed=seeds if self.atari else seeds.tolist())
        # The totals of each environment's episode so far.
        self.score = np.zeros(count)
        self.length = np.zeros(count)
        self.clipped_score = np.zeros(count)
        self.life_score = np.zeros(count)
        self.discounted = np.zeros(count)
        self.obs = to_device(self.observer(raw, np.ones(count, bool)), self.deliver_to)
        self.starts = torch.ones(count, dtype=torch.bool, device=self.deliver_to)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensors | None]:
        """Returns the rewards, which episodes ended, which of those were only cut off, and what those saw last.

        The last is None if none was cut off.
        """
        taken = to_env_actions(self.action_space, actions, self.units)
        given = deepcopy(taken) if self.args.observe_action else taken  # a task may change its actions
        raw, reward, terminated, truncated, info = self.vector.step(given)
        check_finite(reward, "reward")
        self.observer.remember(taken, np.sign(reward) if self.args.clip_rewards else reward)

        over = terminated | truncated  # the environment needs a reset
        if self.atari:
            terminated = terminated | self.loses_life(self.info["lives"], info["lives"])
        done = terminated | truncated  # the episode has ended for the agent
        cut_off = truncated & ~terminated

        final_obs = None
        if np.count_nonzero(over if self.shows_true_ends else cut_off):
            final_obs = to_device(self.observer(raw, np.zeros_like(done), keep=False), self.deliver_to)
        learned = self.book_reward(reward, terminated, over, done)
        if np.count_nonzero(over):
            raw, info = self.vector.reset(options={"reset_mask": over})
        self.info = info

        # One transfer takes all of it to the device.
        parts = self.observer(raw, done)
        parts["rewards"] = torch.from_numpy(learned)
        parts["done"] = torch.from_numpy(done)
        parts["cut_off"] = torch.from_numpy(cut_off)
        self.obs = to_device(parts, self.deliver_to)
        self.starts = self.obs.pop("done")
        return self.obs.pop("rewards"), self.starts, self.obs.pop("cut_off"), final_obs

    def loses_life(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Whether a lost life ends the episode, for learning. Some games linger on 0 lives before they are over."""
        return self.args.episodic_life & (after < before) & (after > 0)

    def book_reward(self, reward: np.ndarray, terminated: np.ndarray, over: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Add a step's raw rewards to the scores, and return those that the agent learns from."""
        lengths = None  # of the episodes that end, as `centre` takes them
        if self.centres and len(self.centring["lengths"]) < 2:
            lengths = ((self.length + 1) * terminated)[over]
        self.keep_score(reward, over, done)
        return self.scale_reward(self.shape_reward(reward, done), terminated, lengths, done)

    def shape_reward(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        """What is changed here reaches the agent alone, and not the scores. It is still in the task's units."""
        return np.sign(reward) if self.args.clip_rewards else reward

    def scale_reward(self, reward: np.ndarray, terminated: np.ndarray, lengths: Any, done: np.ndarray) -> np.ndarray:
        if lengths is not None:
            reward = centre(reward, terminated, lengths, self.centring, self.args)
        if not self.args.norm_reward:
            return reward.astype(np.float32)
        capped = self.ceiling.cap(reward)
        if self.ceiling.came_late:  # a mishap has set the scale, so begin again
            self.return_stats.count = 0
            self.discounted[:] = 0
        scaled = self.scale_rewards(self.return_stats, self.discounted, capped, done, self.args.gamma)
        return scaled if capped is reward else in_deviations(self.return_stats, reward)

    def keep_score(self, reward: np.ndarray, over: np.ndarray, done: np.ndarray) -> None:
        """Add up raw rewards over whole episodes or games, whatever the agent learns from."""
        counts_lives = self.atari and self.args.episodic_life
        self.score += reward
        self.length += 1
        if self.args.clip_rewards:
            self.clipped_score += np.sign(reward)
        if counts_lives:
            self.life_score += reward
        if not np.count_nonzero(done):
            return
        self.episodes += int(np.count_nonzero(over))
        self.recent_returns.extend(self.score[over].tolist())
        self.close_totals("charts/episodic_return", self.score, over)
        self.close_totals("charts/episodic_length", self.length, over)
        if self.args.clip_rewards:
            self.close_totals("charts/clipped_return", self.clipped_score, over)
        if counts_lives:
            self.close_totals("charts/life_return", self.life_score, done)

    def close_totals(self, tag: str, totals: np.ndarray, ended: np.ndarray) -> None:
        self.ended.setdefault(tag, []).extend(totals[ended].tolist())
        totals[ended] = 0

    def state_dict(self) -> dict[str, Any]:
        """Without the episodes under way, which no task can be trusted to save. A resumed run begins new ones."""
        saved = {f"{name}_stats": stats.state_dict() for name, stats in self.normalisers.items()}
        return saved | {
            "episodes": self.episodes,
            "recent_returns": list(self.recent_returns),
            "centring": dict(self.centring),
            "reach": self.reach,
            "ceiling": self.ceiling.state_dict(),
            "masked": bool(self.observer.maskers),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, stats in self.normalisers.items():
            stats.load_state_dict(saved[f"{name}_stats"])
        self.set_reach(saved.get("reach"))
        self.episodes = saved["episodes"]
        self.recent_returns = deque(saved["recent_returns"], maxlen=100)
        self.centring |= saved.get("centring", {})
        if "ceiling" in saved:
            self.ceiling.load_state_dict(saved["ceiling"])


def set_up(args: Args, kind: Any = None) -> Any:
    """Make the environments, an `Envs` or another `kind` of it, and set torch up for the run."""
    found = change_process(USUAL_DEFAULTS)  # a program may have imported the task already
    choices_of(args.gym_id).update(found)
    seed_torch(seed_of_task(args))  # for the environments' constructors
    kind = kind or Envs
    if find_task(args.gym_id)[1] == "batched":
        kind = assistant().for_batches(kind)
    envs = kind(args, pick_device(args))
    envs.callers_defaults = found
    assistant().settle_device(envs)
    # A small network gains nothing from threads, and loses a lot when they have to share cores with other runs.
    convolves_here = "image0" in envs.shapes and envs.device.type == "cpu"
    usual_threads = min(8, usable_cores()) if convolves_here else 1
    torch.set_num_threads(args.threads or usual_threads)
    seed_torch(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.allow_tf32 = False  # its rounding would set acting and training apart
    return envs
