"""Times PureJaxRL's recurrent PPO, on one core.

This runs in the user's own interpreter, which has JAX and need not have torch, and loads the user's own checkout. Its
training is one compiled program, so compiling is the start-up and a whole call is what the clock can time. That call
also draws the first weights.
"""

from __future__ import annotations

import ast
import importlib.metadata
import os
import sys
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import numpy as np

from rightnet.stored.protocols import Json

from .cases import JAX_FILE, ROLLOUTS
from .clock import Clock, TimeIsUp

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


def older_linen(linen: Any, width: int) -> SimpleNamespace:
    """flax.linen as it was when a GRUCell was made without a width, and its class made the blank state."""
    cell: Any = partial(linen.GRUCell, width)
    cell.initialize_carry = lambda key, batch, size: linen.initializers.zeros(key, (*batch, size))
    return SimpleNamespace(**vars(linen) | {"GRUCell": cell})


def load_peer(checkout: Path, width: int) -> Any:
    path = checkout / JAX_FILE
    sys.path.insert(0, str(path.parent))
    sys.modules.update({name: MagicMock() for name in UNUSED_IMPORTS})
    peer = load_at_width(path, width)
    peer.nn = older_linen(peer.nn, width)
    return peer


def recent_return(log: Json, episodes: int = 100) -> float | None:
    """The mean over the last episodes. The log's arrays are [rollout, step, environment]."""
    returns = np.asarray(log["returned_episode_returns"])[np.asarray(log["returned_episode"])]
    return float(returns[-episodes:].mean()) if len(returns) else None


def time_training(order: Json, clock: Clock) -> Json:
    if sys.platform != "linux":
        sys.exit("error: only Linux can hold JAX to one core: run the group jax there")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["JAX_PLATFORMS"] = "cpu"
    args = order["args"]
    try:
        import jax  # only now, as it sizes its pools of threads by the cores that it may use

        peer = load_peer(Path(order["purejaxrl"]), args["hidden_dim"])
    except ModuleNotFoundError as error:
        sys.exit(f"error: {sys.executable} lacks {error.name}: give --jax-python an interpreter that runs PureJaxRL")
    steps = (clock.limit or ROLLOUTS) * args["num_envs"] * args["num_steps"]
    clock.limit = clock.limit and 1  # one call makes all the iterations
    settings = {theirs: args[ours] for theirs, ours in OUR_NAMES.items()}
    settings |= {"TOTAL_TIMESTEPS": steps, "ANNEAL_LR": False, "DEBUG": False}  # our rate barely falls in that time
    key = jax.random.PRNGKey(args["seed"])
    train = jax.jit(peer.make_train(settings)).lower(key).compile()
    with suppress(TimeIsUp):
        for calls in count():
            clock.tick(calls * steps)
            outcome = jax.block_until_ready(train(key))
    return {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(outcome["runner_state"][0].params)),
        "return": recent_return(outcome["metric"]),
        "versions": {package: importlib.metadata.version(package) for package in ("jax", "flax", "gymnax")},
    }
