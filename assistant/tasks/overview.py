"""The start-up line, which says how a task is played."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from rightnet.assistant.batches.batch import Batch
from rightnet.assistant.batches.overview import describe_batch
from rightnet.plumbing.action_units import Ranges, in_task_units
from rightnet.plumbing.actions import boxes_of, count_options
from rightnet.plumbing.private_keys import keys_in

from .api_checks import inside, python_envs
from .changing_actions import is_masked_by_its_space_alone
from .mask_checks import IN_INFO, source_of_mask
from .observation_checks import name_of, parts_of


def describe_task(run: Any) -> None:
    envs = run.envs
    clauses = [*describe_observations(envs, run.args), describe_actions(envs)]
    run.logger.say(f"{run.args.gym_id} on {describe_simulator(envs)}: {'; '.join(clauses)}")


def describe_simulator(envs: Any) -> str:
    if envs.atari:
        return "ALE's batched simulator, 4 frames a step"
    if isinstance(envs.vector, Batch):
        return describe_batch(envs.vector)
    if getattr(envs.vector, "has_handed_over", False):
        return "Python environments"
    if not isinstance(envs.vector, gym.vector.SyncVectorEnv):
        return "the fast simulator"
    pool = getattr(envs.vector.envs[0].unwrapped, "worker_pool", None)
    where = f" in {len(pool.workers)} worker{'s' * (len(pool.workers) > 1)}" if pool else ""
    return f"Python environments{where}{inside(envs.vector.envs[0], describe_frame_skip)}"


def describe_frame_skip(env: Any) -> str:
    is_doom = any(kind.__name__ == "VizdoomEnv" for kind in type(env.unwrapped).__mro__)
    return f", frame_skip {env.unwrapped.frame_skip}" if is_doom else ""


def describe_observations(envs: Any, args: Any) -> list[str]:
    """`args` are the run's. MB-MPO's differ from those of its environments, as its agent standardises by itself."""
    clauses, images = [], 0
    for keys, part in parts_of(envs.observer.space):
        if type(part).__name__ == "MissionSpace":
            clauses.append(f"{name_of(keys)} mission text, ignored")
        elif is_image(envs, part):
            clauses.append(f"{name_of(keys)} {kind_of(part)} image, {treatment_of_image(envs, args, part, images)}")
            images += 1
        elif isinstance(part, (spaces.Discrete, spaces.MultiDiscrete)):
            clauses.append(f"{name_of(keys)} {kind_of(part)} one-hot{', standardised' if args.norm_obs else ''}")
        else:
            clauses.append(f"{name_of(keys)} {kind_of(part)} {'standardised' if args.norm_obs else 'as it is'}")
    return clauses + describe_omissions(envs) + describe_private_parts(envs) + describe_additions(envs, args)


def plumbing_of(envs: Any) -> dict[str, Any]:
    """The functions that this very script's Observer uses. They differ between scripts, and a user may edit them."""
    return type(envs.observer).frames.__globals__


def kind_of(part: Any) -> str:
    if isinstance(part, spaces.Discrete):
        return str(part)
    return f"{'MultiDiscrete' if isinstance(part, spaces.MultiDiscrete) else part.dtype}{list(part.shape)}"


def is_image(envs: Any, part: gym.Space) -> bool:
    if not isinstance(part, spaces.Box):
        return False
    blank = create_empty_array(part, 1)
    return "image0" in plumbing_of(envs)["split_observations"](
        part, blank, envs.args.gym_id, joins=envs.args.join_frames
    )


def treatment_of_image(envs: Any, args: Any, part: spaces.Box, number: int) -> str:
    has_statistics = f"image{number}" in envs.observer.image_stats
    if has_statistics and (args.norm_obs or args.norm_images):
        return "standardised"
    return "divided by 255" if part.dtype == np.uint8 and part.high.max() == 255 else "as it is"


def minigrid_keys(env: gym.Env) -> list[str]:
    """The parts of a MiniGrid task's own observation; none for another task."""
    own = env.unwrapped.observation_space
    return list(own) if isinstance(own, spaces.Dict) and type(own.get("mission")).__name__ == "MissionSpace" else []


