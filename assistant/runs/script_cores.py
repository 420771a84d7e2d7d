"""The cores of the PPO scripts, for the scripts that take any core by its name."""

from __future__ import annotations

from dataclasses import fields
from functools import cache
from typing import Any

from torch import Tensor, nn

from rightnet.stored.architectures import ARCHITECTURES
from rightnet.stored.catalogue import load_script
from rightnet.stored.protocols import Tensors


@cache
def settings_of(name: str) -> dict[str, Any]:
    script, flags = ARCHITECTURES[name]
    return vars(load_script(script).parse_args([*flags]))


class ScriptCore(nn.Module):
    """`settings` are those of the core's own script, such as `trxl_memory_length`. `args` are the run's."""

    def __init__(self, width: int, name: str, args: Any, **settings: Any) -> None:
        super().__init__()
        script: Any = load_script(ARCHITECTURES[name].script)
        own = {field.name for field in fields(script.Settings)} - {field.name for field in fields(script.PPOSettings)}
        if unknown := sorted(settings.keys() - own):
            raise ValueError(f"it has no {unknown[0]}, but only {', '.join(sorted(own))}")
        named = settings_of(name)
        place = {key: getattr(args, key) for key in ("device", "cuda", "compile")}
        own_args = script.Args(**named | settings | place | {"hidden_dim": width})
        try:
            script.check_ranges(own_args)
            self.core = script.Core(own_args)
        except script.UsageError as error:
            raise ValueError(str(error)) from None
        self.output_dim = self.core.output_dim
        self.lr_scale = self.core.lr_scale

    def initial_state(self, batch: int) -> Tensors:
        return self.core.initial_state(batch)

    def forward(self, x: Tensor, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensors]:
        """A transformer's cache is dropped, as it would outlast the weights that made it."""
        y, state = self.core(x, state, starts)
        return y, {name: part for name, part in state.items() if not name.startswith("cache")}
