"""How many instances of a task the tools open, and how they do without a second where the task allows only one."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import gymnasium as gym

from rightnet.assistant.batches.registry import is_batched
from rightnet.assistant.tasks.changing_actions import HeldSpace
from rightnet.assistant.workers.generators import OwnGenerators
from rightnet.plumbing.surroundings import Surroundings, change_process
from rightnet.stored.protocols import Script, ScriptArgs
from rightnet.stored.settings import portable

from .generators import own_generators

MOST_ENVS = 16
# Any number of their tasks may be open, and an episode of theirs depends on its seed alone.
STOCK = re.compile(r"(gymnasium|gymnasium_robotics|ale_py|minigrid|popgym|shimmy|vizdoom|rightnet\.envs)\b")


def is_stock(script: Script, args: ScriptArgs) -> bool:
    spec = script.find_task(args.gym_id)[0]
    creators = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    functions = [getattr(creator, "func", creator) for creator in creators]  # of a functools.partial
    modules = [x if isinstance(x, str) else str(getattr(x, "__module__", "")) for x in functions]
    return all(map(STOCK.match, modules))


def most_at_a_time(script: Script, args: ScriptArgs) -> int:
    """A user's task may allow no more instances than its run had."""
    if is_batched(script, args):
        return args.num_envs
    return MOST_ENVS if is_stock(script, args) else min(args.num_envs, MOST_ENVS)


def holder_of(task: Any, kinds: Any = (OwnGenerators, HeldSpace)) -> Any:
    """The last of rightnet's wrappers round a task. Its `env` is what the script's `make_env` gave."""
    holder = task.env
    while isinstance(holder.env, kinds):
        holder = holder.env
    return holder


def can_reopen(envs: Any) -> bool:
    """The batch is of Python environments, made by a script of this release."""
    return isinstance(envs.vector, gym.vector.SyncVectorEnv) and hasattr(envs.vector.envs[0], "surroundings")


@contextmanager
def closed_meanwhile(script: Any, envs: Any, render_mode: str | None = None) -> Iterator[None]:
    """Close the batch's instances for the block. The new ones that take their places have yet to be reset."""
    for task in envs.vector.envs:
        task.close()
    yield
    spec, suite = script.find_task(envs.args.gym_id)
    drawing = {"render_mode": render_mode} if render_mode else {}
    script.seed_globals(script.seed_of_task(envs.args))
    for task in envs.vector.envs:
        task.surroundings.own.clear()
        keywords = json.loads(envs.args.env_kwargs) | drawing
        holder_of(task).env = task.surroundings.call(script.make_env, envs.args, spec, suite, keywords)
        task.env.watch()


def allows_only_one(script: Script, envs: Any) -> bool:
    """Whether `envs` has the task's only instance. It is found out once, by trying to open a second."""
    if not hasattr(envs, "is_the_only_one"):
        envs.is_the_only_one = False
        if envs.args.num_envs == 1 and can_reopen(envs) and not is_stock(script, envs.args):
            try:
                with own_generators(envs.args.seed):
                    script.make_vector_env(portable(envs.args)).close()
            except Exception:  # each task refuses in a way of its own
                envs.is_the_only_one = True
    return bool(envs.is_the_only_one)


class Borrowed(gym.Wrapper):
    """An instance that stays open when its borrower has done with it."""

    def __init__(self, task: Any) -> None:
        if getattr(task, "is_lent", False):
            raise RuntimeError("the task allows one open instance, and the run's actor has it")
        super().__init__(holder_of(task, OwnGenerators).env)  # the borrower needs the first action space too
        self.lender = task
        task.is_lent = True
        if Surroundings.is_inside:
            change_process(task.surroundings.own)  # which the borrower's surroundings then keep

    def close(self) -> None:
        self.lender.is_lent = False


on_offer: list[Any] = []  # the task that is there to borrow


def make_by_borrowing() -> Callable[..., gym.Env] | None:
    """A stand-in for a script's `make_env`, within `lending`."""
    return (lambda *_: Borrowed(on_offer[-1])) if on_offer else None


@contextmanager
def lending(script: Script, envs: Any, after: Callable[[], object] = bool) -> Iterator[None]:
    """If `envs` has the task's only instance, whatever opens the task in the block gets that one.

    The episode under way is then dropped, as at a resume, and `after` is called once a new one has begun.
    """
    if not allows_only_one(script, envs):
        yield
        return
    on_offer.append(task := envs.vector.envs[0])
    try:
        yield
    finally:
        on_offer.pop()
        if not getattr(task, "is_lent", False):
            envs.reset(envs.voice.steps)
            after()


def lending_from_run(script: Script, run: Any) -> AbstractContextManager[None]:
    """DQN's replay links each frame to the one before, unless it is told of a new episode."""
    replay = getattr(run.parts.get("replay"), "replay", None)
    begin = getattr(replay, "begin", bool)
    return lending(script, run.envs, after=lambda: begin(run.envs.obs))
