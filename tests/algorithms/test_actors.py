"""The actors of impala.py and apex_dqn.py: on a real Ray, and what is refused before it starts."""

import socket
from types import SimpleNamespace

import pytest
from isolation import needs_isolation, run_isolated
from tiny_runs import SUPPORT, logged

from rightnet import impala


@needs_isolation
@pytest.mark.parametrize("where", ["local", "cluster"])
@pytest.mark.long
def test_a_lost_actor_is_replaced_and_nothing_outlives_the_run(where):
    run_isolated(SUPPORT / "actors_scenario.py", where)
    steps = logged("global_step")
    assert steps == sorted(set(steps)) and max(logged("charts/actor_restarts")) == 1


def test_an_address_that_does_not_answer_is_refused():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # but does not listen
        with pytest.raises(impala.UsageError, match="does not answer"):
            impala.check_address(f"127.0.0.1:{ours.getsockname()[1]}")


def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(impala.UsageError, match="pip install ray, or give --num-actors 0"):
        impala.check_args(impala.Args())


@pytest.mark.parametrize(("done", "taken"), [("abcd", "a"), ("bcd", "b"), ("cd", None), ("", None)])
def test_orders_are_taken_oldest_first_and_each_actors_in_turn(done, taken):
    def wait(orders, timeout, num_returns=1):  # Ray promises no order
        return [order for order in reversed(orders) if order in done][:num_returns], []

    actors = impala.Actors(impala.Args())
    actors.ray, actors.orders = SimpleNamespace(wait=wait), {"a": 0, "b": 1, "c": 0, "d": 1}
    assert actors.oldest_done() == taken
