"""How often the verdicts of `advise` err on made-up runs. docs/advise.md gives the rates, which `pytest -s` prints."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from rightnet.stored.runs import Curve, Run, Summary
from rightnet.tools.advise.stages import Contestant
from rightnet.tools.advise.survey import Survey
from rightnet.tools.advise.verdict import Evidence, decide
from rightnet.tools.advise.words import Wording, minutes_to_settle, sentences

TRIES, SEEDS, NOISE = 400, 4, 0.03  # random play returns 0, and a solved task 1; the noise is that of a final return
SEEN = Survey(1e-5, 2000, 20, 20, False, 0.0, 10 * NOISE / 2000**0.5, 2.0, True, False)
PLAIN, STACK, GRU, SEEING = (Contestant(*x, 1e-3) for x in [("ppo-1", 0), ("ppo-4", 0), ("gru", 0), ("gru", 1)])
SECONDS = {PLAIN: 10, STACK: 12, GRU: 20, SEEING: 20}


def steady(level, spread=0.02, takes=0.3):
    """A learner: its level, which differs from seed to seed, and the share of the finals' steps that it takes."""
    return lambda rng: (level + spread * rng.standard_normal(), takes)


def lucky(chance):
    return lambda rng: (float(rng.random() < chance), 0.3)


def made_up(who, learner, length, rng):
    level, takes = learner(rng)
    progress = np.linspace(0.02, 1, 50)
    returns = level * np.minimum(1, progress * length / takes) + NOISE * rng.standard_normal(50)
    steps, final = round(1e5 * length), returns[-1]
    summary = Summary("finished", global_step=steps, episodes=5000, train_seconds=SECONDS[who] * length)
    summary.final_return_std = 10 * NOISE  # a final return is the mean of 100 episodes
    curve, about = Curve(progress * steps, progress, returns), (Path(), who.architecture, "task", {}, 0, "", "", "", {})
    return Run(*about, final, summary, curve, random_return=0.0, random_error=SEEN.random_error)


def evidence(learners, rng, perfect=(), seeds=SEEDS):
    """As five minutes give: four seeds of each finalist, some short trials, and two long runs without memory."""
    learners = dict(zip(SECONDS, learners))
    finals = {who: [made_up(who, x, 1, rng) for _ in range(seeds)] for who, x in learners.items()}
    trials = {who: [made_up(who, x, length, rng) for length in (0.1, 0.1, 0.5)] for who, x in learners.items()}
    control = [made_up(PLAIN, learners[PLAIN], 3, rng) for _ in range(2)]
    trials[PLAIN] += control
    return Evidence(SEEN, finals, trials, control, frozenset(perfect))


IDLE, SOLVES = steady(0, 0), steady(1)
# The four finalists; the true answers; and the least share of tries in which memory must be judged rightly.
WORLDS = {
    "nothing learns": ([IDLE] * 4, "open", False, 0.97),
    "all alike": ([SOLVES] * 4, "no", False, 0.5),
    "all alike, but seeds differ widely": ([steady(1, 0.2)] * 4, "no", False, 0),
    "all solve it on half of the seeds": ([lucky(0.5)] * 4, "no", False, 0),
    "ppo-1 is only slower": ([steady(1, takes=2.5), *[SOLVES] * 3], "no", False, 0),
    "memory is needed": ([IDLE, IDLE, SOLVES, SOLVES], "yes", False, 0.97),
    "memory adds a quarter": ([steady(0.75), steady(0.75), SOLVES, SOLVES], "yes", False, 0.9),
    "cores solve it on half of the seeds": ([steady(0.3), steady(0.3), lucky(0.5), lucky(0.5)], "yes", False, 0.3),
    "cores are slower but better": ([steady(0.5), steady(0.5), *[steady(1, takes=2)] * 2], "yes", False, 0),
    "the reward is needed": ([IDLE, IDLE, IDLE, SOLVES], "yes", True, 0.97),
}


@pytest.mark.parametrize("name", WORLDS)
def test_wrong_verdicts_are_rare_and_plain_ones_are_found(name):
    learners, memory, reward, least_right = WORLDS[name]
    rng = np.random.default_rng(0)
    verdicts = [decide(evidence(learners, rng)) for _ in range(TRIES)]
    answers = Counter(verdict.needs_memory for verdict in verdicts)
    wrong = TRIES - sum(answers[word] for word in {memory, "open"})
    wrong_on_reward = sum(verdict.needs_action_and_reward != reward for verdict in verdicts)
    print(f"\n{name}: {dict(answers)}, wrong on memory {wrong}, on the reward {wrong_on_reward}, of {TRIES}")
    assert answers[memory] >= least_right * TRIES
    assert wrong <= 0.025 * TRIES and wrong_on_reward <= 0.025 * TRIES


