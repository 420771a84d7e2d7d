"""Starts or joins Ray."""

from __future__ import annotations

import importlib
import importlib.util
import os
import signal
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rightnet.impala import Args

from .errors import UsageError, require

SCRIPTS = ("impala", "apex_dqn")

NOTHING_ELSE = {"num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False}  # Ray would ask Google of a TPU
HOME = "USERPROFILE" if sys.platform == "win32" else "HOME"


@contextmanager
def running_ray(args: Args) -> Iterator[Any]:
    """A Ray of this run's own, or the cluster that --ray-address names, or the one that the caller has joined."""
    if not args.ray_address and "ray" not in sys.modules:  # it reads this as it is imported
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: use loopback alone
    ray = importlib.import_module("ray")
    with ExitStack() as closing:
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            check_address(args.ray_address)
            home = closing.enter_context(tempfile.TemporaryDirectory(prefix="rightnet-"))
            closing.callback(ray.shutdown)
            init = partial(ray.init, logging_level="error", log_to_driver=False)
            try:
                if args.ray_address:
                    init(args.ray_address)
                else:
                    with stops_blocked(), away_from_the_cloud(home):
                        init("local", num_cpus=args.num_actors, **NOTHING_ELSE)
            except (ConnectionError, RuntimeError) as error:
                fix = "check --ray-address, and that the cluster has this Ray and Python" if args.ray_address else None
                raise UsageError(f"Ray did not start ({error}): {fix or '--num-actors 0 does without it'}") from None
        if (cpus := ray.cluster_resources().get("CPU", 0)) < args.num_actors:
            print(f"warning: the cluster has CPUs for {cpus:g} of --num-actors {args.num_actors}", file=sys.stderr)
        yield ray


@contextmanager
def away_from_the_cloud(home: str) -> Iterator[None]:
    """Ray asks the clouds' metadata addresses where it runs, whatever it is told, unless its home has this file."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["RIGHTNET_HOME"] = real = os.path.expanduser("~")  # the actors go back to it
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())  # Ray itself may be installed there
    os.environ[HOME] = home
    try:
        yield
    finally:
        os.environ[HOME] = real


@contextmanager
def stops_blocked() -> Iterator[None]:
    """Processes that start meanwhile stay deaf. A scheduler signals them all, and a dead Ray ends the learner."""
    with ExitStack() as closing:
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
            closing.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def check_address(address: str | None) -> None:
    """Ray would keep trying a wrong address for minutes."""
    if address not in (None, "auto"):
        host, _, port = str(address).rpartition("/")[2].rpartition(":")
        try:
            socket.create_connection((host, int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            fix = "give the HOST:PORT that `ray start --head` printed, or auto"
            raise UsageError(f"--ray-address {address} does not answer ({error}): {fix}") from None


def check_actors(args: Args) -> None:
    if args.num_actors:
        require(bool(importlib.util.find_spec("ray")), "actors need Ray: pip install ray, or give --num-actors 0")
    require(bool(args.num_actors or not args.ray_address), "--ray-address has no use with --num-actors 0: drop one")
