"""The run's side of its workers.

Each environment has a `Remote` in the run's process, under the same checks as any other. To step a batch, the pool
sends all the actions first. The batch is then stepped in the usual way, and each `Remote` only fetches its result.
"""

from __future__ import annotations

import atexit
import multiprocessing
import pickle
import runpy
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import iterate

from rightnet.assistant.processes import describe_exit
from rightnet.stored.protocols import Refusal

from .fingerprint import fingerprint, warn_if_changed, warn_if_shared
from .generators import set_shared_states, shared_states

PROCESS = str(Path(__file__).with_name("process.py"))
SECONDS_TO_CLOSE, SECONDS_IF_BUSY = 30.0, 5.0


class WorkerTraceback(Exception):
    """The cause of an error that was raised in a worker. Printing it shows where that was."""

    def __init__(self, traceback: str, explanation: str | None) -> None:
        super().__init__(f"\n{traceback.rstrip()}")
        self.explanation = explanation


class Worker:
    """One process. It is spawned on every system, as a fork is unsafe beside threads and absent on Windows."""

    def __init__(self, number: int, refusal: Refusal) -> None:
        self.number, self.refusal = number, refusal
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        arguments = (PROCESS, {"connection": far_end})
        self.process = context.Process(target=runpy.run_path, args=arguments, name=f"rightnet-worker-{number}")
        with far_end:
            self.process.start()
        self.awaited: set[int] = set()  # the environments whose replies have yet to be fetched
        self.replies: dict[int, Any] = {}
        self.has_answered = False

    def send(self, requests: list[Any], dumps: Callable[[Any], bytes] = pickle.dumps) -> None:
        message = dumps((torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.get_num_threads(), requests))
        self.awaited |= {index for index, *_ in requests}
        with suppress(OSError):  # `fetch` will find it dead
            self.connection.send_bytes(message)

    def fetch(self, index: int) -> Any:
        while index not in self.replies:
            self.replies |= {number: rest for number, *rest in map(pickle.loads, self.receive())}
        self.awaited.remove(index)
        value, failure = self.replies.pop(index)
        if failure:
            raise failure.error from WorkerTraceback(failure.traceback, failure.explanation)
        return value

    def is_busy(self) -> bool:
        """Whether it owes a reply, and so may be hung."""
        with suppress(OSError):
            return bool(self.awaited - self.replies.keys()) and not self.connection.poll()
        return False

    def receive(self) -> list[bytes]:
        with suppress(EOFError, OSError):
            while not self.connection.poll(0.5):
                if not self.process.is_alive():  # a child of the task's may be holding its end open
                    raise EOFError
            replies, self.has_answered = self.connection.recv(), True
            return replies
        self.process.join(SECONDS_IF_BUSY)
        fix = "look for a crash in the task, or a lack of memory"
        if not self.has_answered:
            fix = 'a program that starts a run with workers must do so under `if __name__ == "__main__":`'
        end = describe_exit(self.process.exitcode or 0)
        raise self.refusal(f"environment worker {self.number} died ({end}): {fix}")


def end_all(workers: list[Worker]) -> None:
    """Give them time to close their environments, and then kill them."""
    began = time.monotonic()
    try:
        busy = [worker.is_busy() for worker in workers]
        for worker in workers:
            worker.connection.close()
        for worker, is_busy in zip(workers, busy):
            worker.process.join(began + (SECONDS_IF_BUSY if is_busy else SECONDS_TO_CLOSE) - time.monotonic())
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()


