"""Format 1's normalisers and replays, in today's terms.

The scripts with a replay had a fixed map for each entry of an observation, and stored what came out of it. That map
becomes statistics that no longer move, and the replay goes back to the task's units. So the network sees what it saw.
"""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..protocols import Json, StateDict

VARIANCE_FLOOR = 1e-8  # --legacy-envs added it at each division
FOR_EVER = 1e18  # a count against which new observations weigh nothing


def had_fixed_maps(args: Json) -> bool:
    """`args` are today's, but for `norm_obs`."""
    is_mapped = args["rescale_obs"] or args["observe_action"] or args["observe_reward"]
    return "buffer_size" in args and is_mapped and not args.get("norm_obs")


def migrate_envs(envs: StateDict, args: Json, is_legacy: bool) -> StateDict:
    migrated = dict(envs)
    for name, saved in envs.items():
        if not (isinstance(saved, dict) and "var" in saved):
            continue
        is_pictures = name.startswith("image") and args["norm_images"]
        if name == "return_stats" or is_pictures or not had_fixed_maps(args):
            floor = VARIANCE_FLOOR if is_legacy and name != "last_stats" else 0
            moments = {key: saved[key] for key in ("mean", "count") if key in saved}
            migrated[name] = moments | {"var": (np.array(saved["var"]) + floor).tolist()}
        elif name == "last_stats" or args["rescale_obs"]:
            migrated[name] = fixed_map(saved)
        else:
            migrated[name] = as_statistics(np.zeros_like(saved["mean"]), 1, -1e38, 1e38)
    return migrated


def fixed_map(saved: Json) -> Json:
    """It was set by each entry's `early` range, and gave way where the range `ever` seen went far beyond that."""
    if not saved.get("age"):
        return {key: saved[key] for key in ("mean", "var", "count")}
    early, ever = np.array(saved["early"]), np.array(saved["ever"])
    middle = early.sum(0) / 2
    pooled = (0, 1) if middle.ndim == 3 and min(middle.shape[:2]) >= 36 else ()
    radius = (early[1] - early[0]).max(pooled) / 2
    reach = abs(ever - middle).max(0).max(pooled)
    is_near_zero = (abs(middle) <= radius + 2) & (radius <= (32 if middle.ndim == 1 else 4))
    is_plain = is_near_zero & (radius > 0.05 * (saved["age"] / 1000) ** 2)
    limit = np.where(is_plain, 100, 4)
    first_unit = np.where(is_plain, 1, np.where(radius, radius, np.minimum(reach, 1)))
    unit = np.maximum(first_unit, reach / limit)
    unit = np.where(unit, unit, 1)
    level = is_near_zero * middle
    return as_statistics(middle - level * unit, unit, level - 2 * limit, level + 2 * limit)


def as_statistics(mean: np.ndarray, unit: Any, low: Any, high: Any) -> Json:
    variance, low, high = np.broadcast_arrays(np.square(unit, dtype=float), low, high, mean)[:3]
    return {"mean": mean.tolist(), "var": variance.tolist(), "count": FOR_EVER, "limits": [low.tolist(), high.tolist()]}


def raw_frames(scaled: np.ndarray, part: str, checkpoint: StateDict) -> np.ndarray:
    """One part of some observations, [..., K frames side by side]. The checkpoint has today's statistics."""
    args, envs = checkpoint["args"], checkpoint["envs"]
    names = ["obs_stats", "last_stats"] if part == "vector" else [f"{part}_stats"]
    statistics = [envs[name] for name in names if name in envs]
    is_scaled = args["norm_obs"] or (part != "vector" and args["norm_images"])
    if not (statistics and is_scaled and scaled.dtype.kind == "f"):
        return scaled
    mean = np.concatenate([stats["mean"] for stats in statistics])
    variance = np.concatenate([stats["var"] for stats in statistics])
    if part != "vector" and args["norm_images"]:
        variance = np.broadcast_to(variance.mean(), mean.shape)
    elif part != "vector" and min(mean.shape[:2]) >= 36:
        variance = np.broadcast_to(variance.mean((0, 1)), mean.shape)
    frames = scaled.shape[-1] // mean.shape[-1]
    return np.tile(mean, frames) + np.tile(np.sqrt(abs(variance)), frames) * scaled


def raw_rewards(scaled: torch.Tensor, terminated: torch.Tensor, checkpoint: StateDict) -> torch.Tensor:
    stats, centring = checkpoint["envs"]["return_stats"], checkpoint["envs"].get("centring", {})
    unit = max(abs(stats["var"]) ** 0.5, abs(stats["mean"]) / 8) if checkpoint["args"]["norm_reward"] else 1
    return scaled.double() * unit + centring.get("offset", 0) + centring.get("bonus", 0) * terminated.double()


def migrate_replay(checkpoint: StateDict) -> StateDict:
    """The checkpoint's "replay". The rest of it has been migrated."""
    replay = checkpoint["replay"]

    def raw(obs: torch.Tensor, part: str = "vector") -> torch.Tensor:
        return torch.from_numpy(raw_frames(obs.numpy(), part, checkpoint))

    if "arrays" in replay:  # DQN's or Ape-X's, whose frames are in files
        arrays = replay["arrays"]
        rewards = raw_rewards(arrays["rewards"], arrays["terminal"], checkpoint)
        return replay | {"arrays": arrays | {"rewards": rewards}, "has_scaled_files": True}
    if "rings" in replay:  # Dreamer's
        obs, actions, rewards, continues, starts = replay["rings"]
        obs = raw(obs, "vector" if obs.ndim == 3 else "image0")
        return replay | {"rings": [obs, actions, raw_rewards(rewards, continues == 0, checkpoint), continues, starts]}
    if "rows" not in replay:  # none was saved
        return replay
    entries = sum(len(checkpoint["envs"].get(name, {"mean": []})["mean"]) for name in ("obs_stats", "last_stats"))
    size = entries * checkpoint["args"]["frame_stack"]
    widths = [size, replay["rows"].shape[1] - 2 * size - 2, 1, 1, size]
    obs, actions, rewards, discounts, next_obs = replay["rows"].split(widths, 1)
    terminated = discounts[:, 0] == 0
    rings = {"obs": raw(obs), "actions": actions, "terminated": terminated, "next_obs": raw(next_obs)}
    return {
        "rings": rings | {"rewards": raw_rewards(rewards[:, 0], terminated, checkpoint)},
        "written": replay["written"],
    }


def migrate_replay_files(checkpoint: StateDict, folder: Path, frame: np.dtype[Any]) -> None:
    """Write today's files beside format 1's, which the next save deletes. `frame` is the type of today's frames."""
    parts = {name: frame[name] for name in frame.names or ()}
    old_frame = [(name, np.float32 if x.base.kind == "f" else x.base, x.shape) for name, x in parts.items()]
    for first, last in checkpoint["replay"]["spans"]:
        path = folder / f"{first:012d}-{last:012d}.zlib"
        try:
            scaled = np.frombuffer(zlib.decompress(path.read_bytes()), old_frame)
        except (OSError, ValueError, zlib.error):  # the script names the file that it lacks
            continue
        frames = np.empty(len(scaled), frame)
        for name in parts:
            frames[name] = raw_frames(scaled[name], name, checkpoint)
        path.with_suffix(".raw.zlib").write_bytes(zlib.compress(frames.tobytes(), 1))