def test_a_task_that_all_solve_is_a_no_and_goes_to_the_cheapest():
    verdict = decide(evidence([SOLVES] * 4, np.random.default_rng(0), perfect=SECONDS))
    assert verdict == ("no", "solved", False, PLAIN, PLAIN, True)
    assert minutes_to_settle(verdict, 5, 1) is None


def test_one_good_trial_without_memory_refutes_a_yes():
    rng = np.random.default_rng(0)
    shown = evidence([IDLE, IDLE, SOLVES, SOLVES], rng)
    assert decide(shown).needs_memory == "yes"
    shown.trials[PLAIN].append(made_up(PLAIN, SOLVES, 0.5, rng))
    assert decide(shown).needs_memory == "open"


def test_a_core_that_keeps_its_lead_without_history_shows_no_need_for_memory():
    rng = np.random.default_rng(0)
    shown = evidence([IDLE, IDLE, SOLVES, SOLVES], rng)
    assert decide(shown._replace(history_gain=0.9))[:2] == ("yes", "clear")
    unused = shown._replace(history_gain=0.1)
    assert decide(unused)[:2] == ("open", "unused") and decide(unused).best.architecture == "gru"
    assert "wins as the better network" in sentences(unused, decide(unused), None, [])[0]
    stacked = evidence([IDLE, SOLVES, SOLVES, SOLVES], rng)  # the same network with more frames is ahead too
    assert decide(stacked._replace(history_gain=0.1)).needs_memory == "yes"


def test_two_seeds_are_too_few_and_the_advice_says_how_long_to_run():
    shown = evidence([IDLE, IDLE, SOLVES, SOLVES], np.random.default_rng(0), seeds=2)
    verdict = decide(shown)
    assert (verdict.needs_memory, verdict.best, verdict.converged) == ("open", None, False)
    assert minutes_to_settle(verdict, 5, least=123) == 130 and minutes_to_settle(verdict, 5, least=1) == 20
    assert "--minutes 20" in sentences(shown, verdict, 20, [])[-1]


def test_seeds_that_split_are_counted_and_not_averaged():
    rng = np.random.default_rng(0)
    shown = evidence([IDLE, IDLE, SOLVES, IDLE], rng)
    shown.finals[GRU].append(made_up(GRU, IDLE, 1, rng))
    assert "on 4 of 5 seeds" in sentences(shown, decide(shown), None, [])[0]


def changed(shown, shift=0.0, random_return=0.0):
    """As if a constant were added to each return, and random play scored otherwise."""

    def moved(run):
        curve = run.curve._replace(returns=run.curve.returns + shift)
        return run._replace(final_return=run.final_return + shift, curve=curve, random_return=random_return + shift)

    finals, trials = ({who: [*map(moved, runs)] for who, runs in x.items()} for x in (shown.finals, shown.trials))
    seen = SEEN._replace(random_return=random_return + shift)
    return shown._replace(seen=seen, finals=finals, trials=trials, control=[*map(moved, shown.control)])


@pytest.mark.parametrize("name", WORLDS)
def test_neither_a_constant_nor_a_dearer_mistake_changes_a_verdict(name):
    rng = np.random.default_rng(1)
    for _ in range(20):
        shown = evidence(WORLDS[name][0], rng)
        assert decide(changed(shown, shift=-1000)) == decide(shown)
        assert decide(changed(shown, random_return=-5000)) == decide(changed(shown, random_return=-0.5))


def test_a_lower_cost_is_told_in_the_tasks_units_however_badly_random_play_does():
    shown = evidence([IDLE, IDLE, SOLVES, SOLVES], np.random.default_rng(0))
    for who, finals in {PLAIN: [-9.9, -10, -10, -10.1], GRU: [-8.9, -9, -9, -9.1]}.items():
        shown.finals[who] = [run._replace(final_return=x + 10) for run, x in zip(shown.finals[who], finals)]
    del shown.finals[SEEING], shown.finals[STACK]
    shown = changed(shown, shift=-10, random_return=-500)
    said = sentences(shown, decide(shown), None, [])[0]
    # Each side's variance is 0.02 / 3, and Student's t for 6 degrees is 2.447: 2.447 × √(2 × 0.02 / 3 / 4) = 0.141.
    assert said.startswith("The task needs memory: memory lowers the cost by 1.00 (95% interval 0.859 to 1.14), or 10%")


