"""dreamer.py against the equations of arXiv 1912.01603, transcribed a state at a time on torch.distributions."""

import sys
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from core_cases import randomise
from PIL import Image
from platforms import needs
from renderers import need_renderer
from tiny_runs import ROOT, checkpoint, logged, read, spawn
from torch.distributions import Bernoulli, Normal, TanhTransform, kl_divergence
from toy_envs import Counter, Homing, register

from rightnet import dreamer, ppo
from rightnet.tools.play import evaluate, open_loop

TINY = "--deter-dim 5 --stoch-dim 2 --hidden-dim 6 --num-layers 1 --cnn-depth 1 --horizon 3 --batch-size 2 "
TINY += "--batch-length 4 --buffer-size 100 --open-loop-steps 2 --device cpu --threads 1"
RAW = "--no-norm-obs --no-rescale-rewards"


def set_up(flags=""):
    args = dreamer.parse_args(f"{TINY} {flags}".split())
    envs = dreamer.set_up(args, dreamer.RawEnvs)
    envs.shows_true_ends = True
    envs.reset()
    return args, envs, dreamer.Agent(args, envs)


@pytest.fixture
def fixed_noise(monkeypatch):
    """Every draw is 0.7 deviations above its mean, in whatever order they are made."""
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.7))


def normal(x):
    return Normal(x[:2], F.softplus(x[2:]) + 0.1)


def drawn(distribution):
    return distribution.loc + 0.7 * distribution.scale


def transition(rssm, h, z, action):
    h = rssm.gru(F.elu(rssm.inputs(torch.cat([z, action]))), h)
    return h, normal(rssm.prior(h))


def assert_same_gradients(ours, theirs, module):
    torch.testing.assert_close(
        *(torch.autograd.grad(x, module.parameters(), retain_graph=True) for x in (ours, theirs))
    )


@pytest.mark.parametrize("free_share", [0, 0.99, 99])  # 0.99 of the mean KL would hold up some steps' own
def test_the_models_loss_is_equation_10(fixed_noise, free_share):
    args, _, agent = set_up("--kl-scale 0.3 --reward-scale 2")
    model, starts = randomise(agent.model).double(), torch.tensor([[True, False], [False] * 2, [False, True]])
    columns = (torch.randn(3, 2, 3), torch.randn(3, 2, 1), torch.randn(3, 2), torch.tensor([[1, 1], [1, 0], [1, 1]]))
    batch, fit, kl = dreamer.Steps(*(x.double() for x in columns), starts), 0, 0
    for sequence in range(2):
        h, z = torch.zeros(5).double(), torch.zeros(2).double()
        for obs, action, reward, goes_on, start in zip(*(x[:, sequence] for x in batch)):
            h, prior = transition(model.rssm, *(torch.zeros_like(x) if start else x for x in (h, z, action)))
            posterior = normal(model.rssm.posterior(torch.cat([h, model.encoder(obs)])))
            state = torch.cat([h, z := drawn(posterior)])
            fit += Normal(model.decoder(state), 1).log_prob(obs).sum() / 6
            fit += Normal(model.outcome(state)[0], 1).log_prob(2 * reward) / 6
            fit += Bernoulli(logits=model.outcome(state)[1]).log_prob(goes_on) / 6
            kl += kl_divergence(posterior, prior).sum() / 6
    args.free_nats = free_share * kl.item()
    theirs, ours = 0.3 * kl.clamp(min=args.free_nats) - fit, dreamer.model_loss(model, batch, args)[0]
    assert ours.item() == pytest.approx(theirs.item() - 4 * np.log(2 * np.pi) / 2)  # four Gaussians' constants
    assert_same_gradients(ours, theirs, model)


def unsquashed(agent, state):
    mean, spread = agent.actor.layers(state)
    return Normal(5 * (mean / 5).tanh(), F.softplus(spread + 5) + 1e-4)


def papers_return(rewards, discounts, values, lam):
    """Equations 5 and 6, a weighted mean of the k-step returns, with the rewards that follow the state."""

    def k_step(k):
        weights = [torch.stack([torch.ones(()), *discounts[:n]]).prod() for n in range(k + 1)]
        return sum(w * r for w, r in zip(weights, rewards[:k])) + weights[k] * values[k - 1]

    last = len(rewards)
    return (1 - lam) * sum(lam ** (k - 1) * k_step(k) for k in range(1, last)) + lam ** (last - 1) * k_step(last)


