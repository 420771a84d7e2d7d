"""Make a Minari dataset for cql.py, from a trained agent's play or from random play.

    python scripts/collect.py RUN_DIR --dataset-id mine/hopper/medium-v0
    python scripts/collect.py --gym-id Hopper-v5 --dataset-id mine/hopper/random-v0

It holds each step of the task as gym.make gives it, before any wrapper, repeat, masking, stacking or scaling.
"""

from __future__ import annotations

import argparse
import copy
import os
import shutil
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np
import torch
from tqdm import tqdm

from rightnet.assistant.playing.counters import keeping_counters
from rightnet.assistant.playing.generators import own_generators
from rightnet.assistant.playing.inputs import MaskInInfo, sample_legal
from rightnet.assistant.playing.order import comes_in_order, start_over
from rightnet.assistant.playing.patience import endless, patience
from rightnet.assistant.playing.policy import Policy
from rightnet.assistant.playing.single import SingleEnv
from rightnet.plumbing.logger import show_return
from rightnet.plumbing.surroundings import seed_torch
from rightnet.stored.catalogue import load_script
from rightnet.stored.protocols import Info, Json, Script, ScriptEnvs, SpaceValue, Task
from rightnet.stored.settings import portable
from rightnet.stored.usage import UsageError, count, require, translated_errors

from .command_line import add_code_flags, as_command, open_run
from .plain_task import Tape, insert_tape, registration_of, storable

PREPROCESSED = "with the frame skip and the resizing of rightnet's scripts"


class RandomPolicy:
    def __init__(self, space: gym.Space, seed: int) -> None:
        self.space = copy.deepcopy(space)
        self.space.seed(seed)

    def reset(self) -> None:
        """It has nothing to forget."""

    def act(self, obs: SpaceValue, info: Info, *, greedy: bool, reward: SupportsFloat | None = None) -> SpaceValue:
        return sample_legal(self.space, info.get("action_mask"))


class Stage(NamedTuple):
    env: gym.Env  # as the agent meets it
    tape: Tape
    is_ordered: bool
    longest: int | None  # an episode of so many steps is an error


def play_episode(stage: Stage, policy: Policy | RandomPolicy, seed: int | None, options: argparse.Namespace) -> Json:
    """The fields of a Minari episode. It is cut off if it would outlast the dataset."""
    obs, info = stage.env.reset(seed=seed)
    policy.reset()
    most = min(options.steps, options.max_steps or options.steps)
    reward, is_over = None, False
    while not is_over:
        if stage.longest and len(stage.tape.actions) >= stage.longest:
            raise endless(stage.longest)
        action = policy.act(obs, info, greedy=options.greedy, reward=reward)
        obs, reward, terminated, truncated, info = stage.env.step(action)
        is_over = terminated or truncated or len(stage.tape.actions) >= most
    return stage.tape.take_episode() | {"seed": seed}


def play(stage: Stage, policy: Policy | RandomPolicy, options: argparse.Namespace) -> list[Json]:
    seed_torch(options.seed)
    seeds = np.random.default_rng(options.seed)
    episodes: list[Json] = []
    steps = 0
    with tqdm(total=options.steps, unit=" steps", unit_scale=True, disable=None, leave=False) as bar:
        while steps < options.steps:
            seed = None if episodes and stage.is_ordered else int(seeds.integers(2**31))
            episodes.append(play_episode(stage, policy, seed, options))
            steps += len(episodes[-1]["rewards"])
            bar.update(min(steps, options.steps) - bar.n)
    return episodes


def record(script: Script, envs: ScriptEnvs) -> tuple[gym.Env, Tape, gym.Env]:
    """The batch's one environment, its tape, and a stand-in from which Minari reads the spaces and the registration.

    ALE's batched games give frames that no registration does, so their datasets name none.
    """
    spec = script.find_task(envs.args.gym_id)[0]
    described = gym.Env[SpaceValue, SpaceValue]()
    env: gym.Env
    if isinstance(envs.vector, gym.vector.SyncVectorEnv):
        task = envs.vector.envs[0]
        env = MaskInInfo(task, task) if isinstance(task, Task) else gym.Wrapper(task)
        tape = insert_tape(env, spec)
        described.spec = registration_of(tape, spec, envs.args)
    else:
        env = tape = Tape(SingleEnv(envs.vector))
    described.observation_space, described.action_space = storable(tape.observation_space), tape.action_space
    return env, tape, described


