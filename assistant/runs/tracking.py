"""For --track: mirrors a run's metrics to Weights & Biases."""

from __future__ import annotations

import re
from contextlib import ExitStack, suppress
from typing import Any

from rightnet.stored.protocols import Refusal
from rightnet.stored.secrets import secrets_in, without_echoes, without_secrets


def check_wandb(refusal: Refusal, project: str) -> None:
    if re.search(r"[/\\#?%:]", project):
        raise refusal(f"--wandb-project-name {project} must hold none of /\\#?%:")
    try:
        import wandb
    except ImportError:
        raise refusal("--track needs Weights & Biases: pip install wandb") from None
    with suppress(wandb.Error):
        if wandb.setup().settings.mode in ("offline", "disabled") or wandb.login():
            return
    raise refusal("--track needs a W&B account: run `wandb login`, or set WANDB_MODE=offline")


def track(run: Any, closing: ExitStack) -> Any:
    """Returns W&B's run. Its own step may only rise, and a resume goes back. So the charts are over `global_step`."""
    import wandb

    settings = run.config["args"]
    # W&B's metadata holds the command line and the folder, which a sweep names after the task's arguments.
    discreet = {"x_disable_meta": True, "console": "off"} if any(secrets_in(settings)) else None
    mirror = wandb.init(
        project=run.args.wandb_project_name,
        entity=run.args.wandb_entity,
        name=without_echoes(run.folder.name, settings),
        id=run.run_id,
        dir=run.folder.resolve(),
        resume="allow",
        settings=discreet,
    )

    def finish(kind: Any, *_: Any) -> None:  # anything true that it returned would hide the error from the summary
        mirror.finish(exit_code=int(kind is not None))

    closing.push(finish)
    shown = {
        name: without_echoes(x, settings) if isinstance(x, str) else x for name, x in without_secrets(settings).items()
    }
    mirror.config.update(shown, allow_val_change=True)
    mirror.define_metric("global_step")
    mirror.define_metric("*", step_metric="global_step")
    run.listeners.append(mirror.log)
    return mirror
