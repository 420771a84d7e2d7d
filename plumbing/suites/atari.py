"""Atari games, from the Arcade Learning Environment (ALE)."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from ..devices import usable_cores
from ..lesson import Args


def is_plain_game(spec: EnvSpec, creator: Any) -> bool:
    """Whether ALE's batched games can stand in for it. They have no other modes, and show only the screen."""
    varied = spec.kwargs.get("mode") or spec.kwargs.get("difficulty") or spec.kwargs.get("obs_type") == "ram"
    return creator.__name__ == "AtariEnv" and not varied


def make_atari(args: Args, registered: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """ALE's C++ environments: 84×84 grey frames, 4 emulator frames a step, the last two max-pooled."""
    sticky = registered.get("repeat_action_probability", 0.25) if args.sticky_actions is None else args.sticky_actions
    settings: dict[str, Any] = {
        "repeat_action_probability": sticky,
        "full_action_space": registered.get("full_action_space", False),
        "max_num_frames_per_episode": min(4 * (args.max_episode_steps or 27_000), 2**31 - 1),
        "noop_max": args.noop_max,
        "num_threads": min(args.num_envs, args.threads or usable_cores()),
        # Envs stacks, clips and counts lives itself. ALE would hide the raw score, and restart the game at a lost life.
        "stack_num": 1,
        "reward_clipping": False,
    }
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(registered["game"], args.num_envs, **settings | kwargs)


def lost_life(before: np.ndarray, lives: np.ndarray) -> np.ndarray:
    return (lives < before) & (lives > 0)  # some games linger on 0 lives before they are over
