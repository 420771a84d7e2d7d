"""rightnet's side of the seam: what a script gets in place of the plumbing's `Alone`, which describes each method."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rightnet.fast import equals, layers, ledger
from rightnet.plumbing.seam import Alone
from rightnet.plumbing.suites.dm_control import prepare_opengl
from rightnet.stored import files
from rightnet.stored.migrations import migrate_checkpoint
from rightnet.stored.secrets import refuse_hidden

from .batches.envs import for_batches
from .batches.making import make_batched
from .batches.registry import find_batched
from .machine import devices, sizes
from .origin import script_of
from .playing.counters import keeping_counters
from .playing.instances import lending, make_by_borrowing
from .runs import companion, cores, init_from, way_back
from .runs.q_learning import check_q_learning
from .runs.script_cores import ScriptCore
from .runs.tracking import check_wandb
from .tasks import guard, loading
from .workers.joining import make_in_workers


class Installed(Alone):
    """For the script with these globals."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        self.refusal = names["UsageError"]  # each script has its own
        self.equals: dict[Any, Any] = {}  # of the functions that are asked for without settings
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the observations of the latest run

    def faster(self, function: Any, args: Any = None, agent: Any = None) -> Any:
        if args is None and function in self.equals:
            return self.equals[function]
        role = self.role_of(function)
        if role == "make_env":
            return make_by_borrowing() or make_in_workers(self.refusal, args, function) or function
        equal = equals.faster(role, equals.Request(self.names, function, args, agent, self.shapes))
        if args is None:
            self.equals[function] = equal
        return equal

    def role_of(self, function: Callable[..., Any]) -> str:
        """The name under which the script has it now, which for a patch is not its own."""
        own = getattr(function, "__qualname__", repr(function))
        if self.names.get(own) is function:
            return own
        return next((name for name, value in self.names.items() if value is function), own)

    def speed_up(self, network: Any, args: Any) -> None:
        layers.speed_up(network, args.compile)

    def check_settings(self, args: Any) -> None:
        ledger.begin_run()
        refuse_hidden(self.refusal, args.env_kwargs)
        sizes.check_size(self.refusal, args)
        if hasattr(args, "adam_eps") and hasattr(args, "huber"):
            check_q_learning(self.refusal, args)

    def check_replay(self, args: Any, frame_bytes: int) -> None:
        sizes.check_replay_size(self.refusal, args, frame_bytes)

    @contextmanager
    def checking_core(self, core: Any, width: int, rebuild: Any) -> Iterator[None]:
        with cores.examine_core(self.refusal, core, self.names["run_steps"], width):
            yield
        if rebuild:
            cores.check_core_reloads(self.refusal, rebuild, self.names["run_steps"], width)

    def script_core(self, args: Any) -> Any:
        return partial(ScriptCore, name=args.core, args=args)

    @contextmanager
    def finding(self, gym_id: str) -> Iterator[None]:
        prepare_opengl(gym_id)  # what dreamer.py does for its pixels, for the other scripts' videos
        with loading.explaining_absence(self.refusal, gym_id):
            yield

    @contextmanager
    def building(self, args: Any) -> Iterator[None]:
        loading.show_mujoco_warnings_once()
        try:
            yield
        except Exception as error:
            loading.explain_construction(self.refusal, args, error)
            raise

    def find_batched(self, name: str) -> Any:
        return find_batched(name)

    def make_batched(self, args: Any, spec: Any, render_mode: str | None) -> Any:
        return make_batched(args, spec, render_mode)

    def for_batches(self, kind: Any) -> Any:
        return for_batches(kind)

    def guard(self, envs: Any) -> None:
        with ExitStack() as if_refused:
            if_refused.callback(envs.vector.close)
            guard.guard(self.refusal, envs)
            if_refused.pop_all()

    def lending(self, envs: Any) -> AbstractContextManager[None]:
        return lending(script_of(envs.args), envs)

    def keeping_counters(self, args: Any) -> AbstractContextManager[Any]:
        return keeping_counters(script_of(args), args)

    def settle_device(self, envs: Any) -> None:
        devices.settle_device(self.refusal, envs)
        self.shapes = envs.shapes

    def take_normalisers(self, envs: Any) -> None:
        init_from.take_normalisers(self.refusal, envs)

    def migrate(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return migrate_checkpoint(checkpoint)

    def replace_file(self, new: Path, path: Path) -> None:
        files.replace_file(self.refusal, new, path)

    def step_to_return_to(self, args: Any) -> int | None:
        return way_back.step_to_return_to(self.refusal, args)

    def return_to_finished(self, args: Any) -> bool:
        return way_back.return_to_finished(self.refusal, args)

    def prepare(self, run: Any) -> None:
        if run.args.track:
            check_wandb(self.refusal, run.args.wandb_project_name)
        companion.prepare(self.refusal, run, self.names["SCRIPT"])

    def checkpoint_to_resume(self, run: Any) -> dict[str, Any] | None:
        return companion.prepare_resume(self.refusal, run)

    def accompany(self, run: Any, closing: ExitStack) -> None:
        companion.accompany(self.refusal, run, closing)
