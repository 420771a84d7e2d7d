"""Score a trained agent on fresh episodes, with a 95% interval.

    python scripts/evaluate.py RUN_DIR --episodes 100

An agent of maml.py is scored on held-out tasks instead, after it has adapted to each.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rightnet.assistant.playing.episodes import Episode, play_episodes, play_new_tasks, success_rate
from rightnet.assistant.playing.policy import SavedRun
from rightnet.assistant.playing.video import check_filming, film
from rightnet.plumbing.logger import show_return
from rightnet.stored.protocols import Json, MetaLearner, ScriptArgs
from rightnet.stored.secrets import without_secrets
from rightnet.stored.settings import digest, portable
from rightnet.stored.usage import UsageError, count, translated_errors
from rightnet.tools.report import look_back_record
from rightnet.tools.report.intervals import share_interval, student_mean

from . import look_back, open_loop
from .command_line import BEST_HELP, add_code_flags, as_command, open_run


def summarise(episodes: list[Episode]) -> Json:
    returns = [episode.score for episode in episodes]
    lengths = [episode.length for episode in episodes]
    mean = student_mean(returns)
    rate = success_rate(episodes)
    is_share = rate is not None and 0 <= rate <= 1
    return {
        "episodes": len(episodes),
        "mean_return": mean.value,
        "ci95": mean.bounds,
        "std_return": float(np.std(returns, ddof=1)) if len(returns) > 1 else None,
        "mean_length": float(np.mean(lengths)),
        "success_rate": rate,
        "success_ci95": [*map(float, share_interval(rate, len(episodes)))] if is_share else None,
        "cut_off": sum(episode.cut_off for episode in episodes),
        "returns": returns,
        "lengths": lengths,
    }


def score(run: SavedRun, options: argparse.Namespace) -> Json:
    if not isinstance(run.script, MetaLearner):
        run = run.for_episodes(options.episodes, options.num_envs)
        episodes = play_episodes(run, options.episodes, options.greedy, options.max_steps, lanes=options.num_envs)
        return summarise(episodes)
    if options.max_steps:
        raise UsageError("--max-steps has no use for maml.py, whose episodes all have a time limit: drop the flag")
    before, after = play_new_tasks(run, options.episodes, options.greedy)
    gain = student_mean([new.score - old.score for old, new in zip(before, after)])
    adaptation = {"unadapted": summarise(before), "adaptation_delta": gain.value, "adaptation_delta_ci95": gain.bounds}
    return summarise(after) | adaptation


def record_video(run: SavedRun, options: argparse.Namespace) -> str:
    run = run.with_args(device="cpu")
    check_filming(run.script, run.args)
    manner = "-greedy" if options.greedy else ""
    if not is_own_task(run):  # its film must not replace that of another
        manner += f"-task-{digest(task_of(run.args))[:8]}"
    path = options.run_dir / "videos" / f"evaluation-{run.step:09d}-seed-{options.seed}{manner}.mp4"
    try:
        film(run, path, options.video_seconds, options.greedy, max_steps=options.max_steps)
    except OSError as error:
        raise UsageError(f"{path} cannot be written ({error}): copy the run to a folder that can be") from None
    return str(path)


def measure_look_back(run: SavedRun, options: argparse.Namespace) -> Json:
    """It is stored for the report only if it is of the run's own task and latest weights."""
    episodes = max(options.episodes, look_back.EPISODES)
    run = run.for_episodes(episodes, options.num_envs)
    record = look_back.measure_run(run, episodes, options.look_back_seconds, options.greedy, options.max_steps)
    is_stored = is_own_task(run) and not options.best
    if is_stored:
        look_back.store(options.run_dir, record, run)
    needed = record.needed()
    means = record.means().items()
    return {
        "windows": [{"steps": steps, "mean_return": mean.value, "ci95": mean.bounds} for steps, mean in means],
        "episodes": len(record.unlimited),
        "steps_needed": needed[1] if needed else None,
        "finding": look_back_record.sentences(record),
        "figure": str(options.run_dir / look_back_record.PICTURE) if is_stored else None,
    }


def task_of(args: ScriptArgs) -> Json:
    keywords = json.loads(without_secrets(args.env_kwargs))
    limit, seed = args.max_episode_steps, vars(args).get("task_seed")
    return {"id": args.gym_id.removeprefix("rightnet.envs:"), "keywords": keywords, "limit": limit, "seed": seed}


def is_own_task(run: SavedRun) -> bool:
    saved = run.script.saved_args(run.checkpoint)
    return task_of(run.args) == task_of(portable(saved, seed=run.args.seed))


