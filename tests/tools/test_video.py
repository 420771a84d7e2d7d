"""Filming, with no display."""

import ctypes.util
import importlib.util
import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from renderers import need_renderer
from tiny_runs import checkpoint, read, resume, same_weights, train

from rightnet import dqn_atari, ppo, ppo_lstm
from rightnet.assistant.playing import policy, video
from rightnet.scripts import cli
from rightnet.tools.play import evaluate

NO_GL = sys.platform == "linux" and not any(map(ctypes.util.find_library, ("OSMesa", "EGL")))
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere MuJoCo needs no choice of backend")
needs_gl = pytest.mark.skipif(NO_GL and os.environ.get("CI") != "true", reason="apt-get install libosmesa6")


class Lamp(gym.Env):
    """Draws its step count as a brightness, on a picture with odd sides. Observes all three global generators."""

    observation_space, action_space = gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(2)

    def __init__(self, length=10, fps=2, trouble=None, render_mode=None):
        self.length, self.trouble, self.render_mode = length, trouble, render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def observe(self):
        return np.array([random.random(), np.random.rand(), torch.rand(()).item()], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action), self.steps == self.length, False, {}

    def render(self):
        if self.steps == 3 and self.trouble == "error":
            raise RuntimeError("the lamp broke")
        if self.steps == 3 and self.trouble == "signal":
            signal.raise_signal(signal.SIGTERM)
        return None if self.trouble == "blind" else np.full((15, 21, 3), 20 * self.steps % 256, np.uint8)


gym.register("Lamp-v0", Lamp, disable_env_checker=True)
gym.register("Undrawable-v0", lambda: Lamp())


def lamp(**kwargs):
    return "--gym-id", "Lamp-v0", "--env-kwargs", json.dumps(kwargs)


@pytest.fixture(autouse=True)
def headless(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "SDL_VIDEODRIVER"):
        monkeypatch.setenv(name, "")  # so that what the code sets is undone too
        monkeypatch.delenv(name)


def films(folder="run"):
    return sorted(Path(folder, "videos").iterdir())


def filmed_steps():
    return [int(path.stem.removeprefix("step-")) for path in films()]


def decode(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    about = next(reader)
    return np.stack([np.frombuffer(frame, np.uint8).reshape(*about["size"][::-1], 3) for frame in reader]), about["fps"]


def brightness(path):
    return np.round(decode(path)[0][:, 5, 5, 0] / 20).tolist()


@pytest.mark.parametrize(
    ("task", "size"),
    [
        ("CartPole-v1", (400, 600)),
        ("MiniGrid-Empty-5x5-v0", (160, 160)),
        ("ALE/Breakout-v5", (210, 160)),
        ("TMaze-v0", (256, 160)),
        pytest.param("Hopper-v5", (480, 480), marks=needs_gl),
    ],
)
def test_every_suite_is_filmed_in_colour(task, size, monkeypatch):
    monkeypatch.setattr(video, "TRAINING_SECONDS", 0.2 if task == "Hopper-v5" else 1)
    train("--gym-id", task, "--capture-video", "--total-timesteps", 8)
    frames, _ = decode(*films())
    assert frames.shape[1:3] == size
    assert np.ptp(frames[0], axis=-1).max() > 60  # not grey
    assert np.abs(frames.astype(int) - frames[0]).max() > 60  # something moves


@pytest.mark.parametrize("seed", [3, None])
def test_the_atari_twin_plays_the_same_game(seed):
    args = ppo.parse_args(["--gym-id", "ALE/Breakout-v5", "--threads", "1"])  # with sticky actions and idle starts
    env, rng = policy.make_single_env(ppo, args, "rgb_array"), np.random.default_rng(0)
    for game in range(2):
        obs, _ = env.reset(seed=None if game else seed)
        over = False
        while not over:
            obs, _, over, _, _ = env.step(rng.integers(4))
            lit = env.render().any(-1)
            # Wherever the agent sees the ball or the paddle, the picture has them too.
            rows, columns = np.nonzero(obs[0, 40:78, 5:79])
            for row, column in zip((rows + 40.5) * 210 / 84, (columns + 5.5) * 160 / 84):
                assert lit[int(row) - 3 : int(row) + 4, int(column) - 3 : int(column) + 4].any()
            assert len(rows)


def test_a_film_shows_whole_episodes_in_real_time():
    train(*lamp(length=3), "--capture-video")
    assert brightness(films()[0]) == [0, 1, 2, 3] * 3  # 5 seconds are 10 frames, and the last episode is finished
    assert decode(films()[0])[1] == 2


def test_a_film_of_an_endless_fast_task_is_bounded_and_thinned(monkeypatch):
    monkeypatch.setattr(video, "TRAINING_SECONDS", 0.1)
    train(*lamp(length=0, fps=120), "--capture-video")
    assert brightness(films()[0]) == [0, 3, 6, 9]
    assert decode(films()[0])[1] == 40
    monkeypatch.setattr(video, "PATIENCE", -1)
    train(*lamp(length=0), "--capture-video", folder="impatient")
    assert brightness(films("impatient")[0]) == [0]


@pytest.mark.parametrize("script", [ppo_lstm, dqn_atari])
def test_filming_does_not_change_the_run(script):
    for folder, flags in (("plain", []), ("filmed", ["--capture-video"])):
        if script is ppo_lstm:
            train(*lamp(), "--total-timesteps=32", "--frame-stack=2", *flags, folder=folder)
        else:
            tiny = "--noisy --total-timesteps=64 --learning-starts=16 --log-interval=16 --batch-size=4 --hidden-dim=8"
            script.main([*lamp(), *tiny.split(), "--device=cpu", "--run-dir", folder, *flags])
    assert len(films("filmed")) == 4
    assert same_weights("plain", "filmed")
    assert checkpoint("plain")["envs"] == checkpoint("filmed")["envs"]


def test_the_schedule_survives_a_resume():
    train(*lamp(), "--capture-video", "--total-timesteps", 96)
    assert filmed_steps() == [8, 24, 48, 72, 96]
    Path("run/videos/step-000000120.mp4").touch()  # as a run leaves it that is killed after its checkpoint
    last = films()[4].stat().st_mtime_ns
    resume("--total-timesteps", 192)
    assert filmed_steps() == [8, 24, 48, 72, 96, 104, 144, 192]
    assert films()[4].stat().st_mtime_ns == last


def test_a_signal_ends_the_film_and_then_the_run():
    with pytest.raises(SystemExit):
        train(*lamp(trouble="signal"), "--capture-video", "--total-timesteps", 96)
    assert brightness(*films()) == [0, 1, 2, 3]
    assert read("summary")["status"] == "interrupted"


def test_a_late_failure_spares_the_run_and_leaves_no_broken_file(capsys):
    train(*lamp(trouble="error"), "--capture-video")
    assert "the lamp broke" in capsys.readouterr().err
    assert read("summary")["status"] == "finished"
    assert films() == []


def test_a_cut_off_mp4_is_recognised():
    path = Path("film.mp4")
    video.write_mp4(iter(np.zeros((3, 16, 16, 3), np.uint8)), path, fps=1)
    os.truncate(path, path.stat().st_size - 1)
    assert not video.is_whole(path)


@pytest.mark.parametrize(
    ("flags", "variables", "fix"),
    [
        (["--gym-id", "Undrawable-v0"], {}, "render_mode='rgb_array'"),
        (lamp(trouble="blind"), {}, "drew no picture"),
        (lamp(), {"IMAGEIO_FFMPEG_EXE": "./absent"}, "imageio-ffmpeg"),
        pytest.param(["--gym-id", "Hopper-v5"], {"MUJOCO_GL": "glfw"}, "unset MUJOCO_GL", marks=linux_only),
    ],
)
def test_a_missing_renderer_is_reported_before_the_run_starts(flags, variables, fix, monkeypatch):
    ppo_lstm.find_task(flags[1])  # MuJoCo reads the variable when it is first imported, and other tests need it
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=f"--capture-video: .*{fix}"):
        train(*flags, "--capture-video")
    assert not Path("run").exists()


