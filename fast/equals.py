"""Every function for which a script can ask `faster`, and what it then gets.

Each offer takes the script's function, its settings and, for a rollout or an update, its agent. It returns an equal, or
the function itself. The kernels are imported only here, and only when they are wanted, as Numba is slow to load.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rightnet.plumbing.devices import pick_device

from . import ledger, stock, tracing
from .fused.statistics import FusedStatistics
from .gpu import graphs, ppo_graphs, rnn_cuda, uploads
from .gpu.graphed import Graphed
from .kernels import scans
from .stand_ins import Function, Kernel
from .trust import Trust

WIDEST = 256  # beyond this, the time goes to matrix products, at which PyTorch is as good
LOOPS = ("run_steps", "run_gru", "selective_scan")  # torch.compile would unroll these into a huge graph


class Request:
    """What a script asks for. `names` are its globals."""

    def __init__(self, names: dict[str, Any], plain: Function, args: Any, agent: Any) -> None:
        self.names = names
        self.plain = plain
        self.args = args
        self.agent = agent

    @property
    def device(self) -> torch.device:
        return next(self.agent.parameters()).device if self.agent else pick_device(self.args)

    def kernel(self, equal: Function, name: str, suits: Function, label: str | None = None, **named: Any) -> Kernel:
        return Kernel(self.plain, equal, Trust(f"the kernel for {name}", label), suits, **named)


def faster(role: str, request: Request) -> Function:
    """`role` is the name under which the script has the function."""
    if role not in OFFERS:
        ledger.decline(f"an equal of {role}", "rightnet has none under that name")
        return request.plain
    if tracing.is_debugging():
        ledger.decline("the faster paths", "a debugger or a tracer is attached")
        return request.plain
    try:
        equal = OFFERS[role](request)
    except ImportError as error:
        if has_numba():  # so it is rightnet's own install that is broken
            raise
        ledger.decline("the CPU's kernels", f"Numba cannot be imported ({error}): pip install numba")
        equal = request.plain
    if getattr(request.args, "compile", False) and (isinstance(equal, Kernel) or role in LOOPS):
        return torch.compiler.disable(equal)
    return equal


def has_numba() -> bool:
    try:
        importlib.import_module("numba")
    except ImportError:
        return False
    return True


def is_real(x: Tensor, device: str = "cpu") -> bool:
    """Whether a kernel can read it. An export traces with tensors of another class."""
    return type(x) is Tensor and x.device.type == device and x.dtype == torch.float32 and not torch.jit.is_tracing()


# ------------------------------------------------- Parts of a core --------------------------------------------------


def is_sequence(device: str, rnn: Any, x: Tensor, *_: Any) -> bool:
    """A single step gains nothing from a kernel."""
    return x.shape[1] > 1 and is_real(x, device)


def recurrence(request: Request) -> Function:
    suits = partial(is_sequence, request.device.type)
    if request.device.type == "cpu":
        from .kernels import rnn_numba

        return request.kernel(rnn_numba.run, "the recurrence", suits, "numba")
    return request.kernel(rnn_cuda.run, "the recurrence", suits) if request.device.type == "cuda" else request.plain


def scan(request: Request) -> Function:
    args, device = request.args, request.device
    try:
        equal, backend = scans.pick(args.scan, args.mamba_version, device)
    except ValueError as error:
        raise request.names["UsageError"](str(error)) from None
    if not equal:
        return request.plain
    return request.kernel(equal, "the scan", lambda x, *_: is_real(x, device.type), backend, shared=(2,))


def convolution(request: Request) -> Function:
    if request.device.type != "cpu" or request.args.scan == "torch":
        return request.plain
    from .kernels import conv_numba

    return request.kernel(conv_numba.causal_conv, "the convolution", lambda conv, x, *_: is_real(x))


def mambas_gate(request: Request) -> Function:
    if request.device.type != "cpu" or request.args.scan == "torch":
        return request.plain
    from .fused import mamba_numba

    return request.kernel(
        mamba_numba.gated_output, "the gate", lambda y, *_: is_real(y) and y.requires_grad, shared=(1,)
    )


def attention(request: Request) -> Function:
    if request.device.type != "cpu":
        return request.plain
    from .kernels import attention_numba

    equal = attention_numba.banded_attention
    return request.kernel(equal, "attention", lambda q, *_: q.shape[2] > 1 and is_real(q), "numba")


def transformers_gate(request: Request) -> Function:
    if request.device.type != "cpu":
        return request.plain
    from .kernels import gates_numba

    return request.kernel(gates_numba.gate, "the gate", lambda gate, x, y: is_real(x) and x.requires_grad)


# ----------------------------------------------- Acting and learning ------------------------------------------------


def wants_graphs(request: Request) -> bool:
    if not (request.args.cuda_graphs and graphs.can_capture(request.device)):
        return False
    if request.args.compile:
        ledger.decline("CUDA graphs", "--compile makes graphs of its own")
    return not request.args.compile


def graph(request: Request) -> Function:
    return Graphed(request.plain) if wants_graphs(request) else request.plain


def can_fuse(request: Request) -> bool:
    """The fused code is for a small network on vectors, on a CPU."""
    args = request.args
    sees_images = any(isinstance(layer, torch.nn.Conv2d) for layer in request.agent.modules())
    if request.device.type != "cpu" or args.compile or sees_images:
        return False
    causes = {
        "it has only the script's own encoder": getattr(args, "encoder", None),
        "it uses one thread, and --threads asks for more": torch.get_num_threads() > 1,
        "it has no --layer-norm or --muon": getattr(args, "layer_norm", False) or getattr(args, "muon", False),
    }
    cause = next((cause for cause, applies in causes.items() if applies), None)
    if cause:
        ledger.decline("the fused CPU code", cause)
    return not cause


def ppo_rollout(request: Request) -> Function:
    if wants_graphs(request):
        return ppo_graphs.GraphedRollout(request.plain, request.names)
    if not can_fuse(request) or request.args.hidden_dim > WIDEST:
        return request.plain
    if not stock.is_stock(request.plain):  # it is given a stand-in for the agent, and a state in another form
        ledger.decline("fused acting", "collect_rollout is edited or your own")
        return request.plain
    from .fused import ppo_acting

    return ppo_acting.FusedRollout(request.plain)


def ppo_step(request: Request) -> Function:
    if wants_graphs(request):
        return Graphed(request.plain)
    if not can_fuse(request) or request.args.hidden_dim > WIDEST:
        return request.plain
    if hasattr(request.agent.distribution, "choices"):
        ledger.decline("the fused update", "the actions are both discrete and continuous")
        return request.plain
    from .fused import ppo_update

    return ppo_update.FusedStep(request.plain)


def sac_step(request: Request) -> Function:
    """Not on ARM, where PyTorch may have a matrix unit that the kernels lack."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not is_x86 or request.args.batch_size < 2 or not can_fuse(request):
        return request.plain
    from .fused import sac_update

    return sac_update.stand_in(request.plain, has_helper=request.args.threads is None)


