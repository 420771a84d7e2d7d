"""What else can go wrong with a user's core: in the optimiser, in acting, and once the run is stored."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rightnet.stored.core_digest import FOLDER, core_digest, core_files
from rightnet.stored.files import write_together
from rightnet.stored.protocols import Refusal, Script, ScriptArgs
from rightnet.stored.runs import read_json
from rightnet.stored.settings import slug
from rightnet.stored.sources import digest_of, users_classes, warn

Form = Callable[..., tuple[Tensor, Any]]  # the script's `run_steps`


@contextmanager
def examine_core(refusal: Refusal, core: nn.Module, form: Form, width: int) -> Iterator[None]:
    """Surrounds the script's own check with further ones, and explains an exception from the core's code."""
    check_parts(refusal, core, called(core))
    try:
        yield
        check_core_acts(refusal, core, form, width)
    except refusal:
        raise
    except Exception as error:  # a user's code raises all kinds
        *_, at = (x for x in traceback.extract_tb(error.__traceback__) if "torch" not in Path(x.filename).parts)
        fault = f"cannot be called with x of width {width} ({error!r} in {at.filename}, line {at.lineno})"
        calls = (
            "it needs initial_state(batch), and its step(x, state) or forward(x, state, starts) must return (y, state)"
        )
        owner = type(core).forward.__qualname__.partition(".")[0]
        inherited = type(core).forward is not nn.Module.forward and type(core).forward.__module__.startswith("torch.")
        hint = f". It inherits another forward from nn.{owner}: keep that layer in an attribute instead" * inherited
        raise refusal(f"{called(core)} {fault}: {calls}{hint}") from None


def check_parts(refusal: Refusal, network: nn.Module, title: str) -> None:
    """Refuse weights that PPO could not train."""
    for name, weight in network.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise refusal(f"{title} has a lazy weight, {name}: give its layer a size, as nn.Linear has")
        if weight.is_complex():
            fix = "store it as real numbers with a last axis of 2, and use torch.view_as_complex"
            raise refusal(f"{title} has a complex weight, {name}, which fused Adam cannot train: {fix}")
    known = {id(weight) for weight in network.parameters()}
    for module in network.modules():
        for name, value in vars(module).items():
            if any(id(weight) not in known for weight in weights_in(value)):
                fix = "use nn.ModuleList, nn.ModuleDict or nn.ParameterList"
                raise refusal(f"{title} hides weights from the optimiser in `{name}`: {fix}")
            if isinstance(value, Tensor) and not value.is_leaf:
                fix = "scale inside nn.Parameter(...), and take weight_norm from torch.nn.utils.parametrizations"
                raise refusal(f"{title} stores `{name}`, which is computed from a weight: {fix}")


def weights_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple, dict)):
        return [x for part in (value.values() if isinstance(value, dict) else value) for x in weights_in(part)]
    return [*value.parameters()] if isinstance(value, nn.Module) else [value] * isinstance(value, nn.Parameter)


def called(core: nn.Module) -> str:
    return f"the core {type(core).__name__}"


def play(core: Any, form: Form, width: int, batch: int) -> Tensor:
    x = torch.linspace(-2, 2, batch * 4 * width).view(batch, 4, width)
    return form(core, x, core.initial_state(batch), torch.zeros(batch, 4, dtype=torch.bool))[0]


def check_core_acts(refusal: Refusal, unused: Any, form: Form, width: int) -> None:
    """A run's first call of its core is in inference mode, and a trained agent plays in one environment."""
    core = deepcopy(unused).cpu()
    if not all(isinstance(name, str) for name in core.initial_state(1)):
        raise refusal(f'{called(core)} has a state whose keys are not all strings: name them, as in {{"h": h}}')
    try:
        with torch.inference_mode():
            y = play(core, form, width, 2)
        with torch.enable_grad():
            x = torch.zeros(2, 2, width, requires_grad=True)
            form(core, x, core.initial_state(2), torch.zeros(2, 2, dtype=torch.bool))
    except RuntimeError as error:
        fix = "make its constants in __init__, and write out any gradient that a step needs"
        raise refusal(f"{called(core)} cannot act in inference mode and then train ({error}): {fix}") from None
    if y.dtype != torch.float32:
        raise refusal(f"{called(core)} returns y as {y.dtype}: return y.float()")
    with suppress(RuntimeError, IndexError, ValueError):
        if play(core, form, width, 1).shape == y[:1].shape:
            return
    raise refusal(f"{called(core)} fails with a single environment: tell each squeeze() which axis to drop")


@torch.no_grad()
def check_core_reloads(refusal: Refusal, build: Callable[[], nn.Module], form: Form, width: int) -> None:
    """A checkpoint holds only the state_dict, so that must be all that is random in a core."""
    first, second = build(), build()
    second.load_state_dict(first.state_dict())
    if not torch.allclose(play(first, form, width, 2), play(second, form, width, 2), atol=1e-6):
        fix = "make each random tensor an nn.Parameter, or give it to register_buffer"
        raise refusal(f"{called(first)} has random values that a checkpoint would not store: {fix}")


def warn_if_core_changed(folder: Path, script: Script, args: ScriptArgs) -> None:
    """The user's core must be imported by now. An earlier release recorded the digest of the core's own file alone."""
    before, files = read_json(folder / "config.json").get("core_digest"), core_files(script, args)
    copies = folder / FOLDER / slug(str(before))
    if not (before and files) or before == core_digest(script, args):
        return
    if copies.is_dir():
        same = {name for name, path in files.items() if (copies / name).is_file() and is_copy(path, copies / name)}
        changed = ", ".join(sorted(files.keys() - same)) or "what the agent imports"
        warn(f"{changed} has changed since it trained this run, so this is another agent: the old code is in {copies}")
    elif before not in map(digest_of, files.values()):
        warn(f"the file of {' or '.join(users_classes(args)) or 'the agent'} has changed since it trained this run")


def is_copy(first: Path, second: Path) -> bool:
    return digest_of(first) == digest_of(second)


def store_core(folder: Path, script: Script, args: ScriptArgs) -> None:
    """Each version of the user's modules goes under its digest."""
    copies = folder / FOLDER / str(core_digest(script, args))
    write_together({copies / name: path.read_bytes() for name, path in core_files(script, args).items()})
