"""`advise`: its look at a task, its schedule on a made-up machine with a made-up clock, and one real start."""

import json
import shlex
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from made_up_runs import make_run, markdown, results
from tiny_runs import ROOT, contents, read

from rightnet import ppo
from rightnet.plumbing import spans
from rightnet.stored.runs import read_run
from rightnet.tools.advise import check as advise_check
from rightnet.tools.advise import clock as advise_clock
from rightnet.tools.advise import command as advise
from rightnet.tools.advise import record as advise_record
from rightnet.tools.advise import report as advise_report
from rightnet.tools.advise import stages
from rightnet.tools.advise import survey as advise_survey
from rightnet.tools.advise.truth import Truth, find_truth
from rightnet.tools.report.command import publish
from rightnet.tools.report.look_back_record import LookBack, Window
from rightnet.tools.sweep import queue as sweep_queue

KNOWN = "rightnet.envs.known_answers:Known"
OWN_TASK = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Task(CartPoleEnv):
    def step(self, action):
        return super().step(action)[0], 0.0, False, False, {}

gym.register("Endless-v0", Task)
"""


def look(*flags):
    return advise_survey.survey(ppo, ppo.parse_args([*flags]), seconds=60)


def test_the_survey_finds_what_a_task_was_built_with():
    seen = look("--gym-id", f"{KNOWN}Largest-v0")
    assert (seen.mean_length, seen.lengths_vary, seen.pays, seen.has_mask) == (16, False, True, False)
    error = (16 * 1 / 3 * 2 / 3 / 2048) ** 0.5  # of a binomial's mean
    assert seen.random_return == pytest.approx(16 / 3, abs=4 * error)
    assert seen.random_error == pytest.approx(error, rel=0.1)
    masked = look("--gym-id", "worker_tasks:Noisy-v0")  # it fails at an illegal action
    assert masked.has_mask and masked.lengths_vary and masked.long_length == 7


def test_a_task_that_never_pays_is_named_and_one_that_never_ends_is_refused(monkeypatch):
    Path("endless_task.py").write_text(OWN_TASK)
    flags = ["--gym-id", "endless_task:Endless-v0"]
    assert "Nothing paid" in look(*flags, "--max-episode-steps=2").describe()
    monkeypatch.setattr(advise_survey, "ENDLESS", 1)
    with pytest.raises(ValueError, match="--max-episode-steps"):
        advise_survey.survey(ppo, ppo.parse_args(flags), seconds=0.01)


@pytest.mark.parametrize(
    ("length", "varies", "rollout", "window", "envs"),
    [(10, False, 64, 16, 16), (40, True, 128, 64, 16), (65, False, 128, 80, 16), (300, False, 512, 304, 8)],
)
def test_the_rollout_and_the_window_span_an_episode(length, varies, rollout, window, envs):
    seen = advise_survey.Survey(1e-5, 100, length, length, varies, 0, 0, 0, True, False)
    assert spans.choose_spans(length, varies, ppo.Args()) == {"num_steps": rollout, "trxl_memory_length": window}
    assert spans.fewer_envs(ppo.Args(), rollout) == envs
    assert "would not show" in advise_survey.describe_spans(seen, 8, None)


def test_a_short_time_halves_a_long_rollout_and_three_times_as_much_lengthens_it():
    seen = advise_survey.Survey(1e-4 - advise.GRU_SECONDS, 100, 500, 500, False, 0, 0, 0, True, False)
    first, plan = SimpleNamespace(args=ppo.Args(), sees_images=False), {"rounds": []}

    def rollout(seconds):
        return advise.fit_rollout(first, seen, plan, SimpleNamespace(total=seconds), slots=1)

    assert rollout(1) == 128  # never less than usual
    assert rollout(500) == 512  # 5M steps are 40 runs of 25 rollouts of 5,000 steps; 8 environments make 4,096
    plan["rounds"] = [{"seconds": 500}]
    assert rollout(1400) == 512 and plan["rounds"]
    assert rollout(1500) == 1024 and not plan["rounds"]


def test_jobs_are_timed_as_the_queue_deals_them():
    assert advise_clock.makespan([5, 1, 1, 4], slots=2) == 6
    assert advise_clock.most_that_fits(lambda count: 1 + 2 * count, 10) == 4


class Machine:
    """Two slots that train at 10,000 steps a second. Only TrXL learns much, and best at thrice the usual rate."""

    slots = 2

    def __init__(self, monkeypatch):
        self.now, self.started, self.stop_at = 0.0, [], None
        self.hangs = lambda job: False
        self.gains = {"trxl": 0.4, "gru": 0.2}
        self.slowness = {}
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep)
        for module in (advise, advise_clock, sweep_queue):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(advise, "open_pool", lambda *_: self)
        seen = advise_survey.Survey(3e-5, 2048, 9, 9, False, 0.5, 0.011, 1.0, True, False)  # the T-maze, at a set speed
        monkeypatch.setattr(advise, "survey", lambda *_: seen)

    def sleep(self, seconds):
        self.now += 5 * seconds
        if self.stop_at and self.now > self.stop_at:
            self.stop_at = None
            signal.raise_signal(signal.SIGINT)

    def start(self, job, slot):
        args, name = job.variant.args, job.variant.architecture
        seconds = args.total_timesteps / 1e4 * self.slowness.get(name, 1)
        at_its_best = (name, args.learning_rate) == ("trxl", 9e-3)
        final = 0.5 + self.gains.get(name, 0) + 0.1 * at_its_best + job.seed % 3 / 1e3
        began, hangs = self.now, self.hangs(job)

        def poll():
            if hangs or self.now < began + seconds:
                return None
            settings = asdict(args) | {"seed": job.seed, "climb": 0.3}
            summary = {"episodes": 1000, "final_return_std": 0.1}
            make_run(job.folder, name, final, seconds, 0.5, 30, summary=summary, **settings)
            return 0

        self.started.append(job)
        step = (lambda: 0) if hangs else (lambda: int(1e4 * (self.now - began)))
        return SimpleNamespace(poll=poll, step=step, stop=lambda: None, kill=lambda: None)

    def advise(self, minutes, more=""):
        line = f"--gym-id TMaze-v0 --minutes {minutes} --out runs --archs gru lstm trxl mamba {more}"
        return advise.main(shlex.split(line))


def test_it_keeps_to_its_time_tunes_equally_and_reports_fresh_seeds(monkeypatch, capsys):
    machine = Machine(monkeypatch)
    assert machine.advise(5) == 0
    assert 0.8 * 300 <= machine.now <= 300
    advice = read("advice", "runs/report")
    assert [advice[key] for key in ("needs_memory", "best", "cheapest", "converged")] == ["yes", "trxl", "trxl", True]
    assert not advice["needs_action_and_reward"] and "--learning-rate 0.009" in advice["command"]
    said = capsys.readouterr().out
    assert advice["sentences"][0] in said and advice["command"] in said
    assert markdown().index("The task needs memory") < markdown().index("Finished runs")

    (plan,) = read("advise", "runs")["plans"].values()
    rungs = [plan["rounds"][0][name]["contestants"] for name in ("first rung", "second rung")]
    rates = {name: sorted(rate for other, _, rate in rungs[0] if other == name) for name, *_ in rungs[0]}
    assert len(rates) == 6 and all(tried == [0.001, 0.003, 0.009] for tried in rates.values())
    assert {name for name, *_ in rungs[1]} == {"ppo-1", "ppo-4", "trxl", "gru"}
    finals, trials = ({job.seed for job in machine.started if (job.root.name == "runs") == x} for x in (True, False))
    assert len(finals) >= 4 and not finals & trials
    assert {row["architecture"] for row in results()} == {"ppo-1", "ppo-4", "trxl"}
    assert ", or 100%." in advice["sentences"][0]
    assert "Only short trials chose trxl over the other cores." in advice["sentences"]


@pytest.mark.parametrize(("one_step", "cut_at", "reason"), [(0.5, None, "clear"), (1, None, "unused"), (1, 4, "clear")])
def test_the_look_back_at_the_winner_can_withdraw_a_yes(monkeypatch, one_step, cut_at, reason):
    record = LookBack(1, [Window(1, [one_step] * 5)], [1.0] * 5, history=9, cut_at=cut_at)
    monkeypatch.setattr(advise_report, "measure", lambda *_, **__: record)
    monkeypatch.setattr(advise_report, "publish", lambda *_, **__: None)
    Machine(monkeypatch).advise(5)
    assert read("advice", "runs/report")["reason"] == reason


def test_it_goes_on_after_a_stop_and_more_minutes_add_to_it(monkeypatch):
    machine = Machine(monkeypatch)
    machine.stop_at = 150
    monkeypatch.setattr(advise_report, "publish", lambda *_, **__: None)  # it takes seconds, so only the end has one
    with pytest.raises(SystemExit, match="130"):
        machine.advise(5)
    machine.advise(5)
    assert 0.8 * 300 <= machine.now <= 300
    assert len({job.folder for job in machine.started}) == len(machine.started)  # nothing was trained twice

    before, count = contents("runs/TMaze-v0"), len(machine.started)
    seeds = sum("/ppo-1-" in folder for folder in read("advice", "runs/report")["finals"])
    machine.advise(5)
    assert len(machine.started) == count
    monkeypatch.setattr(advise_report, "publish", publish)
    machine.advise(10)
    assert 0.8 * 600 <= machine.now <= 600
    assert contents("runs/TMaze-v0").items() > before.items() and int(results()[0]["seeds"]) > seeds >= 4


def test_a_run_that_hangs_is_named_and_the_rest_give_the_answer_beside_the_baseline(monkeypatch):
    machine = Machine(monkeypatch)
    machine.hangs = lambda job: (job.variant.architecture, job.seed) == ("ppo-4", 2)
    assert machine.advise(5, "--baseline 0.75") == 1
    assert machine.now <= 300
    advice = read("advice", "runs/report")
    assert (advice["needs_memory"], advice["best"]) == ("yes", "trxl")
    assert "crashed or hung, and are not counted: ppo-4 on seed 2." in advice["sentences"][-1]
    assert any(x.startswith("Your baseline is 0.750: trxl is ahead by 0.25") for x in advice["sentences"])
    assert {row["baseline"] for row in results()} == {"0.75"}


def test_a_plan_from_before_cores_were_noted_is_continued():
    earlier = advise_record.Record(Path("out"), {"seed": 1})
    Path("out").mkdir()
    earlier.save(seconds=60)
    today = advise_record.Record(Path("out"), {"seed": 1, "cores": {"mine:Core": "abc"}})
    assert today.plan["seconds"] == 60
    today.save(seconds=70)
    assert advise_record.Record(Path("out"), {"seed": 1, "cores": {"mine:Core": "edited"}}).plan["seconds"] == 0


def test_too_little_time_gives_an_open_answer_and_a_time_that_may_do(monkeypatch):
    Machine(monkeypatch).advise(0.02)
    advice = read("advice", "runs/report")
    assert (advice["needs_memory"], advice["best"], advice["converged"]) == ("open", None, False)
    assert advice["minutes_to_settle"] >= 1 and f"--minutes {advice['minutes_to_settle']}" in markdown()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--total-timesteps 5", "go after --"),
        ("--archs dqn", "use the sweep"),
        ("--archs ppo-1", "names no core"),
        ("-- --observe-reward", "tries --observe-reward itself"),
        ("-- --learning-rat 1", "did you mean --learning-rate"),
        ("--gym-id CartPol-v1", "did you mean CartPole-v1"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(line, message):
    with pytest.raises(SystemExit, match=message):
        advise.main(["--gym-id", "CartPole-v1", *line.split()])
    assert not Path("runs").exists()


def test_a_real_start_trains_in_a_warm_process_and_its_command_repeats_a_final_run(monkeypatch):
    """Whatever the machine's speed, the schedule is the same: the runs are capped, and so are the seeds."""
    monkeypatch.setattr(advise, "WORTH_A_ROUND", 1)
    monkeypatch.setattr("rightnet.tools.advise.stages.MOST_SEEDS", 0)
    monkeypatch.setattr("rightnet.tools.advise.stages.FIELDS", [(3, 3)])
    flags = "--total-timesteps 3072 --learning-rate 0.01"
    assert advise.main(f"--gym-id {KNOWN}Largest-v0 --minutes 20 --archs gru --jobs 1 -- {flags}".split()) == 0
    advice = read("advice", "runs/advice/report")
    assert advice["needs_memory"] != "yes" and len(advice["finals"]) == 12
    subprocess.run([*shlex.split(advice["command"]), "--seed=3", "--run-dir=again"], check=True)
    finals = [Path("runs/advice", folder) for folder in advice["finals"] if folder.endswith("seed-3")]
    assert read("summary", "again")["final_return"] in [read("summary", folder)["final_return"] for folder in finals]


