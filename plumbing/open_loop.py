"""Tries Dreamer's world model on play that it has not seen."""

from __future__ import annotations

import importlib
import io
from contextlib import closing
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from rightnet.dreamer import Agent, Envs, RawEnvs, Replay, Run, Steps, Stopwatch, Tensors, as_floats, play

from .files import write_atomically
from .seam import assistant

SCRIPTS = ("dreamer",)


CONTEXT = 5  # the observations that the model sees before it predicts
TRIALS = 6  # the sequences that it is tried on


@torch.no_grad()
def try_model(agent: Agent, run: Run, step: int) -> Tensors:
    """How well the model predicts new play from its actions alone, beside two guesses that know no dynamics."""
    with assistant().lending(run.envs):
        batch = play_unseen(agent, run.envs, step)
    truth = as_floats(batch.obs)
    imagined = predict(agent, batch, batch.actions[CONTEXT:])
    if batch.obs.dtype == torch.uint8:
        save_video(truth, imagined, run, step)
    counts = batch.starts[CONTEXT:].cumsum(0) == 0  # nothing foretells the next episode
    errors = {name: (x - truth[CONTEXT:])[counts].square().mean() for name, x in guesses_of(truth, imagined).items()}
    return {f"charts/{name}_error": x for name, x in errors.items()} if counts.any() else {}


def predict(agent: Agent, batch: Steps, actions: Tensor) -> Tensor:
    """The first observations as the model saw them, and then those that it expects after these actions."""
    states = [agent.model(Steps(*(x[:CONTEXT] for x in batch)))[0]]
    for action in actions:
        states.append(agent.core.imagine_step(states[-1][-1], action, greedy=True)[None])
    return agent.model.decoder(torch.cat(states))


def guesses_of(truth: Tensor, imagined: Tensor) -> Tensors:
    return {"open_loop": imagined[CONTEXT:], "last_frame": truth[CONTEXT - 1], "mean_frame": truth.mean((0, 1))}


def play_unseen(agent: Agent, trained_on: Envs, step: int) -> Steps:
    """Sequences that follow one another in an environment of their own. Nothing is learned from them."""
    length = CONTEXT + trained_on.args.open_loop_steps
    envs = RawEnvs(replace(trained_on.args, num_envs=1, buffer_size=TRIALS * length + 1), trained_on.device)
    with closing(envs.vector):
        envs.load_state_dict(trained_on.state_dict())
        envs.shows_true_ends = envs.observer.frozen = True
        envs.reset(2**61 + step)  # a step that no run reaches, and so other episodes
        replay = Replay(envs.args, envs)
        state = agent.core.initial_state(1)
        while replay.written[0] < TRIALS * length:
            state = play(agent, envs, state, replay, False, Stopwatch(envs.device))
    return replay.read(torch.zeros(TRIALS, dtype=torch.int64), torch.arange(TRIALS) * length, length)


def save_video(truth: Tensor, imagined: Tensor, run: Run, step: int) -> None:
    """A column for each sequence, and rows for the truth, the imagination and their difference."""
    rows = torch.cat([truth, imagined, (imagined - truth) / 2], 2)  # [T, B, 3 × 64, 64, channels]
    colours = rows.shape[4] // run.args.frame_stack
    frames = (rows[..., -colours:].transpose(1, 2).flatten(2, 3) + 0.5).clamp(0, 1).mul(255).round().byte().cpu()
    pictures = [Image.fromarray(frame.numpy() if colours == 3 else frame[..., -1].numpy()) for frame in frames]
    buffer = io.BytesIO()
    pictures[0].save(buffer, "GIF", save_all=True, append_images=pictures[1:], duration=100, loop=0)
    path = run.folder / "videos" / f"open-loop-{step:09d}.gif"
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, buffer.getbuffer())
    if run.wandb:  # uncommitted, so that W&B's step stays behind the next row's
        video = importlib.import_module("wandb").Video(str(path), format="gif")
        run.wandb.log({"open_loop": video}, commit=False)
