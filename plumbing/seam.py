"""The one place where a script meets the rest of rightnet."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from .errors import UsageError, require
from .settings import SCRIPT

NEEDS_RIGHTNET = "needs rightnet, which a lone copy of a script lacks: install it, or run from a checkout"


class Alone:
    """All that a script asks of rightnet, and what a lone copy does instead. assistant/seam.py has the other side."""

    # What each task has changed in this process. Its module is imported only once, so all scripts must know.
    choices_of_tasks: ClassVar[dict[str, dict[str, Any]]] = {}

    def faster(self, function: Any, args: Any = None, agent: Any = None) -> Any:
        return function

    def speed_up(self, network: Any, args: Any) -> None:
        """Give torch's own layers faster kernels, or apply --compile."""

    def check_settings(self, args: Any) -> None:
        """Refuse what this machine cannot do."""
        wanted = {
            "--compile": args.compile,
            "--track": args.track,
            "--capture-video": args.capture_video,
            "--env-workers": args.env_workers,
            "--init-from": args.init_from and not args.resume,
            "--eval-interval": args.eval_interval and not hasattr(args, "dataset_id"),  # CQL does its own scoring
            "--scan": getattr(args, "scan", "auto") not in ("auto", "torch"),
        }
        for flag, is_given in wanted.items():
            require(not is_given, f"{flag} {NEEDS_RIGHTNET}")

    def check_replay(self, args: Any, frame_bytes: int) -> None:
        """Refuse a replay that would not fit in memory."""

    def checking_core(self, core: Any, width: int, rebuild: Any) -> AbstractContextManager[None]:
        """Look for the rarer faults in a core, round the script's own check."""
        return nullcontext()

    def script_core(self, args: Any) -> Any:
        """The class of the core that --core names, from another script."""
        raise UsageError(f"--core {args.core} {NEEDS_RIGHTNET}")

    def finding(self, gym_id: str) -> AbstractContextManager[None]:
        """Register rightnet's own tasks, and explain why this block finds no task."""
        return nullcontext()

    def building(self, args: Any) -> AbstractContextManager[None]:
        """Explain why this block cannot build the task."""
        return nullcontext()

    def find_batched(self, name: str) -> Any:
        """If the id names a task that is a whole batch already, a registration with only a vector entry point."""

    def make_batched(self, args: Any, spec: Any, render_mode: str | None) -> Any:
        """The raw environments of such a task."""
        raise UsageError(f"--gym-id {args.gym_id} is a batched task, and that {NEEDS_RIGHTNET}")

    def for_batches(self, kind: Any) -> Any:
        """A subclass of this `Envs` that knows of such a task's idle steps, and of its device."""
        return kind

    def guard(self, envs: Any) -> None:
        """Check what the task returns, and collect the measures in its infos."""

    def lending(self, envs: Any) -> AbstractContextManager[None]:
        """If the task allows only one open instance, let this block borrow that of `envs`."""
        return nullcontext()

    def keeping_counters(self, args: Any) -> AbstractContextManager[Any]:
        """Undo what this block's play adds to the counters in the task's module, such as a curriculum's."""
        return nullcontext()

    def settle_device(self, envs: Any) -> None:
        """Keep a small network off the GPU."""

    def take_normalisers(self, envs: Any) -> None:
        """Load those of the run that --init-from names, before there is a Run."""
        raise UsageError(f"--init-from {NEEDS_RIGHTNET}")

    def migrate(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        raise UsageError(f"reading a checkpoint of format {checkpoint['format_version']} {NEEDS_RIGHTNET}")

    def replace_file(self, new: Path, path: Path) -> None:
        new.replace(path)

    def step_to_return_to(self, args: Any) -> int | None:
        """If these settings undo an extension of the run, the step that it goes back to."""
        return None

    def return_to_finished(self, args: Any) -> bool:
        """Undo an extension of a finished run, if these settings ask for that."""
        return False

    def prepare(self, run: Any) -> None:
        """Complete the run's config and apply --init-from, before it has a folder."""

    def checkpoint_to_resume(self, run: Any) -> dict[str, Any] | None:
        """None leaves it to the run."""
        return None

    def accompany(self, run: Any, closing: ExitStack) -> None:
        """Add notices, scores, films and W&B to the run, as its `annotators` and `listeners`."""


@cache
def assistant() -> Alone:
    """rightnet, if this script lies in a checkout of it or it is installed. Only its absence is silent."""
    here = SCRIPT.resolve().parent
    if "rightnet" not in sys.modules and (here / "assistant" / "seam.py").exists():
        sys.modules["rightnet"] = ModuleType("rightnet")  # under this name, no package of the user's can collide
        sys.modules["rightnet"].__path__ = [str(here)]
    try:
        importlib.import_module("rightnet")
    except ModuleNotFoundError:
        return Alone()
    try:
        seam = importlib.import_module("rightnet.assistant.seam")
    except ImportError as error:
        raise UsageError(f"rightnet is installed, but broken or too old ({error}): install it again") from error
    return seam.Installed(globals())


def faster(function: Callable[..., Any], args: Any = None, agent: Any = None) -> Callable[..., Any]:
    """The function itself, or an equal of it from rightnet's fast/ folder.

    An equal steps aside, and says so, once it would bypass an edit or a hook. So whatever you write here is what runs.
    """
    return assistant().faster(function, args, agent)


def speed_up(network: Any, args: Any) -> None:
    assistant().speed_up(network, args)


def check_memory(args: Any, frame_bytes: int) -> None:
    assistant().check_replay(args, frame_bytes)
