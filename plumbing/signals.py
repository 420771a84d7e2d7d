"""The signals that ask a run to stop."""

from __future__ import annotations

import os
import signal

# A closed terminal sends SIGHUP, which Windows lacks.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def heeded_stops() -> list[signal.Signals]:
    """Under nohup, SIGHUP stays ignored."""
    return [number for number in STOP_SIGNALS if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]


def mute_closed_terminal() -> None:
    """Every `print` to it would raise an error, and the run has yet to save."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
