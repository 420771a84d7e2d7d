"""Hold identical the code that the self-contained scripts repeat.

python scripts/sync.py                      check; exits with 1 and shows any difference
python scripts/sync.py --from ppo_lstm.py   copy that script's common code to its siblings
"""

import argparse
import ast
import difflib
import sys
from collections.abc import Iterator
from pathlib import Path

MEMORY = ("ppo_lstm.py", "ppo_mamba.py", "ppo_trxl.py")
PPO = ("ppo.py", *MEMORY)
RAY = ("impala.py", "apex_dqn.py")
REPLAYS = ("dqn_atari.py", "apex_dqn.py")
SOFT = ("sac.py", "cql.py")
META = ("maml.py", "mbmpo.py")
EVERY = (*PPO, "dqn_atari.py", "a2c.py", *RAY, *SOFT, *META, "dreamer.py")

# The scripts, and the top-level functions, classes and constants that they have in common.
COMMON = [
    (EVERY, "Tensors Count Fraction Signed CommonArgs speed_up to_device"),
    (EVERY, "Envs Observer RunningStats split_observations leaves discrete_range to_env_actions check_finite"),
    (EVERY, "make_vector_env make_atari find_task find_registration missing_package import_companion"),
    (EVERY, "prepare_opengl quieten_mujoco"),
    (EVERY[:-1], "make_env make_doom make_minigrid"),  # Dreamer has its own make_env, for pixels and repeats
    (EVERY, "FORMAT_VERSION Stopwatch Meters peak_memory Logger Run claim_folder write_atomically load_checkpoint"),
    (EVERY, "describe_run make_recorder check_wandb UsageError require check_ranges usable_cores pick_device set_up"),
    (EVERY, "respell parse_args saved_args check_resumable is_finished main"),
    ((*PPO, "dqn_atari.py", "a2c.py", *RAY), "orthogonal"),
    ((*PPO, "dqn_atari.py", "a2c.py", *RAY, *META), "descend"),
    ((*PPO, "a2c.py", *REPLAYS), "ConvNet"),
    ((*PPO, "a2c.py", "impala.py"), "Encoder Categorical Gaussian make_distribution make_head stack_steps"),
    ((*PPO, "a2c.py"), "estimate_advantages"),
    ((*PPO, "impala.py"), "take"),
    (PPO, "PPOArgs PRESETS ppo_loss minibatches summarise_update anneal check_batch"),
    (MEMORY, "Agent Rollout collect_rollout update make_optimizer train check_args"),
    (("ppo.py", "a2c.py"), "Agent"),
    (("ppo_lstm.py", "impala.py"), "Core"),
    (("a2c.py", *RAY, *SOFT, "dreamer.py"), "Progress"),
    (("a2c.py", *RAY), "learning_rate"),
    (RAY, "ActorArgs Actors Worker convert start_worker running_ray sigterm_blocked check_address check_actors"),
    (REPLAYS, "ATARI Batch Replay SumTree td_loss ReplayFiles"),
    ((*REPLAYS, "sac.py", "dreamer.py"), "check_memory"),
    (SOFT, "SACArgs Actor squash sample Critics Agent Batch draw"),
    (SOFT, "soft_targets critic_loss actor_loss make_optimizers improve follow"),
    (META, "MetaArgs Weights mean_actions log_probabilities Agent World Episodes run_episodes advantages_of"),
    (META, "discounted_sums fit_baseline inner_step adapt outer_loss meta_update adaptation_tags time_limit"),
]


def definitions(source: str) -> dict[str, slice]:
    """The lines of each top-level function, class and constant."""
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            first = min(part.lineno for part in (node, *node.decorator_list))
            found[node.name] = slice(first - 1, node.end_lineno)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found[ast.unparse(target)] = slice(node.lineno - 1, node.end_lineno)
    return found


class Script:
    """A script's lines, and where its definitions lie in them."""

    def __init__(self, path: Path) -> None:
        self.path, source = path, path.read_text(encoding="utf-8")
        self.lines, self.places = source.splitlines(keepends=True), definitions(source)

    def text(self, name: str) -> list[str]:
        if name not in self.places:
            sys.exit(f"error: {self.path.name} does not define {name}: add it, or change COMMON in scripts/sync.py")
        return self.lines[self.places[name]]

    def replace(self, name: str, lines: list[str]) -> None:
        self.lines[self.places[name]] = lines
        self.places = definitions("".join(self.lines))
        self.path.write_text("".join(self.lines), encoding="utf-8")


def differences(root: Path, source: str | None = None) -> Iterator[tuple[str, Script, Script]]:
    """Each (name, original, copy) that differs. The original is `source`, or else the first script of its row."""
    scripts = {file: Script(root / file) for file in EVERY}
    for files, names in COMMON:
        if source is None or source in files:
            original = scripts[source or files[0]]
            for name in names.split():
                for file in files:
                    if scripts[file].text(name) != original.text(name):
                        yield name, original, scripts[file]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--from", dest="source", choices=EVERY, help="the script whose version wins")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parents[1], help="the scripts' folder")
    args = parser.parse_args(argv)
    for name, original, copy in differences(args.root, args.source) if args.source else ():
        copy.replace(name, original.text(name))
        print(f"copied {name} to {copy.path.name}")
    remaining = list(differences(args.root))
    for name, original, copy in remaining:
        before, after = (f"{script.path.name}: {name}" for script in (original, copy))
        sys.stdout.writelines(difflib.unified_diff(original.text(name), copy.text(name), before, after))
    if remaining:
        sys.exit("error: the scripts differ: run `python scripts/sync.py --from SCRIPT` with the one that is right")
    print("The scripts' common code is identical.")


if __name__ == "__main__":
    main()
