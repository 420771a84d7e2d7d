"""The batch of environments that an agent plays in."""

from __future__ import annotations

import random
from collections import deque
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from .actions import action_units, to_env_actions
from .companions import diagnose
from .devices import pick_device, usable_cores
from .lesson import Args, Tensors
from .observations import Observer, check_finite
from .rewards import centre
from .statistics import RunningStats
from .tasks import make_vector_env
from .tensors import to_device


class Envs:
    """A batch of environments as the agent meets them. `obs` is what it acts on next; `starts` marks new episodes."""

    def __init__(self, args: Args, device: torch.device, render_mode: str | None = None) -> None:
        self.args, self.device = args, device
        self.deliver_to = device  # where observations and rewards are wanted
        self.shows_true_ends = False  # whether `step` gives the last observation of an episode that terminates, too
        self.vector = make_vector_env(args, render_mode)
        self.action_space = self.vector.single_action_space
        rescale = args.rescale_actions and isinstance(self.action_space, spaces.Box)
        self.units = action_units(self.action_space) if rescale else (0, 1)
        diagnose("guard", self)
        self.observer = Observer(args, self.vector)
        self.shapes = {name: x.shape[1:] for name, x in self.observer.stacks.items() if name != "mask"}
        self.atari = hasattr(self.vector, "ale")  # ALE's batch, or fast/'s
        self.return_stats = RunningStats(())
        self.normalisers = {"obs": self.observer.stats, "return": self.return_stats} | self.observer.image_stats
        self.normalisers |= {"last": self.observer.last_stats} if self.observer.last.size else {}
        self.centres = args.centre_rewards and not args.clip_rewards
        self.centring: dict[str, Any] = {"lengths": [], "rewards": [], "offset": 0.0, "ends": [], "bonus": 0.0}
        self.episodes, self.recent_returns = 0, deque[float](maxlen=100)
        self.ended: dict[str, list[float]] = {}  # by tag, the totals of what has ended since the last log

    def reset(self, step: int = 0) -> None:
        """Begin new episodes everywhere, seeded by the run's seed and the step that it has reached."""
        seeds = np.random.default_rng([self.args.seed, step]).integers(2**31, size=self.args.num_envs)
        random.seed(int(seeds[0]))  # for environments that draw from the global generators
        np.random.seed(seeds[0])
        raw, self.info = self.vector.reset(seed=seeds if self.atari else seeds.tolist())
        self.score, self.length, self.clipped_score, self.life_score, self.discounted = np.zeros((5, len(seeds)))
        self.observe(raw, np.ones(len(seeds), bool))

    def observe(self, raw: Any, starts: np.ndarray, **results: np.ndarray) -> list[Tensor]:
        """Set `obs` and `starts`. The step's other results travel with them, and are returned."""
        others = {name: torch.from_numpy(x) for name, x in (results | {"starts": starts}).items()}
        self.obs = to_device(self.observer(raw, starts) | others, self.deliver_to)
        self.starts = self.obs.pop("starts")
        return [self.obs.pop(name) for name in results]

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensors | None]:
        """Returns the rewards, which episodes ended, which of those were only cut off, and what those saw last."""
        taken = to_env_actions(self.action_space, actions, self.units)
        raw, reward, terminated, truncated, info = self.vector.step(taken.copy())  # a task may change it
        check_finite(reward, "reward")
        self.observer.remember(taken, np.sign(reward) if self.args.clip_rewards else reward)
        over = terminated | truncated
        if self.atari:
            terminated = terminated | self.loses_life(self.info["lives"], info["lives"])
        done, cut_off = terminated | truncated, truncated & ~terminated
        final_obs = None
        if np.count_nonzero(over if self.shows_true_ends else cut_off):
            final_obs = to_device(self.observer(raw, np.zeros_like(done), keep=False), self.deliver_to)
        learned = self.book_reward(reward, terminated, over, done)
        if np.count_nonzero(over):  # reset now, not in the next step, so that no step leads into another episode
            raw, info = self.vector.reset(options={"reset_mask": over})
        self.info = info
        rewards, cuts = self.observe(raw, done, rewards=learned, cuts=cut_off)
        return rewards, self.starts, cuts, final_obs

    def loses_life(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Whether a lost life ends the episode, for learning. Some games linger on 0 lives before they are over."""
        return self.args.episodic_life & (after < before) & (after > 0)

    def book_reward(self, reward: np.ndarray, terminated: np.ndarray, over: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Add a step's raw rewards to the scores, and return those that the agent learns from."""
        learned = reward
        if self.centres and len(self.centring["lengths"]) < 2:
            learned = centre(reward, terminated, ((self.length + 1) * terminated)[over], self.centring, self.args)
        self.keep_score(reward, over, done)
        return self.shape_reward(learned, done)

    def shape_reward(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        reward = np.sign(reward) if self.args.clip_rewards else reward
        if self.args.norm_reward:
            self.discounted = self.args.gamma * self.discounted + reward
            self.return_stats.update(self.discounted)
            self.discounted[done] = 0
            reward = self.return_stats.scale(reward, least=abs(self.return_stats.mean) / 8)
        return reward.astype(np.float32)

    def keep_score(self, reward: np.ndarray, over: np.ndarray, done: np.ndarray) -> None:
        """Add up raw rewards over whole episodes or games, whatever the agent learns from."""
        totals: list[Any] = [("episodic_return", self.score, reward, over), ("episodic_length", self.length, 1, over)]
        if self.args.clip_rewards:
            totals.append(("clipped_return", self.clipped_score, np.sign(reward), over))
        if self.atari and self.args.episodic_life:
            totals.append(("life_return", self.life_score, reward, done))
        for _, total, gain, _ in totals:
            total += gain
        if np.count_nonzero(done):
            self.episodes += int(np.count_nonzero(over))
            self.recent_returns.extend(self.score[over].tolist())
            for tag, total, _, ended in totals:
                self.ended.setdefault(f"charts/{tag}", []).extend(total[ended].tolist())
                total[ended] = 0

    def state_dict(self) -> dict[str, Any]:
        saved = {f"{name}_stats": stats.state_dict() for name, stats in self.normalisers.items()}
        play = {"episodes": self.episodes, "recent_returns": list(self.recent_returns)}
        return saved | play | {"centring": {**self.centring}, "masked": bool(self.observer.maskers)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, stats in self.normalisers.items():
            stats.load_state_dict(saved[f"{name}_stats"])
        self.episodes, self.recent_returns = saved["episodes"], deque(saved["recent_returns"], maxlen=100)
        self.centring |= saved.get("centring", {})


def set_up(args: Args) -> Envs:
    """Make the environments, and set torch up for the run."""
    torch.manual_seed(args.seed)  # for the environments' constructors, and again below for the network
    envs = Envs(args, pick_device(args))
    diagnose("settle_device", envs)  # for a small network, --device auto becomes auto:cpu
    # A small network gains nothing from threads, and loses a lot when they have to share cores with other runs.
    convolves_here = "image0" in envs.shapes and envs.device.type == "cpu"
    torch.set_num_threads(args.threads or (min(8, usable_cores()) if convolves_here else 1))
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.allow_tf32 = False  # its rounding would set acting and training apart
    return envs
