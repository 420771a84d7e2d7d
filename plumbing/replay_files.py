"""Saves and restores a replay of frames.

A file holds a span of frames, compressed, so each frame is written only once. It stays for as long as the checkpoint on
disk needs it, so that a kill at any moment leaves one whole replay.
"""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rightnet.dqn_atari import PrioritizedReplay, Replay

from .errors import require
from .files import write_atomically

SCRIPTS = ("dqn_atari", "apex_dqn")


class ReplayFiles:
    """Saves a replay: its small arrays in the checkpoint, and its frames in files that are never changed."""

    def __init__(self, replay: Replay, folder: Path) -> None:
        self.replay = replay
        self.folder = folder
        self.spans: list[tuple[int, int]] = []  # each file's first frame and the one after its last, counted from 0

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self.replay, name) for name in ("previous", "next", "actions", "rewards", "terminal")}
        return arrays | ({"priorities": self.replay.tree.nodes} if isinstance(self.replay, PrioritizedReplay) else {})

    def path(self, span: tuple[int, int]) -> Path:
        return self.folder / f"{span[0]:012d}-{span[1]:012d}.raw.zlib"

    def state_dict(self) -> dict[str, Any]:
        replay = self.replay
        for path in set(self.folder.glob("*.zlib*")) - set(map(self.path, self.spans)):
            path.unlink()
        if not replay.args.save_replay:
            self.spans = []
            return {}
        oldest = max(0, replay.written - replay.size)
        self.spans = [span for span in self.spans if span[1] > oldest]
        first = self.spans[-1][1] if self.spans else oldest
        most = max(1, 2**24 // replay.frames.itemsize)
        for start in range(first, replay.written, most):  # 16 MB at a time, so that there is no second copy
            self.folder.mkdir(exist_ok=True)
            self.spans.append((start, min(start + most, replay.written)))
            frames = replay.frames[np.arange(*self.spans[-1]) % replay.size]
            write_atomically(self.path(self.spans[-1]), zlib.compress(frames.tobytes(), 1))
        counts = {name: getattr(replay, name) for name in ("written", "steps", "highest") if hasattr(replay, name)}
        arrays = {name: torch.from_numpy(array) for name, array in self.arrays().items()}
        return {"spans": self.spans, "counts": counts, "arrays": arrays}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Without a saved replay the run goes on with an empty one, and fills it for --learning-starts steps."""
        replay = self.replay
        if not saved:
            return
        for span in saved["spans"]:
            try:
                frames = np.frombuffer(zlib.decompress(self.path(span).read_bytes()), replay.frames.dtype)
                replay.frames[np.arange(*span) % replay.size] = frames
            except (OSError, ValueError, zlib.error):
                message = f"{self.path(span)} is missing or damaged: restore it, or add --no-save-replay to do without"
                require(not replay.args.save_replay, message)
                return
        for name, array in self.arrays().items():
            array[:] = saved["arrays"][name].numpy()
        vars(replay).update(saved["counts"])
        self.spans = saved["spans"]
