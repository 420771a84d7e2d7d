"""A CUDA graph of a function that a lesson names, as dqn_atari.py does with `as_cuda_graph`.

A graph runs Python only while it is captured. After that a `print` is silent and a schedule stands still, which no
comparison at the start can see. So only rightnet's own code is captured.
"""

from typing import Any

from rightnet.fast import lessons, stock_code

from . import graph_checks, graphs


def pick(function: Any, args: Any, networks: list[Any], optimizer: Any) -> Any:
    """A graph of the function; or the function itself, and on a GPU a warning that says why."""
    device = next(networks[0].parameters()).device
    if not graphs.can_capture(device):
        return function
    if reason := graph_checks.COMPILED if args.compile else obstacle(function, networks):
        graph_checks.warn(reason)
        return function
    trust = graph_checks.Trust(networks)
    if optimizer:
        return graph_checks.Learning(function, optimizer, trust)
    return graph_checks.Acting(function, device, trust)


def obstacle(function: Any, networks: list[Any]) -> str | None:
    names = lessons.names_of(networks[0])
    kinds = dict.fromkeys(type(module) for network in networks for module in network.modules())
    classes = [kind for kind in kinds if names.get(kind.__name__) is kind]
    for network in networks:
        if (stranger := lessons.find_stranger(network, classes)) is not None:
            return f"{type(stranger).__name__} is edited or your own, {lessons.ONLY_ONCE}"
    if edited := stock_code.first_edit([function, *classes, names["train"]], names):
        return f"the script is edited ({edited} may differ from rightnet's), {lessons.ONLY_ONCE}"
    return None
