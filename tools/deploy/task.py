"""A run's task as a program without rightnet meets it: its raw observations, and what that program must see to."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import gymnasium as gym
from torch import Tensor

from rightnet.assistant.frozen.inputs import Leaf, leaves_of
from rightnet.assistant.playing.policy import Policy, make_single_env
from rightnet.assistant.playing.single import SingleEnv
from rightnet.assistant.tasks.api_checks import layers
from rightnet.assistant.tasks.changing_actions import HeldSpace
from rightnet.stored.catalogue import load_script
from rightnet.stored.sources import source_of

GAME_KEYWORDS = ("repeat_action_probability", "max_num_frames_per_episode", "full_action_space")
SUITE_KEYWORDS = {
    "minigrid": ("agent_view_size",),
    "vizdoom": ("frame_skip", "screen_resolution", "screen_format", "episode_timeout"),
}


class RawTask:
    """An environment that also gives its observations as they were before rightnet's own wrapper, if it has one."""

    def __init__(self, script: Any, policy: Policy) -> None:
        self.args = cast(Any, policy.args)
        self.spec, self.suite = script.find_task(self.args.gym_id)
        self.added = self.wrappers_of_an_edit(script)  # first, as the task may allow one open instance
        self.env = policy.make_env()
        self.is_ale = self.suite == "atari" and isinstance(self.env, SingleEnv)  # one of ALE's own batched games
        self.counts_lives = self.is_ale and self.args.episodic_life
        self.shown = list(leaves_of(policy._observer.space))
        self.leaves = self.shown
        self.before = None
        ours = [layer for layer in layers(self.env) if is_added_by(layer, script) and not self.added]
        self.is_drawn = bool(ours) and self.suite == "minigrid" and self.args.minigrid_obs == "pixels"
        self.has_lacked_mask = False
        self.holder = next((layer for layer in layers(self.env) if isinstance(layer, HeldSpace)), None)
        if ours and not self.is_drawn:
            self.look_beneath(ours[0])

    def wrappers_of_an_edit(self, script: Any) -> list[str]:
        """Those that an edited script puts on the task, and the stock one does not."""
        if not source_of(script).edited:
            return []
        counts = []
        stock = load_script("ppo")
        shared = vars(stock.Args()).keys() & vars(self.args).keys()  # an edited script has settings of its own
        stock_args = replace(stock.Args(), **{name: getattr(self.args, name) for name in shared})
        for maker, args in ((script, self.args), (stock, stock_args)):
            with closing(make_single_env(maker, args, None)) as env:
                counts.append(Counter(type(layer).__name__ for layer in layers(env)))
        return [*(counts[0] - counts[1])]

    @property
    def inner(self) -> Any:
        """The script's own wrapper, which knows the latest observation, info and mask as the task gave them."""
        return vars(self.env).get("task", self.env)

    @property
    def needs_its_holder(self) -> bool:
        """By the episodes so far. Many tasks assign the same action space again at each reset."""
        return bool(self.holder and (self.holder.has_changed or self.holder.has_own_mask))

    def look_beneath(self, wrapper: Any) -> None:
        show, self.leaves = wrapper.func, list(leaves_of(wrapper.env.observation_space))

        def note_and_show(obs: Any) -> Any:
            self.before = obs
            return show(obs)

        wrapper.func = note_and_show

    def raw(self, obs: Any) -> Any:
        """For the observation that the environment has just returned."""
        return obs if self.before is None else self.before

    def show(self, arrays: dict[str, Tensor]) -> list[Tensor]:
        """What that wrapper does, to the file's inputs. MiniGrid's keeps the image, and ViZDoom's halves the screen."""
        if self.leaves is self.shown:
            return [arrays[leaf.name] for leaf in self.shown]
        if self.suite == "vizdoom":
            arrays = arrays | {"screen": arrays["screen"][:, ::2, ::2]}
        return [arrays[leaf.name if leaf.path else "image"] for leaf in self.shown]

    def mask_leaf(self) -> Leaf | None:
        return next((leaf for leaf in self.leaves if leaf.name == "action_mask"), None)

    def outside(self) -> Iterator[str]:
        """What the file does not do."""
        if self.is_ale:
            frames = self.preprocessing()
            width, height = frames["screen_size"]
            yield (
                f"Frame skip and resizing are outside the file: repeat each action for {frames['frame_skip']} emulator "
                f"frames, take the maximum of the last two, and resize that to {width}×{height}"
                + (" in grey." if self.is_grey else ".")
            )
            yield "Begin a game by pressing FIRE, if it has that action."
        if self.counts_lives:
            yield "Set the state to zeros when a life is lost, too."
        if self.is_drawn:
            yield (
                "An observation is the agent's view, drawn and resized to 84×84 outside the file, as "
                "policy.make_env() does."
            )
        if self.holder:
            yield (
                "If the task changes its action space, the file keeps the first. Mask the options that it has lost, "
                "and clip to its present bounds, as policy.make_env() does."
            )
        if self.added:
            yield f"The edited script wraps the task in {', '.join(self.added)}, and you must too."

    @property
    def is_grey(self) -> bool:
        return len(self.leaves[0].space.shape) == 3

    def preprocessing(self) -> dict[str, Any]:
        """The keywords with which Gymnasium's AtariPreprocessing gives such frames."""
        _, height, width, *_ = self.leaves[0].space.shape
        frames = {"frame_skip": json.loads(self.args.env_kwargs).get("frameskip", 4), "screen_size": (width, height)}
        return frames | ({} if self.is_grey else {"grayscale_obs": False})

    def keywords(self) -> dict[str, Any]:
        """For gym.make, to get the task as it was in training."""
        if self.is_ale:
            frames = self.args.max_episode_steps and self.preprocessing()["frame_skip"] * self.args.max_episode_steps
            game = {"repeat_action_probability": self.args.sticky_actions, "max_num_frames_per_episode": frames}
            game |= {name: x for name, x in json.loads(self.args.env_kwargs).items() if name in GAME_KEYWORDS}
            return {"frameskip": 1} | {name: x for name, x in game.items() if x is not None}
        used = self.env.unwrapped.spec.kwargs if self.env.unwrapped.spec else {}
        own = {name: used[name] for name in SUITE_KEYWORDS.get(self.suite, ()) if name in used}
        own |= json.loads(self.args.env_kwargs)
        return own | ({"max_episode_steps": self.args.max_episode_steps} if self.args.max_episode_steps else {})


def is_added_by(layer: gym.Env, script: Any) -> bool:
    is_transform = isinstance(layer, gym.wrappers.TransformObservation)
    return is_transform and getattr(vars(layer)["func"], "__globals__", None) is vars(script)
