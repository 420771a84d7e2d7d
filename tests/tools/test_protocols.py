"""What the tools know about the scripts, beyond what mypy checks."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from rightnet.scripts import cli
from rightnet.stored import protocols, settings
from rightnet.stored.catalogue import load_script
from rightnet.tools import conformance

SCRIPTS = sorted(cli.find_scripts())


def test_mypy_is_asked_about_every_script():
    asked = conformance.PPO + conformance.FURTHER
    assert sorted(script.__name__.removeprefix("rightnet.") for script in asked) == SCRIPTS


def test_each_optional_part_is_found_where_it_is():
    scripts = {name: load_script(name) for name in SCRIPTS}

    def having(protocol, part=lambda script: script):
        return {name for name, script in scripts.items() if isinstance(part(script), protocol)}

    replays = {"apex_dqn", "dqn_atari", "dreamer", "sac", "sac_core"}
    assert having(protocols.MetaLearner) == {"maml"}
    assert having(protocols.Predictor) == {"dreamer"}
    assert having(protocols.WithReplay) == having(protocols.ReplayArgs, lambda script: script.Args()) == replays
    assert having(protocols.WithCore) >= having(protocols.ScanArgs, lambda script: script.Args()) == {"ppo_mamba"}
    assert having(protocols.AttentionArgs, lambda script: script.Args()) == {"ppo_trxl"}
    assert having(protocols.CoreArgs, lambda script: script.Args()) == {"ppo_core", "sac_core"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_agent_with_memory_is_told_from_one_without(name):
    script = load_script(name)
    gym_id = "CartPole-v1" if "dqn" in name else "Pendulum-v1"
    args = settings.portable(script.Args(), gym_id=gym_id, num_envs=1)
    envs = script.Envs(args, torch.device("cpu"))
    with closing(envs.vector):
        agent = script.Agent(args, envs)
    assert protocols.has_memory(agent) == (name.startswith("ppo_") or name in ("impala", "dreamer", "sac_core"))


def test_portable_settings_run_anywhere():
    tied = replace(load_script("ppo_mamba").Args(), device="cuda:3", scan="triton", compile=True, seed=7)
    args = settings.portable(tied, threads=2)
    assert (args.device, args.scan, args.compile, args.env_backend) == ("cpu", "torch", False, "python")
    assert (args.seed, args.threads) == (7, 2)


def test_every_incidental_setting_is_one_that_a_script_has():
    known = {name for script in SCRIPTS for name in vars(load_script(script).Args())}
    assert {"seed", *settings.PORTABLE} <= settings.INCIDENTAL <= known
