"""What only the critic sees."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from .errors import UsageError, require
from .observations import Observer, as_columns, leaves
from .private_keys import keys_in, private_keys
from .statistics import RobustStats

SCRIPTS = ("ppo", "ppo_lstm", "ppo_mamba", "ppo_trxl", "ppo_core")


def only_keys(space: Any, wanted: set[str]) -> spaces.Dict:
    parts = space.items() if isinstance(space, spaces.Dict) else ()
    kept = [(key, part if key in wanted else only_keys(part, wanted)) for key, part in parts]
    return spaces.Dict([(key, part) for key, part in kept if not isinstance(part, spaces.Dict) or len(part)])


class Privileged:
    """Joins the private parts of an observation, entries of its `info` and its masked entries into one vector."""

    def __init__(self, observer: Observer, vector: Any, first: Any) -> None:
        self.observer = observer
        self.vector = vector
        args: Any = observer.args
        self.args = args
        self.space = only_keys(vector.single_observation_space, private_keys(self.args))
        others = sorted(set(args.critic_keys) - set(keys_in(self.space)))
        self.shows_masked = "masked" in others and bool(self.args.masked_indices)
        self.info_keys = [key for key in others if key != "masked" or not self.shows_masked]
        if self.info_keys:
            require(
                hasattr(vector, "envs") or hasattr(vector, "infos_of"), "--critic-keys cannot read this task's info"
            )
            self.tasks = getattr(vector, "envs", None)  # a fast simulator keeps no infos, so it hands over to these
            first = vector.reset(seed=0)[0]
        self.size = self.read(first).shape[1]
        self.stats = RobustStats((self.size,))

    def read(self, raw: Any) -> np.ndarray:
        """[B, size], in the task's units."""
        columns = [as_columns(part, x) for part, x in leaves(self.space, raw)]
        columns += [self.from_infos(key) for key in self.info_keys]
        if self.shows_masked:
            columns.append(self.observer.split(raw)["vector"][:, self.args.masked_indices])
        return np.hstack([x.reshape(len(x), -1) for x in columns], dtype=float)

    def from_infos(self, key: str) -> np.ndarray:
        try:
            return np.array([task.info[key] for task in self.tasks] if self.tasks else self.vector.infos_of(key), float)
        except KeyError:
            places = "a key of the observation, a key of every info (the reset's too), or `masked` for --masked-indices"
            raise UsageError(f"--critic-keys {key} is not in what {self.args.gym_id} returned: give {places}") from None
        except (TypeError, ValueError):
            raise UsageError(f"--critic-keys {key}: info[{key!r}] must be numbers, always of one shape") from None

    def __call__(self, raw: Any, learn: bool) -> np.ndarray:
        x = self.read(raw)
        require(x.shape[1] == self.size, f"--critic-keys gave {self.size} numbers at first, and now {x.shape[1]}")
        return self.observer.show(self.stats, x, learn, self.args.norm_obs)


def find_privileged(observer: Observer, vector: Any, first: Any) -> Any:
    args: Any = observer.args
    has_any = args.critic_keys or observer.space is not vector.single_observation_space
    return Privileged(observer, vector, first) if has_any else None
