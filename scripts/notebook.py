"""`sweep`, `advise` and `report` as functions, for a notebook. docs/notebooks.md has an example."""

from .cli import load

load("tools")  # in a checkout that is not installed, this also makes `rightnet` known

from rightnet.stored.usage import UsageError  # noqa: E402
from rightnet.tools.notebook.functions import Report, advise, report, sweep  # noqa: E402

__all__ = ["Report", "UsageError", "advise", "report", "sweep"]