@pytest.mark.parametrize("ends", [False, True])
def test_the_actors_and_the_critics_losses_are_equations_7_and_8(fixed_noise, ends):
    args, _, agent = set_up("--gamma 0.9 --return-lambda 0.8 --ent-coef 0.4")
    agent.model.has_seen_an_end.fill_(ends)
    agent, first, continues = randomise(agent).double(), torch.randn(3, 7).double(), torch.tensor([1.0, 0, 1]).double()
    actor_loss = critic_loss = 0
    for state, weight in zip(first, continues):
        states, policy = [state], unsquashed(agent, state)
        slope = TanhTransform().log_abs_det_jacobian(drawn(policy), drawn(policy).tanh())
        actor_loss -= 0.4 * (policy.entropy() + slope) / 3  # the bonus is not the paper's
        for _ in range(3):
            action = drawn(unsquashed(agent, states[-1].detach())).tanh()
            h, prior = transition(agent.core, states[-1][:5], states[-1][5:], action[None])
            states.append(torch.cat([h, drawn(prior)]))
        rewards, logits = zip(*map(agent.model.outcome, states[1:]))
        discounts, values = [0.9 * x.sigmoid() ** ends for x in logits], [agent.critic(x)[0] for x in states[1:]]
        for t in range(3):
            target = papers_return(rewards[t:], discounts[t:], values[t:], 0.8)
            actor_loss -= weight * target / 9
            critic_loss += weight * (agent.critic(states[t].detach())[0] - target.detach()) ** 2 / 2 / 9
            weight = weight * discounts[t].detach()
    ours = dreamer.behaviour_losses(agent, first, continues, args)
    torch.testing.assert_close(ours[:2], (actor_loss, critic_loss))
    assert_same_gradients(ours[0], actor_loss, agent.actor)
    assert_same_gradients(ours[1], critic_loss, agent.critic)


def gathered(flags, steps):
    args, envs, agent = set_up(flags)
    replay, state = dreamer.Replay(args, envs), agent.core.initial_state(args.num_envs)
    for _ in range(steps):
        state = dreamer.play(agent, envs, state, replay, False, dreamer.Stopwatch(envs.device))
    return args, agent, replay, state


def test_the_actors_loss_does_not_reach_the_model_or_the_critic(fixed_noise):
    args, agent, replay, _ = gathered("--learning-rate 0 --actor-lr 0 --critic-lr 0 --max-grad-norm 0", 6)
    dreamer.learn(agent, dreamer.make_optimizers(agent, args), batch := replay.sample(), args)
    loss, states, _ = dreamer.model_loss(agent.model, batch, args)
    losses = loss, *dreamer.behaviour_losses(agent, states.flatten(0, 1), batch.continues.flatten(), args)[:2]
    for own_loss, part in zip(losses, (agent.model, agent.actor, agent.critic)):
        torch.testing.assert_close(
            [x.grad for x in part.parameters()], torch.autograd.grad(own_loss, part.parameters())
        )


def test_acting_and_training_follow_the_same_states(fixed_noise):
    _, agent, replay, state = gathered(f"--max-episode-steps 6 {RAW}", 5)  # four rows of an episode, three of the next
    states, _ = agent.model(replay.read(torch.tensor([0]), torch.tensor([0]), 6))
    torch.testing.assert_close(states[-1], torch.cat([state["h"], state["z"]], 1))


class Clock(Counter):
    action_space = gym.spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(("flags", "goes_on"), [("", 0), ("--max-episode-steps 5", 1)], ids=["terminated", "cut off"])
