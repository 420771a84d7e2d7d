"""The names by which the tools call the architectures.

Beside rightnet's own, there are a user's core, `my_module:MyCore`, and two kinds of *variant*: an edited script,
`my_variant.py`, and any architecture with flags under a name, `'no-entropy=gru --ent-coef 0'`.
"""

from __future__ import annotations

import re
import shlex
from pathlib import PurePath
from typing import NamedTuple

from .protocols import Json


class Architecture(NamedTuple):
    script: str
    flags: tuple[str, ...] = ()


ARCHITECTURES = {
    "ppo-1": Architecture("ppo"),
    "ppo-4": Architecture("ppo", ("--frame-stack", "4")),
    "lstm": Architecture("ppo_lstm", ("--rnn-type", "lstm")),
    "gru": Architecture("ppo_lstm", ("--rnn-type", "gru")),
    "trxl": Architecture("ppo_trxl"),
    "gtrxl": Architecture("ppo_trxl", ("--gating",)),
    "mamba": Architecture("ppo_mamba", ("--mamba-version", "v1")),
    "mamba2": Architecture("ppo_mamba", ("--mamba-version", "v2")),
}
NEWER_CORES = {name: Architecture("ppo_core", ("--core", name)) for name in ("mingru", "lru", "deltanet", "mamba3")}
PLAIN_DQN = ("--no-double", "--no-dueling", "--n-step", "1")
OTHER_ALGORITHMS = {  # swept only when named, and at their own sizes
    "dqn": Architecture("dqn_atari", PLAIN_DQN),
    "dueling-ddqn": Architecture("dqn_atari", ("--double", "--dueling", "--n-step", "1")),
    "n-step-ddqn": Architecture("dqn_atari", ("--double", "--dueling", "--n-step", "4")),  # the default outside Atari
    "c51": Architecture("dqn_atari", (*PLAIN_DQN, "--num-atoms", "51")),
    "rainbow": Architecture("dqn_atari", ("--rainbow",)),
    "a2c": Architecture("a2c"),
    "impala": Architecture("impala"),
    "apex": Architecture("apex_dqn"),
    "sac": Architecture("sac"),
    "sac-gru": Architecture("sac_core", ("--core", "gru")),  # and likewise with any other core
    "cql": Architecture("cql"),
    "bc": Architecture("cql", ("--bc-iters", "1e15")),
    "maml": Architecture("maml"),
    "mbmpo": Architecture("mbmpo"),
    "dreamer": Architecture("dreamer"),
}


class Catalogue(dict[str, Architecture]):
    """It lists rightnet's own architectures, and also looks up the user's."""

    def __missing__(self, name: str) -> Architecture:
        if NAMED.match(name):
            script, flags = self[base_of(name)]
            return Architecture(script, (*flags, "--exp-name", short_name(name)))
        if is_script(name):
            return Architecture(name)
        if is_sac_core(name):
            return Architecture("sac_core", ("--core", name.removeprefix("sac-")))
        if is_users_core(name):
            return Architecture("ppo_core", ("--core", name))
        raise KeyError(name)


NAMED = re.compile(r"\w[\w.+-]*=(?=\S)")
KNOWN = Catalogue(ARCHITECTURES | NEWER_CORES | OTHER_ALGORITHMS)
MEMORY_CORES = [name for name, architecture in ARCHITECTURES.items() if architecture.script != "ppo"]


def is_users_core(name: str) -> bool:
    return ":" in name


def is_sac_core(name: str) -> bool:
    core = name.removeprefix("sac-")
    return core != name and (core in (*MEMORY_CORES, *NEWER_CORES) or is_users_core(core))


def is_script(name: str) -> bool:
    return name.endswith(".py")


def is_variant(name: str) -> bool:
    return bool(NAMED.match(name)) or is_script(name)


def base_of(name: str) -> str:
    """The architecture that a named set of flags is for. Any other name is its own."""
    return shlex.split(name.partition("=")[2])[0] if NAMED.match(name) else name


def named_flags(name: str) -> list[str]:
    return shlex.split(name.partition("=")[2])[1:] if NAMED.match(name) else []


def short_name(name: str) -> str:
    """As its runs record it: without a set's flags, and without a script's folder and ending."""
    base, prefix = base_of(name), NAMED.match(name)
    return (prefix[0] if prefix else "") + (PurePath(base).stem if is_script(base) else base)


def is_known(name: str) -> bool:
    base = base_of(name)
    return not NAMED.match(base) and (base in KNOWN or is_script(base) or is_users_core(base) or is_sac_core(base))


def has_core(name: str) -> bool:
    """Whether it is known to be PPO with a memory."""
    base = name.partition("=")[2].partition(" ")[0] if NAMED.match(name) else name
    is_own = is_users_core(base) and not is_script(base) and not is_sac_core(base)
    return is_own or base in (*MEMORY_CORES, *NEWER_CORES, "example")


def architecture_of(script: str, args: Json) -> str:
    """The name of what a script trains with these settings. A user's own script goes by its own name."""
    names = {
        "ppo": f"ppo-{args.get('frame_stack', 1)}",
        "ppo_lstm": str(args.get("rnn_type", "lstm")),
        "ppo_trxl": "gtrxl" if args.get("gating") else "trxl",
        "ppo_mamba": "mamba2" if args.get("mamba_version") == "v2" else "mamba",
        "ppo_core": str(args.get("core", "example")),
        "sac_core": f"sac-{args.get('core', 'gru')}",
        "dqn_atari": dqn_variant(args),
        "apex_dqn": "apex",
        "cql": "bc" if args.get("bc_iters", 0) >= args.get("total_timesteps", 1) else "cql",
    }
    name, given = names.get(script, script), str(args.get("exp_name"))
    return given if NAMED.match(given) and given.partition("=")[2] in (name, script) else name


def dqn_variant(args: Json) -> str:
    parts = [name for name in ("double", "dueling", "prioritized", "noisy") if args.get(name)]
    parts += [name for name, setting in (("atoms", "num_atoms"), ("n-step", "n_step")) if args.get(setting, 1) != 1]
    name = "rainbow" if len(parts) == 6 else "+".join(["dqn", *parts])
    usual = {"dqn+double+dueling": "dueling-ddqn", "dqn+double+dueling+n-step": "n-step-ddqn", "dqn+atoms": "c51"}
    return usual.get(name, name)


def rank(name: str) -> tuple[int, str]:
    """Sorts the known names in their usual order, and then the others."""
    return [*KNOWN, name].index(name), name
