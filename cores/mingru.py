"""minGRU (arXiv 2410.01201), with a highway gate (arXiv 1505.00387) in the place of a residual block.

    h ← (1 - z) ⊙ h + z ⊙ n         z = σ(W_z x + b_z),  n = g(W_n x + b_n)
    y = o ⊙ h + (1 - o) ⊙ x         o = σ(W_o x + b_o)

g(a) is a + ½ above 0 and σ(a) below, as in the paper's appendix B. Unlike a GRU's, the gates do not read h. So the
recurrence is linear in h, and all its steps can be computed side by side.

Shapes: B environments, T steps, D features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = dict[str, Tensor]


def scan(a: Tensor, b: Tensor) -> Tensor:
    """hₜ = aₜ hₜ₋₁ + bₜ over [B, T, D], from h = 0. Two steps in a row are again such a step, which halves T."""
    length = a.shape[1]
    if length == 1:
        return b
    if length % 2:
        a, b = F.pad(a, (0, 0, 0, 1)), F.pad(b, (0, 0, 0, 1))
    a_even, a_odd = a.unflatten(1, (-1, 2)).unbind(2)
    b_even, b_odd = b.unflatten(1, (-1, 2)).unbind(2)
    odd = scan(a_odd * a_even, torch.addcmul(b_odd, a_odd, b_even))
    even = torch.addcmul(b_even, a_even, F.pad(odd, (0, 0, 1, -1)))
    return torch.stack([even, odd], 2).flatten(1, 2)[:, :length]


class MinGRU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.gates = nn.Linear(width, 3 * width)  # n, z and o
        self.gates.weight.data[:width] *= 3  # or h varies too little beside x
        self.gates.bias.data[width : 2 * width] = torch.linspace(2, -6, width)  # memories of 1 to 400 steps

    def initial_state(self, batch: int) -> State:
        return {"h": self.gates.weight.new_zeros(batch, self.width)}

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        n, z, o = self.gates(x).chunk(3, -1)
        return n.relu() + n.clamp(max=0).sigmoid(), z.sigmoid(), o.sigmoid()

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        n, z, o = self.project(x)
        h = torch.lerp(state["h"], n, z)
        return torch.lerp(x, h, o), {"h": h}

    def forward(self, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        n, z, o = self.project(x)
        keep = (1 - z) * ~starts[..., None]
        carried = F.pad(keep[:, :1] * state["h"][:, None], (0, 0, 0, x.shape[1] - 1))  # as a write of step 0
        h = scan(keep, z * n + carried)
        return torch.lerp(x, h, o), {"h": h[:, -1]}