@linux_only
def test_the_first_gl_backend_that_works_is_chosen(monkeypatch):
    monkeypatch.setattr(policy, "gl_works", lambda _: False)
    with pytest.raises(policy.UsageError, match="libosmesa6"):
        policy.prepare_headless_rendering("mujoco")
    monkeypatch.setattr(policy, "gl_works", lambda backend: backend != "egl")
    policy.prepare_headless_rendering("mujoco")
    assert os.environ["MUJOCO_GL"] == "osmesa"


@linux_only
@pytest.mark.parametrize("backend", ["osmesa", "egl"])
def test_triton_can_still_be_imported_after_drawing_with_mesa(backend):
    if not importlib.util.find_spec("triton"):
        pytest.skip("the clash needs Triton")
    need_renderer(backend)
    program = (
        f"import gymnasium, mujoco; from rightnet.assistant.playing import policy;"
        f"policy.gl_works = {backend!r}.__eq__;"
        "policy.prepare_headless_rendering('mujoco'); env = gymnasium.make('Hopper-v5', render_mode='rgb_array');"
        "env.reset(); assert env.render().any(); env.close(); import triton"
    )
    clean = {name: value for name, value in os.environ.items() if name not in ("PYOPENGL_PLATFORM", "MUJOCO_GL")}
    subprocess.run([sys.executable, "-c", program], env=clean | {"PYTHONPATH": str(cli.ROOT)}, check=True)


def test_evaluate_films_without_changing_the_score(capsys):
    train(*lamp())
    results = []
    for flags in ([], ["--video", "--video-seconds", "2"]):
        capsys.readouterr()
        evaluate.main(["run", "--json", *flags])
        results.append(json.loads(capsys.readouterr().out))
    assert results[0]["returns"] == results[1]["returns"]
    assert brightness(results[1]["video"]) == [0, 1, 2, 3]


def test_wandb_gets_the_films_and_loses_no_row():
    train(*lamp(), "--capture-video", "--track", "--total-timesteps", 24)
    folder = next(Path("run/wandb").glob("offline-run-*"))
    assert len(list(folder.glob("files/media/videos/*.mp4"))) == 3
    command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", "charts/SPS", folder]
    history = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r'"global_step":(\d+)', history) == ["8", "16", "24"]
    assert '"axes":{"charts/SPS":"global_step"}' in history
