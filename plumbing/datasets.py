"""Reads a Minari dataset, and checks it against the task."""

from __future__ import annotations

import difflib
import json
import shlex
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rightnet.cql import Args, Batch, Envs

from .errors import UsageError, require
from .logged_actions import squashed_actions
from .registry import find_task
from .rewards import Ceiling, mean_and_spread
from .seam import assistant
from .statistics import standardise

SCRIPTS = ("cql",)

Episode = dict[str, np.ndarray]


def open_dataset(dataset_id: str) -> Any:
    """Nothing is downloaded unasked."""
    try:
        import h5py  # noqa: F401
        import minari
    except ImportError:
        raise UsageError("--dataset-id needs Minari: pip install 'minari[hdf5]'") from None
    try:
        return minari.load_dataset(dataset_id)
    except FileNotFoundError:
        near = difflib.get_close_matches(dataset_id, minari.list_local_datasets(), n=1, cutoff=0.8)
        fix = f"`minari download {shlex.quote(dataset_id)}` fetches a published one, and scripts/collect.py makes one"
        hint = f" (did you mean {near[0]}?)" if near else ""
        raise UsageError(f"--dataset-id {dataset_id} is not on this machine{hint}: {fix}") from None
    except Exception as error:  # each kind of damage raises an error of its own
        raise UsageError(f"--dataset-id {dataset_id} cannot be read ({error}): fetch or collect it again") from None


def described_task(dataset: Any) -> dict[str, Any]:
    """The registration that the dataset is to be scored on, or else that it was made on; empty if it names none."""
    metadata = dataset.storage.metadata
    return json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")


def task_settings(args: Args) -> dict[str, Any]:
    """The flags for the dataset's own task."""
    task = described_task(open_dataset(args.dataset_id))
    if not task:
        require(args.gym_id != Args.gym_id, f"--dataset-id {args.dataset_id} names no task: give --gym-id")
        return {}
    if args.gym_id.rpartition(":")[2] != task["id"]:
        return {"gym_id": task["id"].rpartition(":")[2]}  # only the user's own --gym-id may import a module
    spec = find_task(args.gym_id)[0]
    kwargs = {name: x for name, x in task["kwargs"].items() if name != "render_mode" and x != spec.kwargs.get(name)}
    limit = None if task["max_episode_steps"] == spec.max_episode_steps else task["max_episode_steps"]
    return {"gym_id": args.gym_id, "env_kwargs": json.dumps(kwargs), "max_episode_steps": limit}


def in_float32(space: Any) -> Any:
    """Logs are often float64 or whole numbers where their task is not."""
    if not isinstance(space, spaces.Box):
        return space
    return spaces.Box(space.low.clip(-1e30).astype(np.float32), space.high.clip(max=1e30).astype(np.float32))


def check_match(dataset: Any, args: Args, envs: Envs) -> None:
    def layout(space: Any) -> Any:
        if isinstance(space, (spaces.Dict, spaces.Tuple)):
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            return {key: layout(part) for key, part in parts}
        return space.shape if isinstance(space, spaces.Box) else space

    ours = find_task(args.gym_id)[0]
    made_for = described_task(dataset).get("id", ours.id)
    for what, theirs, wanted in (
        ("is for", gym.envs.registration.parse_env_id(made_for)[1], ours.name),
        ("observes", layout(dataset.observation_space), layout(envs.observer.space)),
        ("acts in", in_float32(dataset.action_space), in_float32(envs.action_space)),
    ):
        require(
            theirs == wanted,
            f"--dataset-id {args.dataset_id} does not match --gym-id {args.gym_id}, for it {what} {theirs}, not "
            f"{wanted}: give the task and the --env-kwargs that it was made with, or neither",
        )
    if made_for == ours.id and (task := described_task(dataset)):
        given = ours.kwargs | json.loads(args.env_kwargs)
        unset = {"render_mode": None}
        if (made_with := task["kwargs"] | unset) != json.loads(json.dumps(given | unset, default=str)):
            print(f"warning: the dataset's task had other --env-kwargs than scoring: {made_with}", file=sys.stderr)
    if wrappers := [wrapper["name"] for wrapper in described_task(dataset).get("additional_wrappers", [])]:
        print(f"warning: the dataset's task had {', '.join(wrappers)}, and scoring does without", file=sys.stderr)


def check_episode(parts: Episode, flag: str, number: int, allows_inf: bool) -> None:
    lengths = {name: len(x) for name, x in parts.items()}
    require(
        {length - (name == "observation") for name, length in lengths.items()} == {max(1, lengths["reward"])},
        f"{flag} has the lengths {lengths} in episode {number}: it needs T + 1 observations, and T ≥ 1 of the rest",
    )
    for name, x in parts.items():
        is_broken = np.isnan(x) if allows_inf and name == "observation" else ~np.isfinite(x)
        if is_broken.any():
            step = np.argwhere(is_broken)[0, 0]
            raise UsageError(f"{flag} has a non-finite {name} in episode {number}, at step {step}: mend or drop that")