def new_folder(dataset_id: str) -> Path:
    try:
        import h5py  # noqa: F401
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path
    except ImportError:
        raise UsageError("collecting needs Minari: pip install 'minari[hdf5]'") from None
    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        fix = "write it like mine/hopper/medium-v0, with at least two characters before the last slash"
        raise UsageError(f"--dataset-id {dataset_id} is malformed: {fix}") from None
    if root := os.environ.get("MINARI_DATASETS_PATH"):  # Minari cannot write below a relative path
        os.environ["MINARI_DATASETS_PATH"] = os.path.abspath(root)
    folder = get_dataset_path(dataset_id)
    require(not folder.exists(), f"--dataset-id {dataset_id} exists, in {folder}: choose another name or version")
    return folder


def save(episodes: list[Json], task: gym.Env, player: str, gym_id: str, dataset_id: str) -> Path:
    import minari
    from minari.data_collector import EpisodeBuffer

    folder = new_folder(dataset_id)
    buffers = [EpisodeBuffer(**episode) for episode in episodes]
    try:
        with warnings.catch_warnings(action="ignore"):  # of each field that a published dataset ought to have
            about = {"algorithm_name": player, "description": None if task.spec else f"{gym_id}, {PREPROCESSED}"}
            minari.create_dataset_from_buffers(dataset_id, buffers, task, jpeg_encoding=False, **about)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)  # a part of a dataset would pass for the whole
        if isinstance(error, OSError):
            raise UsageError(f"{folder} cannot be written ({error}): make room, or set MINARI_DATASETS_PATH") from None
        raise
    return folder


def collect(options: argparse.Namespace) -> str:
    require(options.run_dir or options.gym_id, "there is no player: give a run's folder, or --gym-id for random play")
    require(0 <= options.seed < 2**63, f"--seed {options.seed} is out of range: give a whole number from 0 up")
    new_folder(options.dataset_id)
    torch.set_num_threads(1)
    if options.run_dir:
        run = open_run(options, "max_episode_steps")
        script, args = run.script, run.args
    else:
        run, script = None, load_script("ppo")
        given = {name: getattr(options, name) for name in ("gym_id", "env_kwargs", "max_episode_steps")}
        args = portable(script.Args(), **{name: value for name, value in given.items() if value})
    with translated_errors(script), keeping_counters(script, args) as counters:
        is_ordered = comes_in_order(script, args)
        agent = Policy(run) if run else None  # it opens the task for a moment, so it comes first
        longest = None if options.max_steps else patience(script, args, run.checkpoint if run else None)
        envs = script.Envs(replace(args, num_envs=1), torch.device("cpu"))  # which explains a mistake in the task
        with closing(envs.vector), own_generators(options.seed):  # for a task that draws from the global ones
            if is_ordered:
                start_over(script, envs, counters)
            env, tape, task = record(script, envs)
            policy = agent or RandomPolicy(env.action_space, options.seed)
            episodes = play(Stage(env, tape, is_ordered, longest), policy, options)
    folder = save(episodes, task, str(run.checkpoint["script"]) if run else "random", args.gym_id, options.dataset_id)
    rewards = [episode["rewards"] for episode in episodes]
    size = f"{sum(map(len, rewards)):,} steps in {len(rewards):,} episodes"
    return (
        f"{options.dataset_id}: {size}, mean return {show_return(float(np.mean(list(map(sum, rewards)))))}, in {folder}"
    )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add(
        "run_dir",
        type=Path,
        nargs="?",
        metavar="RUN_DIR",
        help="a run of any script; without one, random play on --gym-id",
    )
    add("--dataset-id", required=True, metavar="ID", help="the new dataset's name, such as mine/hopper/medium-v0")
    add("--steps", type=count, default=1_000_000, metavar="N", help="rounded up to a whole episode (1e6)")
    add("--greedy", action="store_true", help="take the agent's best action instead of drawing one")
    add("--max-steps", type=count, metavar="N", help="cut an episode off after N steps, and begin another")
    add("--max-episode-steps", type=count, metavar="N", help="replaces the task's time limit")
    add("--seed", type=int, default=0, help="fixes the episodes and the drawn actions (0)")
    add_code_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    options = make_parser().parse_args(argv)
    with as_command(if_interrupted="no dataset was made"):
        said = collect(options)
    print(said)
