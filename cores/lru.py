"""The linear recurrent unit (arXiv 2303.06349), in the paper's residual block.

    h ← λ ⊙ h + γ ⊙ B u             u = norm(x);  h, λ and B are complex
    y = x + GLU(GELU(Re(C h) + D ⊙ u))

λ = exp(-exp(ν) + i exp(θ)) lies inside the unit circle whatever ν and θ become, so each entry of h turns and fades.
γ starts at √(1 - |λ|²), which keeps the slow entries as small as the fast ones. Nothing here depends on the input:
unlike a gated core, the LRU cannot choose what to keep. The norm is a LayerNorm, since the paper's BatchNorm would mix
the environments.

Shapes: B environments, T steps, D features, N complex states. The state holds each as its two real parts, [B, N, 2].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = dict[str, Tensor]


def scan(a: Tensor, b: Tensor) -> Tensor:
    """hₜ = aₜ hₜ₋₁ + bₜ over [B, T, N], from h = 0. Two steps in a row are again such a step, which halves T."""
    length = a.shape[1]
    if length == 1:
        return b
    if length % 2:
        a, b = F.pad(a, (0, 0, 0, 1)), F.pad(b, (0, 0, 0, 1))
    a_even, a_odd = a.unflatten(1, (-1, 2)).unbind(2)
    b_even, b_odd = b.unflatten(1, (-1, 2)).unbind(2)
    odd = scan(a_odd * a_even, a_odd * b_even + b_odd)
    even = a_even * F.pad(odd, (0, 0, 1, -1)) + b_even
    return torch.stack([even, odd], 2).flatten(1, 2)[:, :length]


class LRU(nn.Module):
    """λ starts evenly spread over a ring from `r_min` to `r_max`, at angles of up to `max_phase`."""

    def __init__(
        self, width: int, d_state: int | None = None, r_min: float = 0.0, r_max: float = 0.999, max_phase: float = 1.57
    ) -> None:
        super().__init__()
        if not (0 <= r_min <= r_max < 1 and r_max > 0 and max_phase > 0):
            raise ValueError("it needs 0 ≤ r_min ≤ r_max, 0 < r_max < 1 and max_phase > 0")
        N = d_state or width
        squared_radius = r_min**2 + (1 - torch.rand(N)) * (r_max**2 - r_min**2)
        self.nu_log = nn.Parameter((-squared_radius.log() / 2).log())
        self.theta_log = nn.Parameter((max_phase * (1 - torch.rand(N))).log())
        self.gamma_log = nn.Parameter((1 - squared_radius).log() / 2)
        self.norm = nn.LayerNorm(width)
        self.B = nn.Linear(width, 2 * N, bias=False)
        self.C = nn.Linear(2 * N, width, bias=False)  # Re(C h) is a real linear map of h's two parts
        nn.init.normal_(self.B.weight, std=1 / math.sqrt(2 * width))
        nn.init.normal_(self.C.weight, std=1 / math.sqrt(N))
        self.D = nn.Parameter(torch.randn(width))
        self.glu = nn.Linear(width, 2 * width)

    def initial_state(self, batch: int) -> State:
        return {"h": self.D.new_zeros(batch, len(self.nu_log), 2)}

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        """The real and the imaginary parts of λ."""
        radius, angle = (-self.nu_log.exp()).exp(), self.theta_log.exp()
        return radius * angle.cos(), radius * angle.sin()

    def write(self, u: Tensor) -> Tensor:
        """γ ⊙ B u, as [..., N, 2]."""
        return (self.B(u) * self.gamma_log.exp().repeat_interleave(2)).unflatten(-1, (-1, 2))

    def read(self, h: Tensor, u: Tensor) -> Tensor:
        return F.glu(self.glu(F.gelu(self.C(h.flatten(-2)) + self.D * u)))

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        u = self.norm(x)
        a, b = self.eigenvalues()
        real, imaginary = state["h"].unbind(-1)
        h = torch.stack([a * real - b * imaginary, a * imaginary + b * real], -1) + self.write(u)
        return x + self.read(h, u), {"h": h}

    def forward(self, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        u = self.norm(x)
        keep = torch.where(starts[..., None], 0, torch.complex(*self.eigenvalues()))  # [B, T, N]
        first = keep[:, :1] * torch.view_as_complex(state["h"][:, None].contiguous())
        carried = F.pad(first, (0, 0, 0, x.shape[1] - 1))  # as a write of step 0
        h = torch.view_as_real(scan(keep, torch.view_as_complex(self.write(u)) + carried))
        return x + self.read(h, u), {"h": h[:, -1]}
