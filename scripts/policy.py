"""Load a trained agent, and step it in a Gymnasium loop of your own. docs/using-agents.md has an example."""

from .cli import load

load("assistant")  # in a checkout that is not installed, this also makes `rightnet` known

from rightnet.assistant.playing.policy import Policy, load_policy  # noqa: E402
from rightnet.stored.usage import UsageError  # noqa: E402

__all__ = ["Policy", "UsageError", "load_policy"]
