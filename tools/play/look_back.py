"""How far back does a trained agent look? Score it on the same episodes with 1, 2, 4, ... steps of history, and all."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterator
from contextlib import closing, redirect_stdout
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec
import torch
from gymnasium import spaces

from rightnet.assistant.playing.counters import Counters, keeping_counters
from rightnet.assistant.playing.episodes import UNREACHED_STEP, Episode, Referee, one_episode_each
from rightnet.assistant.playing.generators import own_generators
from rightnet.assistant.playing.order import comes_in_order, spread_out, start_over
from rightnet.assistant.playing.policy import Player, SavedRun, read_run
from rightnet.plumbing.surroundings import seed_torch
from rightnet.stored.architectures import architecture_of, has_core
from rightnet.stored.files import write_together
from rightnet.stored.protocols import MetaLearner, ScriptEnvs, has_memory
from rightnet.stored.runs import LOOK_BACK, Run, read_runs
from rightnet.stored.usage import UsageError, require, translated_errors
from rightnet.tools.report.document import printable
from rightnet.tools.report.groups import compare
from rightnet.tools.report.look_back_record import PICTURE, LookBack, Window, stored_look_back

from .look_back_window import WindowedPlayer

EPISODES, SECONDS = 96, 30.0
SHARE_OF_ONE_PASS = 1 / 8  # of the time; episodes that would take longer are cut off
MOST_BYTES = 2**28  # of the lanes' states and observations, of which a step makes a few copies


class Trial:
    """Plays one episode in each environment. A round's number fixes those episodes, whatever the window."""

    def __init__(
        self, run: SavedRun, envs: ScriptEnvs, greedy: bool, max_steps: int | None, counters: Counters | None = None
    ) -> None:
        """`counters` are those of a task whose episodes come in an order, which starts over for each window."""
        self.script = run.script
        self.envs = envs
        self.counters = counters
        self.agent = Player(run, envs).agent
        self.greedy = greedy
        self.max_steps = max_steps
        settings = vars(envs.args)  # a user's own script may have neither of these
        self.recalled = spaces.flatdim(envs.action_space) if settings.get("observe_action") else 0
        self.recalled += bool(settings.get("observe_reward"))

    def steps(self, window: int | None, number: int) -> Iterator[Referee]:
        """Yields after every step, until each environment's episode has ended."""
        envs = self.envs
        player = WindowedPlayer(self.agent, envs.vector.num_envs, window, envs.args.frame_stack, self.recalled)
        if self.counters:
            start_over(self.script, envs, self.counters)
            spread_out(envs, first=number * envs.args.num_envs)
        with one_episode_each(envs, self.max_steps) as referee:
            envs.reset(UNREACHED_STEP + number)
            seed_torch(envs.args.seed + number)
            while referee.owed.any():
                envs.step(player.act(envs.obs, envs.starts, self.greedy))
                yield referee

    def play(self, window: int | None, number: int, deadline: float = math.inf) -> list[Episode]:
        """No episodes if the deadline passes, since those that have ended by then are the short ones."""
        for referee in self.steps(window, number):
            if referee.owed.any() and monotonic() > deadline:
                return []
        return referee.by_environment()

    def play_first(self, seconds: float) -> list[Episode]:
        """With the whole history. This also sets `max_steps` to as many as fit in `seconds`."""
        began, most = monotonic(), self.max_steps or math.inf
        for taken, referee in enumerate(self.steps(None, 0), 1):
            if taken > 1 and monotonic() - began > seconds:  # the first step may have compiled something
                referee.max_steps = most = min(most, taken + 1)
        self.max_steps = int(min(most, max(taken, taken * seconds / max(monotonic() - began, 1e-9))))
        return referee.by_environment()

    def history(self, episodes: list[Episode]) -> int:
        longest = int(max(episode.length for episode in episodes))
        return longest if has_memory(self.agent) else min(longest, self.envs.args.frame_stack + bool(self.recalled))

    def windows(self, history: int) -> list[int]:
        """1, 2, 4, ... while they are short of the whole history, and fit in memory."""
        state = self.agent.core.initial_state(self.envs.args.num_envs) if has_memory(self.agent) else {}
        lane = sum(part.nbytes for part in [*state.values(), *self.envs.obs.values()])
        longer = [2**power for power in range(1, history.bit_length())]
        return [1, *(steps for steps in longer if steps < history and steps * lane <= MOST_BYTES)]


def play_rounds(trial: Trial, episodes: int, seconds: float) -> dict[int | None, list[Episode]]:
    """The first round takes as many windows as there is time for. A later one counts only if it is whole."""
    deadline = monotonic() + seconds
    played: dict[int | None, list[Episode]] = {None: trial.play_first(SHARE_OF_ONE_PASS * seconds)}
    for window in trial.windows(trial.history(played[None])):
        if not (own := trial.play(window, 0, deadline if window > 1 else math.inf)):
            return played
        played[window] = own
    for number in range(1, math.ceil(episodes / len(played[None]))):
        more = {}
        for steps in played:
            more[steps] = trial.play(steps, number, deadline)
            if not more[steps]:
                return played
        played = {steps: (played[steps] + more[steps])[:episodes] for steps in played}
    return played


