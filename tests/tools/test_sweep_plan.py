"""What a sweep decides before it trains: sizes, flags, folders and commands."""

import json
import re
import shlex
import subprocess
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from made_up_runs import make_run
from platforms import needs_bash, needs_memory_size

from rightnet.stored.architectures import ARCHITECTURES, KNOWN, architecture_of
from rightnet.stored.catalogue import load_script
from rightnet.stored.runs import read_run
from rightnet.tools.sweep import command as sweep
from rightnet.tools.sweep import local as sweep_local
from rightnet.tools.sweep.flags import quote
from rightnet.tools.sweep.jobs import find_job
from rightnet.tools.sweep.plan import open_envs, plan


def planned(command):
    return plan(*sweep.parse_options(shlex.split(command)))


def dry_run(command, capsys):
    assert sweep.main(["--dry-run", "--out", "out", *shlex.split(command)]) == 0
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]


def pretend(job, final=1.0, start=0.0, **summary):
    config = {"script": KNOWN[job.variant.architecture].script, "args": asdict(job.variant.args) | {"seed": job.seed}}
    return make_run(job.folder, final=final, start=start, config=config, summary=summary)


@pytest.mark.parametrize("name", KNOWN)
def test_an_architecture_is_known_by_its_settings(name):
    script, flags = KNOWN[name]
    assert architecture_of(script, asdict(load_script(script).parse_args(["--gym-id", "CartPole-v1", *flags]))) == name


@pytest.mark.parametrize(
    ("command", "target"),
    [
        # The encoder, the LSTM and the two heads: 320 + 33,280 + (4,160 + 130) + (4,160 + 65).
        ("--gym-id CartPole-v1", 42_115),
        ("--gym-id CartPole-v1 --params 3e3", 3000),
        ("--gym-id Hopper-v5 --params 1e5 -- --trxl-num-heads 8 --trxl-num-layers 2 --d-state 64", 100_000),
        ("--gym-id ALE/Pong-v5 --params 3e5", 300_000),
    ],
)
def test_the_real_networks_are_within_five_percent(command, target):
    variants = planned(command)
    assert [variant.architecture for variant in variants] == list(ARCHITECTURES)
    for variant in variants:
        script = variant.script
        agent = script.Agent(script.parse_args([*variant.words, "--no-cuda"]), open_envs(variant))
        assert sum(parameter.numel() for parameter in agent.parameters()) == variant.parameters
        assert abs(variant.parameters / target - 1) <= 0.05
        assert variant.target == target


def test_the_width_sets_the_lstms_size_or_without_matching_everyones():
    lstm, gtrxl = planned("--gym-id CartPole-v1 --archs lstm gtrxl -- --hidden-dim 100")
    assert (lstm.args.hidden_dim, gtrxl.target) == (100, lstm.parameters)
    (gtrxl,) = planned("--gym-id CartPole-v1 --archs gtrxl --no-match-params -- --hidden-dim 100")
    assert (gtrxl.args.hidden_dim, gtrxl.sizes) == (100, None)


def test_flags_go_to_the_scripts_that_have_them_and_the_latest_wins():
    command = "--archs ppo-1 mamba --base-flags '--ent-coef 0.1' --base-flags '--gamma 0.1 --gae-lambda 0.1'"
    command += " --task 'CartPole-v1 --gamma 0.2 --gae-lambda 0.2' -- --gamma=0.3 --d_state 8 --no-norm-adv"
    memoryless, mamba = (variant.args for variant in planned(command))
    assert (memoryless.ent_coef, memoryless.gae_lambda, memoryless.gamma, memoryless.norm_adv) == (0.1, 0.2, 0.3, False)
    assert mamba.d_state == 8