def evaluate(options: argparse.Namespace) -> Json:
    run = open_run(options, "seed", "task_seed", "device", "threads", "max_episode_steps", "best")
    with translated_errors(run.script):
        run.script.find_task(run.args.gym_id)  # an unknown task is no fault of the renderer's
        result = {
            "gym_id": run.args.gym_id,
            "script": str(run.checkpoint["script"]),
            "global_step": run.step,
            "seed": options.seed,
            "greedy": options.greedy,
            "best": options.best,
            "video": record_video(run, options) if options.video else None,  # before the scores, as it may fail
        }
        if options.open_loop:
            result["open_loop"] = open_loop.measure_run(run, options.open_loop_trials)
        result |= score(run, options)
    if options.look_back:
        result["look_back"] = measure_look_back(run, options)
    return result


def interval(bounds: list[float] | None, show: Callable[[float], str] = show_return) -> str:
    return "(95% interval {} to {})".format(*map(show, bounds)) if bounds else "(no interval)"


def describe_look_back(result: Json) -> list[str]:
    lines = [f"steps of history, and mean_return over {result['episodes']} episodes:"]
    for window in result["windows"]:
        lines.append(
            f"{window['steps'] or 'all':>6} {show_return(window['mean_return']):>10} {interval(window['ci95'])}"
        )
    figure = result["figure"] or "none, as this is not the task of the run, or not its latest weights"
    return [*lines, result["finding"], f"figure: {figure}"]


def describe(result: Json) -> str:
    manner = [words for key, words in (("greedy", "greedy"), ("best", "the best weights")) if result[key]]
    unit = "held-out tasks" if "unadapted" in result else "episodes"
    lines = [
        ", ".join([result["gym_id"], f"{result['script']} at step {result['global_step']:,}", *manner]),
        f"mean_return {show_return(result['mean_return'])} {interval(result['ci95'])}, {unit} {result['episodes']}, "
        f"mean_length {result['mean_length']:.1f}",
    ]
    if result["success_rate"] is not None:
        bounds = interval(result["success_ci95"], "{:.2f}".format)
        lines.append(f"success_rate {result['success_rate']:.2f} {bounds}")
    if "unadapted" in result:
        gain = f"{show_return(result['adaptation_delta'])} {interval(result['adaptation_delta_ci95'])}"
        lines.append(f"before adapting {show_return(result['unadapted']['mean_return'])}, adaptation_delta {gain}")
    if result["cut_off"]:
        lines.append(f"--max-steps cut off {result['cut_off']} of them")
    if "look_back" in result:
        lines += describe_look_back(result["look_back"])
    if "open_loop" in result:
        lines += open_loop.describe(result["open_loop"])
    if result["video"]:
        lines.append(f"video: {result['video']}")
    return "\n".join(lines)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="the folder of a run of any script")
    add("--episodes", type=count, default=10, metavar="N", help="whole episodes, Atari games or MAML tasks (10)")
    add("--best", action="store_true", help=BEST_HELP)
    add("--greedy", action="store_true", help="take the best action instead of drawing one")
    cutting = "cut an episode off after N steps; it counts with its score (without it, an endless one is an error)"
    add("--max-steps", type=count, metavar="N", help=cutting)
    add("--max-episode-steps", type=count, metavar="N", help="replaces the task's time limit")
    add("--seed", type=int, default=0, help="fixes the episodes and the drawn actions (0)")
    add("--task-seed", type=int, metavar="N", help="for what the task's constructor draws, in place of the run's")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    add("--video", action="store_true", help="also film the agent, into videos/ in the run folder")
    add("--video-seconds", type=count, default=300, metavar="N", help="the longest that the film may last (300)")
    add("--look-back", action="store_true", help="also score it with only the last 1, 2, 4, ... steps of history")
    add("--look-back-seconds", type=count, default=60, metavar="N", help="about the longest that this may take (60)")
    add("--open-loop", action="store_true", help="Dreamer: also the error of its predictions at each step ahead")
    add("--open-loop-trials", type=count, default=10, metavar="N", help="trials of six sequences for this (10)")
    batch = "environments at a time; MAML keeps its own (16, but of your own task no more than the run had)"
    add("--num-envs", type=count, metavar="N", help=batch)
    add("--device", default="cpu", help="cpu, mps, cuda, cuda:N or auto (cpu)")
    add("--threads", type=count, metavar="N", help="CPU threads (one for vectors, up to eight for images)")
    add_code_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    options = make_parser().parse_args(argv)
    with as_command(if_interrupted="no result, since the episodes that have ended are the short ones"):
        result = evaluate(options)
    print(json.dumps(result) if options.json else describe(result))
