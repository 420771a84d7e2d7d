"""`Envs.step` for a simulator whose tensors are on a GPU. It neither copies them to the host nor waits for them.

All that needs the host is done once a rollout, by the script's own code: it books each step's rewards, and shows the
statistics one observation of each environment, from all times of the rollout. Until then the scaling stays as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rightnet.assistant.frozen.actions import TaskActions, nested
from rightnet.assistant.origin import script_of
from rightnet.assistant.tasks.measures import Measures
from rightnet.fast import ledger, tracing
from rightnet.stored.protocols import Tensors

from .arrays import as_array, as_tensor, choose_rows, map_parts
from .batch import NO_FINAL, infos_by_row
from .device_observer import DeviceObserver, Seen
from .simulator import Outcome

TINY = 1e-12  # a reward that no limit clips


def is_off_the_host(device: torch.device) -> bool:
    return device.type == "cuda"


def first_step(envs: Any, plain_step: Callable[[Tensor], Any], actions: Tensor) -> tuple[Any, DeviceSteps | None]:
    """Take a step on the host, to see which of the script's functions the later ones would bypass."""
    simulator = envs.observer.batch.simulator
    if not is_off_the_host(simulator.device) or envs.observer.frozen:
        return plain_step(actions), None
    with tracing.traced(wanted=not tracing.is_debugging()) as calls:
        result = plain_step(actions)
    if cause := obstacle(envs, calls):
        ledger.decline("steps that stay on the GPU", cause)
        return result, None
    return result, DeviceSteps(envs, envs.device)


def obstacle(envs: Any, calls: tracing.Calls) -> str | None:
    script, batch = script_of(envs.args), envs.observer.batch
    simulator = batch.simulator
    kinds = (*type(envs).__mro__, *type(envs.observer).__mro__)
    methods = [x for kind in kinds for x in vars(kind).values() if hasattr(x, "__code__")]
    codes = {method.__code__ for method in methods}
    edits = [x.name for x in calls if (x.names is vars(script) or x.code in codes) and not x.is_stock()]
    causes = {
        "only PPO's scripts have them": not hasattr(script, "without_resets"),
        "a debugger or a tracer is attached": tracing.is_debugging(),
        f"the network is on {envs.device}, and the task on {simulator.device}": envs.device.type
        != simulator.device.type,
        f"{next(iter(edits), None)} is edited or your own": edits,
        "the task has an action mask": envs.observer.maskers,
        "the task does not keep its own time limit": simulator.limit and not simulator.has_limit,
        "a wrapper lies round the task's batch": envs.vector is not batch,
    }
    return next((cause for cause, applies in causes.items() if applies), None)


