"""What a saved agent makes of fixed raw observations. Earlier commits ran this too, to record their answers."""

import numpy as np
from gymnasium import spaces
from torch import nn


def outputs_of(policy):
    """Over three steps that do not depend on the agent: its Box actions, or else its logits or Q-values."""
    env, outputs, choices = policy.make_env(), [], []
    is_box = isinstance(env.action_space, spaces.Box)
    for layer in policy.agent.modules():
        if not is_box and isinstance(layer, nn.Linear) and layer.out_features == env.action_space.n:
            layer.register_forward_hook(lambda _layer, _inputs, output: choices.append(output))
    obs, info = env.reset(seed=1)
    for _ in range(3):
        action = policy.act(obs, info, greedy=True)
        outputs += np.ravel(action if is_box else choices.pop()).tolist()
        obs, *_, info = env.step(np.zeros_like(action)[()])
    env.close()
    return outputs
