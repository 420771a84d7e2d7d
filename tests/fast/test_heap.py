"""A run keeps its large blocks of memory only where there is room for that, and only while it lasts."""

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
