"""Lets a tiny run use traces, and traces a function directly."""

import pytest
import torch

from rightnet.fast.traces.lines import Lines
from rightnet.fast.traces.reads import Reads
from rightnet.fast.traces.traced import Traced
from rightnet.fast.traces.whole import Trace, TracedActing


@pytest.fixture
def impatient(monkeypatch):
    """Tracing begins at a function's second call."""
    monkeypatch.setattr(Traced, "patience", 1)
    monkeypatch.setattr(TracedActing, "patience", 1)


def trace_of(function, *inputs):
    """Without the stand-in, which would hide a wrong trace by declining it. It is traced on other values."""
    trace = Trace(function, [torch.ones_like(x) for x in inputs], Reads(Lines(), []))
    trace.prepare()
    return trace


def notes(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("note: running without")]
