"""Write a trained agent as one ONNX file, which plays without PyTorch.

    python scripts/deploy.py RUN_DIR

The file holds the preprocessing and the memory too. It is written only once it has been seen to act as the agent does.
docs/using-agents.md describes its inputs and outputs.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rightnet.assistant.playing.generators import own_generators
from rightnet.assistant.playing.order import comes_in_order
from rightnet.assistant.playing.policy import Player, Policy, SavedRun
from rightnet.stored.catalogue import find_scripts
from rightnet.stored.secrets import HIDDEN, without_secrets
from rightnet.stored.usage import UsageError, count, require, translated_errors
from rightnet.tools.play.command_line import BEST_HELP, add_code_flags, as_command, open_run

from .check import check
from .example import example
from .graph import Step
from .task import RawTask

PPO = ("ppo", "ppo_lstm", "ppo_trxl", "ppo_mamba", "ppo_core")
SERVED = (*PPO, "dqn_atari", "sac", "sac_core", "cql", "a2c", "impala")
PACKAGES = ("onnx", "onnxruntime", "onnxscript")
USUAL_NAME = Path("policy.onnx")


def check_options(options: argparse.Namespace) -> None:
    missing = ", ".join(name for name in PACKAGES if not importlib.util.find_spec(name))
    require(not missing, f"deploy needs {missing}: in rightnet's folder, pip install '.[deploy]'")
    out = options.out or USUAL_NAME
    require(out.suffix == ".onnx" and not out.is_dir(), f"--out {out} is no name for the file: end it in .onnx")


def choose_file(given: Path | None, run: SavedRun) -> Path:
    """Unless the user names it, only an earlier file of the same run is replaced."""
    from .onnx import read_metadata  # it needs the extra

    if not given and USUAL_NAME.exists():
        is_own = read_metadata(USUAL_NAME).get("run_id") == run.checkpoint.get("run_id", "")
        fix = f"name another file with --out, or give --out {USUAL_NAME} to replace it"
        require(is_own, f"{USUAL_NAME} exists, and is not known to be this run's: {fix}")
    return given or USUAL_NAME


def check_script(run: SavedRun) -> None:
    """A renamed copy of a script is tried, and the check has the last word."""
    name = str(run.checkpoint["script"])
    require(
        name in SERVED or name not in find_scripts(),
        f"a run of {name}.py cannot be deployed, only one of {', '.join(SERVED)}: play it with load_policy",
    )


def build_step(run: SavedRun, policy: Policy) -> Step:
    script: Any = run.script
    envs = script.Envs(replace(run.args, num_envs=1), torch.device("cpu"))
    with closing(envs.vector):
        require(hasattr(envs, "units"), "the run's script is from rightnet 0.1: move your edit into today's script")
        agent = Player(run, envs).agent
    task = RawTask(script, policy)  # only now, as the task may allow one open instance
    with ExitStack() as if_refused:
        if_refused.callback(task.env.close)
        step = Step(script, task, agent, envs)
        if_refused.pop_all()
    return step


def describe_file(run: SavedRun, step: Step) -> dict[str, str]:
    """Its metadata."""
    return {
        "gym_id": run.args.gym_id,
        "script": str(run.checkpoint["script"]),
        "global_step": str(run.step),
        "env_kwargs": json.dumps(without_secrets(step.task.keywords())),
        "run_id": str(run.checkpoint.get("run_id")),
        "state_size": str(len(step.blank)),
        "state": "Zeros at the start of an episode, and next_state from then on.",
        "outside": " ".join(step.task.outside()) or "Nothing.",
    }


def describe_input(name: str, dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{name} {dtype.name} [{', '.join(['batch', *map(str, shape)])}]"


def loading_arguments(options: argparse.Namespace) -> dict[str, Any]:
    given = {
        name: str(x) for name in ("run_dir", "gym_id", "script", "core", "encoder") if (x := getattr(options, name))
    }
    return given | ({"env_kwargs": json.loads(options.env_kwargs)} if options.env_kwargs else {})


def write(script: Any, path: Path, model: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        script.write_atomically(path, model)
    except OSError as error:
        raise UsageError(f"{path} cannot be written ({error.strerror}): choose another --out") from None


def deploy(options: argparse.Namespace) -> str:
    """Returns what there is to say of the file."""
    check_options(options)
    from .onnx import open_session, to_onnx  # it needs the extra

    run = open_run(options, "best")
    check_script(run)
    out = choose_file(options.out, run)
    with translated_errors(run.script), own_generators(0):
        is_ordered = comes_in_order(run.script, run.args, options.episodes)
        policy = Policy(run)
        step = build_step(run, policy)
        with closing(step.task.env):
            model = to_onnx(step, describe_file(run, step))
            checked = check(step, policy, open_session(model), options.episodes, is_ordered)
            program = example(step, loading_arguments(options), out)
        write(run.script, out, model)
    inputs = [describe_input(name, *kind) for name, kind in step.inputs.items()]
    names = step.task_actions.names
    lines = [
        f"{out}: {len(model) / 1000:,.0f} kB, with the weights of step {run.step:,}.",
        f"Its inputs are {', '.join(inputs)}.",
        *[f"Its outputs are {', '.join(names)} and next_state."] * (names != ["action"]),
        checked.describe(),
        f"One step takes {1e6 * checked.step_seconds:,.0f} µs on one thread.",
        *step.task.outside(),
    ]
    if HIDDEN in program:
        lines.append(f"In this program, put your credentials in place of {HIDDEN}.")
    return "\n".join([*lines, "", program])


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="the folder of a run of PPO, DQN, SAC, CQL, A2C or IMPALA")
    add("--out", type=Path, metavar="FILE", help="the file to write or replace (policy.onnx, unless another run's)")
    add("--best", action="store_true", help=BEST_HELP)
    add("--episodes", type=count, default=20, metavar="N", help="to check the file on, for 20 seconds at most (20)")
    add_code_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    options = make_parser().parse_args(argv)
    with as_command(if_interrupted="nothing was written"):
        said = deploy(options)
    print(said)
