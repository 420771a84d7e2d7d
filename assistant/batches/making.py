"""Builds a batched task for a script."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rightnet.assistant.origin import script_of
from rightnet.assistant.playing.single import SingleEnv
from rightnet.fast import ledger

from .batch import Batch
from .simulator import Simulator


def make_batched(args: Any, spec: EnvSpec, render_mode: str | None) -> Batch:
    script = script_of(args)

    def make(registration: EnvSpec, count: int, settings: Any = args) -> Batch:
        return Batch(Simulator(script, settings, registration, count, render_mode))

    def one_by_one(**_: Any) -> gym.vector.VectorEnv:
        makers = [lambda: SingleEnv(make(spec, 1))] * args.num_envs
        return gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.DISABLED)

    batch = make(spec, args.num_envs)
    if not batch.may_idle or hasattr(script, "without_resets"):
        return batch
    batch.close()
    cause = "it spends a step on each reset, which only PPO can leave out, so each environment is a batch of its own"
    ledger.decline("the task's batch", cause)
    return make(EnvSpec(spec.id, vector_entry_point=one_by_one), args.num_envs, replace(args, env_kwargs="{}"))
