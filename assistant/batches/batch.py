"""Any batched simulator as the plumbing wants one: in NumPy, and reset only when it is asked to be."""

from __future__ import annotations

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from rightnet.assistant.tasks.checked import Voice
from rightnet.assistant.tasks.observation_checks import DiscreteParts, parts_of, pick

from .arrays import as_array, choose_rows, map_parts
from .simulator import MODES, Outcome, Simulator

NO_FINAL = (
    "gives no final observation, so an episode that is cut off is valued from the one before. For exact values, "
    'return it as info["final_obs"]. If `step` does not really reset what it ends, SAME_STEP is the wrong mode'
)


class Batch(gym.vector.VectorEnv):
    """`step` shows the final observation of an episode, and `reset` with a mask the first of the next.

    A simulator that resets at its next step cannot do that. Its row is then `idle`: it shows the final observation
    again, and ends at once without a reward. Only `without_resets` keeps such a step out of training.

    If the simulator cannot reset single rows, one that it has not ended goes on, whatever the mask says.
    """

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.num_envs = count = simulator.count
        self.single_observation_space = simulator.observation_space
        self.single_action_space = simulator.action_space
        self.observation_space = batch_space(simulator.observation_space, count)
        self.action_space = batch_space(simulator.action_space, count)
        self.metadata = dict(getattr(simulator.env, "metadata", {})) | {"autoreset_mode": AutoresetMode.DISABLED}
        self.render_mode = getattr(simulator.env, "render_mode", None)
        self.voice = Voice(simulator.refusal, simulator.gym_id)
        self.discrete = DiscreteParts(simulator.observation_space)
        self.rows = [Row(self, index) for index in range(count)]
        self.may_idle = simulator.mode is AutoresetMode.NEXT_STEP and not simulator.resets_rows and count > 1
        self.forget()

    def forget(self) -> None:
        self.idle = np.zeros(self.num_envs, bool)  # the rows whose next step is spent on a reset
        self.was_idle = self.idle
        self.ended = self.idle  # by the simulator, at the last step
        self.lengths = np.zeros(self.num_envs, int)
        self.final_infos: dict[int, Any] = {}
        self.entries: dict[str, np.ndarray] = {}  # of the infos, as last read

    def copy_of(self, obs: Any) -> Any:
        """A simulator may reuse its buffers."""
        return self.simulator.read(obs, lambda x: as_array(x).copy())

    def merged(self, rows: np.ndarray, chosen: Any, other: Any) -> Any:
        def merge(space: Any, x: Any, y: Any) -> Any:
            return y if space.shape is None else choose_rows(rows, x, y)

        return map_parts(merge, self.single_observation_space, chosen, other)

    def show(self, obs: Any, info: Any, rows: np.ndarray | None = None, own: Any = None) -> tuple[Any, dict[str, Any]]:
        """These `rows` have their `own` info in place of the batch's."""
        self.obs = obs
        self.infos = info, rows, own
        self.fresh: set[str] = set()
        if self.num_envs > 1:
            return obs, {}
        keys = (key for key, x in (info if own is None else own).items() if getattr(x, "shape", ())[:1] == (1,))
        return obs, {key: self.infos_of(key) for key in keys}

    def infos_of(self, key: str) -> np.ndarray:
        """The entry of the info that goes with each row's present observation."""
        if key not in self.fresh:
            info, rows, own = self.infos
            if rows is None:
                entry = as_array(info[key]).copy()
            else:
                chosen = as_array(own[key]) if key in own else self.entries[key]
                entry = choose_rows(rows, chosen, as_array(info.get(key, chosen)))
            if entry.shape[:1] != (self.num_envs,):
                raise ValueError(f"info[{key!r}] has no row for each environment")
            self.entries[key] = entry
            self.fresh.add(key)
        return self.entries[key]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options and "reset_mask" in options:
            shown = self.reset_rows(options["reset_mask"] & ~self.was_idle)
        else:
            self.forget()
            obs, info = self.simulator.reset(seed)
            shown = self.show(self.copy_of(obs), info)
        self.check_values(self.idle)
        return shown

    def reset_rows(self, rows: np.ndarray) -> tuple[Any, dict[str, Any]]:
        simulator = self.simulator
        has_reset = simulator.mode is AutoresetMode.SAME_STEP
        waiting = rows & ~self.ended if has_reset else rows
        self.lengths[rows if simulator.resets_rows else self.ended] = 0
        if waiting.any() and simulator.resets_rows:
            obs, info = simulator.reset(rows=waiting)
            obs = self.copy_of(obs)
            self.check_partial_reset(obs, ~waiting)
            return self.show(self.merged(waiting, obs, self.next_obs), self.outcome.info, waiting, info)
        if not has_reset and self.ended.all():  # so the step that resets them is nobody's loss
            outcome = simulator.step(self.actions)
            self.check_idle_steps(self.ended, *numbers_of(outcome))
            return self.show(self.copy_of(outcome.obs), outcome.info)
        if not has_reset:
            self.idle = self.ended
        return self.show(self.next_obs, self.outcome.info)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self.actions = actions
        self.outcome = outcome = self.simulator.step(actions)
        self.next_obs = self.copy_of(outcome.obs)
        reward, terminated, truncated = numbers_of(outcome)
        self.ended = terminated | truncated
        self.was_idle = self.idle
        self.idle = np.zeros_like(self.idle)
        if self.may_idle:
            self.check_idle_steps(self.was_idle, reward, terminated, truncated)
        truncated |= self.is_out_of_time()
        self.final_infos = infos_by_row(self.simulator.measures(outcome), terminated | truncated)
        obs, info = self.show_ends(outcome, truncated & ~terminated)
        self.check_values(terminated)
        return obs, reward, terminated | self.was_idle, truncated, info

    def show_ends(self, outcome: Outcome, cut_off: np.ndarray) -> tuple[Any, dict[str, Any]]:
        if not self.ended.any():
            return self.show(self.next_obs, outcome.info)
        if self.simulator.mode is not AutoresetMode.SAME_STEP:
            problem = f"says that its autoreset is {self.simulator.mode.name}, but gives a final observation: {MODES}"
            self.simulator.require(outcome.final_obs is None, problem)
            return self.show(self.next_obs, outcome.info)
        if outcome.final_obs is None and cut_off.any():
            self.voice.warn_once(NO_FINAL)
        final = self.obs if outcome.final_obs is None else self.read_final(outcome.final_obs)
        own = {} if outcome.final_info is outcome.info else outcome.final_info
        return self.show(self.merged(self.ended, final, self.next_obs), outcome.info, self.ended, own)

    def read_final(self, final: Any) -> Any:
        """Gymnasium gives an object for each environment, and the others a whole batch."""
        if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
            self.simulator.check_shapes(final, "final_obs")
            return self.copy_of(final)
        batch = self.copy_of(self.next_obs)
        for row in np.flatnonzero(self.ended).tolist():
            map_parts(partial(put, row), self.single_observation_space, batch, final[row])
        return batch

    def is_out_of_time(self) -> np.ndarray:
        simulator = self.simulator
        if not simulator.limit:
            return np.zeros_like(self.ended)
        self.lengths += ~self.was_idle
        is_late = (self.lengths >= simulator.limit) & ~self.ended
        problem = f"went on past its max_episode_steps of {simulator.limit}: let it truncate such an episode"
        simulator.require(simulator.resets_rows or not is_late.any(), problem)
        return is_late

    def check_idle_steps(self, idle: np.ndarray, reward: np.ndarray, terminated: Any, truncated: Any) -> None:
        problem = f"says that it resets at the next step, but that step ended an episode again: {MODES}"
        self.simulator.require(not (terminated | truncated)[idle].any(), problem)
        if reward[idle].any():
            self.voice.warn_once(f"paid a reward, which is dropped, for the step that should only reset: {MODES}")
            reward[idle] = 0

    def check_partial_reset(self, obs: Any, others: np.ndarray) -> None:
        """Observations may be noisy, so that a change of the other rows does not tell by itself."""
        if self.simulator.options.was_read:
            return
        paths = [keys for keys, part in parts_of(self.single_observation_space) if part.shape is not None]
        has_changed = any((pick(obs, keys)[others] != pick(self.next_obs, keys)[others]).any() for keys in paths)
        problem = 'says that its autoreset is DISABLED, but ignores options["reset_mask"]: reset only those rows'
        self.simulator.require(not has_changed, problem)

    def check_values(self, unseen: np.ndarray) -> None:
        """A discrete value out of its range would pass for another. No agent acts on the `unseen` rows."""
        if self.discrete and not self.discrete.fit(self.obs):
            seen = map_parts(lambda _, x: np.asarray(x)[~unseen], self.single_observation_space, self.obs)
            problem = "returned a discrete value that is out of its range: widen single_observation_space"
            self.simulator.require(self.discrete.fit(seen), problem)
            self.discrete.clip(self.obs)

    def masks(self) -> Any:
        if "action_mask" in self.infos[0] or "action_mask" in self.entries:
            return self.infos_of("action_mask")
        return self.obs.get("action_mask") if isinstance(self.obs, dict) else None

    def render(self) -> Any:
        frames = self.simulator.call(self.simulator.env.render)
        return None if frames is None else [as_array(frame) for frame in frames]

    def close_extras(self, **_: Any) -> None:
        self.simulator.close()


class Row(gym.Env):
    """One environment of a batch, as far as an Observer asks it for its action mask."""

    def __init__(self, batch: Batch, index: int) -> None:
        self.batch = batch
        self.index = index
        self.action_space = batch.single_action_space

    def legal(self) -> Any:
        masks = self.batch.masks()
        return None if masks is None else masks[self.index]


def numbers_of(outcome: Outcome) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Copies of the rewards, and of which episodes terminated and were truncated."""
    terminated, truncated = (as_array(x).astype(bool).ravel() for x in (outcome.terminated, outcome.truncated))
    return as_array(outcome.reward).astype(float).ravel(), terminated, truncated


def put(row: int, space: Any, batch: Any, value: Any) -> None:
    if space.shape is not None:
        batch[row] = as_array(value)


def infos_by_row(measures: dict[str, Any], ended: np.ndarray) -> dict[int, Any]:
    if not measures or not ended.any():
        return {}
    columns = [as_array(x)[ended].tolist() for x in measures.values()]
    return {row: dict(zip(measures, values)) for row, *values in zip(np.flatnonzero(ended).tolist(), *columns)}
