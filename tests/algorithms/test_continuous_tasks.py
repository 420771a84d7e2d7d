"""SAC, CQL, Dreamer, MAML and MB-MPO play a user's task as it is. Most tests compare twins in different units."""

import itertools
import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from tiny_dqn import spy
from tiny_runs import checkpoint, logged, rows

from rightnet import cql, dreamer, maml, mbmpo, sac

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
CPU = torch.device("cpu")


class Dial(gym.Env):
    """Four steps. Each shows a cue, as offset + scale × cue, and pays for turning the dials that far."""

    def __init__(self, low=-1.0, high=1.0, offset=0.0, scale=1.0, shape=(2,), wage=0.0, length=4, pay=1.0):
        self.pay = pay
        low, high = np.broadcast_arrays(np.array(low, float, ndmin=1), np.array(high, float, ndmin=1))
        self.action_space = spaces.Box(low, high, dtype=np.float64)
        self.observation_space = spaces.Box(-np.inf, np.inf, tuple(shape), np.float64)
        self.low, self.width = low.ravel(), (high - low).ravel()
        self.offset, self.scale, self.wage, self.length = offset, scale, wage, length

    def show(self):
        cues = self.np_random.random(self.observation_space.shape)
        self.cue = cues.flat[0]
        return self.offset + self.scale * cues

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        assert action in self.action_space, action
        shares = (action.ravel() - self.low)[:3] / self.width[:3]  # a fourth dial does nothing
        reward, self.t = self.wage - abs(shares - self.cue).mean(), self.t + 1
        return self.show(), self.pay * reward, self.t == self.length, False, {}

    def reward_and_end(self, obs, actions, next_obs):
        shares = (actions - actions.new_tensor(self.low))[..., :3] / actions.new_tensor(self.width[:3])
        rewards = self.wage - (shares - (obs[..., :1] - self.offset) / self.scale).abs().mean(-1)
        return rewards, torch.zeros_like(rewards, dtype=torch.bool)

    def sample_task(self, rng):
        return None

    def set_task(self, task):
        pass


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(gym.registry, "Dial-v0", gym.envs.registration.EnvSpec("Dial-v0", Dial))


def store(env, name, limits=(4,) * 6):
    """A dataset of random play, with the same shares of the ranges whatever those are."""
    rng, space, dial, episodes = np.random.default_rng(0), env.action_space, env.unwrapped, []
    for seed, limit in enumerate(limits):
        observations, steps = [env.reset(seed=seed)[0]], []
        while len(steps) < limit and not (steps and steps[-1][2]):
            action = (dial.low + dial.width * rng.random(dial.low.shape)).reshape(space.shape)
            obs, reward, terminated, _, _ = env.step(action)
            observations.append(obs)
            steps.append((action, reward, terminated, len(steps) + 1 == limit and not terminated))
        columns = dict(zip(("actions", "rewards", "terminations", "truncations"), map(np.array, zip(*steps))))
        episodes.append(EpisodeBuffer(observations=np.array(observations), **columns))
    task = {"observation_space": env.observation_space, "action_space": space}
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(name, episodes, **task)


REPLAY = "--total-timesteps 40 --learning-starts 32 --batch-size 8 --buffer-size 99 --train-frequency 2"
META = "--num-tasks 2 --num-envs 4 --max-episode-steps 4 --total-timesteps 64 --update-epochs 1"
FLAGS = {
    sac: REPLAY,
    cql: "--total-timesteps 4 --bc-iters 2 --batch-size 8 --num-envs 2 --max-episode-steps 4",
    dreamer: f"{REPLAY} --action-repeat 1 --batch-length 3 --horizon 2 --deter-dim 8 --open-loop-steps 1",
    maml: META,
    mbmpo: f"{META} --imagined-envs 8 --meta-steps 1 --model-epochs 1 --model-hidden-dim 8 --trial-envs 1",
}
each_script = pytest.mark.parametrize("script", FLAGS, ids=lambda script: script.__name__)
NUMBERS = itertools.count()


def train(script, flags="", **task):
    """Returns the run's folder."""
    folder = f"run{next(NUMBERS)}"
    if script is cql:
        store(gym.make("Dial-v0", **task), f"{folder}-v0")
        flags += f" --dataset-id {folder}-v0"
    flags = f"--gym-id Dial-v0 --hidden-dim 8 --device cpu --threads 1 --run-dir {folder} {FLAGS[script]} {flags}"
    script.main([*flags.split(), "--env-kwargs", json.dumps(task)])
    return folder


