"""A run, from claiming its folder to writing its summary."""

from __future__ import annotations

import io
import json
import math
import os
import platform
import re
import shlex
import signal
import sys
import time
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

from .companions import diagnose, make_recorder
from .devices import usable_cores
from .envs import Envs
from .errors import UsageError, require
from .files import claim_folder, load_checkpoint, write_atomically
from .lesson import Args
from .logger import Logger, check_wandb
from .meters import Meters
from .settings import FORMAT_VERSION, SCRIPT
from .source import check_source, describe_source, store_source


class Run:
    """Owns the run folder during a `with` block: restores, logs, saves, stops on a signal, and says how it ended."""

    def __init__(self, args: Args, envs: Envs, agent: nn.Module, backend: str, **parts: Any) -> None:
        self.args, self.envs, self.agent, self.meters = args, envs, agent, Meters(envs.device)
        self.parts = {"agent": agent, "envs": envs, "meters": self.meters, **parts}  # each has a state_dict
        self.config = describe_run(args, envs, backend)
        self.recorder = make_recorder(args) if args.capture_video else None  # `watch` sets it going
        if args.track:
            check_wandb(args.wandb_project_name)
        name = f"{args.gym_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.folder = Path(args.resume or args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name)))
        self.run_id, self.stop_signal, self.saved_step = os.urandom(8).hex(), 0, -1
        if not diagnose("prepare_run", self):  # a lone copy. CQL, which has a dataset, does its own scoring
            wanted = (args.init_from and not args.resume) or (args.eval_interval and not hasattr(args, "dataset_id"))
            require(not wanted, "--init-from and --eval-interval need rightnet's other folders: use a checkout")

    def __enter__(self) -> Run:
        with ExitStack() as closing:
            closing.callback(self.envs.vector.close)
            closing.enter_context(claim_folder(self.folder, self.args))
            with suppress(ValueError):  # only the main thread can take signals
                for number in (signal.SIGINT, signal.SIGTERM):
                    closing.callback(signal.signal, number, signal.signal(number, self.on_signal))
            if self.args.resume:
                self.restore(diagnose("prepare_resume", self) or load_checkpoint(self.folder))
            (self.folder / "summary.json").unlink(missing_ok=True)
            self.save()
            store_source(self.folder)
            write_atomically(self.folder / "config.json", json.dumps(self.config, indent=2).encode())
            self.logger = Logger(self.args, self.folder, self.run_id, self.meters.global_step, closing)
            closing.push(self.conclude)
            self.logger.say(f"{self.folder}: training on {self.envs.device} from step {self.meters.global_step:,}")
            diagnose("watch", self, closing)
            self.envs.reset(self.meters.global_step)
            self.closing = closing.pop_all()
        self.logged_at = time.perf_counter()
        return self

    def on_signal(self, number: int, _: object) -> None:
        """Ask `log` to stop between two updates, where all is consistent. A second Ctrl-C stops at once."""
        if self.stop_signal and number == signal.SIGINT:  # but `timeout` and job schedulers repeat SIGTERM
            raise SystemExit(128 + number)
        self.stop_signal = number
        with suppress(OSError):
            os.write(2, b"\nStopping after this update. Ctrl-C now would stop at once, without saving.\n")

    def log(self, steps: int, stats: dict[str, Any]) -> None:
        """Record the last `steps` steps and what was learned from them; save or stop if that is due."""
        tags = {tag: float(value) for tag, value in stats.items()}
        if broken := [f"{tag} = {value}" for tag, value in tags.items() if not math.isfinite(value)]:
            raise UsageError(f"the update gave a non-finite loss ({', '.join(broken)}): lower --learning-rate")
        drift = tags.get("losses/logprob_drift")
        if (drift or 0) > 1e-3 >= self.meters.peaks.get("losses/logprob_drift", 0):
            tqdm.write(f"warning: logprob_drift is {drift:.2g}: training and acting differ in their policy", sys.stderr)
        seconds, save = time.perf_counter() - self.logged_at, self.save_is_due()
        self.logged_at += seconds
        tags |= self.meters.advance(steps, seconds, drift)
        tags = {tag: sum(totals) / len(totals) for tag, totals in self.envs.ended.items() if totals} | tags
        self.envs.ended.clear()
        self.logger.write({"global_step": self.meters.global_step} | tags, self.recent_return())
        if save or self.stop_signal:
            self.save()
        if self.stop_signal:
            raise SystemExit(128 + self.stop_signal)

    def save_is_due(self) -> bool:
        """Whether --save-interval has run out, or waiting as long again as since the last log would near 5 minutes."""
        updates = self.meters.updates % self.args.save_interval + self.meters.updating.calls
        next_chance = time.monotonic() + time.perf_counter() - self.logged_at
        return self.args.save_model and (updates >= self.args.save_interval or next_chance > self.saved_at + 270)

    def recent_return(self) -> float | None:
        return float(np.mean(self.envs.recent_returns)) if self.envs.recent_returns else None

    def save(self) -> None:
        self.saved_at = time.monotonic()
        if not self.args.save_model:
            return
        if self.saved_step >= 0:
            os.fsync(self.logger.file.fileno())  # the metrics must never be behind the checkpoint
        device = self.envs.device
        rng = {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            rng[device.type] = torch.get_device_module(device).get_rng_state(device)
        checkpoint = {name: self.config[name] for name in ("format_version", "script", "source", "args")}
        checkpoint |= {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(checkpoint | {"run_id": self.run_id, "rng": rng}, buffer := io.BytesIO())
        write_atomically(self.folder / "checkpoint.pt", buffer.getbuffer())
        self.saved_step = self.meters.global_step

    def restore(self, checkpoint: dict[str, Any]) -> None:
        if check_source(checkpoint, self.folder):
            print("warning: the run began with other code than this edited script's", file=sys.stderr)
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint[name])
        kept, rest = self.folder / f"before-{self.meters.global_step}", ("before-*", "events*", ".lock")
        if self.args.total_timesteps > checkpoint["args"]["total_timesteps"] and not kept.exists():  # it may be a slip
            Path(copytree(self.folder, f"{kept}.tmp", ignore=ignore_patterns(*rest), dirs_exist_ok=True)).rename(kept)
        self.run_id, device = checkpoint["run_id"], self.envs.device
        torch.set_rng_state(checkpoint["rng"]["cpu"])
        if device.type != "cpu" and device.type in checkpoint["rng"]:
            torch.get_device_module(device).set_rng_state(checkpoint["rng"][device.type], device)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self.closing:
            if error:
                raise error
            self.save()

    def conclude(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        interrupted = self.stop_signal and isinstance(error, SystemExit)
        status = "interrupted" if interrupted else "failed" if error else "finished"
        self.summary = {"status": status, "final_return": self.recent_return(), "episodes": self.envs.episodes}
        self.summary |= self.meters.summary() | {"parameters": sum(p.numel() for p in self.agent.parameters())}
        self.summary |= {"error": f"{type(error).__name__}: {error}"} if status == "failed" else {}
        self.logger.bar.close()
        score = "" if self.recent_return() is None else f", final return {self.recent_return():.2f}"
        self.logger.say(f"{self.folder}: {status} at step {self.meters.global_step:,}{score}")
        if error and self.saved_step >= 0:
            program = ["rightnet", SCRIPT.stem] if __package__ else [sys.executable, str(SCRIPT)]
            command = shlex.join([*program, "--resume", str(self.folder.resolve())])
            self.logger.say(f"To go on from the checkpoint at step {self.saved_step:,}:\n{command}", sys.stderr)
        with suppress(*[OSError] if error else []):  # on a full disk, let the first error be the one reported
            write_atomically(self.folder / "summary.json", json.dumps(self.summary, indent=2).encode())


def describe_run(args: Args, envs: Envs, backend: str) -> dict[str, Any]:
    gpu = torch.cuda.get_device_name(envs.device) if envs.device.type == "cuda" else None
    config = {
        "format_version": FORMAT_VERSION,
        "script": SCRIPT.stem,
        "source": describe_source(),
        "args": asdict(args) | {"run_dir": None, "resume": None},  # a run folder may be moved
        "versions": {"python": platform.python_version(), "torch": torch.__version__, "gymnasium": gym.__version__},
        "git_commit": None,
        "hardware": {"system": platform.platform(), "cpu": platform.processor(), "cores": usable_cores(), "gpu": gpu},
        "device": str(envs.device),
        "threads": torch.get_num_threads(),
        "backend": {"network": backend, "envs": type(envs.vector).__module__.removeprefix("rightnet.")},
    }
    return diagnose("add_details", config, args, SCRIPT) or config
