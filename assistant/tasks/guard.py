"""Finds the mistakes in a task as it is played, and collects the task's own measures.

Each Python environment gets a `Checked` layer, which looks at what is cheap to look at. The rest is checked for the
whole batch at once, or only after something has failed. Fast simulators and ALE's games make no such mistakes.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import gymnasium as gym

from rightnet.assistant.origin import script_of
from rightnet.fast.simulators.python_batch import lean_step
from rightnet.plumbing.surroundings import in_one_call
from rightnet.stored.protocols import Refusal

from .api_checks import inside, python_envs
from .changing_actions import gets_masks
from .checked import Checked, Voice
from .mask_checks import guard_masks
from .measures import Measures
from .observation_checks import ARRAYS, DiscreteParts, fault_in_observation, parts_of


def guard(refusal: Refusal, envs: Any) -> None:
    """Set the checks up. They are kept as `envs.voice`, which knows the run's step, and inside `envs.vector`."""
    args, vector = envs.args, envs.vector
    parts = [part for _, part in parts_of(envs.action_space)]
    if not parts or not all(isinstance(part, ARRAYS) and 0 not in (part.shape or ()) for part in parts):
        raise refusal(
            f"--gym-id {args.gym_id} acts in {envs.action_space}: wrap it to take Discrete, MultiDiscrete, "
            "MultiBinary or Box actions, or a Tuple or Dict of those"
        )
    envs.voice = Voice(refusal, args.gym_id)
    refuse_shared_instance(envs.voice, python_envs(vector))
    if isinstance(vector, gym.vector.SyncVectorEnv):
        batch = CheckedBatch(envs)
        vector.reset, vector.step = batch.reset, batch.step  # type: ignore[method-assign]
    elif hasattr(vector, "final_infos"):
        vector.step = with_measures(vector, Measures(envs))


def identity(env: gym.Env) -> tuple[str, int, int]:
    return type(env.unwrapped).__name__, os.getpid(), id(env.unwrapped)


def refuse_shared_instance(voice: Voice, environments: list[gym.Env]) -> None:
    if len({inside(env, identity) for env in environments}) < len(environments):
        raise voice.refusal(
            f"--gym-id {voice.gym_id} gives the same {inside(environments[0], identity)[0]} object to several "
            "environments, so each would play in the others' episodes: register the class, or a function that builds "
            "a new instance at every call"
        )


def was_masked(args: Any) -> bool:
    return bool(script_of(args).load_checkpoint(Path(args.resume))["envs"].get("masked"))


def with_measures(simulator: Any, measures: Measures) -> Callable[[Any], Any]:
    """A fast simulator's `step`, which also records the measures of the episodes that it ends."""
    plain_step = simulator.step

    def step(actions: Any) -> Any:
        result = plain_step(actions)
        if simulator.final_infos:
            measures.record(simulator.final_infos)
        return result

    return step


class CheckedBatch:
    """The `reset` and `step` of a batch of Python environments, with checks."""

    def __init__(self, envs: Any) -> None:
        self.envs, self.voice, vector = envs, envs.voice, envs.vector
        self.plain_reset, self.plain_step = vector.reset, vector.step
        if envs.args.env_backend == "auto":
            self.plain_step = in_one_call(lean_step(vector), [task.surroundings for task in vector.envs])
        self.tasks, self.space = vector.envs, vector.single_observation_space
        self.discrete = DiscreteParts(self.space)
        self.measures = Measures(envs)
        self.final_infos: dict[int, Any] = {}  # of the episodes that the step under way has ended
        for index, task in enumerate(self.tasks):
            task.env = Checked(task.env, index, self.voice, self.final_infos)
        if envs.args.resume and inside(self.tasks[0], gets_masks) and not was_masked(envs.args):
            self.tasks[0].legal = lambda: None  # its network may have no room for a mask
        elif envs.args.action_mask:
            guard_masks(self.tasks, envs.action_space, self.voice)
        self.has_stepped = False

    def reset(self, **kwargs: Any) -> Any:
        with nullcontext() if self.has_stepped else warnings_held(self.voice.refusal):
            try:
                result = self.plain_reset(**kwargs)
            except (ValueError, TypeError, LookupError):
                self.refuse_observations()
                raise
            if self.discrete and not self.discrete.fit(result[0]):
                self.refuse_observations()
        return result

    def step(self, actions: Any) -> Any:
        if not self.has_stepped:
            self.has_stepped = True
            with warnings_held(self.voice.refusal):
                return self.step(actions)
        self.voice.steps += len(self.tasks)
        try:
            result = self.plain_step(actions)
        except (ValueError, TypeError, LookupError):
            self.refuse_observations()
            raise
        if self.discrete and not self.discrete.fit(result[0]):
            self.refuse_observations()
            self.discrete.clip(result[0])  # what is left will not be seen, but is still made one-hot
        if self.final_infos:
            self.measures.record(self.final_infos)
            self.final_infos.clear()
        return result

    def refuse_observations(self) -> None:
        """Name the first observation that does not fit its space, unless an environment has itself raised."""
        if any(task.env.has_raised or not hasattr(task, "obs") for task in self.tasks):
            return
        for task in self.tasks:
            # A counter often leaves its range as the episode terminates, where most agents never look.
            is_seen = not task.env.terminated or self.envs.shows_true_ends
            if fault := fault_in_observation(task.obs, self.space, values=is_seen):
                raise task.env.mistake(fault) from None


@contextmanager
def warnings_held(refusal: Refusal) -> Iterator[None]:
    """Gymnasium's checker warns of the first step's faults. Show its warnings later, unless a refusal says it all."""
    held: list[tuple[Any, ...]] = []
    show, warnings.showwarning = warnings.showwarning, lambda *warning: held.append(warning)
    try:
        yield
    except refusal:
        held.clear()
        raise
    finally:
        warnings.showwarning = show
        for warning in held:
            show(*warning)
