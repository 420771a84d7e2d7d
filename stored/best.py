"""best.pt: the weights that scored best as a run trained. It is a checkpoint with only what playing needs."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import torch

from .migrations import migrate_checkpoint
from .protocols import Json, StateDict
from .settings import FORMAT_VERSION
from .usage import UsageError, require

BEST = "best.pt"


def save_best(script: Any, run: Any, score: Json, episodes: int) -> None:
    """Its `eval_episodes` is the number of episodes that this score is from."""
    contents = {name: run.config[name] for name in ("format_version", "script", "source", "args")}
    contents["args"] = contents["args"] | {"eval_episodes": episodes}
    contents |= {name: run.parts[name].state_dict() for name in ("agent", "envs", "meters")}
    torch.save(contents | {"run_id": run.run_id, "score": score}, buffer := io.BytesIO())
    script.write_atomically(run.folder / BEST, buffer.getbuffer())


def load_best(folder: Path, wanted_format: int = FORMAT_VERSION) -> StateDict:
    fix = "only a run that trained with --eval-interval has one, so take the latest weights"
    require((folder / BEST).is_file(), f"{folder} holds no {BEST}: {fix}")
    return load_weights(folder / BEST, wanted_format)


def load_weights(path: Path, wanted_format: int = FORMAT_VERSION) -> StateDict:
    """A best.pt or a checkpoint.pt, under any name. A run's stored script wants the format that it wrote."""
    try:
        saved: StateDict = torch.load(path, map_location="cpu", weights_only=True)
        version, step = int(saved["format_version"]), saved["meters"]["global_step"]
        is_whole = isinstance(step, int) and {"script", "args", "agent", "envs"} <= saved.keys()
    except Exception:  # each kind of damage raises an error of its own
        is_whole = False
    if not is_whole:
        raise UsageError(f"{path} is cut off, damaged or not rightnet's: restore it from a copy")
    require(version <= FORMAT_VERSION, f"{path} has format {version}, newer than {FORMAT_VERSION}: update rightnet")
    return migrate_checkpoint(saved) if version < wanted_format else saved
