"""What a GPU would meet, without one. Meta tensors refuse to mix with the CPU's, and have no values to wait for."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES
from tiny_runs import TINY, read
from torch.utils._python_dispatch import TorchDispatchMode

from rightnet import dqn_atari, ppo, ppo_lstm

CPU, META = torch.device("cpu"), torch.device("meta")


class Uploads(TorchDispatchMode):
    """Lists the sizes in bytes of the transfers from the host to the device."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if (
            operator.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to)
            and args[0].is_cpu
            and result.is_meta
        ):
            self.sizes.append(args[0].nbytes)
        return result


def on_meta(script, flags, monkeypatch):
    args = script.parse_args(flags)
    monkeypatch.setattr(script, "pick_device", lambda args: META)
    monkeypatch.setattr(script, "to_env_actions", lambda x, *_: np.zeros((args.num_envs, *x.shape), x.dtype))
    envs = getattr(script, "RawEnvs", script.Envs)(args, META)
    envs.reset()
    agent = script.Agent(args, envs).to(META)
    return args, envs, agent, torch.optim.Adam(agent.parameters())


@pytest.mark.parametrize("gym_id", ["Pendulum-v1", "ALE/Pong-v5"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_ppo_mixes_no_devices_and_its_update_never_waits(name, gym_id, monkeypatch):
    script, flags = ARCHITECTURES[name]
    flags = [*TINY, *flags, "--gym-id", gym_id, "--max-episode-steps", "3"]
    args, envs, agent, optimizer = on_meta(script, flags, monkeypatch)
    state = [] if script is ppo else [agent.core.initial_state(args.num_envs)]
    with monkeypatch.context() as patch:  # the rollout fetches the episode starts; make some up
        patch.setattr(torch.Tensor, "cpu", lambda x: torch.arange(x.numel()).view(x.shape) % 3 == 0)
        rollout = script.collect_rollout(agent, envs, *state, args, script.Meters(CPU))
    tags = script.update(agent, optimizer, rollout[0] if state else rollout, 0.01, args)
    assert all(value.is_meta for value in tags.values())
    assert all(parameter.grad.is_meta for parameter in agent.parameters())


def test_a_step_is_one_upload_with_the_frames_as_bytes(monkeypatch):
    args, envs, *_ = on_meta(ppo, [*TINY, "--gym-id", "ALE/Pong-v5"], monkeypatch)
    with Uploads() as uploads:
        envs.step(torch.zeros(args.num_envs, 1))
    assert uploads.sizes == [args.num_envs * (84 * 84 + 4 + 1 + 1)]  # a frame, a reward and two flags


def test_packing_for_one_upload_loses_nothing(monkeypatch):
    tensors = {"flags": torch.rand(3) < 0.5, "image": torch.randint(256, (3, 5, 1), dtype=torch.uint8)}
    tensors |= {"vector": torch.randn(3, 7), "actions": torch.randint(9, (3,))}
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *args, **kwargs: x.clone())
    torch.testing.assert_close(ppo.to_device(tensors, META), tensors, atol=0, rtol=0)


@pytest.mark.parametrize("flags", [[], ["--rainbow", "--no-prioritized"]], ids=["plain", "rainbow"])
def test_dqn_mixes_no_devices_and_its_update_never_waits(flags, monkeypatch):
    flags = ["--gym-id", "ALE/Pong-v5", "--buffer-size", "100", "--hidden-dim", "8", "--num-envs", "2", *flags]
    args, envs, agent, optimizer = on_meta(dqn_atari, flags, monkeypatch)
    replay = dqn_atari.Replay(args, envs)
    replay.begin(envs.obs)
    dqn_atari.play(agent.explore, envs, replay, args, 0, dqn_atari.Meters(CPU))
    assert agent.explore(envs.scaled_obs(envs.obs), 0.1).is_meta
    fit = partial(dqn_atari.fit, agent, agent, optimizer, args)
    assert all(value.is_meta for value in dqn_atari.learn(fit, replay, 1, args).values())


@pytest.mark.parametrize(
    ("line", "device"),
    [
        ("", "cpu"),
        ("--hidden-dim 144", "cpu"),
        ("--rnn-hidden-dim 256", "cuda"),
        ("--device cuda", "cuda"),
        ("--gym-id MiniGrid-Empty-5x5-v0 --minigrid-obs pixels", "cuda"),
    ],
)
def test_auto_keeps_a_small_network_on_vectors_off_the_gpu(line, device, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    args = ppo_lstm.parse_args(["--num-envs=2", *line.split()])
    assert ppo_lstm.set_up(args).device.type == ppo_lstm.pick_device(args).type == device
    assert ("stays on the CPU" in capsys.readouterr().out) == (device == "cpu")


def test_a_run_that_stays_on_the_cpu_has_its_kernels_and_its_settings_can_serve_again(monkeypatch, capsys):
    args = ppo_lstm.parse_args([*TINY, "--device=auto", "--run-dir=run"])
    monkeypatch.setattr(ppo_lstm.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)  # Adam asks
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)  # and this, in a CUDA build
    ppo_lstm.train(args)
    assert read("config")["device"] == "cpu" and read("config")["backend"]["network"].endswith("fused")
    assert "training on cpu" in capsys.readouterr().out
    assert ppo_lstm.set_up(replace(args, hidden_dim=512)).device.type == "cuda"