def learned(folder, wage=0):
    """The run's last losses, and its return less the wages."""
    last = rows(folder)[-1]
    losses = {tag: x for tag, x in last.items() if tag.startswith("losses/")}
    assert len(losses) > 2
    return losses | {"return": last["charts/episodic_return"] - 4 * wage}


def like(expected, tolerance=1e-3):
    return pytest.approx(expected, rel=tolerance, abs=tolerance / 10)


# ---- Actions


@each_script
def test_actions_of_any_range_learn_as_those_on_the_unit_box(script):
    plain = learned(train(script, low=[-1] * 4))
    assert learned(train(script, low=[[16, -0.01], [-1000, 0]], high=[[26, 0.01], [1000, 1e-7]])) == like(plain)
    assert learned(train(script, low=[1e5] * 4, high=1e5 + 1e-3)) == like(plain)


@each_script
def test_an_entry_with_one_value_is_like_a_dial_that_does_nothing(script):
    fixed = learned(train(script, low=[-1, -1, -1, 7], high=[1, 1, 1, 7]))
    idle = learned(train(script, low=[-1] * 4))
    assert fixed == like(idle, 0.5 if script in (cql, mbmpo) else 1e-3)  # their data holds other numbers in that entry


def test_a_squashed_policy_spans_the_range_without_rescaling_too():
    args = sac.parse_args(["--gym-id", "Dial-v0", "--env-kwargs", '{"low": 16, "high": 26}', "--no-rescale-actions"])
    agent = sac.Agent(args, sac.Envs(args, CPU))
    assert agent.stretch(torch.tensor([[-1], [0.2], [1]])).flatten().tolist() == pytest.approx([16, 22, 26])


def test_the_largest_float_is_no_bound():
    with pytest.raises(SystemExit, match="has no end: drop the flag"):
        train(sac, "--no-rescale-actions", high=float(np.finfo(np.float32).max))


@each_script
@pytest.mark.parametrize("bound", [np.inf, 1e6])
def test_bounds_that_mean_none_leave_the_commands_of_a_useful_size(script, bound, monkeypatch):
    """The dials still go from -1 to 1, and so do the dataset's actions."""

    def loosely_bounded(**task):
        env = Dial(**task)
        env.action_space = spaces.Box(-bound, bound, (1,), np.float64)
        return env

    monkeypatch.setitem(gym.registry, "Dial-v0", gym.envs.registration.EnvSpec("Dial-v0", loosely_bounded))
    folder = train(script)
    assert -20 < learned(folder)["return"] < 0
    (reach,) = checkpoint(folder)["envs"]["reach"] or [1]  # a Gaussian policy needs no choice for an open range
    assert 0.4 < reach <= 10


# ---- Observations


@each_script
def test_observations_of_any_offset_scale_and_rank_learn_alike(script):
    first = learned(train(script, offset=48.1, scale=1e-5, shape=[4]))
    assert learned(train(script, offset=1e5, scale=1e-5, shape=[2, 1, 2])) == like(first)
    if script not in (sac, dreamer):  # how soon those two find that a range is narrow depends on its width
        assert learned(train(script, scale=1e-7, shape=[4])) == like(first)


@pytest.mark.parametrize("script", [sac, dreamer], ids=["sac", "dreamer"])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-7), (48.1, 1e-4), (1e5, 1e-5)])
def test_a_faint_signal_comes_back_from_the_replay(monkeypatch, script, offset, scale):
    calls = spy(monkeypatch, script.Replay, "sample")
    train(script, offset=offset, scale=scale)
    obs = torch.cat([batch.obs.reshape(-1, 2) for _, batch in calls])
    assert obs.std(0).min() > 0.7 and obs.abs().max() < 3


@each_script
@pytest.mark.parametrize("sentinel", [-99999, np.inf])
def test_a_sentinel_sets_no_scale(monkeypatch, script, sentinel):
    honest, shown = Dial.show, itertools.count(1)
    monkeypatch.setattr(Dial, "show", lambda self: np.where([False, next(shown) % 13 == 0], sentinel, honest(self)))
    saved = checkpoint(train(script))
    assert saved["envs"]["obs_stats"]["var"] == pytest.approx([1 / 12] * 2, abs=0.05)  # of a uniform cue
    assert script is not mbmpo or max(saved["models"][name].max() for name in ("input_scale", "change_scale")) < 1


def test_mbmpo_resumes_with_the_digits_that_it_had(monkeypatch):
    folder, seen = train(mbmpo, offset=1e5, scale=1e-5), []
    monkeypatch.setattr(mbmpo, "fit_models", lambda models, *_: seen.append(models.input_scale) or {})
    mbmpo.main(["--resume", folder, "--total-timesteps", "96"])
    assert seen[0][0, 0].item() == pytest.approx(1e5 + 0.5e-5, abs=0.2e-5, rel=0)


