"""Film a policy, for `--capture-video` and `evaluate --video`.

The film is of a copy of the agent, on the CPU, in an environment of its own. Frames go straight to ffmpeg.
"""

from __future__ import annotations

import importlib
import itertools
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from rightnet.stored.protocols import Script, ScriptArgs, TrainingRun
from rightnet.stored.settings import portable
from rightnet.stored.usage import UsageError

from .counters import keeping_counters
from .generators import own_generators
from .instances import allows_only_one, closed_meanwhile, lending_from_run
from .policy import Policy, SavedRun, make_single_env

PARTS = 4  # a run is filmed at its start, and at the end of each of this many equal parts
MIN_SECONDS = 5  # short episodes follow one another until a film is this long
TRAINING_SECONDS = 30  # the longest film during training
PATIENCE = 20  # the seconds after which filming stops there, however slow the renderer
MAX_FPS = 50  # of a faster task only every nth step is drawn, so that it still plays in real time


class Recorder:
    """Films a training run a few times. It fails at once if it could not film, and never later."""

    def __init__(self, script: Script, args: ScriptArgs, envs: Any) -> None:
        """If `envs` has the task's only instance, the films borrow it, so it is opened anew as one that can draw."""
        self.script, self.args = script, portable(args, threads=args.threads)
        self.part: int | None = None  # the part of the run that the last log was in
        try:
            if allows_only_one(script, envs):
                with own_generators(args.seed), closed_meanwhile(script, envs, "rgb_array"):
                    check_filming(script, self.args)
                envs.vector.reset(seed=0)
            else:
                check_filming(script, self.args)
        except UsageError as error:
            raise script.UsageError(f"--capture-video: {error}") from None

    def record_if_due(self, run: TrainingRun) -> None:
        """Film at the first log after a start or a resume, and in each new part."""
        step = run.meters.global_step
        part = PARTS * step // self.args.total_timesteps
        if part == self.part:
            return
        if self.part is None:
            drop_films_from(run.folder, step)
        self.part = part
        self.record(run)

    def record(self, run: TrainingRun) -> None:
        """Film the agent as it is now, unless this step has its film."""
        step = run.meters.global_step
        path = run.folder / "videos" / f"step-{step:09d}.mp4"
        if path.exists():
            return
        now = SavedRun(self.script, self.args, {"agent": run.agent.state_dict(), "envs": run.envs.state_dict()})
        deadline = time.monotonic() + PATIENCE
        try:
            with lending_from_run(self.script, run):
                film(now, path, TRAINING_SECONDS, stop=lambda: bool(run.stop_signal) or time.monotonic() > deadline)
            if run.wandb:
                video = importlib.import_module("wandb").Video(str(path), format="mp4")
                run.wandb.log({"videos": video, "global_step": step})
        except Exception as error:  # no film is worth the run
            tqdm.write(f"warning: filming at step {step:,} failed: {type(error).__name__}: {error}", sys.stderr)


def drop_films_from(folder: Path, step: int) -> None:
    """A killed run may have filmed beyond its checkpoint. Those films show weights that are lost."""
    for path in (folder / "videos").glob("step-*.mp4"):
        number = path.stem.removeprefix("step-")
        if number.isdecimal() and int(number) >= step:
            path.unlink()


def check_filming(script: Script, args: ScriptArgs) -> None:
    """Draw one frame and encode it."""
    with own_generators(args.seed), keeping_counters(script, args):
        frame = draw_first_frame(script, args)
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_mp4(iter([frame]), Path(folder, "trial.mp4"), fps=1)
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"no MP4 can be written ({cause}): pip install imageio-ffmpeg, or set IMAGEIO_FFMPEG_EXE to an ffmpeg "
            "that has libx264"
        ) from None


