"""Make a Minari dataset for cql.py, from a trained agent's play or from random play.

    python scripts/collect.py RUN_DIR --dataset-id mine/hopper/medium-v0
    python scripts/collect.py --gym-id Hopper-v5 --dataset-id mine/hopper/random-v0

It holds the task's own observations, actions and rewards, before any masking, stacking or scaling.
"""

from __future__ import annotations

import argparse
import copy
import json
import shutil
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import SupportsFloat, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from tqdm import tqdm

from rightnet.assistant.playing.generators import own_generators
from rightnet.assistant.playing.inputs import MaskInInfo, sample_legal
from rightnet.assistant.playing.patience import endless, patience
from rightnet.assistant.playing.policy import Policy, SingleEnv
from rightnet.stored.catalogue import load_script
from rightnet.stored.protocols import Info, Json, Script, ScriptArgs, SpaceValue, Task
from rightnet.stored.settings import portable
from rightnet.stored.usage import UsageError, count, require, translated_errors

from .command_line import add_code_flags, as_command, open_run


class RandomPolicy:
    def __init__(self, space: gym.Space, seed: int) -> None:
        self.space = copy.deepcopy(space)
        self.space.seed(seed)

    def reset(self) -> None:
        """It has nothing to forget."""

    def act(self, obs: SpaceValue, info: Info, *, greedy: bool, reward: SupportsFloat | None = None) -> SpaceValue:
        return sample_legal(self.space, info.get("action_mask"))


def stacked(space: gym.Space, items: list[SpaceValue]) -> SpaceValue:
    out: SpaceValue = create_empty_array(space, len(items))
    return concatenate(space, items, out)


def play_episode(
    env: gym.Env, policy: Policy | RandomPolicy, seed: int, options: argparse.Namespace, longest: int | None
) -> Json:
    """The fields of a Minari episode. It is cut off if it would outlast the dataset; `longest` steps are an error."""
    obs, info = env.reset(seed=seed)
    policy.reset()
    observations = [copy.deepcopy(obs)]  # a task may reuse its buffer
    actions: list[SpaceValue] = []
    rewards: list[float] = []
    terminated = truncated = False
    while not (terminated or truncated):
        if len(actions) == longest:
            raise endless(len(actions))
        actions.append(policy.act(obs, info, greedy=options.greedy, reward=rewards[-1] if rewards else None))
        obs, reward, terminated, truncated, info = env.step(actions[-1])
        truncated = truncated or len(actions) >= options.steps
        observations.append(copy.deepcopy(obs))
        rewards.append(float(reward))
    before_the_end = [False] * (len(actions) - 1)
    return {
        "seed": seed,
        "observations": stacked(env.observation_space, observations),
        "actions": stacked(env.action_space, actions),
        "rewards": rewards,
        "terminations": [*before_the_end, bool(terminated)],
        "truncations": [*before_the_end, bool(truncated)],
    }


def play(env: gym.Env, policy: Policy | RandomPolicy, options: argparse.Namespace, longest: int | None) -> list[Json]:
    torch.manual_seed(options.seed)
    seeds = np.random.default_rng(options.seed)
    episodes = []
    steps = 0
    with tqdm(total=options.steps, unit=" steps", unit_scale=True, disable=None, leave=False) as bar:
        while steps < options.steps:
            episodes.append(play_episode(env, policy, int(seeds.integers(2**31)), options, longest))
            steps += len(episodes[-1]["rewards"])
            bar.update(min(steps, options.steps) - bar.n)
    return episodes


def make_checked_env(script: Script, args: ScriptArgs, max_steps: int | None) -> gym.Env:
    """The script's own batch of one environment, where a mistake in the task gets its message."""
    vector = script.Envs(replace(args, num_envs=1), torch.device("cpu")).vector
    env: gym.Env = SingleEnv(vector)
    if isinstance(vector, gym.vector.SyncVectorEnv):
        task = vector.envs[0]
        env = MaskInInfo(env, task) if isinstance(task, Task) else task
    return gym.wrappers.TimeLimit(env, max_steps) if max_steps else env


def describe_task(env: gym.Env, script: Script, args: ScriptArgs) -> gym.Env:
    """A stand-in from which Minari reads the spaces, and a registration that can be written as JSON."""
    spec = script.find_task(args.gym_id)[0]
    described = gym.Env[SpaceValue, SpaceValue]()
    creator = cast(str | type, spec.entry_point)  # or a function, which has a module and a name too
    described.spec = replace(
        spec,
        entry_point=creator if isinstance(creator, str) else f"{creator.__module__}:{creator.__name__}",
        kwargs=spec.kwargs | json.loads(args.env_kwargs),
        max_episode_steps=args.max_episode_steps or spec.max_episode_steps,
        vector_entry_point=None,
    )
    described.observation_space, described.action_space = env.observation_space, env.action_space
    return described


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
        raise UsageError(f"--dataset-id {dataset_id} is malformed: write it like mine/hopper/medium-v0") from None
    folder = get_dataset_path(dataset_id)
    require(not folder.exists(), f"--dataset-id {dataset_id} exists, in {folder}: choose another name or version")
    return folder


def save(episodes: list[Json], task: gym.Env, player: str, dataset_id: str) -> Path:
    import minari
    from minari.data_collector import EpisodeBuffer

    folder = new_folder(dataset_id)
    buffers = [EpisodeBuffer(**episode) for episode in episodes]
    try:
        with warnings.catch_warnings(action="ignore"):  # of each field that a published dataset ought to have
            minari.create_dataset_from_buffers(dataset_id, buffers, task, algorithm_name=player, jpeg_encoding=False)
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
    with translated_errors(script), closing(make_checked_env(script, args, options.max_steps)) as env:
        task = describe_task(env, script, args)
        policy = Policy(run) if run else RandomPolicy(env.action_space, options.seed)
        longest = None if options.max_steps else patience(script, args, run.checkpoint if run else None)
        with own_generators(options.seed):  # for a task that draws from the global ones
            episodes = play(env, policy, options, longest)
    folder = save(episodes, task, str(run.checkpoint["script"]) if run else "random", options.dataset_id)
    rewards = [episode["rewards"] for episode in episodes]
    size = f"{sum(map(len, rewards)):,} steps in {len(rewards):,} episodes"
    return f"{options.dataset_id}: {size}, mean return {np.mean(list(map(sum, rewards))):.2f}, in {folder}"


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