class Pool:
    def __init__(self, size: int, make_env: Callable[..., gym.Env], refusal: Refusal) -> None:
        self.make_env, self.refusal, self.count, self.is_apart = make_env, refusal, 0, False
        self.workers: list[Worker] = []
        self.close = weakref.finalize(self, end_all, self.workers)
        self.workers += (Worker(number, refusal) for number in range(size))
        atexit.register(self.close)  # before multiprocessing's own, which would wait for them

    def worker_of(self, index: int) -> Worker:
        return self.workers[index % len(self.workers)]

    def call(self, index: int, name: str, *arguments: Any) -> Any:
        self.worker_of(index).send([(index, name, arguments)], cloudpickle.dumps)
        return self.worker_of(index).fetch(index)

    def call_as_if_here(self, index: int, name: str, *arguments: Any) -> Any:
        """The call draws from this process's global generators."""
        value, states = self.call(index, "share", shared_states(), name, *arguments)
        set_shared_states(states)
        return value

    def make(self, args: Any, spec: EnvSpec, suite: str, kwargs: dict[str, Any]) -> Remote:
        """Takes what `make_env` does. Constructors run one after another, so that they draw what they would here."""
        index, self.count = self.count, self.count + 1
        try:
            if index < len(self.workers):
                recipe = self.pack(partial(self.make_env, args, spec, suite), args.gym_id)
                loaded = self.call(index, "load", args.gym_id, recipe)
            remote = Remote(self, index, self.call_as_if_here(index, "build", kwargs))
            if index == 0:
                warn_if_changed(args.gym_id, fingerprint(spec), loaded)
            if index == 0 and len(self.workers) > 1:
                warn_if_shared(args.gym_id, loaded, self.call(index, "describe"))
            return remote
        except BaseException:
            self.close()
            raise

    def pack(self, make: Callable[..., gym.Env], gym_id: str) -> bytes:
        try:
            return cloudpickle.dumps(make)
        except (TypeError, pickle.PicklingError) as error:
            raise self.refusal(
                f"--env-workers cannot send the registration of {gym_id} to a worker ({error}): register its entry "
                'point as text, "my_module:MyEnv", and let the constructor open what it needs'
            ) from None

    def step_together(self, vector: Any) -> None:
        """Until now the environments have answered one at a time."""
        for index in range(self.count):
            self.call(index, "separate")
        self.is_apart = True
        plain_step, plain_reset = vector.step, vector.reset

        def step(actions: Any) -> Any:
            self.order("step", {index: (x,) for index, x in enumerate(iterate(vector.action_space, actions))})
            return plain_step(actions)

        def reset(*, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
            seeds: list[Any] = seed or [None] * self.count
            due = options["reset_mask"].nonzero()[0].tolist() if options else range(self.count)
            self.order("reset", {index: (seeds[index], None) for index in due})
            return plain_reset(seed=seed, options=options)

        vector.step, vector.reset = step, reset

    def order(self, name: str, arguments: dict[int, tuple[Any, ...]]) -> None:
        for worker in self.workers:
            if requests := [(index, name, x) for index, x in arguments.items() if self.worker_of(index) is worker]:
                worker.send(requests)


class Remote(gym.Env):
    """Stands for an environment in a worker."""

    def __init__(self, pool: Pool, index: int, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.worker_pool, self.index, self.worker = pool, index, pool.worker_of(index)
        self.known: dict[str, bool] = {}  # whether it has the attributes that have been asked for
        self.methods: set[str] = set()

    def result_of(self, name: str, *arguments: Any) -> Any:
        if self.index in self.worker.awaited:
            return self.worker.fetch(self.index)
        return self.worker_pool.call_as_if_here(self.index, name, *arguments)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.result_of("reset", seed, options)

    def step(self, action: Any) -> Any:
        return self.result_of("step", action)

    def ask_worker(self, question: Callable[..., Any], *arguments: Any) -> Any:
        """`question(env, *arguments)`, for the real environment."""
        return self.worker_pool.call(self.index, "ask", question, *arguments)

    def has_wrapper_attr(self, name: str) -> bool:
        if name not in self.known:
            self.known[name] = self.ask_worker(has_attribute, name)
        return self.known[name]

    def get_wrapper_attr(self, name: str) -> Any:
        if name not in self.methods:
            is_method, value = self.ask_worker(get_attribute, name)
            if not is_method:
                return value
            self.methods.add(name)
        if name == "action_masks" and self.worker_pool.is_apart:  # it draws from the environment's own generators
            return partial(self.ask_worker, call_method, name)
        return partial(self.call_method, name)

    def call_method(self, name: str, *arguments: Any) -> Any:
        """A generator among the arguments, as in MAML's `sample_task(rng)`, moves on as its copy in the worker did."""
        value, copies = self.worker_pool.call_as_if_here(self.index, "ask", call_with_generators, name, *arguments)
        for generator, copy in zip(generators_among(arguments), copies):
            generator.state = copy.state
        return value

    def close(self) -> None:
        self.worker_pool.close()


def has_attribute(env: gym.Env, name: str) -> bool:
    return env.has_wrapper_attr(name)


def get_attribute(env: gym.Env, name: str) -> tuple[bool, Any]:
    value = env.get_wrapper_attr(name)
    return (True, None) if callable(value) else (False, value)


def call_method(env: gym.Env, name: str, *arguments: Any) -> Any:
    return env.get_wrapper_attr(name)(*arguments)


def call_with_generators(env: gym.Env, name: str, *arguments: Any) -> tuple[Any, list[Any]]:
    return call_method(env, name, *arguments), generators_among(arguments)


def generators_among(arguments: tuple[Any, ...]) -> list[Any]:
    return [x.bit_generator for x in arguments if isinstance(x, np.random.Generator)]
