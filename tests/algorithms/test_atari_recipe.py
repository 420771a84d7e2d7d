"""The parts of PPO's preset for Atari: Muon, the steered rate, the norms, the skip connection and bfloat16."""

import math

import pytest
import torch
from architectures import ARCHITECTURES
from tiny_runs import TINY, checkpoint, logged, read, resume, same_weights, train

from rightnet import ppo, ppo_lstm, ppo_mamba
from rightnet.tools.play import evaluate

ATARI = ["--gym-id", "ALE/Breakout-v5"]
needs_bfloat16 = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="the CPU has no bfloat16")


def make_agent(script, *flags):
    args = script.parse_args([*TINY, *flags])
    return args, script.Agent(args, script.Envs(args, torch.device("cpu")))


@pytest.mark.parametrize("shape", [(40, 100), (100, 40)])
def test_orthogonalise_keeps_the_directions_and_evens_their_sizes(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    sizes = u.T @ ppo.orthogonalise(u * torch.logspace(3, 1, 40) @ v) @ v.T  # they differ a hundredfold
    assert (sizes - sizes.diag().diag()).abs().max() < 1e-3
    assert 0.65 < sizes.diag().min() < sizes.diag().max() < 1.25


def test_muon_is_torchs_for_matrices_and_adam_for_the_rest():
    shapes = (48, 32), (32, 4, 3, 3), (48,), (4, 64)
    ours = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    theirs = [torch.zeros(shape, requires_grad=True) for shape in ((48, 32), (32, 36), *shapes[2:])]
    muon = ppo.Muon(ours, 0.01, fused=True, bfloat16=False)
    # torch's makes an entry move by a fifth of its rate, and rounds to bfloat16.
    references = [
        torch.optim.Muon(theirs[:2], 0.05, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(theirs[2:], 0.01),
    ]
    for _ in range(4):
        for our, their in zip(ours, theirs):
            our.grad = torch.randn_like(our)
            their.grad = our.grad.view(their.shape).clone()
        for optimizer in (muon, *references):
            optimizer.step()
    for our, their, tolerance in zip(ours, theirs, (0.03, 0.03, 1e-5, 1e-5)):
        assert (our.flatten() - their.flatten()).norm() < tolerance * their.norm()


def test_the_rate_is_throttled_by_the_kl_but_never_raised_above_its_schedule():
    args, agent = make_agent(ppo_mamba, "--learning-rate", "0.01", "--mamba-lr-scale", "0.25")
    optimizer = ppo_mamba.make_optimizer(agent, args)

    def rates_after(*kls):
        for kl in kls:
            ppo_mamba.steer(optimizer, kl, 0.02)
        ppo_mamba.anneal(optimizer, 0.5, args)
        return [group["lr"] for group in optimizer.param_groups]

    assert rates_after(0.001) == pytest.approx([0.005, 0.00125])
    assert rates_after(0.02 * 1.25**4) == pytest.approx([0.004, 0.001])
    assert rates_after(0.02) == pytest.approx([0.004, 0.001])
    assert rates_after(100)[0] == pytest.approx(0.0028)  # one wild update takes 0.3 of it at most
    assert rates_after(0.02 / 1.1**4)[0] == pytest.approx(0.00308)
    assert rates_after(0)[0] == pytest.approx(0.003696)
    assert rates_after(*[1] * 500)[0] == pytest.approx(0.00005)  # from which it can still recover
    assert rates_after(*[0] * 100)[0] == pytest.approx(0.005)


def test_a_resumed_run_keeps_its_throttle_and_muons_momentum():
    train("--muon", "--hidden-dim", "32", "--steer-kl", "1e-30", "--no-anneal-lr", "--update-epochs", "2")
    stored = checkpoint()["optimizer"]["state"]
    assert any(state.keys() == {"step", "exp_avg"} and state["exp_avg"].any() for state in stored.values())
    resume("--total-timesteps", "32")
    rates = logged("charts/learning_rate")
    assert [rate / rates[0] for rate in rates] == pytest.approx([1, 0.7, 0.49, 0.343])


def test_every_architecture_has_the_same_encoder_and_heads_on_atari():
    outside = []
    for script, flags in (ARCHITECTURES[name] for name in ARCHITECTURES if name != "ppo-4"):
        args = script.parse_args([*ATARI, *flags, "--num-envs=1", "--device=cpu"])
        agent = script.Agent(args, script.Envs(args, torch.device("cpu")))
        outside.append({name: x.shape for name, x in agent.state_dict().items() if not name.startswith("core.")})
    assert {"encoder.norm.weight", "norm.weight"} <= outside[0].keys()
    assert all(shapes == outside[0] for shapes in outside)


def test_a_lower_rate_for_mambas_core_follows_the_runs_rate_unless_it_is_given():
    for flags, scale in ((["--learning-rate=1e-4"], 0.25), (["--learning-rate=1e-4", "--mamba-lr=2e-4"], 2)):
        assert make_agent(ppo_mamba, *ATARI, *flags)[1].core.lr_scale == scale


@pytest.mark.parametrize("rnn_type", ["lstm", "gru"])
def test_the_skip_connection_adds_the_input(rnn_type):
    plain, skipping = (
        make_agent(ppo_lstm, f"--rnn-type={rnn_type}", flag)[1].core for flag in ("--no-rnn-skip", "--rnn-skip")
    )
    skipping.load_state_dict(plain.state_dict())
    inputs = torch.randn(2, 5, 8), plain.initial_state(2), torch.zeros(2, 5, dtype=torch.bool)
    (y, state), (skipped, same_state) = plain(*inputs), skipping(*inputs)
    torch.testing.assert_close((skipped, same_state), (y + inputs[0], state))


@pytest.mark.parametrize("flags", ["--rnn-skip", "--rnn-skip --rnn-hidden-dim 5 --num-layers 2", "--layer-norm"])
def test_they_act_as_they_train_on_vectors_too(flags, capsys):
    train(*flags.split())
    assert read("summary")["max_logprob_drift"] < 1e-5 and "warning" not in capsys.readouterr().err


@needs_bfloat16
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("channels", [1, 4])
def test_bfloat16_rounds_an_image_alike_in_any_batch(channels, threads):
    torch.set_num_threads(threads)
    rounded, plain = ppo.RoundedConvNet((84, 84, channels)), ppo.ConvNet((84, 84, channels))
    plain.load_state_dict(rounded.state_dict())
    images = torch.randint(256, (64, 84, 84, channels), dtype=torch.uint8)
    features = rounded(images)
    assert 1e-4 < (features - plain(images)).norm() / features.norm() < 2e-2
    with torch.inference_mode():
        for size in (1, 2, 16):
            assert torch.equal(rounded(images[:size]), features[:size])


def test_without_the_instructions_bfloat16_changes_nothing(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    train(*ATARI, "--hidden-dim=32")
    train(*ATARI, "--hidden-dim=32", "--no-bfloat16", folder="plain")
    assert same_weights("run", "plain")


def test_a_run_may_drop_bfloat16_when_it_resumes_and_is_evaluated(capsys):
    train(*ATARI, "--hidden-dim=32", "--max-episode-steps=5")
    resume("--no-bfloat16", "--total-timesteps=24")
    assert read("summary")["global_step"] == 24 and math.isfinite(read("summary")["max_logprob_drift"])
    capsys.readouterr()
    evaluate.main(["run", "--episodes", "1", "--json"])
    assert '"lengths": [5]' in capsys.readouterr().out.replace("\n", "").replace("  ", "")


def test_starting_from_a_run_without_them_names_the_flags(capsys):
    train(folder="source")
    with pytest.raises(SystemExit, match="give --layer-norm False"):
        train("--init-from", "source", "--layer-norm")
    train("--init-from", "source", "--rnn-skip")
    assert "had --rnn-skip False, so here its weights compute another policy" in capsys.readouterr().err
