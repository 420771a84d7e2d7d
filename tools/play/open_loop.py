"""How the error of Dreamer's world model grows with the steps that it looks ahead, for `evaluate --open-loop`."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from rightnet.assistant.playing.episodes import opened
from rightnet.assistant.playing.instances import lending
from rightnet.assistant.playing.policy import Player, SavedRun
from rightnet.stored.protocols import Json, Own, Predictor, ScriptAgent, Tensors
from rightnet.stored.usage import require

GUESSES = {
    "open_loop": "the model",
    "wrong_actions": "with wrong actions",
    "last_frame": "the last frame",
    "mean_frame": "the mean frame",
}


@torch.no_grad()
def measure_run(run: SavedRun, trials: int) -> Json:
    """The mean squared errors of each guess, by steps ahead and over all steps, on play that no training saw."""
    has_model = isinstance(run.script, Predictor)
    require(has_model, "--open-loop tests the world model of today's dreamer.py, and this run has none: drop the flag")
    script = cast(Predictor, run.script)
    with opened(run.for_episodes(1), 1) as (envs, _), lending(run.script, envs):
        agent = Player(run, envs).agent
        first = 2**60  # past the trials that training made, which are numbered by their step
        tried = [errors_of(script, agent, script.play_unseen(agent, envs, first + trial)) for trial in range(trials)]
    errors = {name: torch.cat([trial[name] for trial in tried], 1) for name in GUESSES}  # [steps ahead, sequences]
    counts = errors["open_loop"].isnan().logical_not().sum(1).tolist()
    require(any(counts), "--open-loop found nothing to predict: every episode ended with the steps that the model sees")
    by_step = [
        {"steps_ahead": ahead + 1, "sequences": count} | means_of({name: x[ahead] for name, x in errors.items()})
        for ahead, count in enumerate(counts)
        if count
    ]
    return {"by_step": by_step, "overall": {"sequences": counts[0]} | means_of(errors)}


def errors_of(script: Predictor, agent: ScriptAgent, batch: Own) -> Tensors:
    """Each guess's errors in one trial, [steps ahead, sequences]. Past the end of an episode they are NaN."""
    truth, seen = script.as_floats(batch.obs), script.CONTEXT
    guesses = script.guesses_of(truth, script.predict(agent, batch, batch.actions[seen:]))
    guesses["wrong_actions"] = script.predict(agent, batch, batch.actions[seen:].roll(1, 1))[seen:]
    is_over = batch.starts[seen:].cumsum(0) > 0

    def error_of(guess: Tensor) -> Tensor:
        return (guess - truth[seen:]).square().flatten(2).mean(2).masked_fill(is_over, torch.nan)

    return {name: error_of(guess) for name, guess in guesses.items()}


def means_of(errors: Tensors) -> dict[str, float]:
    return {f"{name}_error": x.nanmean().item() for name, x in errors.items()}


def describe(result: Json) -> list[str]:
    lines = ["mean squared error of the open-loop predictions:"]
    lines += ["steps ahead  sequences" + "".join(f"{title:>20}" for title in GUESSES.values())]
    for row in [*result["by_step"], result["overall"]]:
        errors = "".join(f"{row[f'{name}_error']:20.3g}" for name in GUESSES)
        lines += [f"{row.get('steps_ahead', 'all'):>11}{row['sequences']:11}{errors}"]
    return lines
