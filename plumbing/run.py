"""A run, from claiming its folder to writing its summary."""

from __future__ import annotations

import io
import math
import os
import platform
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from shutil import copytree, ignore_patterns
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from .consent import resume_command
from .devices import usable_cores
from .envs import Envs
from .errors import UsageError
from .files import claim_folder, load_checkpoint, write_atomically, write_json
from .lesson import Args
from .logger import Logger, show_return
from .meters import Meters
from .reach import choose_reach
from .seam import assistant
from .settings import FORMAT_VERSION, SCRIPT
from .signals import heeded_stops, mute_closed_terminal
from .source import check_source, describe_source, store_source
from .surroundings import change_process


class Run:
    """Owns the run folder during a `with` block.

    Entering claims the folder, restores a run that is resumed, and resets the environments. Then the lesson calls `log`
    after each update. That is the one moment at which all is consistent, so it is also when the run saves, or stops
    for a signal. Leaving saves once more, and writes summary.json however the block ended.

    `parts` are what a checkpoint holds beside the agent, such as the optimiser. Each has a `state_dict`.
    """

    def __init__(self, args: Args, envs: Envs, agent: nn.Module, **parts: Any) -> None:
        self.args = args
        self.envs = envs
        self.agent = agent
        self.meters = Meters(envs.device)
        self.parts = {"agent": agent, "envs": envs, "meters": self.meters, **parts}
        self.config = describe_run(args, envs)
        self.folder = Path(args.resume or args.run_dir or new_folder(args))
        self.run_id = os.urandom(8).hex()
        self.stop_signal = 0  # the number of the signal that has asked the run to stop
        self.saved_step = -1  # that of the last checkpoint
        self.annotators: list[Callable[[dict[str, Any]], None]] = []  # each may add to a row before it is written
        self.listeners: list[Callable[[dict[str, Any]], None]] = []  # each is shown the row afterwards
        self.gappy_tags: set[str] = set()  # those that have been warned of
        self.wandb: Any = None  # W&B's run, under --track
        assistant().prepare(self)

    def __enter__(self) -> Run:
        with ExitStack() as closing:  # it undoes, in reverse, all that is begun here
            closing.callback(change_process, self.envs.callers_defaults)
            closing.callback(self.envs.vector.close)
            closing.enter_context(claim_folder(self.folder, self.args))
            self.take_signals(closing)
            if self.args.resume:
                self.restore(assistant().checkpoint_to_resume(self) or load_checkpoint(self.folder))
            else:
                choose_reach(self.envs)
            step = self.meters.global_step

            (self.folder / "summary.json").unlink(missing_ok=True)
            self.save()
            store_source(self.folder)
            self.write_config()
            self.logger = Logger(self.args, self.folder, step, closing)
            closing.push(self.conclude)  # from here on, any ending is summarised

            self.logger.say(f"{self.folder}: training on {self.envs.device} from step {step:,}")
            assistant().accompany(self, closing)
            self.envs.reset(step)
            self.closing = closing.pop_all()  # nothing has failed, so leave the undoing to __exit__
        self.logged_at = time.perf_counter()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self.closing:
            if error:  # the state may be inconsistent, so the last checkpoint stays
                raise error
            self.save()

    def write_config(self) -> None:
        write_json(self.folder / "config.json", self.config)

    def take_signals(self, closing: ExitStack) -> None:
        with suppress(ValueError):  # only the main thread can
            for number in heeded_stops():
                earlier_handler = signal.signal(number, self.on_signal)
                closing.callback(signal.signal, number, earlier_handler)

    def on_signal(self, number: int, _: object) -> None:
        """Ask `log` to stop the run. A second Ctrl-C stops it at once."""
        if self.stop_signal and number == signal.SIGINT:  # but `timeout` and job schedulers repeat SIGTERM
            raise SystemExit(128 + number)
        self.stop_signal = number
        mute_closed_terminal()
        with suppress(OSError):
            os.write(2, b"\nStopping after this update. Ctrl-C now would stop at once, without saving.\n")

    def log(self, steps: int, stats: dict[str, Any]) -> None:
        """Record the last `steps` steps and what was learned from them; save or stop if that is due."""
        tags = self.checked({tag: float(value) for tag, value in stats.items()})
        is_due = self.save_is_due()
        seconds = time.perf_counter() - self.logged_at
        self.logged_at += seconds
        tags |= self.meters.advance(steps, seconds, tags.get("losses/logprob_drift"))

        episodes = {tag: sum(totals) / len(totals) for tag, totals in self.envs.ended.items() if totals}
        self.envs.ended.clear()
        row = {"global_step": self.meters.global_step} | episodes | tags
        for annotate in self.annotators:
            annotate(row)
        self.logger.write(row, self.recent_return())
        for listen in self.listeners:
            listen(row)

        if is_due or self.stop_signal:
            self.save()
        if self.stop_signal:
            raise SystemExit(128 + self.stop_signal)

    def checked(self, tags: dict[str, float]) -> dict[str, float]:
        """The finite tags. A loss that is not ends the run."""
        broken = [tag for tag, value in tags.items() if not math.isfinite(value)]
        if any(tag.startswith("losses/") for tag in broken):
            values = ", ".join(f"{tag} = {tags[tag]}" for tag in broken)
            raise UsageError(f"the update gave a non-finite loss ({values}): lower --learning-rate")
        for tag in sorted(set(broken) - self.gappy_tags):
            tqdm.write(f"warning: {tag} is {tags[tag]}, and is left out of the rows where it is not finite", sys.stderr)
            self.gappy_tags.add(tag)
        drift = tags.get("losses/logprob_drift", 0)
        has_warned = self.meters.peaks.get("losses/logprob_drift", 0) > 1e-3
        if drift > 1e-3 and not has_warned:
            tqdm.write(f"warning: logprob_drift is {drift:.2g}: training and acting differ in their policy", sys.stderr)
        return {tag: value for tag, value in tags.items() if tag not in broken}

    def recent_return(self) -> float | None:
        return float(np.mean(self.envs.recent_returns)) if self.envs.recent_returns else None

    def save_is_due(self) -> bool:
        """Whether --save-interval has run out, or the next log would come nearly five minutes after the last save."""
        unsaved_updates = self.meters.updates % self.args.save_interval + self.meters.updating.calls
        next_log = time.perf_counter() - self.logged_at  # in seconds from now, if it takes as long as this one
        is_overdue = time.monotonic() - self.saved_at + next_log > 4.5 * 60
        return self.args.save_model and (unsaved_updates >= self.args.save_interval or is_overdue)

    def save(self) -> None:
        self.saved_at = time.monotonic()
        if not self.args.save_model:
            return
        if self.saved_step >= 0:  # the first save comes before the logger
            os.fsync(self.logger.file.fileno())  # the metrics must never be behind the checkpoint
        checkpoint = {name: self.config[name] for name in ("format_version", "script", "source", "args")}
        checkpoint |= {name: part.state_dict() for name, part in self.parts.items()}
        checkpoint |= {"run_id": self.run_id, "rng": generator_states(self.envs.device)}
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(self.folder / "checkpoint.pt", buffer.getbuffer())
        self.saved_step = self.meters.global_step

    def restore(self, checkpoint: dict[str, Any]) -> None:
        if check_source(checkpoint, self.folder):
            print("warning: the run began with other code than this edited script's", file=sys.stderr)
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint[name])
        self.run_id = checkpoint["run_id"]
        restore_generators(checkpoint["rng"], self.envs.device)
        if self.args.total_timesteps > checkpoint["args"]["total_timesteps"]:  # a longer run may be a typing error
            keep_copy(self.folder, f"before-{self.meters.global_step}")

    def conclude(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Say how the run ended, and write summary.json."""
        status = "failed" if error else "finished"
        if self.stop_signal and isinstance(error, SystemExit):
            status = "interrupted"
        score = self.recent_return()
        self.summary = {"status": status, "final_return": score, "episodes": self.envs.episodes}
        self.summary["final_return_std"] = None if score is None else float(np.std(self.envs.recent_returns))
        self.summary |= self.meters.summary()
        self.summary["parameters"] = sum(weight.numel() for weight in self.agent.parameters())
        if status == "failed":
            self.summary["error"] = f"{type(error).__name__}: {error}"

        self.logger.bar.close()
        ending = "" if score is None else f", final return {show_return(score)}"
        self.logger.say(f"{self.folder}: {status} at step {self.meters.global_step:,}{ending}")
        if error and self.saved_step >= 0:
            program = ["rightnet", SCRIPT.stem] if __package__ else [sys.executable, str(SCRIPT)]
            command = resume_command(program, self.folder.resolve(), asdict(self.args))
            self.logger.say(f"To go on from the checkpoint at step {self.saved_step:,}:\n{command}", sys.stderr)
        try:
            write_json(self.folder / "summary.json", self.summary)
        except OSError:
            if not error:  # on a full disk, the first error is the one to report
                raise


def new_folder(args: Args) -> Path:
    name = f"{args.gym_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    return Path("runs", re.sub(r"[^\w.-]", "-", name))


def keep_copy(folder: Path, name: str) -> None:
    """Copy the run into a folder of this name within its own, unless that exists."""
    if not (folder / name).exists():
        temporary = folder / f"{name}.tmp"
        copytree(folder, temporary, ignore=ignore_patterns("before-*", "events*", ".lock"), dirs_exist_ok=True)
        temporary.rename(folder / name)


def generator_states(device: torch.device) -> dict[str, torch.Tensor]:
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore_generators(states: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def describe_run(args: Args, envs: Envs) -> dict[str, Any]:
    """What config.json holds."""
    gpu = torch.cuda.get_device_name(envs.device) if envs.device.type == "cuda" else None
    return {
        "format_version": FORMAT_VERSION,
        "script": SCRIPT.stem,
        "source": describe_source(),
        "args": asdict(args) | {"run_dir": None, "resume": None},  # a run folder may be moved
        "versions": {"python": platform.python_version(), "torch": torch.__version__, "gymnasium": gym.__version__},
        "git_commit": None,
        "hardware": {"system": platform.platform(), "cpu": platform.processor(), "cores": usable_cores(), "gpu": gpu},
        "device": str(envs.device),
        "threads": torch.get_num_threads(),
        "backend": {"network": "torch", "envs": type(envs.vector).__module__.removeprefix("rightnet.")},
    }
