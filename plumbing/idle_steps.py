"""Keeps the steps that a batched simulator spends on a reset out of what PPO learns from."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .errors import require

SCRIPTS = ("ppo", "ppo_lstm", "ppo_mamba", "ppo_trxl", "ppo_core")


def without_resets(batch: Any, *outputs: Tensor) -> tuple[Any, ...]:
    """A Rollout and the agent's outputs for it. If some steps were idle, only the others are left, a row each."""
    if "idle" not in batch.obs:
        return batch, *outputs
    played = ~batch.obs["idle"]
    require(
        int(played.sum()) > 1, "a minibatch holds almost only resets: lower --num-minibatches, or raise --num-steps"
    )
    kept = {name: getattr(batch, name)[played] for name in ("actions", "logprobs", "values", "advantages")}
    obs = {name: part[played] for name, part in batch.obs.items()}
    return batch._replace(obs=obs, **kept), *(x[played] for x in outputs)