def describe_omissions(envs: Any) -> list[str]:
    """What a MiniGrid task shows and the agent does not see, and the entries that --masked-indices hides."""
    clauses, shown = [], envs.observer.space
    tasks = python_envs(envs.vector)
    if tasks and (own := inside(tasks[0], minigrid_keys)):
        kept = shown.spaces if isinstance(shown, spaces.Dict) else {}
        names = {"mission": "mission text", "direction": "direction"}
        left_out = [name for key, name in names.items() if key in own and key not in kept]
        is_flattened = isinstance(shown, spaces.Box) and len(shown.shape) == 1  # a wrapper may have encoded them
        clauses += [f"{' and '.join(left_out)} ignored"] if left_out and not is_flattened else []
    if envs.args.masked_indices:
        clauses.append(f"entries {','.join(map(str, envs.args.masked_indices))} of the vector hidden")
    return clauses


def describe_private_parts(envs: Any) -> list[str]:
    whole, shown = envs.vector.single_observation_space, envs.observer.space
    hidden = [key for key in keys_in(whole) if key not in keys_in(shown)]
    names = [f"obs[{key!r}]" for key in hidden if key in plumbing_of(envs)["private_keys"](envs.args)] if hidden else []
    if not (privileged := getattr(envs.observer, "privileged", None)):
        return [f"{' and '.join(names)} hidden"] if names else []
    names += [f"info[{key!r}]" for key in privileged.info_keys]
    names += ["the hidden entries"] if privileged.shows_masked else []
    return [f"{' and '.join(names)} for the critic alone"]


def describe_additions(envs: Any, args: Any) -> list[str]:
    wanted = {"action": args.observe_action, "reward": args.observe_reward}
    shown = [name for name in wanted if wanted[name]]
    clauses = [f"last {' and '.join(shown)} shown"] if shown else []
    return clauses + ([f"the last {args.frame_stack} observations stacked"] if args.frame_stack > 1 else [])


def describe_actions(envs: Any) -> str:
    space = envs.action_space
    clauses = [f"actions {kind_of(space) if isinstance(space, spaces.Box) else ' '.join(str(space).split())}"]
    if boxes := boxes_of(space):
        clauses[0] += f" {describe_numbers(envs, boxes)}"
    return ", ".join([*clauses, describe_mask(envs)] if count_options(space) else clauses)


def describe_numbers(envs: Any, boxes: list[spaces.Box]) -> str:
    """What the agent's ±1 means."""
    low = np.concatenate([box.low.ravel() for box in boxes], dtype=float)
    high = np.concatenate([box.high.ravel() for box in boxes], dtype=float)
    ranges = Ranges(boxes)
    middle, half, bends = np.ravel(envs.units[0]), np.ravel(envs.units[1]), envs.units[2]
    largest = np.concatenate([np.full(box.low.size, largest_of(box)) for box in boxes])
    is_open = ranges.is_open & (abs(np.array([low, high])) >= largest)
    bounds = describe_ranges(*np.where(is_open, [[-np.inf], [np.inf]], [low, high]))
    if envs.args.rescale_actions and (half < ranges.radius).any():
        ends = (in_task_units(end * np.ones_like(low), envs.units).round(9) for end in (-1, 1))
        finely = ", finest near zero" if bends else ""
        return f"within {bounds}, of which the agent's [-1, 1] is {describe_ranges(*ends)}{finely}"
    if not middle.any() and (half == 1).all():
        return f"within {bounds}, not rescaled"
    return f"rescaled from [-1, 1] to {describe_ranges(middle - half, middle + half)}"


def largest_of(box: Any) -> float:
    """The number that stands for inf in a Box of integers."""
    return float(np.iinfo(box.dtype).max) if box.dtype.kind in "iu" else np.inf


def describe_ranges(low: np.ndarray, high: np.ndarray) -> str:
    ranges = [f"[{a:g}, {b:g}]" for a, b in zip(low.ravel().tolist(), high.ravel().tolist())]
    if len(set(ranges)) == 1:
        return ranges[0]
    return ", ".join(ranges[:6]) + (f" and {len(ranges) - 6} more" if len(ranges) > 6 else "")


def describe_mask(envs: Any) -> str:
    if not envs.args.action_mask:
        return "any mask ignored"
    if not envs.observer.maskers:
        return "no mask"
    if isinstance(envs.vector, Batch):
        return "mask from action_mask"
    if inside(envs.vector.envs[0], is_masked_by_its_space_alone):
        return "a mask only if the action space shrinks"
    source = source_of_mask(envs.vector.envs[0])
    return f"mask from {source}" if source else f"mask from {IN_INFO} if `step` gives one, but none at the reset"
