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

LARGE_IMAGE = 36  # pixels on each side
LARGEST_STATE = 2048  # numbers for each environment
LOOPS = ("run_steps", "run_gru", "selective_scan")  # torch.compile would unroll these into a huge graph


class Request:
    """What a script asks for. `names` are its globals, and `shapes` those of the parts of its task's observation."""

    def __init__(self, names: dict[str, Any], plain: Function, args: Any, agent: Any, shapes: Any = None) -> None:
        self.names = names
        self.plain = plain
        self.args = args
        self.agent = agent
        self.shapes = shapes or {}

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
    """For a loop of equal steps over one of torch's cells."""
    if request.device.type == "cuda":
        return request.kernel(rnn_cuda.run, "the recurrence", partial(is_sequence, "cuda"))
    return traced_loop(request, request.plain, partial(is_sequence, "cpu"))


def any_core(request: Request) -> Function:
    """For `run_sequence`, which equals the loop in `run_steps`."""
    if request.args.compile:
        return request.plain
    return traced_loop(request, request.names["run_steps"], partial(has_small_steps, request.names["has_forward"]))


def traced_loop(request: Request, loop: Function, suits: Function) -> Function:
    if request.device.type != "cpu":
        return request.plain
    if cause := edit_of(request.plain, request.plain.__name__) or edit_of(loop, "run_steps"):
        ledger.decline("the traced loop over time", cause)
        return request.plain
    from .traces.differentiable import TracedRecurrence

    return TracedRecurrence(request.plain, loop, suits)


def has_small_steps(has_forward: Function, core: Any, x: Tensor, state: dict[str, Tensor], starts: Tensor) -> bool:
    """A core's own `forward` is the faster form if each step would have to move a large state."""
    is_large = sum(part[0].numel() for part in state.values()) > LARGEST_STATE
    return is_sequence("cpu", core, x) and hasattr(core, "step") and not (is_large and has_forward(core))


def scan(request: Request) -> Function:
    args, device = request.args, request.device
    try:
        equal, backend = scans.pick(args.scan, args.mamba_version, device)
    except ValueError as error:
        raise request.names["UsageError"](str(error)) from None
    if not equal:
        return request.plain
    return request.kernel(equal, "the scan", partial(suits_scan, device.type), backend, shared=(2,))


def suits_scan(device: str, x: Tensor, *_: Any) -> bool:
    """Within a trace, the lesson's own single step is faster than a call of the kernel."""
    is_traced = device == "cpu" and (Trust.is_strict or Trust.is_paused)
    return is_real(x, device) and not (is_traced and x.shape[1] == 1)


def attention(request: Request) -> Function:
    if request.device.type != "cpu":
        return request.plain
    from .kernels import attention_numba

    equal = attention_numba.banded_attention
    return request.kernel(equal, "attention", lambda q, *_: q.shape[2] > 1 and is_real(q), "numba")


# ----------------------------------------------- Acting and learning ------------------------------------------------


def wants_graphs(request: Request) -> bool:
    if not (request.args.cuda_graphs and graphs.can_capture(request.device)):
        return False
    if request.args.compile:
        ledger.decline("CUDA graphs", "--compile makes graphs of its own")
    return not request.args.compile


def graph(request: Request) -> Function:
    return Graphed(request.plain) if wants_graphs(request) else request.plain


def has_large_images(shapes: dict[str, tuple[int, ...]]) -> bool:
    return any(min(shape[:2]) >= LARGE_IMAGE for shape in shapes.values() if len(shape) > 1)


def can_trace(request: Request) -> bool:
    """Traces are for one core of a CPU. With large images the time goes to convolutions, for which threads pay."""
    args = request.args
    if request.device.type != "cpu" or args.compile or has_large_images(request.shapes):
        return False
    if (args.threads or 1) > 1:
        ledger.decline("traces of acting and learning", "they use one thread, and --threads asks for more")
    return (args.threads or 1) == 1


def ppo_rollout(request: Request) -> Function:
    if wants_graphs(request):
        return ppo_graphs.GraphedRollout(request.plain, request.names)
    if not can_trace(request):
        return request.plain
    from .traces.ppo import TracedRollout

    return TracedRollout(request.plain, request.agent)


def ppo_step(request: Request) -> Function:
    if wants_graphs(request):
        return Graphed(request.plain)
    if not can_trace(request):
        return request.plain
    from .traces.ppo import TracedStep

    return TracedStep(request.plain)


def learning_step(request: Request) -> Function:
    if not can_trace(request):
        return request.plain
    from .traces.whole import TracedLearning

    return TracedLearning(request.plain, "the traced update")


def act(agent: Any, *inputs: Any) -> Any:
    return agent.act(*inputs)


def for_playing(envs: Any) -> Function:
    """`act`, or an equal of it for these environments."""
    if envs.device.type != "cpu" or has_large_images(envs.shapes) or tracing.is_debugging() or not has_numba():
        return act
    from .traces.whole import TracedPlaying

    return TracedPlaying(act, "traced acting")


def dqn_step(request: Request) -> Function:
    return graph(request) if graphs.can_capture(request.device) else learning_step(request)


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
    "run_sequence": any_core,
    "selective_scan": scan,
    "chunked_scan": scan,
    "banded_attention": attention,
    "collect_rollout": ppo_rollout,
    "learn_minibatch": ppo_step,
    "learn": learning_step,
    "fit": dqn_step,
    "Agent.explore": graph,
    "normalise": lambda request: FusedStatistics(request.plain, "normalise"),
    "scale_rewards": lambda request: FusedStatistics(request.plain, "scale_rewards"),
    "make_batch": simulator,
    "make_games": games,
    "upload": upload,
}