def draw_first_frame(script: Script, args: ScriptArgs) -> np.ndarray:
    fix = "it must take render_mode='rgb_array', and its render() return a uint8 array [height, width, 3]"
    try:
        with closing(make_single_env(script, args, "rgb_array")) as env:
            env.reset(seed=0)
            frame: object = env.render()
    except UsageError:
        raise
    except Exception as error:  # each renderer fails in a way of its own
        if isinstance(error, (ImportError, gym.error.DependencyNotInstalled)):
            fix = "install what it draws with"
        raise UsageError(f"{args.gym_id} cannot be drawn ({type(error).__name__}: {error}): {fix}") from None
    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,)):
        raise UsageError(f"{args.gym_id} drew no picture: {fix}")
    return frame


def film(
    run: SavedRun,
    path: Path,
    seconds: float,
    greedy: bool = False,
    stop: Callable[[], bool] = lambda: False,
    max_steps: int | None = None,
) -> None:
    """Write an MP4 that lasts at most `seconds`. The same seed gives the same first state, so films compare."""
    with own_generators(run.args.seed) as seed, keeping_counters(run.script, run.args):
        policy = Policy(run)
        with closing(policy.make_env("rgb_array")) as env:
            lighten_mujoco(env)
            rate = env.metadata.get("render_fps") or 30  # steps a second
            stride = math.ceil(rate / MAX_FPS)
            limited = gym.wrappers.TimeLimit(env, max_steps) if max_steps else env
            steps = play(policy, limited, seed, greedy, at_least=MIN_SECONDS * rate, stop=stop)
            drawn = itertools.islice(steps, 0, math.ceil(seconds * rate), stride)
            frames = (cast(np.ndarray, env.render()) for _ in drawn)
            write_mp4(frames, path, rate / stride)


def lighten_mujoco(env: gym.Env) -> None:
    """Shadows and multisampling take most of a frame's time without a GPU. Drop them, unless the agent sees pixels."""
    model: Any = getattr(env.unwrapped, "model", None)
    if type(model).__name__ == "MjModel" and len(env.observation_space.shape or ()) == 1:
        model.vis.quality.shadowsize = model.vis.quality.offsamples = 0


def play(
    policy: Policy, env: gym.Env, seed: int, greedy: bool, at_least: float, stop: Callable[[], bool]
) -> Iterator[None]:
    """Play whole episodes until `at_least` states have been seen, pausing in each, the first and the last included."""
    seen = 0
    while seen < at_least:
        obs, info = env.reset(seed=None if seen else seed)
        policy.reset()
        over, reward = False, None
        while True:
            yield
            seen += 1
            if stop():
                return
            if over:
                break
            obs, reward, terminated, truncated, info = env.step(policy.act(obs, info, greedy=greedy, reward=reward))
            over = terminated or truncated


def write_mp4(frames: Iterator[np.ndarray], path: Path, fps: float) -> None:
    """H.264 that browsers play. The file appears only when it is whole."""
    import imageio_ffmpeg

    first = next(frames)
    path.parent.mkdir(exist_ok=True)
    options = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-preset", "veryfast", "-crf", "20", "-threads", "1"]
    with tempfile.TemporaryDirectory(prefix=".filming-", dir=path.parent.resolve()) as folder:
        draft = Path(folder, "draft.mp4")
        settings = {"fps": fps, "codec": "libx264", "quality": None, "macro_block_size": 1, "ffmpeg_log_level": "error"}
        writer = imageio_ffmpeg.write_frames(str(draft), first.shape[1::-1], output_params=options, **settings)
        with closing(writer):
            writer.send(None)
            for frame in itertools.chain([first], frames):
                writer.send(np.ascontiguousarray(frame))
        if not draft.exists() or not is_whole(draft):  # imageio-ffmpeg does not report ffmpeg's exit status
            raise OSError("ffmpeg did not finish the file")
        draft.replace(path)


def is_whole(path: Path) -> bool:
    """An MP4 is a row of boxes, each headed by its size and name. ffmpeg writes the index, `moov`, last."""
    end, name = 0, b""
    with path.open("rb") as file:
        while (size := int.from_bytes(file.read(4))) >= 8:
            name, end = file.read(4), end + size
            file.seek(end)
    return name == b"moov" and end == path.stat().st_size
