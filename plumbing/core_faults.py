"""Finds the faults that make a core train another policy than the one that acts, or none."""

from __future__ import annotations

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rightnet.ppo_core import has_forward, run_sequence, run_steps

from .core_loading import build_core
from .errors import UsageError, require
from .lesson import Tensors
from .seam import assistant

SCRIPTS = ("ppo_core", "sac_core")


def check_core(core: Any, width: int, rebuild: Any = None) -> None:
    """Raise a UsageError that names the first fault of this core, built as MyCore(width). It is left unchanged.

    `rebuild` makes another like it, to see whether a checkpoint would restore it.
    """
    has_parts = isinstance(core, nn.Module) and hasattr(core, "initial_state")
    needs = "must be an nn.Module with initial_state(batch), and step(x, state) or forward(x, state, starts)"
    require(has_parts and (hasattr(core, "step") or has_forward(core)), f"the core {type(core).__name__} {needs}")
    with torch.random.fork_rng([]), torch.no_grad(), assistant().checking_core(core, width, rebuild):
        try_core(deepcopy(core).cpu().train(), width)


def check_named_core(args: Any) -> None:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # so that the verdict is the same each time
        build = partial(build_core, args, args.hidden_dim)
        check_core(build(), args.hidden_dim, build)


def try_core(core: Any, width: int) -> None:
    torch.default_generator.manual_seed(0)
    for weight in (weight for weight in core.parameters() if (weight.abs() < 0.01).all()):  # it hides what lies behind
        weight += 0.1 * torch.randn_like(weight)
    x, starts = torch.randn(3, 70, width), torch.zeros(3, 70, dtype=torch.bool)  # longer than most chunks
    starts[1, [0, 40]] = starts[2, [5, 6, 64]] = True
    for form in (run_steps, run_sequence) if has_forward(core) else (run_steps,):
        check_calls(core, form, x[:, :3], starts[:, 3:6])
    state = run_steps(core, torch.randn_like(x[:, :9]), core.initial_state(3), starts[:, 10:19])[1]
    check_dependence(core, x, state, starts)
    check_gradient(core, x.requires_grad_(), starts)


def refuse_if(wrong: Any, core: Any, fault: str, fix: str) -> None:
    """`wrong` says for each step whether the fault shows there."""
    if (steps := torch.as_tensor(wrong).flatten().nonzero()).numel():
        raise UsageError(f"the core {type(core).__name__} {fault}, first at step {int(steps[0])}: {fix}")


def apart(ours: Tensor, theirs: Tensor) -> Tensor:
    """At which steps two outputs [B, T, D] differ by more than rounding."""
    return ~((ours - theirs).abs().amax((0, 2)) <= 2e-4 * theirs.nan_to_num().abs().max())


def layout(state: Any) -> Any:
    is_state = isinstance(state, dict) and all(isinstance(part, Tensor) for part in state.values())
    return {name: [*part.shape] for name, part in state.items()} if is_state else f"a {type(state).__name__}"


def check_calls(core: Any, form: Any, x: Tensor, starts: Tensor) -> None:
    """What each call must return, and what it must leave alone."""
    state = core.initial_state(3)
    size = getattr(core, "output_dim", x.shape[2])
    first, fix = layout(state), "initial_state(batch) must give a dict of tensors, each with the environments first"
    is_batch = isinstance(first, dict) and all(shape[:1] == [3] for shape in first.values())
    refuse_if(not is_batch, core, f"has {first} as the state of 3 environments", fix)
    for t, step in enumerate(x.clone().split(1, 1)):
        given = [step, *state.values()]
        before = [False] * t
        copies = [part.clone() for part in given]
        y, state = form(core, step, state, starts[:, t, None])
        fix = f"return y with output_dim = {size} features, and a state of the shapes {first}"
        wrong = y.shape != (3, 1, size) or layout(state) != first
        refuse_if([*before, wrong], core, f"returns y of shape {[*y.shape]} as [B, T, D], and {layout(state)}", fix)
        changed = not all(torch.equal(now.nan_to_num(), then.nan_to_num()) for now, then in zip(given, copies))
        refuse_if([*before, changed], core, "changes its state or its input in place", "make new tensors, as h = h + x")


def check_dependence(core: Any, x: Tensor, state: Tensors, starts: Tensor) -> None:
    """An output must follow from its own episode's inputs so far, and be the same in acting as in training."""
    for form in (run_steps, run_sequence) if has_forward(core) else (run_steps,):
        y = form(core, x, deepcopy(state), starts)[0]
        refuse_if(~y.isfinite().all((0, 2)), core, "gives NaN or infinity", "look for an overflow or a division by 0")
        fix = "drop dropout and noise, and keep all memory in the state"
        refuse_if(apart(form(core, x, deepcopy(state), starts)[0], y), core, "is random or keeps a hidden state", fix)
        for kept in torch.tensor([[True, True, False], [False, True, True]]):  # a leak may go either way
            other = form(core, x.where(kept[:, None, None], 1 - 2 * x), deepcopy(state), starts & kept[:, None])[0]
            refuse_if(apart(other[kept], y[kept]), core, "mixes environments", "let no layer or sum span axis 0")
    for t in (1, 2, 3, 5, 9, 17, 33, 69) if has_forward(core) else ():
        other = run_sequence(core, torch.cat([x[:, :t], 1 - 2 * x[:, t:]], 1), deepcopy(state), starts)[0]
        refuse_if(apart(other, y)[:t], core, "sees the future", f"forward read step {t} or a later one: make it causal")
    for row, t in starts.nonzero().tolist() if has_forward(core) else ():
        other = run_sequence(core, torch.cat([1 - 2 * x[:, :t], x[:, t:]], 1), core.initial_state(3), starts)[0]
        wrong = apart(other[row, None], y[row, None]) & (torch.arange(70) >= t)
        refuse_if(wrong, core, "remembers across an episode's start", "reset before each step that `starts` marks")
    acted = run_steps(core, x, deepcopy(state), starts)[0]
    early, carried = run_sequence(core, x[:, :37], deepcopy(state), starts[:, :37])
    for trained in (y, torch.cat([early, run_sequence(core, x[:, 37:], carried, starts[:, 37:])[0]], 1)):
        fix = "forward must go on from the state that it is given, and return the last one"
        refuse_if(apart(trained, acted), core, "gives other outputs as a sequence than in single steps", fix)


@torch.enable_grad()
def check_gradient(core: Any, x: Tensor, starts: Tensor) -> None:
    y = run_sequence(core, x, core.initial_state(3), starts)[0][:, 35:] + 0 * x.sum()
    sources = [x, *(weight for weight in core.parameters() if weight.requires_grad)]
    grad, *others = torch.autograd.grad(y, sources, torch.randn_like(y), materialize_grads=True)
    wrong = ~grad.isfinite().all((0, 2)) | (not all(x.isfinite().all() for x in others))  # weights serve every step
    refuse_if(wrong, core, "has a gradient of NaN or infinity", "mask before exp, log or sqrt")
    fix = "let y depend on the state within 35 steps, and drop detach() and no_grad()"
    refuse_if([False] * 35 + [not grad[0, :35].any()], core, "lets no gradient reach the past", fix)
