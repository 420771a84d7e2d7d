"""Tiny runs of the further algorithms. Actors play without Ray."""

from rightnet import a2c, apex_dqn, cql, dreamer, impala, maml, mbmpo, sac, sac_core
from rightnet.tools.play import collect

TINY = "--num-envs 2 --hidden-dim 8 --total-timesteps 32 --log-interval 8 --max-episode-steps 3 --no-cuda --threads 1"
REPLAY = "--batch-size 4 --learning-starts 8 --buffer-size 40 --train-frequency 2"
FLAGS = {
    a2c: "--gym-id CartPole-v1 --num-steps 4",
    impala: "--gym-id CartPole-v1 --num-steps 4 --num-actors 0 --rnn-type lstm",
    apex_dqn: f"--gym-id CartPole-v1 --num-steps 4 --num-actors 0 {REPLAY}",
    sac: f"--gym-id Pendulum-v1 {REPLAY}",
    sac_core: f"--gym-id Pendulum-v1 {REPLAY} --batch-length 4 --burn-in 1 --mlp-dim 8",
    cql: "--dataset-id random-v0 --batch-size 4 --bc-iters 8 --eval-interval 16 --lagrange-threshold 1",
    maml: "--num-tasks 1 --max-episode-steps 2",
    mbmpo: "--num-tasks 2 --max-episode-steps 2 --imagined-envs 2 --meta-steps 1 --model-hidden-dim 8 --target-kl 1e9",
    dreamer: f"{REPLAY} --action-repeat 1 --batch-length 2 --horizon 2 --deter-dim 8 --open-loop-steps 1",
}


def tiny(script):
    """The meta-learners log every update, and have no --log-interval."""
    return f"{TINY.replace('--log-interval 8', '') if script in (maml, mbmpo) else TINY} {FLAGS[script]}".split()


def prepared(script):
    """The script, once the dataset that its flags name is there."""
    if script is cql:
        collect.main(["--gym-id", "Pendulum-v1", "--dataset-id", "random-v0", "--steps", "20"])
    return script