# --------------------------------------------------- The plumbing ---------------------------------------------------


def simulator(request: Request) -> Function:
    from .simulators import accelerate

    def make_batch(*settings: Any) -> Any:
        vector = request.plain(*settings)
        return accelerate(vector) or vector

    return make_batch if request.args.env_backend == "auto" else request.plain


def games(request: Request) -> Function:
    args = request.args
    if not hasattr(args, "cuda_graphs") or args.env_backend != "auto" or request.device.type != "cuda":
        return request.plain
    from .simulators import games

    if cause := games.obstacle(args) or edit_of(request.plain, "make_games"):
        ledger.decline("an emulator for each game", cause)
        return request.plain
    return games.Games


def upload(request: Request) -> Function:
    if cause := edit_of(request.plain, "upload"):
        ledger.decline("joined uploads", cause)
        return request.plain
    return uploads.in_one_transfer


def edit_of(function: Function, name: str) -> str | None:
    """For a function that calls no other of the script's."""
    return None if stock.is_stock(function) else f"{name} is edited or your own"


OFFERS: dict[str, Callable[[Request], Function]] = {
    "run_steps": recurrence,
    "run_gru": recurrence,
    "selective_scan": scan,
    "chunked_scan": scan,
    "causal_conv": convolution,
    "gated_output": mambas_gate,
    "banded_attention": attention,
    "gated_update": transformers_gate,
    "collect_rollout": ppo_rollout,
    "learn_minibatch": ppo_step,
    "learn": sac_step,
    "fit": graph,
    "Agent.explore": graph,
    "normalise": lambda request: FusedStatistics(request.plain, "normalise"),
    "scale_rewards": lambda request: FusedStatistics(request.plain, "scale_rewards"),
    "make_batch": simulator,
    "make_games": games,
    "upload": upload,
}
