"""Load a trained agent, and step it in a Gymnasium loop of your own. docs/using-agents.md has an example.

The agent is rebuilt by the script that trained it, so its network and preprocessing are never written a second time.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor

from rightnet.assistant.machine.devices import check_gpu
from rightnet.assistant.runs.cores import warn_if_core_changed
from rightnet.assistant.tasks.changing_actions import held
from rightnet.assistant.tasks.observation_checks import DiscreteParts, fault_in_observation
from rightnet.fast import equals
from rightnet.plumbing.surroundings import USUAL_DEFAULTS, change_process
from rightnet.stored.architectures import is_users_core
from rightnet.stored.best import load_best
from rightnet.stored.catalogue import find_scripts, import_users_script, load_script
from rightnet.stored.protocols import (
    FaithfulEnvs,
    Info,
    Json,
    Script,
    ScriptArgs,
    ScriptEnvs,
    SpaceValue,
    StateDict,
    Task,
    Tensors,
    file_of,
    has_memory,
)
from rightnet.stored.settings import portable
from rightnet.stored.sources import check_default_script, check_named_script, how_to_name, stored_script
from rightnet.stored.usage import UsageError, translated_errors

from .generators import own_generators
from .inputs import MaskInInfo, as_reward, first_of, follow_run, take_over_masks
from .instances import most_at_a_time
from .single import SingleEnv

__all__ = ["Policy", "UsageError", "load_policy"]


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    device: str = "cpu",
    gym_id: str | None = None,
    env_kwargs: Json | None = None,
    script: str | os.PathLike[str] | None = None,
    core: str | None = None,
    encoder: str | None = None,
    best: bool = False,
) -> Policy:
    """The agent in a run folder's checkpoint, ready to begin an episode.

    Args:
        run_dir: the run folder.
        device: where the network runs, wherever it was trained: cpu, mps, cuda, cuda:N or auto.
        gym_id: replaces the run's task. One of the form my_module:MyEnv-v0 is imported only if it is repeated here.
        env_kwargs: replaces the run's keyword arguments for the environment.
        script: the path of the edited script that made the run; the run folder holds a copy. Without it only
            rightnet's own scripts are run, and a run that other code made is refused.
        core: the run's own core, my_module:MyCore. It is imported only if it is named here.
        encoder: likewise the run's own encoder.
        best: take the weights that scored best under --eval-interval, instead of the latest.
    """
    kwargs = None if env_kwargs is None else json.dumps(env_kwargs)
    code = {"gym_id": gym_id, "core": core, "encoder": encoder}
    run = read_run(Path(run_dir), script, device=str(device), env_kwargs=kwargs, best=best, **code)
    return Policy(run)


@contextmanager
def usual_defaults() -> Iterator[None]:
    """The caller's program, or a task that it has imported, may have changed torch's."""
    found = change_process(USUAL_DEFAULTS)
    try:
        yield
    finally:
        change_process(found)


class Policy:
    """A trained agent in one environment, with its memory, its frame stack and its frozen normaliser.

    Attributes:
        agent: the script's network, a torch.nn.Module in evaluation mode.
        args: the run's settings.
    """

    def __init__(self, run: SavedRun) -> None:
        self._script = run.script
        self.args = replace(run.args, num_envs=1)
        with translated_errors(run.script), own_generators(self.args.seed):
            check_gpu(UsageError, device := run.script.pick_device(self.args))
            envs = run.script.Envs(self.args, device)
            with closing(envs.vector):
                with usual_defaults():
                    self._player = Player(run, envs)
                self._envs = envs if isinstance(envs, FaithfulEnvs) else None
                self._mask = take_over_masks(self._envs) if self._envs else None
        self.agent = self._player.agent
        self._observer = envs.observer
        self._action_space = envs.action_space
        self._device = envs.device
        self._counts_lives = envs.atari and self.args.episodic_life
        self._discrete = DiscreteParts(envs.observer.space) if self._envs else None
        self.reset()

    def reset(self) -> None:
        """Forget the past. Call this whenever the environment is reset."""
        self._last_actions: SpaceValue | None = None
        self._lives = 0

    @usual_defaults()
    def act(
        self,
        obs: SpaceValue,
        info: Info | None = None,
        *,
        greedy: bool = False,
        reward: SupportsFloat | None = None,
        action_mask: Any = None,
    ) -> SpaceValue:
        """The action, in the task's own units, for what the environment's `reset` or `step` just returned.

        Args:
            obs: one observation.
            info: what came with it. It is needed for Atari's lives, and where it holds the action mask.
            greedy: take the best action, instead of drawing one with torch's global generator.
            reward: the last step's. A run with --observe-reward needs it, except at an episode's start.
            action_mask: which actions are legal, if neither `info` nor `obs` has the key "action_mask".
        """
        batch = self._as_batch(obs)
        self._take_mask(action_mask, info, obs)
        self._recall_last_step(reward)
        starts = np.array([self._lost_life(info) or self._last_actions is None])
        with translated_errors(self._script):
            seen = self._script.to_device(self._observer(batch, starts), self._device)
        actions = self._player.act(seen, torch.as_tensor(starts, device=self._device), greedy)
        units = [self._envs.units] if self._envs else []
        with translated_errors(self._script):
            self._last_actions = self._script.to_env_actions(self._action_space, actions, *units)
        return first_of(self._last_actions)

    def make_env(self, render_mode: str | None = None) -> gym.Env:
        """A new environment, set up as in training. Its rewards are raw, and an Atari episode is a whole game."""
        with translated_errors(self._script), own_generators(self.args.seed):
            env = make_single_env(self._script, self.args, render_mode)
        return MaskInInfo(env, cast(Task, env)) if self._mask else env

    def _take_mask(self, mask: Any, info: Info | None, obs: SpaceValue) -> None:
        if self._mask:
            self._mask.take(mask, info, obs)
        elif mask is not None:
            raise UsageError("this policy was trained without an action mask, so it cannot honour one: drop the mask")

    def _recall_last_step(self, reward: SupportsFloat | None) -> None:
        """For --observe-action and --observe-reward. The observer shows neither at an episode's start."""
        if self._envs and self._last_actions is not None:
            rewards = as_reward(reward) if self._envs.args.observe_reward else np.zeros(1)
            self._envs.observer.remember(self._last_actions, np.sign(rewards) if self.args.clip_rewards else rewards)

    def _as_batch(self, obs: SpaceValue) -> SpaceValue:
        space = self._observer.space
        batch: SpaceValue = create_empty_array(space, 1)
        try:
            batch = concatenate(space, [obs], batch)
        except (ValueError, TypeError, LookupError):
            kind = f"arrays of shape {space.shape}" if space.shape else space
            raise UsageError(
                f"this policy observes {kind}, one at a time: take them from the environment of policy.make_env()"
            ) from None
        if self._discrete and not self._discrete.fit(batch):  # made one-hot, it would pass for another value
            raise UsageError(fault_in_observation(obs, space, values=True))
        return batch

    def _lost_life(self, info: Info | None) -> bool:
        """An Atari agent that was trained to forget at each lost life does so here too."""
        if not self._counts_lives:
            return False
        if info is None or "lives" not in info:
            raise UsageError("this Atari policy must know when a life is lost: call policy.act(obs, info)")
        before, self._lives = self._lives, int(info["lives"])
        return 0 < self._lives < before


