"""Environments for the scripts that keep a replay, which stores what the task gave and scales it when it is drawn."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .actions import boxes_of
from .envs import Envs
from .lesson import Tensors
from .observations import Observer, check_observation
from .rewards import Ceiling, centre, in_deviations
from .statistics import standardise
from .tensors import to_device

SCRIPTS = ("dqn_atari", "apex_dqn", "sac", "sac_core", "dreamer")


class RawObserver(Observer):
    """Keeps the statistics, but leaves the observations in the task's units until `scale` is called."""

    blank = np.nan  # what came before the episode; `scale` makes it 0

    def __init__(self, args: Any, vector: Any) -> None:
        dtypes = [box.dtype for box in boxes_of(vector.single_observation_space)]
        is_precise = getattr(args, "float64_replay", True)
        self.dtype = np.result_type(np.float32, *dtypes) if is_precise else np.float32
        super().__init__(args, vector)

    def show(self, stats: Any, x: np.ndarray, learn: bool, wanted: bool) -> np.ndarray:
        check_observation(x, self.allows_inf and wanted and bool(stats))
        if x.dtype == np.uint8 and not (stats and wanted):
            return x
        x = x.astype(self.dtype if x.ndim == 2 else np.float32)
        if stats and learn:
            stats.update(x)
        return x

    def blank_frame(self) -> tuple[float, ...]:
        return tuple(self.blank if x.dtype.kind == "f" else 0 for x in self.stacks.values())

    def scale(self, name: str, stack: np.ndarray) -> np.ndarray:
        """One part of some observations, [..., K frames side by side], as a plain Observer would show it now."""
        if stack.dtype.kind != "f":  # a picture or a mask
            return stack
        width = stack.shape[-1] // self.args.frame_stack
        frames = [self.scale_frame(name, stack[..., at : at + width]) for at in range(0, stack.shape[-1], width)]
        scaled = np.concatenate(frames, -1, dtype=np.float32)
        scaled[np.isnan(scaled)] = 0
        return scaled

    def scale_frame(self, name: str, x: np.ndarray) -> np.ndarray:
        args = self.args
        if name != "vector":
            stats = self.image_stats.get(name)
            return standardise(stats, x, args.norm_obs or args.norm_images) if stats else x
        size = len(self.stats.mean)
        vector = standardise(self.stats, x[..., :size], args.norm_obs)
        if not self.last.size:
            return vector
        return np.concatenate([vector, standardise(self.last_stats, x[..., size:], args.norm_obs)], -1)


class RewardUnit:
    """The size of the rewards that make up a return: Σ r² / Σ |r|. That is 1 for rewards of 0 and 1, however rare."""

    def __init__(self) -> None:
        self.restart([False, False])

    def restart(self, is_centred: list[bool]) -> None:
        self.is_centred = is_centred  # whether the rewards that were counted lacked an offset, and a bonus
        self.ceiling = Ceiling()
        self.squares = 0.0
        self.sizes = 0.0

    def update(self, reward: np.ndarray, terminated: np.ndarray, centring: dict[str, Any]) -> None:
        is_centred = [bool(centring["offset"]), bool(centring["bonus"])]
        if is_centred != self.is_centred:
            self.restart(is_centred)
        capped = self.ceiling.cap(centred(reward, terminated, centring))
        if self.ceiling.came_late:
            self.squares = self.sizes = 0.0
        self.squares += float(capped @ capped)
        self.sizes += float(abs(capped).sum())

    @property
    def size(self) -> float:
        return self.squares / self.sizes if self.squares else 1.0

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"ceiling": self.ceiling.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.ceiling.load_state_dict(saved["ceiling"])
        vars(self).update(saved | {"ceiling": self.ceiling})


def centred(reward: np.ndarray, terminated: np.ndarray, centring: dict[str, Any]) -> np.ndarray:
    return reward - centring["offset"] - centring["bonus"] * terminated


def constant_matters(mean: float, spread: float, args: Any) -> bool:
    """Unlike the common rule, this gives one answer in all units. Rewards that never vary are left as they are."""
    return spread > 0 if args.rescale_rewards or args.norm_reward else abs(mean) > 2


class RawEnvs(Envs):
    """Gives observations and rewards on the CPU, in the task's units. Scale them before a network gets them."""

    observer_kind = RawObserver
    observer: RawObserver
    args: Any

    def __init__(self, args: Any, device: torch.device) -> None:
        super().__init__(args, device)
        self.deliver_to = torch.device("cpu")
        self.reward_unit = RewardUnit()

    def scaled_obs(self, obs: dict[str, Any]) -> Tensors:
        """Raw observations, as tensors or arrays → the network's inputs, by all that is known of them now."""
        scaled = {name: torch.from_numpy(self.observer.scale(name, np.asarray(x))) for name, x in obs.items()}
        return to_device(scaled, self.device)

    def scaled_rewards(self, rewards: Any, terminated: Any) -> np.ndarray:
        """Raw rewards → those to learn from. A mishap, unlike a prize that recurs, can go beyond 100 units."""
        rewards = centred(np.asarray(rewards), np.asarray(terminated), self.centring)
        if self.args.norm_reward:
            return in_deviations(self.return_stats, rewards)
        if self.args.rescale_rewards:
            rewards = np.minimum(np.maximum(rewards / self.reward_unit.size, -100), 100)
        return rewards.astype(np.float32)

    def scale_reward(self, reward: np.ndarray, terminated: np.ndarray, lengths: Any, done: np.ndarray) -> np.ndarray:
        """Only the scale is learned here."""
        self.note_rewards(reward, terminated, lengths)
        if self.args.norm_reward:
            super().scale_reward(centred(reward, terminated, self.centring), terminated, None, done)
        return reward.astype(float)

    def note_rewards(self, reward: np.ndarray, terminated: np.ndarray, lengths: np.ndarray | None) -> None:
        if lengths is not None:
            sample = self.centring["rewards"]
            if len(sample) >= 1000 and (reward != sample[0]).any() and len(set(sample)) == 1:
                del sample[999:]  # the rewards vary at last, so let `centre` look again
            centre(reward, terminated, lengths, self.centring, self.args)
        self.reward_unit.update(reward, terminated, self.centring)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reward_unit": self.reward_unit.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        if "reward_unit" in saved:
            self.reward_unit.load_state_dict(saved["reward_unit"])