def test_a_task_that_fails_in_training_ends_it_with_the_cause():
    kwargs = json.dumps({"fault": "raises", "at": 20})
    flags = ["--gym-id=worker_tasks:Noisy-v0", "--minutes=20", "--archs=gru", "--jobs=1", "--", "--env-kwargs", kwargs]
    environment = {"PYTHONPATH": str(ROOT / "tests/support")}
    ended = subprocess.run([sys.executable, ROOT / "scripts/advise.py", *flags], env=environment, capture_output=True)
    assert ended.returncode == 1 and b"no such valve" in ended.stderr


def test_the_check_counts_a_false_need_or_a_missed_one_as_wrong():
    def judged(memory, reward, *known):
        return advise_check.judge({"needs_memory": memory, "needs_action_and_reward": reward}, *known)

    assert [judged("yes", True, "yes", True), judged("open", False, "open", False)] == ["right"] * 2
    assert judged("open", False, "yes", True) == "open"
    wrong = [("no", False, "open", False), ("yes", False, "yes", True), ("open", True, "no", False)]
    assert [judged(*case) for case in wrong] == ["wrong"] * 3


@pytest.mark.parametrize("random_return", [-1000, -7000, -1e6])
def test_the_cost_of_random_play_decides_neither_the_order_of_trials_nor_who_sees_the_reward(random_return):
    seen = advise_survey.Survey(3e-5, 2048, 64, 64, False, random_return, 1, None, True, False)

    def trial(name, final, climb):
        folder = make_run(name, "gru", final, start=random_return, climb=climb, summary={"final_return_std": 150})
        return [read_run(folder)]

    early, better = trial("early", -890, climb=0.1), trial("better", -836, climb=0.5)
    assert stages.progress_of(better, seen) > stages.progress_of(early, seen)
    blind, seeing = (stages.Contestant("gru", sees, 0.003) for sees in (False, True))
    assert stages.reward_may_help({blind: early, seeing: better}, seen)
    assert not stages.reward_may_help({blind: early, seeing: trial("level", -880, climb=0.1)}, seen)