def test_gym_id_chooses_among_the_tasks():
    tasks = "--archs ppo-1 gru --task 'CartPole-v1 --masked-indices 1 --archs gru' --task Acrobot-v1"
    chosen = [(variant.task, variant.architecture) for variant in planned(f"{tasks} --gym-id CartPole-v1 TMaze-v0")]
    assert chosen == [("CartPole-v1 (masked 1)", "gru"), ("TMaze-v0", "ppo-1"), ("TMaze-v0", "gru")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--gym-id CartPol-v1", "did you mean CartPole-v1"),
        ("--total-timesteps 5", "go after --"),
        ("-- --total-timestep 5", "did you mean --total-timesteps"),
        ("-- 5", "belongs to no flag"),
        ("--archs lstm -- --d-state 8", "it is for mamba, mamba2"),
        ("-- --seed 4", "use its --seeds"),
        ("-- --rnn-type gru", "lstm on CartPole-v1: the flags turn it into gru"),
        ("-- --num-minibatches 32", "lstm on CartPole-v1: --num-minibatches 32 does not divide"),
        ("-- --masked-indices 9", "out of range"),
        ("-- --hidden-dim 0", "out of range"),
        ("-- --trxl-num-heads 0", "out of range"),
        ("-- --device cuda:99", "not available"),
        ("--archs mamba2 -- --scan triton", "--scan triton"),
        pytest.param("--archs dqn -- --buffer-size 1e13", "give at most", marks=needs_memory_size),
        ("-- --track --wandb-project-name a/b", "must hold none of"),
        ("--no-match-params -- --hidden-dim 33", "does not divide --trxl-dim"),
        ("--params 5", "no size is within 5%"),
        ("--params 5e4 -- --hidden-dim 8", "would be overruled"),
        ("--params 5e4 --no-match-params", "contradicts"),
        ("--learning-rates 1e-3 1e-4 -- --learning-rate 1", "contradicts"),
        ("--learning-rates 1e-3 1e30", "out of range"),
        ("--learning-rates 1e-3 1e-4 --tuning-seeds 3", "is in --seeds too"),
        ('--task "a \'b"', "mend its quotes"),
        ("--cpus-per-run 2", "is for Ray"),
        ("--archs ppo-1 --ray-address nonsense", "not HOST:PORT"),
        ("--archs ppo-1 --ray-address auto --ray-files ..", "below the working directory"),
    ],
)
def test_bad_input_is_refused_before_any_folder_is_made(command, message):
    with pytest.raises(SystemExit, match=message):
        sweep.main(["--gym-id", "CartPole-v1", *shlex.split(command)])
    assert not list(Path().iterdir())


@pytest.mark.parametrize("word", ["", "a b", "it's", '$(touch x); `id` \\n "*"', "{\n\t'é': \\1\r}\n", "\u2028"])
@needs_bash
def test_a_shell_reads_back_what_was_quoted(word):
    assert len(quote(word).splitlines()) == 1
    assert subprocess.run(["bash", "-c", f"printf %s {quote(word)}"], capture_output=True).stdout == word.encode()


def test_a_dry_run_prints_what_is_left_to_do(capsys):
    command = "--gym-id CartPole-v1 --archs gru --seeds 1 2 3 4 4"
    assert len(dry_run(command, capsys)) == 4
    assert not list(Path().iterdir())
    finished, cut_off, unsaved, new = (find_job(planned(command)[0], seed, Path("out")) for seed in (1, 2, 3, 4))
    pretend(finished)
    (pretend(cut_off, status="interrupted") / "checkpoint.pt").touch()
    pretend(unsaved, status="interrupted")
    assert [words[-3:] for words in dry_run(command, capsys)] == [
        ["2", "--resume", str(cut_off.folder.absolute())],
        ["3", "--run-dir", f"{unsaved.folder.absolute()}-attempt-2"],
        ["4", "--run-dir", str(new.folder.absolute())],
    ]


def test_a_resume_depends_neither_on_spelling_nor_on_where_the_run_began():
    command = "--gym-id CartPole-v1 --archs ppo-1 --no-match-params -- --total-timesteps 2048"
    first = find_job(planned(f"{command} --masked-indices 3,1 --device cpu --save-interval 3")[0], 1, Path("out"))
    first.variant.script.main(first.words())
    (first.folder / "summary.json").unlink()
    again = find_job(planned(f"{command} --masked-indices 1,3 --no-torch-deterministic")[0], 1, Path("out"))
    args = again.variant.script.parse_args(again.words())
    assert (args.resume, args.device, args.save_interval) == (str(first.folder.absolute()), "auto", 50)
    again.variant.script.main([*again.words(), "--threads", "2"])
    assert re.fullmatch(".*threads 1 of .* then .*threads 2 of .*", read_run(first.folder).hardware)


