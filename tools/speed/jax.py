"""One measurement of PureJaxRL's recurrent PPO, on one core: reads order.json, and writes result.json.

This runs in the user's own interpreter, which has JAX and need not have torch, and loads the user's own checkout. Its
training is one compiled program, so compiling is the start-up and a whole call is what the clock can time. That call
also draws the first weights.
"""

from __future__ import annotations

if not __package__:
    import sys
    from pathlib import Path

    sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
    import cli

    del sys.path[0]
    sys.exit(cli.load("tools.speed.jax").carry_out())

import ast
import importlib.metadata
import json
import os
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from unittest.mock import MagicMock

import numpy as np

from .cases import JAX_FILE, ROLLOUTS
from .clock import Clock, TimeIsUp

if TYPE_CHECKING:
    from rightnet.stored.protocols import Json

ITS_WIDTH = 128  # its file has no setting for this
UNUSED_IMPORTS = ("brax", "brax.envs.wrappers.training", "navix")  # its wrappers for other suites import these
OUR_NAMES = {  # of its settings
    "ENV_NAME": "gym_id",
    "NUM_ENVS": "num_envs",
    "NUM_STEPS": "num_steps",
    "UPDATE_EPOCHS": "update_epochs",
    "NUM_MINIBATCHES": "num_minibatches",
    "LR": "learning_rate",
    "GAMMA": "gamma",
    "GAE_LAMBDA": "gae_lambda",
    "CLIP_EPS": "clip_coef",
    "ENT_COEF": "ent_coef",
    "VF_COEF": "vf_coef",
    "MAX_GRAD_NORM": "max_grad_norm",
}


def its_settings(args: Json, steps: int) -> Json:
    """The rate stays constant, as ours does over the first steps of an endless budget."""
    fixed = {"TOTAL_TIMESTEPS": steps, "ANNEAL_LR": False, "DEBUG": False}
    return {theirs: args[ours] for theirs, ours in OUR_NAMES.items()} | fixed


def load_at_width(path: Path, width: int) -> Any:
    """Import the file, with `width` wherever it passes its own to a call. The file itself is not changed."""
    tree = ast.parse(path.read_bytes())
    arguments = [argument for node in ast.walk(tree) if isinstance(node, ast.Call) for argument in node.args]
    widths = [node for node in arguments if isinstance(node, ast.Constant) and node.value == ITS_WIDTH]
    if not widths:
        sys.exit(f"error: {path} has no layer of width {ITS_WIDTH} to resize: use PureJaxRL's commit 31756b1")
    for node in widths:
        node.value = width
    module = sys.modules[path.stem] = ModuleType(path.stem)
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


class OlderLinen:
    """flax.linen as it was when a GRUCell was made without a width, and its class made the blank state."""

    def __init__(self, linen: Any, width: int) -> None:
        def make_cell() -> Any:
            return linen.GRUCell(width)

        def blank_state(key: object, batch: tuple[int, ...], size: int) -> Any:
            return linen.initializers.zeros(key, (*batch, size))

        self.linen = linen
        self.GRUCell = make_cell
        vars(make_cell)["initialize_carry"] = blank_state

    def __getattr__(self, name: str) -> Any:
        return getattr(self.linen, name)


def load_peer(checkout: Path, width: int) -> Any:
    path = checkout / JAX_FILE
    sys.path.insert(0, str(path.parent))
    sys.modules.update({name: MagicMock() for name in UNUSED_IMPORTS})
    peer = load_at_width(path, width)
    peer.nn = OlderLinen(peer.nn, width)
    return peer


def recent_return(log: Json, episodes: int = 100) -> float | None:
    """The mean over the last episodes. The log's arrays are [rollout, step, environment]."""
    returns = np.asarray(log["returned_episode_returns"])[np.asarray(log["returned_episode"])]
    return float(returns[-episodes:].mean()) if len(returns) else None


def time_peer(order: Json, clock: Clock) -> Json:
    import jax  # only now, as it sizes its pools of threads by the cores that it may use

    args = order["args"]
    steps = (order["iterations"] or ROLLOUTS) * args["num_envs"] * args["num_steps"]
    peer = load_peer(Path(order["purejaxrl"]), args["hidden_dim"])
    key = jax.random.PRNGKey(args["seed"])
    train = jax.jit(peer.make_train(its_settings(args, steps))).lower(key).compile()
    with suppress(TimeIsUp):
        for calls in count():
            clock.tick(calls * steps)
            outcome = jax.block_until_ready(train(key))
    return {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(outcome["runner_state"][0].params)),
        "return": recent_return(outcome["metric"]),
        "versions": {package: importlib.metadata.version(package) for package in ("jax", "flax", "gymnax")},
    }


def pin_to_one_core() -> None:
    """Threads that start from now on inherit this."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    else:
        sys.exit("error: only Linux can hold JAX to one core: run the group jax there")


def carry_out() -> None:
    order = json.loads(Path("order.json").read_text())
    pin_to_one_core()
    os.environ["JAX_PLATFORMS"] = "cpu"
    clock = Clock(order["launched"], 1, order["seconds"], "cpu", 1 if order["iterations"] else None)
    try:
        result = time_peer(order, clock)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {sys.executable} lacks {error.name}: give --jax-python an interpreter that runs PureJaxRL")
    Path("result.json").write_text(json.dumps(result | clock.results()))