def test_an_episode_is_stored_whole_with_its_repeats_summed(monkeypatch, flags, goes_on):
    gym_id = register(monkeypatch, Clock, length=5 + goes_on)
    steps = gathered(f"--gym-id {gym_id} {RAW} {flags}", 4)[2].read(torch.tensor([0]), torch.tensor([0]), 6)
    assert steps.obs[:, 0, 0].tolist() == [0, 2, 4, 5, 0, 2]
    assert steps.rewards[:, 0].tolist() == [0, 2, 2, 1, 0, 2]
    assert steps.continues[:, 0].tolist() == [1, 1, 1, goes_on, 1, 1]
    assert steps.starts[:, 0].tolist() == steps.actions[:, 0, 0].eq(0).tolist() == [1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(("steps", "firsts"), [(5, {0, 1, 2}), (20, {13, 14, 15, 16, 17})])
def test_every_sequence_is_drawn_but_none_across_the_write_head(monkeypatch, steps, firsts):
    flags = "--action-repeat 1 --num-envs 2 --buffer-size 16 --batch-size 200"
    times = gathered(f"--gym-id {register(monkeypatch, Clock, length=99)} {RAW} {flags}", steps)[2].sample().obs[..., 0]
    assert times.diff(dim=0).eq(1).all() and set(times[0].tolist()) == firsts


def test_the_open_loop_errors_and_that_the_model_is_not_shown_the_future(monkeypatch):
    gym_id = register(monkeypatch, Clock, length=999)
    _, envs, agent = set_up(f"--gym-id {gym_id} --action-repeat 1 {RAW}")
    run, seen = dreamer.Run(envs.args, envs, agent), []
    agent.model.register_forward_pre_hook(lambda _, x: seen.append(x[0].obs[:, 1, 0].tolist()))
    tags = dreamer.try_model(agent, run, 0)
    times = np.arange(42).reshape(6, 7)
    assert seen == [[7, 8, 9, 10, 11]] and tags["charts/last_frame_error"] == (1 + 4) / 2
    assert tags["charts/mean_frame_error"].item() == pytest.approx(np.square(times[:, 5:] - 20.5).mean())


def test_the_open_loop_error_is_that_of_the_priors_means_under_the_actions_taken(monkeypatch, fixed_noise):
    _, envs, agent = set_up()
    batch, errors = dreamer.play_unseen(randomise(agent), envs, 0), []
    batch.actions.uniform_(-1, 1)
    batch.starts[6, 0] = True  # which leaves the first sequence one step to predict
    for sequence, state in enumerate(agent.model(batch)[0][4]):
        h, z = state[:5], state[5:]
        for t in (5, 6) if sequence else (5,):
            h, prior = transition(agent.core, h, z, batch.actions[t, sequence])
            errors.append(agent.model.decoder(torch.cat([h, z := prior.loc])) - batch.obs[t, sequence])
    monkeypatch.setattr(dreamer, "play_unseen", lambda *_: batch)
    tags = dreamer.try_model(agent, dreamer.Run(envs.args, envs, agent), 0)
    torch.testing.assert_close(tags["charts/open_loop_error"], torch.cat(errors).square().mean())


def test_the_wrong_actions_are_those_of_the_sequence_before(fixed_noise):
    _, envs, agent = set_up()
    batch = dreamer.play_unseen(randomise(agent), envs, 0)
    batch.actions.uniform_(-1, 1)
    batch.starts[6, 0] = True
    errors = open_loop.errors_of(dreamer, agent, batch)
    state = agent.model(batch)[0][4, 3]
    for name, actor in (("open_loop", 3), ("wrong_actions", 2)):
        h, prior = transition(agent.core, state[:5], state[5:], batch.actions[5, actor])
        theirs = (agent.model.decoder(torch.cat([h, prior.loc])) - batch.obs[5, 3]).square().mean()
        torch.testing.assert_close(errors[name][0, 3], theirs)
        assert errors[name].isnan().nonzero().tolist() == [[1, 0]]


def test_evaluate_gives_the_errors_by_steps_ahead(monkeypatch, capsys):
    gym_id = register(monkeypatch, Clock, length=999)
    flags = "--action-repeat 1 --no-norm-obs --total-timesteps 8 --max-episode-steps 40 --run-dir run"
    dreamer.main(f"--gym-id {gym_id} {TINY} {flags}".split())
    words = ["run", "--episodes", "1", "--open-loop", "--open-loop-trials", "2"]
    result = evaluate.evaluate(evaluate.make_parser().parse_args(words))["open_loop"]
    # An episode has 41 observations, so the last of a trial's 42 begins the next one and does not count.
    steps = [(row["steps_ahead"], row["sequences"], row["last_frame_error"]) for row in result["by_step"]]
    assert steps == [(1, 12, 1), (2, 10, 4)]
    assert result["overall"]["last_frame_error"] == pytest.approx((12 * 1 + 10 * 4) / 22)
    evaluate.main(words)
    last_row = capsys.readouterr().out.splitlines()[-1].split()
    assert last_row[:2] == ["all", "12"] and last_row[4] == "2.36"


def test_open_loop_is_refused_without_a_world_model():
    ppo.main(["--total-timesteps", "16", "--num-envs", "2", "--num-steps", "8", "--run-dir", "run"])
    with pytest.raises(SystemExit, match="this run has none: drop the flag"):
        evaluate.main(["run", "--open-loop"])


def test_the_video_shows_truth_imagination_and_difference():
    _, envs, agent = set_up()
    truth, imagined = torch.full((2, 6, 64, 64, 3), 0.5), torch.full((2, 6, 64, 64, 3), -0.5)
    truth[1, 5] = -0.5
    with dreamer.Run(envs.args, envs, agent) as run:
        dreamer.save_video(truth, imagined, run, 7)
    with Image.open(run.folder / "videos/open-loop-000000007.gif") as video:
        video.seek(1)
        corners = np.asarray(video.convert("L"))[::64, ::64]
    assert corners.tolist() == [[255] * 5 + [0], [0] * 6, [0] * 5 + [128]]


SHORT = "--total-timesteps 24 --learning-starts 8 --train-frequency 4 --max-episode-steps 20 --run-dir run"


@needs("dm_control")
def test_a_control_task_is_seen_in_pixels_with_no_display(monkeypatch):
    need_renderer()
    for name in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    flags = f"--gym-id dm_control/walker-walk-v0 {TINY} {SHORT}"
    process = spawn(*flags.split(), program=[sys.executable, ROOT / "dreamer.py"])
    _, err = process.communicate()
    assert process.returncode == 0 and "GLFW" not in err, err
    assert logged("losses/observation_loss")[0] > 100 and logged("charts/last_frame_error")[0] > 1e-4  # it moves
    with Image.open("run/videos/open-loop-000000024.gif") as video:
        assert (video.size, video.n_frames) == ((384, 192), 7)


@needs("dm_control")
def test_a_control_task_without_a_renderer_has_its_state_and_says_so(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")

    def error(*flags):
        program = [sys.executable, ROOT / "dreamer.py", *f"{TINY} {SHORT}".split()]
        return spawn("--gym-id", "dm_control/cartpole-swingup-v0", *flags, program=program).communicate()[1]

    assert "give --obs-type state" in error() and "Traceback" not in error("--obs-type", "state")
    assert read("summary")["status"] == "finished" and read("config")["args"]["free_nats"] == 0


def test_any_task_that_draws_itself_has_pixels(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    _, envs, _ = set_up("--obs-type pixels --frame-stack 2")
    with closing(envs.vector):
        assert envs.shapes == {"image0": (64, 64, 6)} and len(envs.obs["image0"][..., 3:].unique()) > 2


@pytest.mark.long
def test_it_finds_its_way_home_in_imagination(monkeypatch):
    flags = "--action-repeat 1 --total-timesteps 1400 --learning-starts 600 --train-frequency 2 --horizon 10"
    flags += " --deter-dim 32 --stoch-dim 4 --hidden-dim 32 --batch-size 12 --batch-length 11 --kl-scale 0.01"
    flags += " --learning-rate 6e-3 --actor-lr 3e-3 --reward-scale 1 --ent-coef 0.003 --device cpu --run-dir run"
    dreamer.main(["--gym-id", register(monkeypatch, Homing), *flags.split()])
    result = evaluate.evaluate(evaluate.make_parser().parse_args(["run", "--episodes", "50", "--greedy"]))
    assert checkpoint()["agent"]["model.has_seen_an_end"]
    assert result["mean_return"] > -0.4  # random play scores -0.85