class Player:
    """A saved agent and its memory, for a batch of environments. Gives `envs` the saved normaliser, frozen."""

    def __init__(self, run: SavedRun, envs: ScriptEnvs) -> None:
        if isinstance(envs, FaithfulEnvs) and isinstance(saved := run.checkpoint.get("envs"), dict):
            follow_run(envs, saved)
        with torch.random.fork_rng(devices=[]):  # the first weights are thrown away, so they should cost no draws
            self.agent = run.script.Agent(envs.args, envs)
        try:
            self.agent.load_state_dict(run.checkpoint["agent"])
            envs.load_state_dict(run.checkpoint["envs"])
        except (RuntimeError, LookupError, TypeError) as error:
            detail = str(error).splitlines()[:2][-1].strip()
            raise UsageError(
                f"the checkpoint does not fit the network that {file_of(run.script).name} builds for "
                f"{run.args.gym_id} ({detail}): use the task and the script (--script PATH) that made the run"
            ) from None
        self.agent.to(envs.device).eval()
        envs.observer.frozen = True
        self.choose = equals.for_playing(envs)
        self.state = self.agent.core.initial_state(envs.args.num_envs) if has_memory(self.agent) else None

    @torch.no_grad()
    def act(self, obs: Tensors, starts: Tensor, greedy: bool) -> Tensor:
        if self.state is None:
            return self.choose(self.agent, obs, greedy)
        actions, self.state = self.choose(self.agent, obs, self.state, starts, greedy)
        return actions


