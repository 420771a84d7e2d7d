"""For --track: mirrors a run's metrics to Weights & Biases."""

from __future__ import annotations

import re
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

from rightnet.stored.protocols import Refusal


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
    """Returns W&B's run. That drops the steps which it has from before a resume."""
    import wandb

    mirror = wandb.init(
        project=run.args.wandb_project_name,
        entity=run.args.wandb_entity,
        name=run.folder.name,
        id=run.run_id,
        dir=run.folder.resolve(),
        resume="allow",
    )

    def finish(kind: Any, *_: Any) -> None:  # anything true that it returned would hide the error from the summary
        mirror.finish(exit_code=int(kind is not None))

    closing.push(finish)
    mirror.config.update(asdict(run.args), allow_val_change=True)
    run.listeners.append(lambda row: mirror.log(row, step=row["global_step"], commit=True))
    return mirror
