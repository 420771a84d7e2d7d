"""Atari games, from the Arcade Learning Environment (ALE)."""

from __future__ import annotations

import sys
from typing import Any

from gymnasium.envs.registration import EnvSpec

from ..devices import usable_cores
from ..lesson import Args
from ..seam import faster


def is_stock_game(spec: EnvSpec) -> bool:
    """Whether ALE's batched games can stand in for it: it adds no wrapper, limit or setting, and patches no method."""
    usual = {"frameskip": (1, 4, (2, 5)), "max_num_frames_per_episode": (108_000,)}
    passed_on = {"game", "full_action_space", "repeat_action_probability"}
    changed = any(value not in usual.get(name, ()) for name, value in spec.kwargs.items() if name not in passed_on)
    methods = [x for x in vars(sys.modules["ale_py"].AtariEnv).values() if hasattr(x, "__code__")]
    patched = any("ale_py" not in x.__globals__["__name__"] for x in methods)
    return not (patched or changed or spec.additional_wrappers or spec.max_episode_steps)


def make_atari(args: Args, registered: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """ALE's C++ environments: 84×84 grey frames, 4 emulator frames a step, the last two max-pooled."""
    sticky = args.sticky_actions
    if sticky is None:
        sticky = registered.get("repeat_action_probability", 0.25)
    frames = 108_000  # ALE's limit counts these, and not steps
    skip = kwargs.get("frameskip", 4)
    if args.max_episode_steps and isinstance(skip, int):  # ALE refuses any other
        frames = min(args.max_episode_steps * skip, 2**31 - 1)
    settings: dict[str, Any] = {
        "repeat_action_probability": sticky,
        "full_action_space": registered.get("full_action_space", False),
        "max_num_frames_per_episode": frames,
        "noop_max": args.noop_max,
        "num_threads": min(args.num_envs, args.threads or usable_cores()),
        # Envs stacks, clips and counts lives itself. ALE would hide the raw score, and restart the game at a lost life.
        "stack_num": 1,
        "reward_clipping": False,
    }
    return faster(make_games, args)(registered["game"], args.num_envs, **settings | kwargs)


def make_games(game: str, num_envs: int, **settings: Any) -> Any:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, num_envs, **settings)