# ------------------------------------------------- Reading a run folder -----------------------------------------------


class SavedRun(NamedTuple):
    """A checkpoint, the script that understands it, and the settings to play it with."""

    script: Script
    args: ScriptArgs
    checkpoint: StateDict

    def with_args(self, **changes: object) -> SavedRun:
        return self._replace(args=replace(self.args, **changes))

    def for_episodes(self, count: int, at_a_time: int | None = None) -> SavedRun:
        """With as many environments as suit them."""
        most = at_a_time or most_at_a_time(self.script, self.args)
        return self.with_args(num_envs=min(count, most))

    @property
    def step(self) -> int:
        try:
            return int(self.checkpoint["meters"]["global_step"])
        except (LookupError, TypeError, ValueError):
            raise UsageError("checkpoint.pt is incomplete, for it has no step count: restore it from a copy") from None


def read_run(
    folder: Path,
    script_path: str | os.PathLike[str] | None,
    *,
    gym_id: str | None = None,
    core: str | None = None,
    encoder: str | None = None,
    best: bool = False,
    **changes: object,
) -> SavedRun:
    """Open a folder that may be a stranger's. Those `changes` that are not None replace the run's settings."""
    # Which script made the run is written in the checkpoint, and they all read one alike.
    script = load_script("ppo") if script_path is None else import_users_script(Path(script_path))
    with translated_errors(script):
        checkpoint = load_best(folder, script.FORMAT_VERSION) if best else script.load_checkpoint(folder)
    settings = checkpoint["args"]
    if not isinstance(settings, dict) or not isinstance(settings.get("gym_id"), str):
        raise UsageError(f"{folder / 'checkpoint.pt'} names no task, so it is not rightnet's: restore it from a copy")
    if script_path is None:
        script = import_own_script(str(checkpoint["script"]), folder)
        check_default_script(script, folder, checkpoint)
    else:
        check_named_script(Path(script_path), folder, checkpoint)
    changes["gym_id"] = choose_task(folder, settings["gym_id"], gym_id)
    changes["core"] = choose_class(folder, "core", settings.get("core"), core)
    changes["encoder"] = choose_class(folder, "encoder", settings.get("encoder"), encoder)
    changes = {name: value for name, value in changes.items() if value is not None}
    with translated_errors(script):
        args = portable(script.saved_args(checkpoint), **changes)
        script.check_ranges(args)
        if core is not None:
            cast(Any, script).find_core(args)
        if encoder is not None:
            cast(Any, script).find_encoder(encoder)
        warn_if_core_changed(folder, script, args)
    return SavedRun(script, args, checkpoint)


def import_own_script(name: str, folder: Path | None = None) -> Script:
    """The script that a checkpoint names. `folder` is the run's, and serves only the message."""
    scripts = find_scripts()
    if name not in scripts:
        stored = folder and stored_script(folder, name)
        hint = f". The run folder has a copy: {how_to_name(stored)}" if stored else ""
        raise UsageError(
            f"the run was made by {name!r}, which is none of rightnet's scripts ({', '.join(scripts)}): if you trust "
            f"that script, name its file with --script PATH (in Python, script=PATH){hint}"
        )
    return load_script(name)


def choose_task(folder: Path, saved_id: str, given_id: str | None) -> str:
    """An id of the form module:Env imports that module, and puts the working directory on sys.path to find it."""
    gym_id = (saved_id if given_id is None else given_id).removeprefix("rightnet.envs:")  # ours need neither
    module = gym_id.rpartition(":")[0]
    if module and given_id is None:
        raise UsageError(
            f"the run's task {saved_id!r} would import the module {module!r}: if you trust that module, repeat the id "
            "with --gym-id (in Python, gym_id=...)"
        )
    check_outside(folder, module)
    return gym_id


def choose_class(folder: Path, part: str, saved: object, given: str | None) -> str | None:
    """A core or an encoder of the form module:Class imports that module, just as such a task does."""
    if given is not None and saved is None:
        runs = "a run of ppo_core.py or sac_core.py" if part == "core" else "a run that was trained with it"
        raise UsageError(f"--{part} {given} is only for {runs}: drop it")
    if given is None and is_users_core(str(saved)):
        raise UsageError(
            f"the run's {part} {saved!r} would import the module {str(saved).partition(':')[0]!r}: if you trust that "
            f"module, repeat the name with --{part} (in Python, {part}=...)"
        )
    check_outside(folder, (given or "").rpartition(":")[0])
    return given


