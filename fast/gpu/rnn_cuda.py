"""An LSTM or a GRU with few CUDA kernels for each step: `run` equals `ppo_lstm.run_steps`.

The inputs of all steps are multiplied at once. A step is then a mask, one product and torch's fused cell. cuDNN's
call would be fewer still, but it cannot forget at an episode's start, and the pieces between starts vary in shape.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = dict[str, Tensor]


def run(rnn: Any, x: Tensor, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensors]:
    """x [B, T, D]; state h, and c for an LSTM, [B, H]; starts [B, T] -> y [B, T, H], the last state."""
    from_inputs = F.linear(x.transpose(0, 1), rnn.weight_ih, rnn.bias_ih)  # [T, B, gates × H]
    keeps = (~starts.to(x.device, non_blocking=True)).T[..., None].float()
    ys = []
    for from_input, keep in zip(from_inputs.unbind(0), keeps.unbind(0)):
        h = state["h"] * keep
        from_hidden = F.linear(h, rnn.weight_hh, rnn.bias_hh)
        if "c" in state:
            h, c, _ = torch.ops.aten._thnn_fused_lstm_cell(from_input, from_hidden, state["c"] * keep)
            state = {"h": h, "c": c}
        else:
            h, _ = torch.ops.aten._thnn_fused_gru_cell(from_input, from_hidden, h)
            state = {"h": h}
        ys.append(h)
    return torch.stack(ys, 1), state
