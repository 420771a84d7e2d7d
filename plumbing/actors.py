"""Runs a lesson's `Actor`s, on Ray or in the learner's process, and hands their rollouts to the learner."""

from __future__ import annotations

import math
import os
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from rightnet.impala import Actor, Agent, Args, Envs, Progress, Rollout, Run, Stopwatch, set_up

from .errors import UsageError, require
from .pooling import pool
from .ray_cluster import HOME, running_ray
from .ray_output import Overheard, show_once
from .seam import assistant, speed_up
from .settings import SCRIPT
from .source import SOURCE
from .statistics import RobustStats
from .task_seeds import seed_of_task

SCRIPTS = ("impala", "apex_dqn")


class Actors:
    """Keeps each actor --queue-size rollouts ahead during a `with` block, and replaces one that dies."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.closing = ExitStack()
        self.ray: Any = None
        self.source = SOURCE
        self.workers: dict[int, Any] = {}
        self.orders: dict[Any, int] = {}  # rollouts that are ordered and not yet taken, oldest first, with their actors
        self.deaths = [0] * args.num_actors  # of each actor, since its last rollout
        self.restarts = 0
        self.shown: set[str] = set()  # the actors' warnings
        self.waited = 0.0
        self.received_at = 0.0
        self.awaited: dict[int, float] = {}  # the actors that have yet to send a rollout, and when they were asked for

    def __enter__(self) -> Actors:
        if self.args.num_actors:
            self.ray = self.closing.enter_context(running_ray(self.args))
            self.closing.callback(self.workers.clear)  # Ray ends an actor that nothing refers to
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.close()

    def receive(self, progress: Progress) -> Rollout:
        """The next rollout of any actor. The episodes that ended in it, and its costs, go to the run."""
        run = progress.run
        report = None
        self.waited = 0.0
        version = run.meters.updates + run.meters.updating.calls
        weights = convert(run.agent.state_dict(), lambda x: x.cpu().numpy())
        while report is None:
            if run.stop_signal:  # no rollout may ever come
                if progress.step > run.meters.global_step:
                    progress.log()
                else:
                    run.save()
                raise SystemExit(128 + run.stop_signal)
            report = (self.fetch if self.ray else self.play_here)(run, weights, version)
        show_once(report.get("warnings", []), self.shown)
        require("error" not in report, report.get("error", ""))
        self.take_statistics(run.envs, report)
        run.meters.acting.seconds += report["acting"]
        run.meters.acting.calls += self.args.num_steps
        progress.record({"charts/policy_lag": version - report["version"], "charts/actor_restarts": self.restarts})
        steps = self.args.num_envs * self.args.num_steps
        now = time.perf_counter()
        progress.record({"metrics/actor_time_per_step": report["seconds"] / steps})
        if self.received_at:
            progress.record({"metrics/learner_time_per_step": (now - self.received_at - self.waited) / steps})
        self.received_at = now
        return Rollout(**convert(report["rollout"], torch.tensor))

    def take_statistics(self, envs: Envs, report: dict[str, Any]) -> None:
        """Add the report's scores and normalisers to the learner's, which are saved and go out with each order."""
        pool(envs, report)
        returns = report["ended"].get("charts/episodic_return", [])
        envs.episodes += len(returns)
        envs.recent_returns.extend(returns)
        for tag, totals in report["ended"].items():
            envs.ended.setdefault(tag, []).extend(totals)

    def settings(self, run: Run, index: int) -> tuple[Any, ...]:
        """What a new Worker is made from. No two get the same seed, whether in one run or over its resumes."""
        seed = np.random.default_rng([self.args.seed, run.meters.global_step, index, self.restarts]).integers(2**31)
        args = replace(self.args, seed=int(seed), task_seed=seed_of_task(self.args))
        args = replace(args, device="cpu", threads=1, compile=False)
        return asdict(args), index, run.envs.state_dict()

    def play_here(self, run: Run, weights: dict[str, Any], version: int) -> dict[str, Any]:
        if not self.workers:
            with assistant().lending(run.envs):
                self.workers[0] = Worker(*self.settings(run, 0))
            run.closing.callback(self.workers[0].actor.envs.vector.close)  # within the run's deadline for stopping
        report = self.workers[0].play(weights, version, run.envs.state_dict())
        self.waited += report.get("seconds", 0)
        return report

    def fetch(self, run: Run, weights: dict[str, Any], version: int) -> dict[str, Any] | None:
        """Fill the queues with orders for these weights, and take the oldest that is done, if one is within 1 s."""
        for index in reversed(range(self.args.num_actors)):  # where CPUs are short, Ape-X needs its last actors most
            if index not in self.workers:
                self.workers[index] = start_worker(self.ray, self.source, self.settings(run, index))
                self.awaited[index] = time.monotonic()
            for _ in range(self.args.queue_size - list(self.orders.values()).count(index)):
                self.orders[self.workers[index].play.remote(weights, version, run.envs.state_dict())] = index
            if time.monotonic() > self.awaited.get(index, math.inf) + 120:
                del self.awaited[index]
                tqdm.write(f"warning: actor {index} has sent nothing in 2 minutes: is a CPU free for it?", sys.stderr)
        order = self.oldest_done()
        if order is None or run.stop_signal:
            return None
        index = self.orders.pop(order)
        try:
            report = self.ray.get(order)
        except self.ray.exceptions.RayTaskError:
            raise  # a fault in the environment, which keeps its traceback
        except self.ray.exceptions.RayError as error:
            self.bury(index, error)
            return None
        self.deaths[index] = 0
        self.awaited.pop(index, None)
        return report

    def oldest_done(self) -> Any:
        """Ray itself would return any order that is done. Each actor's must be taken in turn, and none left waiting."""
        firsts = {index: order for order, index in reversed(self.orders.items())}
        due = [order for order, index in self.orders.items() if order is firsts[index]]
        began = time.perf_counter()
        self.ray.wait(due, timeout=1)
        self.waited += time.perf_counter() - began
        done = self.ray.wait(due, num_returns=len(due), timeout=0)[0]
        return next((order for order in due if order in done), None)

    def bury(self, index: int, error: Exception) -> None:
        """Forget an actor and its orders, so that the next `fetch` starts another."""
        self.ray.kill(self.workers.pop(index))
        self.orders = {order: owner for order, owner in self.orders.items() if owner != index}
        self.restarts = self.restarts + 1
        self.deaths[index] = self.deaths[index] + 1
        require(
            self.deaths[index] < 3,
            f"actor {index} died three times without a rollout: check that each node has the memory, the packages and "
            f"the task that it needs. Ray says: {error}",
        )
        tqdm.write(f"warning: actor {index} was lost, and is being replaced", sys.stderr)


