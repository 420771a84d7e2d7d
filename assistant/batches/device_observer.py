"""A script's Observer for tensors on a GPU. Its statistics stay on the host, and learn from a sample."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rightnet.assistant.frozen.actions import ShownAction
from rightnet.assistant.frozen.inputs import AsVector, Frames, Scale, flatten, leaves_of
from rightnet.assistant.tasks.observation_checks import pick
from rightnet.stored.protocols import Tensors

from .arrays import as_array, as_tensor, choose_rows


class Seen(NamedTuple):
    """A batch of the task's observations, and the entries of its info that a critic reads."""

    obs: Any
    info: Tensors


class DeviceObserver:
    def __init__(self, script: Any, observer: Any, device: torch.device) -> None:
        self.script = script
        self.observer = observer
        self.args = observer.args
        self.device = device
        self.privileged = observer.privileged
        self.info_keys = self.privileged.info_keys if self.privileged else []
        self.leaves = list(leaves_of(observer.space))
        self.private_leaves = list(leaves_of(self.privileged.space)) if self.privileged else []
        self.private_readers = [AsVector(script, leaf.space).to(device) for leaf in self.private_leaves]
        self.show_action = ShownAction(script, observer.actions).to(device)
        self.hidden = torch.tensor(self.args.masked_indices, dtype=torch.long, device=device)
        self.stacks = {name: as_tensor(x, device) for name, x in observer.stacks.items()}
        self.last = as_tensor(observer.last, device)
        self.samples: list[dict[str, tuple[Tensor, Tensor]]] = []  # by part, some rows, and which of them count
        self.steps = 0

    def read_scaling(self) -> None:
        self.frames = Frames(self.script, self.observer).to(self.device)
        if self.observer.last.size:
            self.scale_last = Scale(self.script, self.observer.last_stats, self.args.norm_obs).to(self.device)
        if self.privileged:
            self.scale_private = Scale(self.script, self.privileged.stats, self.args.norm_obs).to(self.device)

    def as_shown(self, taken: list[Tensor]) -> list[Tensor]:
        return [self.show_action(taken)] if self.args.observe_action else []

    def remember(self, action: list[Tensor], reward: Tensor) -> None:
        if self.observer.last.size:
            self.last = torch.cat(action + [reward[:, None]] * self.args.observe_reward, 1)

    def raw_parts(self, seen: Seen) -> Tensors:
        """In the task's units."""
        parts = self.frames.joined([pick(seen.obs, leaf.path) for leaf in self.leaves])
        if self.privileged:
            columns = [read(pick(seen.obs, x.path)) for x, read in zip(self.private_leaves, self.private_readers)]
            columns += [flatten(x).double() for x in seen.info.values()]
            columns += [parts["vector"][:, self.hidden]] if self.privileged.shows_masked else []
            parts["privileged"] = torch.cat(columns, 1)
        return self.frames.masked(parts)

    def shown(self, raw: Tensors, starts: Tensor) -> Tensors:
        parts = self.frames.scaled({name: x for name, x in raw.items() if name != "privileged"})
        if self.observer.last.size:
            last = self.scale_last(self.last).masked_fill(starts[:, None], 0)
            parts["vector"] = torch.cat([parts["vector"], last], 1) if "vector" in parts else last
        if self.args.frame_stack > 1:
            parts = {name: pushed(self.stacks[name], frame, starts) for name, frame in parts.items()}
        return parts | ({"privileged": self.scale_private(raw["privileged"])} if self.privileged else {})

    def look(self, seen: Seen, starts: Tensor) -> Tensors:
        """Leaves all as it was."""
        return self.shown(self.raw_parts(seen), starts)

    def advance(self, seen: Seen, starts: Tensor, idle: Tensor, was_idle: Tensor) -> Tensors:
        raw = self.raw_parts(seen)
        self.stacks = self.shown(raw, starts)
        self.steps += 1
        shares = min(self.args.num_steps, len(starts))
        rows = slice(self.steps % shares, None, shares)
        sample = {name: (x[rows].clone(), ~idle[rows]) for name, x in raw.items() if self.statistics_of(name)}
        self.samples.append(sample | ({"last": (self.last[rows], ~was_idle[rows])} if self.observer.last.size else {}))
        return dict(self.stacks)

    def statistics_of(self, name: str) -> Any:
        """None for a picture."""
        observer = self.observer
        private = self.privileged and self.privileged.stats
        return (
            {"vector": observer.stats, "last": observer.last_stats, "privileged": private} | observer.image_stats
        ).get(name)

    def teach_statistics(self) -> None:
        for name in self.samples[0]:
            rows, counts = (as_array(torch.cat(x)) for x in zip(*(sample[name] for sample in self.samples)))
            self.script.check_observation(rows, self.observer.allows_inf)
            if counts.any():
                self.statistics_of(name).update(rows[counts])
        self.samples.clear()


def pushed(stack: Tensor, frame: Tensor, starts: Tensor) -> Tensor:
    earlier = stack[..., frame.shape[-1] :]
    return torch.cat([choose_rows(starts, 0, earlier), frame], -1)