def test_an_agent_that_loses_on_every_seed_is_not_called_as_good():
    shown = evidence([IDLE, IDLE, SOLVES, SOLVES], np.random.default_rng(0))
    for who, finals in {GRU: [1, 1, 1, 1], SEEING: [0.99, 0.99, 0.99, 0.2]}.items():  # too wide for Welch's test
        shown.finals[who] = [run._replace(final_return=x) for run, x in zip(shown.finals[who], finals)]
    assert "Not clearly worse" not in " ".join(sentences(shown, decide(shown), None, []))


def test_a_longer_run_that_scores_higher_means_that_nothing_has_converged():
    shown = evidence([SOLVES] * 4, np.random.default_rng(0))
    assert decide(shown).converged
    verdict = decide(shown._replace(control=[run._replace(final_return=1.2) for run in shown.control]))
    assert (verdict.needs_memory, verdict.reason, verdict.converged) == ("open", "rising", False)


def test_a_core_whose_curve_is_flat_has_not_converged_if_its_shorter_runs_did_far_worse():
    shown = evidence([IDLE, IDLE, SOLVES, SOLVES], np.random.default_rng(0))
    assert decide(shown).converged
    for who in (GRU, SEEING):
        shown.trials[who] = [run._replace(final_return=0.6) for run in shown.trials[who]]
    verdict = decide(shown)
    assert (verdict.needs_memory, verdict.converged) == ("yes", False)
    assert any("a larger --total-timesteps" in sentence for sentence in sentences(shown, verdict, None, []))


def test_an_open_answer_gives_the_gain_so_far_and_what_the_control_reached():
    shown = evidence([IDLE, IDLE, SOLVES, SOLVES], np.random.default_rng(0))
    shown = shown._replace(control=[run._replace(final_return=0.9) for run in shown.control])
    said = sentences(shown, decide(shown), None, [])[0]
    assert "is open" in said and "At this length, memory raises the return by" in said
    assert said.endswith("With 300,000 steps, ppo-1 reaches 0.900.")


def test_rounding_is_no_learning():
    shown = evidence([IDLE] * 4, np.random.default_rng(0))
    for runs in (*shown.finals.values(), *shown.trials.values(), shown.control):
        runs[:] = [run._replace(final_return=-1 + 1e-15) for run in runs]
    seen = SEEN._replace(random_return=-1, random_error=0)
    assert decide(shown._replace(seen=seen)).reason == "nothing learned"


def test_the_task_is_not_blamed_for_runs_that_were_too_short():
    shown = evidence([IDLE] * 4, np.random.default_rng(0))
    assert "Check that the observation" in Wording(shown, decide(shown)).on_memory()
    for runs in shown.finals.values():
        runs[:] = [run._replace(curve=Curve(*(x[::10] for x in run.curve))) for run in runs]
    assert "100,000 steps are too short" in Wording(shown, decide(shown)).on_memory()


def test_a_curve_of_a_few_points_has_not_levelled_off():
    shown = evidence([SOLVES] * 4, np.random.default_rng(0))
    for runs in shown.finals.values():
        runs[:] = [run._replace(curve=Curve(*(x[::10] for x in run.curve))) for run in runs]
    assert decide(shown)[:2] == ("open", "rising") and not decide(shown).converged


def test_cores_that_win_on_most_seeds_and_lose_on_average_still_show_a_need():
    rng = np.random.default_rng(0)
    shown = evidence([steady(0.8, 0), steady(0.7, 0), SOLVES, SOLVES], rng)
    for who in (GRU, SEEING):
        shown.finals[who][0] = made_up(who, IDLE, 1, rng)
    assert decide(shown).needs_memory == "yes"


def test_a_few_seeds_that_learn_are_not_called_nothing():
    rng = np.random.default_rng(0)
    shown = evidence([IDLE] * 4, rng)
    shown.finals[GRU][0] = made_up(GRU, SOLVES, 1, rng)
    assert decide(shown).reason == "unclear"