def test_the_truth_needs_a_lead_on_every_seed_and_of_over_a_twentieth():
    def needs_memory(plain, gru, **others):
        return Truth({"ppo-1": plain, "gru": gru, **others}, None).needs_memory()

    assert needs_memory([-110, -108], [-100, -100])
    assert not needs_memory([-105, -104], [-100, -100])
    assert not needs_memory([-200, -99], [-100, -100])
    assert not needs_memory([-110, -108], [-100, -100], **{"advised=ppo-1": [-101, -102]})


def test_the_truth_trains_the_advised_command_twenty_times_as_long():
    command = "python ppo.py --gym-id CartPole-v1 --hidden-dim 24 --num-steps 8 --total-timesteps 128"
    truth = find_truth("CartPole-v1", {"best": "ppo-1", "command": command}, [], [7], Path("long"))
    assert truth.advised == "advised=ppo-1" and [*map(len, truth.returns.values())] == [1, 1]
    settings = [read("config", path.parent)["args"] for path in Path("long").rglob("config.json")]
    assert [(x["total_timesteps"], x["seed"]) for x in settings] == [(2560, 7)] * 2
    assert sum((x["hidden_dim"], x["num_steps"]) == (24, 8) for x in settings) == 1


def test_of_cores_that_are_level_the_cheaper_gets_the_finals_and_a_short_time_keeps_the_field_small(monkeypatch):
    machine = Machine(monkeypatch)
    machine.gains = {"trxl": 0.42, "gru": 0.4}
    machine.slowness = {"trxl": 3}
    machine.advise(5, "-- --learning-rate 0.003")
    assert {row["architecture"] for row in results()} == {"ppo-1", "ppo-4", "gru"}
    finals = [job for job in machine.started if job.root.name == "runs"]
    assert min(job.variant.args.total_timesteps for job in finals) >= 130_000  # 60% of 600 s, in 22 runs' worth
