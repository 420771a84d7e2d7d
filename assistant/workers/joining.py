"""Joins a run to its worker processes, and tells the run that would gain from them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rightnet.assistant.machine.limits import gigabytes, host_limits
from rightnet.assistant.tasks.notices import plays_to_learn, say
from rightnet.stored.protocols import Refusal

from .generators import OwnGenerators, SparingStep, keeping_shared

LATE_DRAW = "Note: the task has only now begun to use torch's generator, so with --env-workers this run would differ."
WORKER_BYTES = 1.5e8  # at least, for the libraries that each loads
LEAST_SECONDS = 1.0  # of training, before the task's share of it is judged
LEAST_STEP = 2e-4  # seconds; with a faster step, talking to a worker costs what it saves


def make_in_workers(refusal: Refusal, args: Any, make_env: Callable[..., gym.Env]) -> Any:
    """A stand-in for `make_env` that builds each environment in a worker; None if the run has no workers."""
    if not args.env_workers or args.num_envs == 1:
        return None
    if hasattr(args, "num_actors"):
        raise refusal("--env-workers is not for this script, whose actors play: spread them with --num-actors")
    from .pool import Pool  # slow to import

    count, limit = min(args.env_workers, args.num_envs), min(limit for limit in host_limits() if limit.is_total)
    if count * WORKER_BYTES > limit.size:
        need = f"at least {gigabytes(count * WORKER_BYTES)} of memory"
        raise refusal(f"--env-workers {args.env_workers} needs {need}, and {limit}: give one for each core")
    return Pool(count, make_env, refusal).make


def step_apart(run: Any) -> None:
    """From here on each environment has random generators of its own, so they may be stepped in any order."""
    vector, wanted = run.envs.vector, run.args.env_workers
    if not isinstance(vector, gym.vector.SyncVectorEnv):
        if wanted and run.envs.atari:
            say("Note: --env-workers does nothing here, as ALE steps its games side by side on --threads.")
        elif wanted:
            say("Note: --env-workers does nothing here, as the task steps its own batch.")
        return
    if pool := getattr(vector.envs[0].unwrapped, "worker_pool", None):
        pool.step_together(vector)
        step = keeping_shared(vector.step)
    else:
        for task in run.envs.vector.envs:
            task.env.env = OwnGenerators(task.env.env)
        step = SparingStep(vector.step, [task.env.env for task in run.envs.vector.envs], lambda: say(LATE_DRAW))
    vector.step, vector.reset = step, keeping_shared(vector.reset)  # type: ignore[method-assign]
    if wanted and not pool:
        say("Note: --env-workers does nothing for a single environment: raise --num-envs.")
    if not wanted and plays_to_learn(run.args):
        SlowTaskNotice(run)


class SlowTaskNotice:
    """Times the task's calls, and names --env-workers once if they take most of the time."""

    def __init__(self, run: Any) -> None:
        self.run, self.vector = run, run.envs.vector
        self.seconds, self.steps, self.began = 0.0, 0, run.meters.train_seconds
        self.has_spoken = False
        self.vector.step = self.timed(self.vector.step, self.vector.num_envs)
        self.vector.reset = self.timed(self.vector.reset, 0)
        run.listeners.append(self.judge)

    def timed(self, call: Callable[..., Any], steps: int) -> Callable[..., Any]:
        def timed_call(*arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            result = call(*arguments, **keywords)
            self.steps += steps
            self.seconds += (time.perf_counter() - began) * bool(self.steps)  # the first reset is not training
            return result

        return timed_call

    def judge(self, row: dict[str, Any]) -> None:
        total = self.run.meters.train_seconds - self.began
        if self.has_spoken or not self.steps or total < LEAST_SECONDS:
            return
        if self.seconds > total / 2 and self.seconds / self.steps > LEAST_STEP:
            self.has_spoken = True
            cores = self.run.config["hardware"]["cores"]
            flags = f"--env-workers {max(2, min(cores, self.vector.num_envs if self.vector.num_envs > 1 else 8))}"
            flags += " with --num-envs 8" if self.vector.num_envs == 1 else ""
            say(
                f"Note: the task takes {min(1, self.seconds / total):.0%} of this run's time, "
                f"{1000 * self.seconds / self.steps:.2g} ms a step. Given the cores, {flags} would step its "
                "environments side by side."
            )