def measure_run(
    run: SavedRun, episodes: int, seconds: float, greedy: bool = False, max_steps: int | None = None
) -> LookBack:
    is_meta = isinstance(run.script, MetaLearner)
    require(not is_meta, "an agent of maml.py adapts its weights and has no history to limit: drop --look-back")
    threads = torch.get_num_threads()
    with (
        translated_errors(run.script),
        own_generators(run.args.seed),
        keeping_counters(run.script, run.args) as counters,
    ):
        is_ordered = comes_in_order(run.script, run.args, episodes)
        envs = run.script.set_up(run.args)
        try:
            with closing(envs.vector):
                trial = Trial(run, envs, greedy, max_steps, counters if is_ordered else None)
                played = play_rounds(trial, episodes, seconds)
        finally:
            torch.set_num_threads(threads)
    returns = {steps: [episode.score for episode in own] for steps, own in played.items()}
    was_cut = any(episode.cut_off for own in played.values() for episode in own)
    return LookBack(
        global_step=run.step,
        windows=[Window(steps, own) for steps, own in returns.items() if steps],
        unlimited=returns[None],
        history=trial.history(played[None][: run.args.num_envs]),
        greedy=greedy,
        cut_at=trial.max_steps if was_cut else None,
    )


def store(folder: Path, record: LookBack, run: SavedRun) -> None:
    from rightnet.tools.report import figures  # Matplotlib would slow the start of every `evaluate`

    with figures.drawing():
        name = architecture_of(str(run.checkpoint["script"]), run.checkpoint["args"])
        series = figures.Series(name, name)
        png = figures.as_png(figures.look_back(run.args.gym_id, [(series, record)]))
    try:
        write_together({folder / PICTURE: png, folder / LOOK_BACK: msgspec.json.encode(record)})
    except OSError as error:
        raise UsageError(f"{folder} cannot be written ({error.strerror}): copy the run to a folder that can") from None


def measure(
    folder: Path,
    gym_id: str | None = None,
    core: str | None = None,
    episodes: int = EPISODES,
    seconds: float = SECONDS,
    encoder: str | None = None,
) -> LookBack:
    """Measure a run, and store the result in its folder. `gym_id`, `core` and `encoder` are as for `load_policy`.

    Each window gets at most `episodes`. Keeping to `seconds` costs episodes first, then the longest windows.
    """
    require(episodes >= 1 and seconds > 0, f"{episodes} episodes in {seconds} seconds is no measurement: give more")
    run = read_run(folder, None, gym_id=gym_id, core=core, encoder=encoder, device="cpu")
    with translated_errors(run.script):
        run = run.for_episodes(episodes)
    record = measure_run(run, episodes, seconds)
    store(folder, record, run)
    return record


def best_runs(root: Path) -> Iterator[Run]:
    """On each task, at its largest budget, the best run of the best memory core of an unedited script."""
    comparisons = sorted(compare(read_runs(root)[0], False, []), key=lambda comparison: comparison.steps)
    for comparison in {comparison.task: comparison for comparison in comparisons}.values():
        cores = [entry for entry in comparison.entries if has_core(entry.architecture) and entry.edit is None]
        if best := max(cores, key=lambda entry: entry.final_return.value, default=None):
            playable = [run for run in best.runs if (run.folder / "checkpoint.pt").exists()]
            yield from sorted(playable, key=lambda run: run.final_return)[-1:]


def measure_best(root: Path, gym_ids: Collection[str], cores: Collection[str], seconds: float) -> list[Path]:
    """Measure each task's best run with memory, unless that is stored, in about `seconds` for them all.

    Of users' tasks, cores and encoders, only those in `gym_ids` and `cores` are imported. A run that cannot be measured
    gets a line on standard error. Returns the folders of those that were measured.
    """
    runs = [run for run in best_runs(root) if not stored_look_back(run)]
    measured = []
    deadline = monotonic() + seconds
    for place, run in enumerate(runs):
        named = {name: run.settings.get(name) for name in ("gym_id", "core", "encoder")}
        trusted: Any = {name: value for name, value in named.items() if value in {*gym_ids, *cores}}
        if (share := (deadline - monotonic()) / (len(runs) - place)) <= 0:
            break
        try:
            with redirect_stdout(sys.stderr):
                measure(run.folder, seconds=share, **trusted)
            measured.append(run.folder)
        except (Exception, SystemExit) as error:  # a user's task may raise anything
            print(printable(f"no look-back for {run.folder}: {error}"), file=sys.stderr)
    return measured
