"""A run keeps its large blocks of memory only where there is room for that, and only while it lasts."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from tiny_runs import train

from rightnet.assistant.machine import room
from rightnet.fast import heap


@pytest.mark.parametrize(("available", "settings"), [(1e15, [False, True, False]), (1e6, [False, False])])
def test_large_blocks_are_kept_after_the_first_update_if_there_is_room(available, settings, monkeypatch):
    given = []
    monkeypatch.setattr(heap, "keep_large_blocks", lambda wanted=True: given.append(wanted))
    monkeypatch.setattr(room, "read_size", lambda *_: available)
    monkeypatch.setattr(room, "host_limits", list)
    train()
    assert given == settings


def test_a_heap_that_has_doubled_grows_no_further(monkeypatch):
    given, run = [], SimpleNamespace(args=SimpleNamespace(num_minibatches=1), listeners=[])
    monkeypatch.setattr(heap, "keep_large_blocks", lambda wanted=True: given.append(wanted))
    monkeypatch.setattr(heap, "stop_growing", lambda: given.append("stop"))
    monkeypatch.setattr(room, "has_room", bool)
    with ExitStack() as closing:
        room.keep_freed_memory(run, closing)
        for peak, latest in ((3, True), (5.9, True), (6.1, "stop")):
            run.listeners[0]({"metrics/peak_rss_GB": peak})
            assert given[-1] == latest
