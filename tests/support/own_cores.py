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


class Rare(Steps):
    """It writes to its memory only at every 32nd step, and has an attribute with a name that fast/ looks for."""

    kernel = 4

    def initial_state(self, batch):
        return super().initial_state(batch) | {"age": torch.zeros(batch, 1, dtype=torch.long)}

    def step(self, x, state):
        age = state["age"] + 1
        h = torch.where(age % 32 == 0, self.cell(x, state["h"]), state["h"])
        return x + h, {"h": h, "age": age}


class Pairs(nn.Module):
    """Its output is as wide as its input only at an even width."""

    def __init__(self, width):
        super().__init__()
        self.turn = nn.Linear(width, width // 2)

    def initial_state(self, batch):
        return {"angle": torch.zeros(batch, self.turn.out_features)}

    def step(self, x, state):
        angle = state["angle"] + self.turn(x)
        return torch.cat([angle.cos(), angle.sin()], 1), {"angle": angle}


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
        x += state["h"]
        return x.tanh(), {"h": x}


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


class LeaksToLaterRows(Steps):
    def step(self, x, state):
        return super().step(x.cumsum(0), state)


class ResetsInPlace(Both):
    def forward(self, x, state, starts):
        state["h"][starts[:, 0]] = 0
        return super().forward(x, state, starts)


class QuietlyNeverResets(NeverResets):
    def __init__(self, width):
        super().__init__(width)
        self.scale = nn.Parameter(torch.full([width], 1e-5))

    def step(self, x, state):
        y, state = super().step(x, state)
        return x + self.scale * y, state

    def forward(self, x, state, starts):
        y, state = super().forward(x, state, starts)
        return x + self.scale * y, state


class TakesTheLogOfAReset(Both):
    def forward(self, x, state, starts):
        y, state = super().forward(x, state, starts)
        return y + 0 * (x.sigmoid() * ~starts[..., None]).log().exp(), state


class StartsAtARoot(Steps):
    def __init__(self, width):
        super().__init__(width)
        self.decay = nn.Parameter(torch.ones(width))

    def step(self, x, state):
        return super().step(x + (1 - self.decay).sqrt(), state)


class Overflows(Steps):
    def step(self, x, state):
        h = 8 * state["h"] + x
        return h, {"h": h}


class HidesALayer(Steps):
    def __init__(self, width):
        super().__init__(width)
        self.more = [nn.Linear(width, width)]


class ScalesItsParameter(Steps):
    def __init__(self, width):
        super().__init__(width, gain=0.1 * nn.Parameter(torch.ones(width)))


class Unsaved(Steps):
    def __init__(self, width):
        super().__init__(width, gain=torch.randn(width))


class Lazy(Steps):
    def __init__(self, width):
        super().__init__(width)
        self.more = nn.LazyLinear(width)


class Complex(Steps):
    def __init__(self, width):
        super().__init__(width)
        self.rate = nn.Parameter(torch.ones(width, dtype=torch.cfloat))


class MakesItsTableLate(Steps):
    table = None

    def step(self, x, state):
        if self.table is None:
            self.table = torch.linspace(0.5, 1, x.shape[1])
        return super().step(x * self.table, state)


class NumbersItsState(Steps):
    def initial_state(self, batch):
        return {0: super().initial_state(batch)["h"]}

    def step(self, x, state):
        h = self.cell(x, state[0])
        return h, {0: h}


class Doubles(Steps):
    def step(self, x, state):
        y, state = super().step(x, state)
        return y.double(), state


class Squeezes(Steps):
    def step(self, x, state):
        y, state = super().step(x, state)
        return y.squeeze(), state


class IsACell(nn.GRUCell):
    def __init__(self, width):
        super().__init__(width, width)

    def initial_state(self, batch):
        return {"h": torch.zeros(batch, self.hidden_size)}

    def step(self, x, state):
        h = self(x, state["h"])
        return h, {"h": h}
