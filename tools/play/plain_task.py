"""Records the task that a dataset will name: the one that `gym.make` gives, beneath all that a script adds."""

from __future__ import annotations

import copy
import json
import string
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rightnet.assistant.tasks.api_checks import layers
from rightnet.stored.protocols import Info, Json, ScriptArgs, SpaceValue
from rightnet.stored.secrets import without_secrets

DRAWING = ("render_mode", "render_kwargs")  # Dreamer sets these, to see the task


class Tape(gym.Wrapper):
    """Keeps what passes through it. It copies, since a task may reuse its buffers or change its actions."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.begin(None)

    def begin(self, first: Any) -> None:
        """`first` holds the episode's first observation."""
        self.first = first
        self.actions: list[SpaceValue] = []
        self.results: list[Any] = []  # unchecked, as the checks lie further out

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self.begin(copy.deepcopy(leading(result, 1)))
        return result

    def step(self, action: SpaceValue) -> Any:
        self.actions.append(copy.deepcopy(action))
        result = self.env.step(action)
        self.results.append(copy.deepcopy(leading(result, 4)))
        return result

    def take_episode(self) -> Json:
        """As Minari's fields. One that the task has not ended counts as cut off."""
        observations, rewards, terminations, truncations = zip(*self.results)
        episode = {
            "observations": stacked(storable(self.observation_space), [*self.first, *observations]),
            "actions": stacked(self.action_space, self.actions),
            "rewards": [float(np.asarray(reward).item()) for reward in rewards],
            "terminations": list(map(bool, terminations)),
            "truncations": [*map(bool, truncations[:-1]), bool(truncations[-1] or not terminations[-1])],
        }
        self.begin(observations[-1:])  # a wrapper may go on without a reset
        return episode


def leading(result: Any, count: int) -> Any:
    return result[:count] if isinstance(result, (tuple, list)) else None


def stacked(space: gym.Space, items: list[SpaceValue]) -> SpaceValue:
    if isinstance(space, spaces.Dict):
        return {key: stacked(part, [item[key] for item in items]) for key, part in space.items()}
    if isinstance(space, spaces.Text):  # Minari would take a tuple for a Tuple's parts
        return items
    out: SpaceValue = create_empty_array(space, len(items))
    return concatenate(space, items, out)


def storable(space: gym.Space) -> gym.Space:
    """Minari takes MiniGrid's missions as plain text."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, storable(part)) for key, part in space.items()])
    return spaces.Text(999, charset=string.printable) if type(space).__name__ == "MissionSpace" else space


def insert_tape(env: gym.Env, spec: EnvSpec) -> Tape:
    """`gym.make` ends with its checks, the time limit and the registered wrappers, in this order."""
    chain = list(layers(env))
    checks = [n for n, layer in enumerate(chain) if isinstance(layer, (OrderEnforcing, PassiveEnvChecker))]
    top = min(checks, default=len(chain) - 1)
    registered = max(0, len(spec.additional_wrappers) - len(chain[top].spec.additional_wrappers))
    top -= isinstance(chain[top - 1], TimeLimit) + registered
    chain[top - 1].env = tape = Tape(chain[top])
    return tape


def registration_of(tape: Tape, spec: EnvSpec, args: ScriptArgs) -> EnvSpec:
    """One that builds the recorded task again, but for its credentials, and that can be written as JSON."""
    built: Any = tape.spec
    given = json.loads(args.env_kwargs)
    keywords = {name: x for name, x in built.kwargs.items() if name in given or name not in DRAWING}
    own_limit = getattr(tape.unwrapped, "max_steps", None)
    if type(tape.unwrapped).__module__.startswith("minigrid.") and own_limit == args.max_episode_steps:
        keywords["max_steps"] = own_limit  # the scripts raise MiniGrid's own limit
    public = without_secrets(keywords)
    for name in spec.kwargs.keys() & public.keys() - given.keys():
        if repr(public[name]) != repr(keywords[name]):  # the registration supplies it
            del public[name]
    wrappers = [replace(wrapper, kwargs=without_secrets(wrapper.kwargs)) for wrapper in spec.additional_wrappers]
    creator: Any = spec.entry_point
    return replace(
        spec,
        entry_point=creator if isinstance(creator, str) else f"{creator.__module__}:{creator.__name__}",
        kwargs=public,
        max_episode_steps=built.max_episode_steps,
        additional_wrappers=tuple(wrappers),
        vector_entry_point=None,
    )
