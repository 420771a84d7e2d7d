"""Start tiny DQN runs, and watch what they call."""

from rightnet import dqn_atari as dqn

TINY = [
    *("--gym-id=CartPole-v1", "--num-envs=2", "--total-timesteps=48", "--learning-starts=8", "--train-frequency=4"),
    *("--buffer-size=20", "--batch-size=4", "--hidden-dim=8", "--target-network-frequency=12", "--log-interval=8"),
    *("--device=cpu", "--threads=1"),
]


def train(*flags, folder="run"):
    dqn.main([*TINY, "--run-dir", folder, *map(str, flags)])


def spy(monkeypatch, owner, name):
    """From now on, list the arguments and the result of each call."""
    calls, function = [], getattr(owner, name)

    def recorded(*args, **kwargs):
        calls.append((args, result := function(*args, **kwargs)))
        return result

    monkeypatch.setattr(owner, name, recorded)
    return calls