def check_outside(folder: Path, module: str) -> None:
    if module and Path.cwd().is_relative_to(folder.resolve()):
        raise UsageError(f"importing {module!r} from inside the run folder could run its files: work in another folder")


# ------------------------------------------------- A single environment -----------------------------------------------


def make_single_env(script: Script, args: ScriptArgs, render_mode: str | None) -> gym.Env:
    args, suite = replace(args, num_envs=1), script.find_task(args.gym_id)[1]
    if render_mode == "rgb_array":
        prepare_headless_rendering(suite)
    vector = script.make_vector_env(args, render_mode)
    if isinstance(vector, gym.vector.SyncVectorEnv):  # as is an Atari game that its registration has changed
        task: Any = vector.envs[0]
        task.env = held(task.env)
        return task
    if suite == "batched":
        return cast(Any, script).Task(SingleEnv(vector))  # which finds its action mask
    return make_atari_game(script, args, render_mode, vector) if suite == "atari" else SingleEnv(vector)


class ColourTwin(gym.Wrapper):
    """ALE's batched games cannot render. But a twin with the same seed and actions plays the same game, in colour."""

    def __init__(self, env: gym.Env, twin: gym.Env, fps: float) -> None:
        super().__init__(env)
        self.twin = twin
        self.screen = None
        env.metadata, env.render_mode = {"render_modes": ["rgb_array"], "render_fps": fps}, "rgb_array"

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[SpaceValue, Info]:
        if seed is None and self.screen is None:  # left to themselves, the two would pick different seeds
            seed = int(self.np_random.integers(2**31))
        self.screen = self.twin.reset(seed=seed, options=options)[0][-1]
        return self.env.reset(seed=seed, options=options)

    def step(self, action: SpaceValue) -> tuple[SpaceValue, SupportsFloat, bool, bool, Info]:
        self.screen = self.twin.step(action)[0][-1]
        return self.env.step(action)

    def render(self) -> Any:
        return self.screen

    def close(self) -> None:
        self.twin.close()
        self.env.close()


def make_atari_game(
    script: Script, args: ScriptArgs, render_mode: str | None, vector: gym.vector.VectorEnv | None = None
) -> gym.Env:
    if render_mode not in (None, "rgb_array"):
        raise UsageError(f"Atari games cannot be rendered as {render_mode!r} here: use 'rgb_array'")
    game = SingleEnv(vector or script.make_vector_env(args))
    if render_mode is None:
        return game
    kwargs = json.loads(args.env_kwargs) | {"grayscale": False, "img_height": 210, "img_width": 160}
    twin = SingleEnv(script.make_vector_env(replace(args, env_kwargs=json.dumps(kwargs))))
    return ColourTwin(game, twin, fps=60 / kwargs.get("frameskip", 4))


def prepare_headless_rendering(suite: str) -> None:
    """On Linux, point SDL and MuJoCo at what can draw here, unless the user has chosen."""
    if sys.platform != "linux":
        return
    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if not display:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if suite == "mujoco":
        os.environ["MUJOCO_GL"] = choose_gl(["glfw", "egl", "osmesa"] if display else ["egl", "osmesa"])
        load_script("ppo").prepare_opengl("")  # the run's own script may be from before this guarded EGL


def choose_gl(backends: list[str]) -> str:
    chosen = os.environ.get("MUJOCO_GL")
    if backend := next(filter(gl_works, [chosen] if chosen else backends), None):
        return backend
    if chosen:
        raise UsageError(f"MuJoCo cannot draw with MUJOCO_GL={chosen} here: unset MUJOCO_GL to have a backend chosen")
    raise UsageError("MuJoCo found no OpenGL library to draw with: install OSMesa or EGL (apt-get install libosmesa6)")


@cache
def gl_works(backend: str) -> bool:
    """Try in another process: PyOpenGL stays bound to the first backend that it meets, and a bad driver can crash."""
    trial = "import mujoco as m; gl = m.GLContext(8, 8); gl.make_current(); m.MjrContext(m.MjSpec().compile(), 100)"
    command = [sys.executable, "-P", "-c", trial]  # -P: import nothing from the working directory
    return subprocess.run(command, env=os.environ | {"MUJOCO_GL": backend}, capture_output=True).returncode == 0