def test_a_run_with_other_settings_is_never_taken_for_finished(capsys):
    command = "--gym-id CartPole-v1 --archs ppo-1 --seeds 1 --"
    folder = pretend(find_job(planned(command)[0], 1, Path("out")))
    assert dry_run(f"{command} --device cpu --save-interval 3", capsys) == []
    for other in ("--gamma 0.9", "--total-timesteps 1e6", "--masked-indices 1"):
        (words,) = dry_run(f"{command} {other}", capsys)
        assert words[-2] == "--run-dir"
        assert not Path(words[-1]).exists()
    config = json.loads((folder / "config.json").read_text())
    config["args"]["gamma"] = 0.5
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=r"holds a run with gamma 0\.5, not 0\.99"):
        dry_run(command, capsys)


def test_the_rate_is_chosen_on_other_seeds(capsys):
    """0.1 has the best run but also a failed one. 0.01 and 0.001 end level, and 0.001 got there sooner."""
    command = "--gym-id CartPole-v1 --archs ppo-1 --seeds 1 1001 --learning-rates 0.1 0.01 0.001 0.0001"
    assert {words[-3] for words in dry_run(command, capsys)} == {"1002", "1003"}
    (contest,) = sweep.plan_contests(*sweep.parse_options(shlex.split(f"{command} --out out")))
    jobs = contest.jobs()
    outcomes = [{"final": 900}, {"status": "failed"}, {"final": 400}, {"final": 600}]
    outcomes += [{"final": 500, "start": 100}] * 2 + [{"final": 700, "start": 700}, {"final": 100}]
    for job, outcome in zip(jobs, outcomes, strict=True):
        pretend(job, **outcome)
    reported = [words[-6:-2] for words in dry_run(command, capsys)]
    assert reported == [["--learning-rate", "0.001", "--seed", seed] for seed in ("1", "1001")]
    (jobs[-1].folder / "summary.json").unlink()  # killed, so that the choice is not known yet
    assert ["rate-tuning" in words[-1] for words in dry_run(command, capsys)] == [True]


def test_cores_and_gpus_are_shared_out(monkeypatch):
    vectors, images = planned("--gym-id CartPole-v1 ALE/Pong-v5 --archs ppo-1 --no-match-params")
    monkeypatch.setattr(vectors.script, "usable_cores", lambda: 12)
    monkeypatch.setattr(sweep_local, "memory_gb", lambda: 64)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert sweep_local.LocalPool([vectors], 100, None).slots == 12
    assert sweep_local.LocalPool([vectors.with_settings(threads=4)], 100, None).slots == 3
    pool = sweep_local.LocalPool([vectors, images], 100, 3)
    assert (pool.place_for(vectors, 0), pool.place_for(images, 0)) == ((1, None), (4, None))

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    atari, images = images, images.with_settings(env_backend="python")
    for gigabytes, slots in ((1, 2), (5, 4), (80, 12)):  # a run takes between 1.67 and 2.5 GB; then the cores run out
        card = SimpleNamespace(total_memory=gigabytes * 1e9)
        monkeypatch.setattr(sweep_local.torch.cuda, "get_device_properties", lambda device, card=card: card)
        assert sweep_local.LocalPool([images], 100, None).slots == slots
    games = sweep_local.LocalPool([atari], 100, None)
    assert (games.slots, games.place_for(atari, 0).words()) == (3, [])  # so that each game gets a thread
    assert games.place_for(atari.with_settings(threads=2), 0).words() == ["--threads", "2"]
    small = sweep_local.LocalPool([vectors], 100, None)
    assert (small.slots, small.place_for(vectors, 0).gpu) == (12, None)
    assert sweep_local.LocalPool([vectors.with_settings(env_workers=3)], 100, None).slots == 4
    pool = sweep_local.LocalPool([images], 100, 3)
    assert [pool.place_for(images, slot).gpu for slot in range(3)] == ["5", "7", "5"]
    assert pool.place_for(images.with_settings(device="cuda:1"), 0).gpu is None


def test_a_sweep_gives_its_runs_the_spans_that_each_would_choose():
    variants = planned("""--archs ppo-1 gru trxl --task 'TMaze-v0 --env-kwargs {\\"length\\":500}'""")
    replayed = [variant.script.parse_args(variant.words) for variant in variants]
    assert [(args.num_envs, args.num_steps) for args in replayed] == [(16, 128), (8, 1024), (8, 1024)]
    assert replayed[2].trxl_memory_length == 512
    assert replayed == [variant.args for variant in variants]