class Worker:
    """An Actor with all that it needs. Only arrays and plain values go in and out, so that Ray can carry them."""

    def __init__(self, settings: dict[str, Any], index: int, saved_envs: dict[str, Any]) -> None:
        args = Args(**settings)
        kind = globals().get("RawEnvs", Envs)  # a script with a replay has the first
        envs = set_up(args, kind) if args.num_actors else kind(args, torch.device("cpu"))
        envs.load_state_dict(saved_envs)
        self.holders = {name: stats for name, stats in envs.normalisers.items() if isinstance(stats, RobustStats)}
        for stats in self.holders.values():
            stats.block = math.inf  # the learner counts the rows
        envs.reset()
        self.saved_envs = saved_envs
        self.has_played = False
        self.actor = Actor(Agent(args, envs), envs, index)
        speed_up(self.actor.agent, args)

    def play(self, weights: dict[str, Any], version: int, saved_envs: dict[str, Any] | None = None) -> dict[str, Any]:
        """One rollout, with the learner's weights and normalisers."""
        began = time.perf_counter()
        envs = self.actor.envs
        acting = Stopwatch(torch.device("cpu"))
        if saved_envs and self.has_played:  # the first follows on from `reset`
            envs.load_state_dict(saved_envs)
            self.saved_envs = saved_envs
        self.has_played = True
        self.actor.agent.load_state_dict(convert(weights, torch.tensor))
        try:
            rollout = convert(self.actor.play(acting)._asdict(), Tensor.numpy)
        except UsageError as error:
            return {"error": str(error)}
        report = {"rollout": rollout, "version": version, "ended": envs.ended, "envs": envs.state_dict()}
        envs.ended = {}
        report["envs_before"] = self.saved_envs
        report["held"] = {name: stats.release() for name, stats in self.holders.items()}
        return report | {"acting": acting.seconds, "seconds": time.perf_counter() - began}


def convert(x: Any, function: Any) -> Any:
    """Apply the function to each tensor or array in nested dicts."""
    if isinstance(x, dict):
        return {name: convert(part, function) for name, part in x.items()}
    return function(x) if isinstance(x, (Tensor, np.ndarray)) else x


def start_worker(ray: Any, source: str, settings: tuple[Any, ...]) -> Any:
    """A Worker as a Ray actor. It is sent this script's text, so every node runs the same code, edited or not."""

    class RemoteWorker:
        def __init__(self, source: str, path: str, *settings: Any) -> None:
            if sys.platform != "win32":  # the task may need it, to end processes of its own
                signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGHUP})
            if home := os.environ.get("RIGHTNET_HOME"):  # this Ray is the learner's own
                os.environ[HOME] = home
            script = sys.modules["rightnet_actor"] = ModuleType("rightnet_actor")
            script.__file__ = path
            exec(compile(source, path, "exec"), vars(script))
            self.overheard: Overheard = script.Overheard(sys.stderr)
            sys.stderr = self.overheard
            self.worker = script.Worker(*settings)
            if home:  # the learner has built the same task on the same machine, and shown these
                self.overheard.take_lines()

        def play(self, *order: Any) -> Any:
            return self.worker.play(*order) | {"warnings": self.overheard.take_lines()}

    return ray.remote(num_cpus=1)(RemoteWorker).remote(source, str(SCRIPT.resolve()), *settings)
