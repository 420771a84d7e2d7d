"""Keep the self-contained scripts in step with plumbing/, and with each other.

python scripts/sync.py                      check; exits with 1, shows what differs and says where to edit
python scripts/sync.py --write              write each script's second half from plumbing/
python scripts/sync.py --from ppo_lstm.py   the same, after copying what that lesson shares to its siblings
python scripts/sync.py --vouch              record that fast/ equals the scripts' functions as they are now
"""

import argparse
import ast
import difflib
import sys
from collections.abc import Iterator
from pathlib import Path

from rightnet.fast import stock
from rightnet.plumbing.source import source_digest
from rightnet.stored.catalogue import ROOT

from .second_half import MARKER, Module, index_names, read_plumbing, second_half

MEMORY = ("ppo_lstm.py", "ppo_mamba.py", "ppo_trxl.py", "ppo_core.py")
PPO = ("ppo.py", *MEMORY)
RAY = ("impala.py", "apex_dqn.py")
REPLAYS = ("dqn_atari.py", "apex_dqn.py")
SOFT = ("sac.py", "cql.py")
META = ("maml.py", "mbmpo.py")
EVERY = (*PPO, "dqn_atari.py", "a2c.py", *RAY, *SOFT, *META, "dreamer.py", "sac_core.py")

# The lessons, and the top-level functions, classes and constants that they have in common.
COMMON = [
    (EVERY, "Tensors"),
    ((*PPO, "dqn_atari.py", "a2c.py", *RAY, "sac_core.py"), "orthogonal"),
    ((*PPO, "dqn_atari.py", "a2c.py", *RAY, *META), "descend"),
    ((*PPO, "a2c.py", *REPLAYS, "sac_core.py"), "ConvNet"),
    ((*PPO, "a2c.py", "impala.py"), "Categorical Gaussian Mixed make_distribution make_head"),
    (("a2c.py", "impala.py"), "Encoder"),
    (("ppo_core.py", "sac_core.py"), "has_forward run_steps reset run_sequence Core"),
    (("sac.py", "sac_core.py"), "squash follow"),
    ((*PPO, "a2c.py"), "estimate_advantages"),
    (PPO, "PPOSettings PRESETS for_many_envs RoundedConvNet Encoder ppo_loss minibatches update summarise_update"),
    (PPO, "orthogonalise Muon anneal steer"),
    (MEMORY, "Agent Rollout collect_rollout learn_minibatch make_optimizer train"),
    (("ppo_lstm.py", "impala.py"), "run_steps make_skip Core"),
    (("a2c.py", *RAY), "learning_rate"),
    (RAY, "ActorSettings"),
    (REPLAYS, "ATARI random_actions Batch Replay SumTree td_loss"),
    (SOFT, "SACSettings Actor squash sample Critics Agent Batch"),
    (SOFT, "soft_targets critic_loss actor_loss make_optimizers improve follow"),
    (META, "MetaSettings Weights mean_actions log_probabilities Agent World Episodes run_episodes advantages_of"),
    (META, "discounted_sums fit_baseline inner_step adapt outer_loss meta_update adaptation_tags time_limit"),
    (META, "without_constant"),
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


def split_script(path: Path) -> tuple[str, str]:
    """A script's lesson, and its second half."""
    lesson, marker, rest = path.read_text(encoding="utf-8").partition(f"\n{MARKER}")
    if not marker:
        sys.exit(f"error: {path.name} has no line that begins with {MARKER!r}: put one below its lesson")
    return lesson + "\n", MARKER + rest


def stamp(text: str) -> str:
    """Fill in the digest by which a script knows that it has not been edited."""
    digest = source_digest(text)
    return text.replace('\nSTOCK_DIGEST = ""', f'\nSTOCK_DIGEST = "{digest}"')


def stale_scripts(root: Path) -> Iterator[tuple[Path, str]]:
    """The scripts whose second halves are not what plumbing/ gives, each with the text that it should have."""
    plumbing = read_plumbing(root / "plumbing")
    for path in (root / file for file in EVERY):
        lesson, rest = split_script(path)
        text = stamp(lesson + second_half(Module(path, lesson), plumbing, root))
        if text != lesson + rest:
            yield path, text


def changed_definitions(path: Path, text: str) -> list[str]:
    """The names whose definitions in a script's second half differ from those in `text`, the script as it should be."""
    halves = (split_script(path)[1], text[text.index(f"\n{MARKER}") :])
    have, want = ({min(d.names): d.text for d in Module(path, half).definitions} for half in halves)
    return sorted(name for name in have.keys() & want.keys() - {"STOCK_DIGEST"} if have[name] != want[name])


def explain_staleness(path: Path, text: str, root: Path) -> str:
    """The difference, and the files of plumbing/ that are its source."""
    homes = index_names(Module(path, split_script(path)[0]), read_plumbing(root / "plumbing"))
    places = {
        homes[name].path.relative_to(root).as_posix() for name in changed_definitions(path, text) if name in homes
    }
    have, want = path.read_text(encoding="utf-8").splitlines(keepends=True), text.splitlines(keepends=True)
    shown = "".join(difflib.unified_diff(have, want, path.name, "from plumbing/", n=1))
    return f"{shown}{path.name} is stale" + (
        f": the place to edit is {', '.join(sorted(places))}\n" if places else "\n"
    )


def check_plumbing_unedited(root: Path, file: str) -> None:
    """--from makes one script's code win, so it must not overwrite a change in that script's second half."""
    for path, text in stale_scripts(root):
        if path.name == file and (changed := changed_definitions(path, text)):
            sys.exit(
                f"error: {file} and plumbing/ differ in {', '.join(changed)}: make plumbing/ right, run "
                "`python scripts/sync.py --write`, and then this command again"
            )


def check(root: Path) -> None:
    remaining = list(differences(root))
    for name, original, copy in remaining:
        before, after = (f"{script.path.name}: {name}" for script in (original, copy))
        sys.stdout.writelines(difflib.unified_diff(original.text(name), copy.text(name), before, after))
    if remaining:
        sys.exit("error: the scripts differ: run `python scripts/sync.py --from SCRIPT` with the one that is right")
    if stale := [explain_staleness(path, text, root) for path, text in stale_scripts(root)]:
        sys.stdout.writelines(stale)
        sys.exit(
            "error: the scripts are stale: run `python scripts/sync.py --write`. It overwrites all below the line "
            f"{MARKER!r}, so first move any change that you made there to plumbing/"
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help="write the scripts' second halves")
    parser.add_argument("--from", dest="source", choices=EVERY, help="the script whose lesson wins; implies --write")
    parser.add_argument("--vouch", action="store_true", help="write fast/stock.txt, once fast/ has the same changes")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder of the scripts and of plumbing/")
    args = parser.parse_args(argv)
    if args.source:
        check_plumbing_unedited(args.root, args.source)
    for name, original, copy in differences(args.root, args.source) if args.source else ():
        copy.replace(name, original.text(name))
        print(f"copied {name} to {copy.path.name}")
    for path, text in stale_scripts(args.root) if args.write or args.source else ():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path.name}")
    check(args.root)
    if args.vouch:
        paths = [*(args.root / file for file in EVERY), *args.root.glob("cores/*.py")]
        (args.root / "fast" / stock.RECORD.name).write_text(stock.record_of(paths), encoding="utf-8")
    print("The scripts' common code is identical.")