def read_episodes(args: Args, envs: Envs) -> list[Episode]:
    """Each episode's T + 1 observations, as masked vectors, and its T actions, rewards and terminations."""
    dataset = open_dataset(args.dataset_id)
    episodes = []
    check_match(dataset, args, envs)
    try:
        for episode in dataset.iterate_episodes():
            obs = envs.observer.split(episode.observations)["vector"]
            obs[:, args.masked_indices] = 0
            terminal = np.asarray(episode.terminations, bool)
            rewards = np.asarray(episode.rewards, float).ravel()
            parts = {"observation": obs, "action": episode.actions, "reward": rewards, "terminal": terminal}
            check_episode(
                parts, f"--dataset-id {args.dataset_id}", episode.id, envs.observer.allows_inf and args.norm_obs
            )
            episodes.append(parts)
    except (OSError, KeyError) as error:
        raise UsageError(f"--dataset-id {args.dataset_id} is damaged ({error}): fetch or collect it again") from None
    require(bool(episodes), f"--dataset-id {args.dataset_id} is empty: choose another")
    return episodes


def read_transitions(args: Args, envs: Envs) -> tuple[Batch, float]:
    """The dataset as the agent would have met it, and its mean return. Fixes the normaliser."""
    episodes = read_episodes(args, envs)
    data_return = float(np.mean([episode["reward"].sum() for episode in episodes]))
    if args.clip_rewards:
        for episode in episodes:
            episode["reward"] = np.sign(episode["reward"])
    seen = [obs.astype(np.float32) for obs in seen_in(episodes, args, envs)]
    columns = (
        np.concatenate([obs[:-1] for obs in seen]),
        np.concatenate(squashed_actions(episodes, args, envs)),
        learned_rewards(episodes, args),
        args.gamma * ~np.concatenate([episode["terminal"] for episode in episodes]),
        np.concatenate([obs[1:] for obs in seen]),
    )
    return Batch(*(torch.as_tensor(x, dtype=torch.float32).to(envs.device) for x in columns)), data_return


def seen_in(episodes: list[Episode], args: Args, envs: Envs) -> Iterator[np.ndarray]:
    """Each episode's T + 1 inputs of the network, as the Observer makes them in play, by the data's statistics."""
    observer: Any = envs.observer
    if args.init_from:  # the weights go with the other run's statistics
        assistant().take_normalisers(envs)
    elif args.norm_obs:
        observer.stats.update(np.concatenate([episode["observation"] for episode in episodes]))
        observer.last_stats.update(np.concatenate([last_steps(episode, args) for episode in episodes]))
    observer.frozen = True
    for episode in episodes:
        last = standardise(observer.last_stats, last_steps(episode, args), args.norm_obs)
        last = np.pad(last, ((1, 0), (0, 0)))  # nothing has led to the first observation
        obs = np.hstack([standardise(observer.stats, episode["observation"], args.norm_obs), last])
        padded = np.pad(obs, ((args.frame_stack - 1, 0), (0, 0)))
        yield np.hstack([padded[k : k + len(obs)] for k in range(args.frame_stack)])


def last_steps(episode: Episode, args: Args) -> np.ndarray:
    """What --observe-action and --observe-reward show after each of the T steps. Without them it has no columns."""
    steps = len(episode["reward"])
    shown = [np.zeros((steps, 0))]
    if args.observe_action:
        shown.append(episode["action"].reshape(steps, -1))
    if args.observe_reward:
        shown.append(episode["reward"])
    return np.column_stack(shown)


def learned_rewards(episodes: list[Episode], args: Args) -> np.ndarray:
    """All the rewards, without their constant part, and in the unit that a replay's would have: Σ r² / Σ |r|."""
    rewards = np.concatenate([episode["reward"] for episode in episodes])
    rewards = rewards - constant_reward(rewards, episodes, args)
    capped = Ceiling().cap(rewards)
    if not args.rescale_rewards or not capped.any():
        return rewards
    unit = np.square(capped).sum() / abs(capped).sum()
    return np.clip(rewards / unit, -100, 100)


def constant_reward(rewards: np.ndarray, episodes: list[Episode], args: Args) -> float:
    """The mean reward, if it dwarfs their spread and no episode's end depends on the actions; otherwise 0."""
    ends = [len(episode["reward"]) for episode in episodes if episode["terminal"].any()]
    outlasts = [len(episode["reward"]) - episode["terminal"].any() >= min(ends, default=np.inf) for episode in episodes]
    mean, spread = mean_and_spread(rewards)
    matters = spread > 0 if args.rescale_rewards else abs(mean) > 10
    if not args.centre_rewards or any(outlasts) or abs(mean) <= 5 * spread or not matters:
        return 0.0
    print(f"The dataset's rewards are learned without their constant part, {mean:.6g}.", file=sys.stderr)
    return mean