@pytest.mark.parametrize("script", [sac, cql, maml, mbmpo], ids=["sac", "cql", "maml", "mbmpo"])
def test_only_a_picture_is_refused(script):
    with pytest.raises(SystemExit, match="shows images"):
        train(script, shape=[36, 36, 1])


def test_dreamer_learns_from_a_photo_in_floats():
    folder = train(dreamer, "--cnn-depth 1 --batch-size 2", shape=[64, 64, 1], scale=255)
    assert logged("losses/observation_loss", folder)[-1] < 64 * 64  # unscaled, a pixel's squared error is about 20,000


class Night(Dial):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.full((64, 64, 3), 9, np.uint8)


@pytest.mark.parametrize("norm_obs", [False, True])
def test_dreamers_rendered_pixels_stay_pixels_however_dark(monkeypatch, norm_obs):
    monkeypatch.setattr(gym.registry["Dial-v0"], "entry_point", Night)
    envs = dreamer.Envs(dreamer.Args("Dial-v0", obs_type="pixels", norm_obs=norm_obs), CPU)
    envs.reset()
    assert envs.obs["image0"].dtype == torch.uint8 and envs.obs["image0"].eq(9).all()


# ---- Rewards


@each_script
def test_a_large_constant_reward_changes_only_the_logged_return(script):
    high, low = (learned(train(script, wage=wage), wage) for wage in (200, -50))
    assert high == like(low, 1e-2)


@pytest.mark.parametrize("script", [sac, dreamer], ids=["sac", "dreamer"])
@pytest.mark.parametrize("later", ["rewards", "lengths"])
def test_a_replay_forgets_a_constant_that_turns_out_to_be_none(monkeypatch, script, later):
    """As when a pendulum starts at the bottom, or the first episodes happen to be equally long."""
    paid, honest = [], Dial.step

    def step(self, action):
        self.length = 3 if later == "lengths" and len(paid) >= 12 else 4
        paid.append(0 if later == "rewards" and len(paid) >= 12 else 20 + len(paid) % 2)
        obs, _, *rest = honest(self, action)
        return obs, paid[-1], *rest

    monkeypatch.setattr(Dial, "step", step)
    calls = spy(monkeypatch, script.Replay, "sample")
    train(script, "--no-rescale-rewards")
    for _, batch in calls:
        starts = getattr(batch, "starts", torch.zeros(8, dtype=torch.bool))
        assert set(batch.rewards[~starts].tolist()) <= set(paid) and not batch.rewards[starts].any()
    assert any((batch.rewards >= 20).any() for _, batch in calls)


def test_drawn_rewards_get_their_constants_back_once_lengths_begin_to_differ():
    envs = sac.RawEnvs(sac.Args("Dial-v0", rescale_rewards=False), CPU)
    envs.centring |= {"rewards": [20.0] * 1000, "ends": [300.0] * 1000, "lengths": [4], "offset": 20.0, "bonus": 300.0}
    stored = np.array([21.0, 322]), np.array([False, True])
    assert envs.scaled_rewards(*stored).tolist() == [1, 2]
    envs.note_rewards(np.array([20.0]), np.array([True]), lengths=np.array([3]))
    assert envs.scaled_rewards(*stored).tolist() == [21, 322]


@pytest.mark.parametrize("script", [sac, cql, dreamer], ids=["sac", "cql", "dreamer"])
@pytest.mark.parametrize("pay", [1e-5, 1e6])
def test_rewards_in_any_unit_give_the_weights_of_their_twin(script, pay):
    odd, twin = (checkpoint(train(script, pay=each))["agent"] for each in (pay, 1))
    torch.testing.assert_close(odd, twin, atol=1e-5, rtol=0)


def dataset_rows(*flags, limits=(4, 4), **task):
    store(gym.make("Dial-v0", **task), "dial-v0", limits)
    args = cql.parse_args(["--gym-id", "Dial-v0", "--dataset-id", "dial-v0", "--env-kwargs", json.dumps(task), *flags])
    envs = cql.Envs(args, CPU)
    return torch.column_stack(cql.read_transitions(args, envs)[0]), envs


