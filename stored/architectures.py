"""The names by which the tools call the architectures."""

from __future__ import annotations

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
    "cql": Architecture("cql"),
    "bc": Architecture("cql", ("--bc-iters", "1e15")),
    "maml": Architecture("maml"),
    "mbmpo": Architecture("mbmpo"),
    "dreamer": Architecture("dreamer"),
}


class Catalogue(dict[str, Architecture]):
    """It lists rightnet's own architectures, and also looks up a user's core, my_module:MyCore."""

    def __missing__(self, name: str) -> Architecture:
        if not is_users_core(name):
            raise KeyError(name)
        return Architecture("ppo_core", ("--core", name))


KNOWN = Catalogue(ARCHITECTURES | NEWER_CORES | OTHER_ALGORITHMS)
MEMORY_CORES = [name for name, architecture in ARCHITECTURES.items() if architecture.script != "ppo"]


def is_users_core(name: str) -> bool:
    return ":" in name


def is_known(name: str) -> bool:
    return name in KNOWN or is_users_core(name)


def has_core(name: str) -> bool:
    """Whether it is PPO with a memory."""
    return name in (*MEMORY_CORES, *NEWER_CORES, "example") or is_users_core(name)


def architecture_of(script: str, args: Json) -> str:
    """The name of what a script trains with these settings. A user's own script goes by its own name."""
    names = {
        "ppo": f"ppo-{args.get('frame_stack', 1)}",
        "ppo_lstm": str(args.get("rnn_type", "lstm")),
        "ppo_trxl": "gtrxl" if args.get("gating") else "trxl",
        "ppo_mamba": "mamba2" if args.get("mamba_version") == "v2" else "mamba",
        "ppo_core": str(args.get("core", "example")),
        "dqn_atari": dqn_variant(args),
        "apex_dqn": "apex",
        "cql": "bc" if args.get("bc_iters", 0) >= args.get("total_timesteps", 1) else "cql",
    }
    return names.get(script, script)


def dqn_variant(args: Json) -> str:
    parts = [name for name in ("double", "dueling", "prioritized", "noisy") if args.get(name)]
    parts += [name for name, setting in (("atoms", "num_atoms"), ("n-step", "n_step")) if args.get(setting, 1) != 1]
    name = "rainbow" if len(parts) == 6 else "+".join(["dqn", *parts])
    usual = {"dqn+double+dueling": "dueling-ddqn", "dqn+double+dueling+n-step": "n-step-ddqn", "dqn+atoms": "c51"}
    return usual.get(name, name)


def rank(name: str) -> tuple[int, str]:
    """Sorts the known names in their usual order, and then the others."""
    return [*KNOWN, name].index(name), name
