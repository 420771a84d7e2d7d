"""The actors of impala.py and apex_dqn.py: on a real Ray, and what is refused before it starts."""

import os
import socket
import sys
from pathlib import Path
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


@needs_isolation
@pytest.mark.long
def test_ray_stays_on_this_machine_and_the_actors_warnings_are_shown_once():
    run_isolated(SUPPORT / "actors_scenario.py", "quiet")


@pytest.mark.parametrize("is_own", [True, False])
def test_only_a_ray_of_the_runs_own_is_kept_to_loopback_and_given_a_home(is_own, monkeypatch):
    seen = {}

    def init(address, **options):
        config = Path("~/ray_bootstrap_config.yaml").expanduser()
        seen.update(os.environ, config=config.exists() and config.read_text(), **options)

    ray = SimpleNamespace(init=init, is_initialized=bool, shutdown=bool, cluster_resources=lambda: {"CPU": 9})
    monkeypatch.setattr(os, "environ", {impala.HOME: os.getcwd()})
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.setattr(impala, "importlib", SimpleNamespace(import_module=lambda name: ray))
    with impala.running_ray(impala.Args(ray_address=None if is_own else "auto")):
        assert Path.home() == Path.cwd()
    assert seen["RAY_USAGE_STATS_ENABLED"] == "0"
    found = [seen.get(name) for name in ("config", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "resources")]
    assert found == (["{}", "0", {"TPU": 0}] if is_own else [False, None, None])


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
