"""Builds the encoder that --encoder names."""

from __future__ import annotations

import importlib
import json
from typing import Any

import torch
from torch import Tensor, nn

from .errors import UsageError, require
from .lesson import Tensors
from .registry import users_class
from .seam import Alone, assistant

SCRIPTS = ("ppo", "ppo_lstm", "ppo_mamba", "ppo_trxl", "ppo_core")


def find_encoder(name: str) -> Any:
    if name != "resnet":
        return users_class("--encoder", name, "give my_module:MyEncoder, without a folder or .py, or resnet")
    fix = "run from a checkout, or copy encoders/resnet.py here and give --encoder resnet:ResNet"
    require(type(assistant()) is not Alone, f"--encoder resnet needs rightnet's encoders/: {fix}")
    return importlib.import_module("rightnet.encoders.resnet").ResNet


class OwnEncoder(nn.Module):
    """Gives the user's `network` one batch axis, and images as torch's layers take them: floats, channels first."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], args: Any) -> None:
        super().__init__()
        self.axes = {name: len(shape) for name, shape in shapes.items()}
        self.activation = nn.Tanh() if list(shapes) == ["vector"] else nn.ReLU()  # of the heads
        kind = find_encoder(args.encoder)
        shown = {name: (shape[-1], *shape[:-1]) for name, shape in shapes.items()}
        try:
            self.network = kind(shown, args.hidden_dim, **json.loads(args.encoder_kwargs))
        except (TypeError, ValueError, LookupError, AssertionError, ArithmeticError, RuntimeError) as error:
            call = f"--encoder {args.encoder} cannot be built from {shown}, {args.hidden_dim} and {args.encoder_kwargs}"
            fix = "it must take the shapes, the width, and then the entries of the JSON object in --encoder-kwargs"
            fix = fix if isinstance(error, TypeError) else "choose an encoder that suits these parts"
            raise UsageError(f"{call} ({type(error).__name__}: {error}): {fix}") from None

    def forward(self, obs: Tensors) -> Tensor:
        parts = {}
        for name, axes in self.axes.items():
            leading = obs[name].shape[:-axes]
            x = obs[name].flatten(0, -axes - 1).movedim(-1, 1)
            parts[name] = x / 255 if x.dtype == torch.uint8 else x
        return self.network(parts).reshape(*leading, -1)