class Record(NamedTuple):
    """What the host has yet to learn of a step."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    was_idle: Tensor
    measures: Tensors
    has_final: bool


class DeviceSteps:
    """Goes on from where `envs` is, and keeps its `obs` and `starts`."""

    def __init__(self, envs: Any, device: torch.device) -> None:
        self.envs = envs
        self.script = script_of(envs.args)
        self.batch = envs.observer.batch
        self.simulator = self.batch.simulator
        self.device = device
        self.convert = partial(as_tensor, device=device)
        self.task_actions = TaskActions(envs.action_space, envs.units).to(device)
        self.observer = DeviceObserver(self.script, envs.observer, device)
        self.measures = Measures(envs)
        self.seen = self.see(self.batch.obs, {key: self.batch.infos_of(key) for key in self.observer.info_keys})
        self.idle = self.convert(self.batch.idle)
        self.records: list[Record] = []
        self.steps = 1
        self.read_scaling()

    def read_scaling(self) -> None:
        envs = self.envs
        self.observer.read_scaling()
        is_centred = envs.centres and len(envs.centring["lengths"]) < 2
        self.offset = envs.centring["offset"] * is_centred
        self.bonus = envs.centring["bonus"] * is_centred
        # If no reward has come so far, the first is far beyond the deviation that it brings.
        self.slope = float(self.script.in_deviations(envs.return_stats, np.array([TINY]))[0]) / TINY or 1 / TINY

    def see(self, obs: Any, info: Any) -> Seen:
        """A copy, as the simulator may reuse its buffers."""
        parts = self.simulator.read(obs, lambda x: self.convert(x).clone())
        return Seen(parts, {key: self.convert(info[key]).clone() for key in self.observer.info_keys})

    def merged(self, rows: Tensor, chosen: Seen, other: Seen) -> Seen:
        obs = map_parts(
            lambda _, x, y: choose_rows(rows, x, y), self.simulator.observation_space, chosen.obs, other.obs
        )
        return Seen(obs, {key: choose_rows(rows, chosen.info[key], x) for key, x in other.info.items()})

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensors | None]:
        taken = self.task_actions(actions)
        shown_action = self.observer.as_shown(taken)  # first, since a task may change its actions
        outcome = self.simulator.step(nested(self.envs.action_space, iter(taken)))
        record = self.record(outcome)
        ended = record.terminated | record.truncated
        done = ended | self.idle
        final, self.seen = self.final_and_next(outcome, ended)
        if self.batch.may_idle:
            self.idle = ended

        reward = record.reward.sign() if self.envs.args.clip_rewards else record.reward
        self.observer.remember(shown_action, reward)
        final_obs = self.observer.look(final, torch.zeros_like(done))  # only a wait could tell that none is needed
        self.envs.obs = self.observer.advance(self.seen, done, self.idle, record.was_idle)
        self.envs.obs |= {"idle": self.idle} if self.batch.may_idle else {}
        self.envs.starts = done
        learned = self.scaled(reward, record.terminated).masked_fill(record.was_idle, 0)

        self.records.append(record)
        self.steps += 1
        if self.is_due():
            self.settle()
        return learned, done, record.truncated & ~record.terminated, final_obs

    def record(self, outcome: Outcome) -> Record:
        reward = self.convert(outcome.reward).flatten().double().masked_fill(self.idle, 0)
        terminated, truncated = (self.convert(x).flatten() != 0 for x in (outcome.terminated, outcome.truncated))
        measures = {key: self.convert(x).clone() for key, x in self.simulator.measures(outcome).items()}
        has_final = outcome.final_obs is not None or self.simulator.mode is not AutoresetMode.SAME_STEP
        return Record(reward, terminated, truncated, self.idle, measures, has_final)

    def final_and_next(self, outcome: Outcome, ended: Tensor) -> tuple[Seen, Seen]:
        """What the episodes that end saw last, and what the agent acts on. The first counts only in those rows."""
        seen = self.see(outcome.obs, outcome.info)
        if self.simulator.mode is AutoresetMode.SAME_STEP:
            obs = self.seen.obs if outcome.final_obs is None else outcome.final_obs
            info = self.seen.info if outcome.final_info is outcome.info else outcome.final_info
            return self.merged(ended, self.see(obs, info), seen), seen
        if self.batch.may_idle:
            return seen, seen
        return seen, self.merged(ended, self.see(*self.simulator.reset(rows=ended)), seen)

    def scaled(self, reward: Tensor, terminated: Tensor) -> Tensor:
        reward = reward - self.offset - self.bonus * terminated
        if self.envs.args.norm_reward:
            reward = (reward * self.slope).clamp(*self.envs.return_stats.limits.tolist())
        return reward.float()

    def is_due(self) -> bool:
        """At the end of each rollout, and at steps 2, 4, 8, ... of the first, while the statistics are young."""
        rollout = self.envs.args.num_steps
        return self.steps % rollout == 0 or (self.steps < rollout and self.steps.bit_count() == 1)

    def settle(self) -> None:
        columns = [as_array(torch.stack(column)) for column in zip(*(record[:4] for record in self.records))]
        for record, *arrays in zip(self.records, *columns):
            self.book(record, *arrays)
        self.records.clear()
        self.observer.teach_statistics()
        self.read_scaling()

    def book(self, record: Record, reward: Any, terminated: Any, truncated: Any, was_idle: Any) -> None:
        self.script.check_finite(reward, "reward")
        if not record.has_final and (truncated & ~terminated).any():
            self.batch.voice.warn_once(NO_FINAL)
        self.measures.record(infos_by_row(record.measures, terminated | truncated))
        self.batch.was_idle = was_idle
        done = terminated | truncated | was_idle
        self.envs.book_reward(reward, terminated | was_idle, done, done)
