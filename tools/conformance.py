"""Holds the scripts to stored/protocols.py. Only mypy reads this: it checks each assignment."""

from rightnet import a2c, apex_dqn, cql, dqn_atari, dreamer, impala, maml, mbmpo, sac, sac_core  # isort: skip
from rightnet import ppo, ppo_core, ppo_lstm, ppo_mamba, ppo_trxl
from rightnet.stored import protocols

PPO: list[protocols.Script] = [ppo, ppo_core, ppo_lstm, ppo_mamba, ppo_trxl]
FURTHER: list[protocols.Script] = [a2c, apex_dqn, cql, dqn_atari, dreamer, impala, maml, mbmpo, sac, sac_core]

# Were one of these renamed in its script, `isinstance` would just say no, and a tool would skip its work.
FAITHFUL_ENVS: type[protocols.FaithfulEnvs] = ppo.Envs
TASK: type[protocols.Task] = ppo.Task
SELF_DESCRIBING: protocols.SelfDescribing = ppo
WITH_CORE: protocols.WithCore = ppo_mamba
WITH_REPLAY: list[protocols.WithReplay] = [apex_dqn, dqn_atari, dreamer, sac, sac_core]
META_LEARNER: protocols.MetaLearner = maml
PREDICTOR: protocols.Predictor = dreamer