@pytest.mark.parametrize(
    ("lengths", "limits", "mean"),
    [((4, 4), (4, 2), 0), ((9, 9), (4, 2), 0), ((4, 3), (4, 4), 20), ((9, 3), (3, 3), 20)],
    ids=["the last is cut short", "none terminates", "two lengths", "one outlasts an end"],
)
def test_a_dataset_keeps_its_constant_if_that_pays_for_staying_alive(monkeypatch, lengths, limits, mean):
    honest, lengths = Dial.reset, itertools.cycle(lengths)
    monkeypatch.setattr(
        Dial, "reset", lambda self, **how: setattr(self, "length", next(lengths)) or honest(self, **how)
    )
    assert dataset_rows("--no-rescale-rewards", limits=limits, wage=20.5)[0][:, 3].mean() == pytest.approx(
        mean, abs=0.5
    )


def test_maml_keeps_a_constant_that_pays_for_staying_alive():
    alive = torch.tensor([[[1, 1, 0], [1, 1, 0]], [[1, 1, 1], [1, 0, 0]], [[1, 1, 0], [1, 1, 0]]]).bool()
    rewards = torch.tensor([[[20.0, 21, 0], [21, 20, 0]], [[20, 21, 20], [21, 0, 0]], [[1, 2, 0], [2, 1, 0]]])
    centred = maml.without_constant(rewards, alive)
    assert centred[0].tolist() == [[-0.5, 0.5, 0], [0.5, -0.5, 0]] and torch.equal(centred[1:], rewards[1:])


# ---- The last action and reward


@pytest.mark.parametrize(
    "flags", ["--observe-action --observe-reward --frame-stack 2", "--observe-reward --no-norm-obs"]
)
def test_a_dataset_shows_the_last_action_and_reward_as_play_does(flags):
    stored, envs = dataset_rows("--num-envs", "1", *flags.split(), low=16, high=26, wage=3)
    size = envs.shapes["vector"][0]
    envs.reset()
    envs.obs = envs.observer(envs.vector.reset(seed=0)[0], np.array([True]))
    assert size == (8 if "action" in flags else 3) and envs.obs["vector"][0, -1] == 0
    for row in stored[:4]:
        torch.testing.assert_close(row[:size], envs.obs["vector"][0])
        envs.step(row[None, size : size + 1])


@pytest.mark.parametrize("script", [sac, cql, dreamer, maml], ids=["sac", "cql", "dreamer", "maml"])
def test_the_last_action_and_reward_are_inputs(script):
    weights = checkpoint(train(script, "--observe-action --observe-reward", shape=[9]))["agent"]
    assert any(11 in x.shape for x in weights.values())


@pytest.mark.parametrize("flag", ["--observe-action", "--observe-reward"])
def test_a_model_that_cannot_take_them_says_so(flag):
    for script, shape in ((mbmpo, [2]), (dreamer, [64, 64, 1])):
        with pytest.raises(SystemExit, match=f"{flag} .*drop the flag"):
            train(script, flag, shape=shape)


# ---- Episodes


@pytest.mark.parametrize("script", [cql, maml, mbmpo], ids=["cql", "maml", "mbmpo"])
def test_episodes_that_never_end_are_refused_before_training(monkeypatch, script):
    monkeypatch.setitem(FLAGS, script, FLAGS[script].replace("--max-episode-steps 4", ""))
    monkeypatch.setattr(cql, "LONGEST_EPISODE", 20)
    with pytest.raises(SystemExit, match="give --max-episode-steps"):
        train(script, length=-1)
    assert not list(Path().glob("run*"))


def test_a_score_does_not_wait_for_ever(monkeypatch, capsys):
    monkeypatch.setattr(cql, "LONGEST_EPISODE", 20)
    for length, episodes in ((20, 2), (-1, 0)):
        args = cql.Args("Dial-v0", env_kwargs=json.dumps({"length": length}), hidden_dim=8, num_envs=2)
        envs = cql.Envs(args, CPU)
        cql.score(cql.Agent(args, envs), envs, 1, SimpleNamespace(meters=cql.Meters(CPU), stop_signal=0))
        assert (envs.episodes, "--max-episode-steps" in capsys.readouterr().err) == (episodes, not episodes)


@each_script
def test_the_tasks_measures_are_logged(monkeypatch, script):
    """The measure is the episode's own return, so it must be averaged over the same episodes as that."""
    honest = Dial.step

    def step(self, action):
        self.total = self.total if self.t else 0
        obs, reward, terminated, *_ = honest(self, action)
        self.total += reward
        over = terminated or self.cue > 0.7
        return obs, np.array([reward]), over, False, {"is_success": True, "total": self.total}

    monkeypatch.setattr(Dial, "step", step)
    last = rows(train(script))[-1]
    assert (last["charts/is_success"], last["charts/total"]) == (1, pytest.approx(last["charts/episodic_return"]))
