"""Cores as users write them: some right ones, and one for each fault."""

import torch
import torch.nn.functional as F
from torch import nn


class Steps(nn.Module):
    """The least that a core needs."""

    def __init__(self, width, gain=1.0):
        super().__init__()
        self.cell, self.gain = nn.GRUCell(width, width), gain

    def initial_state(self, batch):
        return {"h": torch.zeros(batch, self.cell.hidden_size)}

    def step(self, x, state):
        h = self.cell(x, state["h"])
        return self.gain * h, {"h": h}


class Both(Steps):
    def forward(self, x, state, starts):
        ys = []
        for t in range(x.shape[1]):
            y, state = Steps.step(self, x[:, t], {"h": state["h"] * ~self.resets(starts, t)[:, None]})
            ys.append(y)
        return torch.stack(ys, 1), state

    def resets(self, starts, t):
        return starts[:, t]


class Sequences(nn.Module):
    """No `step`, another output_dim, a rate of its own, and a width that 4 must divide."""

    lr_scale = 0.5

    def __init__(self, width):
        super().__init__()
        self.inner, self.output_dim = Both(width), 4

    def initial_state(self, batch):
        return self.inner.initial_state(batch)

    def forward(self, x, state, starts):
        y, state = self.inner(x, state, starts)
        return y.unflatten(2, (4, -1)).sum(3), state


class Unusual(Steps):
    """A learned first state, a counter, a key that begins with "cache", a silent start, and an edited dict."""

    def __init__(self, width):
        super().__init__(width)
        self.first, self.volume = nn.Parameter(torch.randn(width)), nn.Parameter(torch.zeros(()))
        self.gain = float(self.first.detach().norm())  # which the meta device could not tell

    def initial_state(self, batch):
        return {"cache": self.first.tanh().expand(batch, -1), "age": torch.zeros(batch, dtype=torch.long)}

    def step(self, x, state):
        state["cache"], state["age"] = self.cell(x, state["cache"]), state["age"] + 1
        return x + self.volume * state["cache"] / state["age"][:, None].sqrt(), state


class Weightless(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.output_dim = width, 2 * width

    def initial_state(self, batch):
        return {"last": torch.zeros(batch, self.width)}

    def step(self, x, state):
        return torch.cat([x, state["last"]], 1), {"last": x}


# ---- The wrong ones


class Differs(Both):
    def step(self, x, state):
        y, state = super().step(x, state)
        return 1.01 * y, state


class ReturnsItsFirstState(Both):
    def forward(self, x, state, starts):
        return super().forward(x, state, starts)[0], state


class NeverResets(Both):
    def resets(self, starts, t):
        return starts[:, t] & False


class ResetsOnlyAtTheFirstStep(Both):
    def resets(self, starts, t):
        return starts[:, t] & (t == 0)


class ResetsAll(Both):
    def resets(self, starts, t):
        return starts[:, t].any().expand(len(starts))


class LooksAhead(Both):
    def forward(self, x, state, starts):
        return super().forward(x + 0.1 * F.pad(x, (0, 0, 0, 2))[:, 2:], state, starts)


class Mixes(Steps):
    def step(self, x, state):
        return super().step(x - x.mean(0), state)


class InPlace(Steps):
    def step(self, x, state):
        state["h"] += x
        return state["h"].tanh(), state


class Drops(Steps):
    def step(self, x, state):
        return super().step(F.dropout(x, 0.1, self.training), state)


class KeepsItsOwnState(Steps):
    calls = 0

    def step(self, x, state):
        self.calls += 1
        return super().step(x + 0.01 * self.calls, state)


class Detaches(Steps):
    def step(self, x, state):
        return super().step(x, {"h": state["h"].detach()})


class MasksTooLate(Steps):
    def step(self, x, state):
        return super().step(torch.where(x > 0, x.sqrt(), 0), state)


class Grows(Steps):
    def initial_state(self, batch):
        return {"seen": torch.zeros(batch, 0, self.cell.hidden_size)}

    def step(self, x, state):
        seen = torch.cat([state["seen"], x[:, None]], 1)
        return seen.mean(1), {"seen": seen}


class LayersFirst(Steps):
    def initial_state(self, batch):
        return {"h": torch.zeros(1, batch, self.cell.hidden_size)}


class TupleState(Steps):
    def initial_state(self, batch):
        return (torch.zeros(batch, self.cell.hidden_size),)


class Wider(Steps):
    def step(self, x, state):
        y, state = super().step(x, state)
        return torch.cat([x, y], 1), state


class OnlyOutputs(Steps):
    def step(self, x, state):
        return super().step(x, state)[0]
