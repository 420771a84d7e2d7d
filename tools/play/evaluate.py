"""Score a trained agent on fresh episodes, with a 95% interval.

    python scripts/evaluate.py RUN_DIR --episodes 100

An agent of maml.py is scored on held-out tasks instead, after it has adapted to each.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np

from rightnet.assistant.playing.episodes import Episode, play_episodes, play_new_tasks, success_rate
from rightnet.assistant.playing.policy import SavedRun, read_run
from rightnet.assistant.playing.video import check_filming, film
from rightnet.stored.protocols import (
    Json,
    MetaLearnerOf,
)
from rightnet.stored.usage import UsageError, count, require, translated_errors
from rightnet.tools.report import look_back_record
from rightnet.tools.report.intervals import student_t, wilson

from . import look_back, open_loop


def summarise_adaptation(before: list[Episode], after: list[Episode]) -> Json:
    gains = summarise([new._replace(score=new.score - old.score) for old, new in zip(before, after)])
    delta = {"adaptation_delta": gains["mean_return"], "adaptation_delta_ci95": gains["ci95"]}
    return summarise(after) | {"unadapted": summarise(before)} | delta


def summarise(episodes: list[Episode]) -> Json:
    returns, lengths, cut_off, _ = map(list, zip(*episodes))
    count, mean, deviation, interval = len(returns), float(np.mean(returns)), None, None
    if count > 1:
        deviation = float(np.std(returns, ddof=1))
        margin = student_t(count - 1) * deviation / math.sqrt(count)
        interval = [mean - margin, mean + margin]
    rate = success_rate(episodes)
    return {
        "episodes": count,
        "mean_return": mean,
        "ci95": interval,
        "std_return": deviation,
        "mean_length": float(np.mean(lengths)),
        "success_rate": rate,
        "success_ci95": list(wilson(rate, count)) if rate is not None and 0 <= rate <= 1 else None,
        "cut_off": sum(cut_off),
        "returns": returns,
        "lengths": lengths,
    }


def record_video(run: SavedRun, step: int, options: argparse.Namespace) -> str:
    run = run._replace(args=replace(run.args, device="cpu"))
    name = f"evaluation-{step:09d}-seed-{options.seed}{'-greedy' * options.greedy}.mp4"
    path = options.run_dir / "videos" / name
    check_filming(run.script, run.args)
    try:
        film(run, path, options.video_seconds, options.greedy, max_steps=options.max_steps)
    except OSError as error:
        raise UsageError(f"{path} cannot be written ({error}): copy the run to a folder that can be") from None
    return str(path)


def measure_look_back(run: SavedRun, options: argparse.Namespace) -> Json:
    """It is stored for the report only if it is of the run's own task."""
    episodes = max(options.episodes, look_back.EPISODES)
    run = run._replace(args=replace(run.args, num_envs=min(options.num_envs, episodes)))
    record = look_back.measure_run(run, episodes, options.look_back_seconds, options.greedy, options.max_steps)
    if is_stored := is_own_task(run) and not getattr(options, "best", False):  # a report is of the latest weights
        look_back.store(options.run_dir, record, run)
    returns = [(window.steps, window.returns) for window in record.windows]
    means = [(steps, look_back_record.mean_of(own)) for steps, own in [*returns, (None, record.unlimited)]]
    return {
        "windows": [
            {"steps": steps, "mean_return": mean, "ci95": None if low is None else [low, high]}
            for steps, (mean, low, high) in means
        ],
        "episodes": len(record.unlimited),
        "steps_needed": (record.needed() or (None, None))[1],
        "finding": look_back_record.sentences(record),
        "figure": str(options.run_dir / look_back_record.PICTURE) if is_stored else None,
    }


def is_own_task(run: SavedRun) -> bool:
    saved = run.script.saved_args(run.checkpoint)
    tasks = [
        (args.gym_id.removeprefix("rightnet.envs:"), json.loads(args.env_kwargs), args.max_episode_steps)
        for args in (saved, run.args)
    ]
    return tasks[0] == tasks[1]


def evaluate(options: argparse.Namespace) -> Json:
    names = ("seed", "device", "threads", "gym_id", "core", "env_kwargs", "max_episode_steps", "best")
    changes: Json = {name: getattr(options, name, None) for name in names}
    run = read_run(options.run_dir, options.script, num_envs=min(options.num_envs, options.episodes), **changes)
    with translated_errors(run.script):
        run.script.find_task(run.args.gym_id)  # an unknown task is no fault of the renderer's
        step = run.step
        video = record_video(run, step, options) if options.video else None  # first, as it may fail
        trials = options.open_loop_trials if getattr(options, "open_loop", False) else 0
        predictions = {"open_loop": open_loop.measure_run(run, trials)} if trials else {}
        if isinstance(run.script, MetaLearnerOf):
            useless = "--max-steps has no use for maml.py, whose episodes all have a time limit: drop the flag"
            require(not options.max_steps, useless)
            scores = summarise_adaptation(*play_new_tasks(run, options.episodes, options.greedy))
        else:
            scores = summarise(play_episodes(run, options.episodes, options.greedy, options.max_steps))
    if getattr(options, "look_back", False):
        scores["look_back"] = measure_look_back(run, options)
    about = {"gym_id": run.args.gym_id, "script": str(run.checkpoint["script"]), "global_step": step}
    how = {"seed": options.seed, "greedy": options.greedy, "best": bool(changes["best"])}
    return about | how | {"video": video} | scores | predictions


def describe_interval(bounds: list[float] | None) -> str:
    return "95% interval {:.2f} to {:.2f}".format(*bounds) if bounds else "no interval"


def describe_look_back(result: Json) -> list[str]:
    lines = [f"steps of history, and mean_return over {result['episodes']} episodes:"]
    for window in result["windows"]:
        lines += [f"{window['steps'] or 'all':>6} {window['mean_return']:10.2f} ({describe_interval(window['ci95'])})"]
    figure = result["figure"] or "none, as this is not the task of the run, or not its latest weights"
    return [*lines, result["finding"], f"figure: {figure}"]


def describe(result: Json) -> str:
    interval, unit = describe_interval(result["ci95"]), "held-out tasks" if "unadapted" in result else "episodes"
    lines = [
        f"{result['gym_id']}, {result['script']} at step {result['global_step']:,}{', greedy' * result['greedy']}"
        + ", the best weights" * result.get("best", False),
        f"mean_return {result['mean_return']:.2f} ({interval}), {unit} {result['episodes']}, "
        f"mean_length {result['mean_length']:.1f}",
    ]
    if result.get("success_rate") is not None:
        lines += [f"success_rate {result['success_rate']:.2f} ({describe_interval(result['success_ci95'])})"]
    if "unadapted" in result:
        gain = f"{result['adaptation_delta']:.2f} ({describe_interval(result['adaptation_delta_ci95'])})"
        lines += [f"before adapting {result['unadapted']['mean_return']:.2f}, adaptation_delta {gain}"]
    lines += [f"--max-steps cut off {result['cut_off']} of them"] if result["cut_off"] else []
    lines += describe_look_back(result["look_back"]) if "look_back" in result else []
    lines += open_loop.describe(result["open_loop"]) if "open_loop" in result else []
    lines += [f"video: {result['video']}"] if result["video"] else []
    return "\n".join(lines)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="the folder of a run of any script")
    add("--episodes", type=count, default=10, metavar="N", help="whole episodes, Atari games or MAML tasks (10)")
    add("--best", action="store_true", help="the weights that scored best under --eval-interval, not the latest")
    add("--greedy", action="store_true", help="take the best action instead of drawing one")
    cutting = "cut an episode off after N steps; it counts with its score (without it, an endless one is an error)"
    add("--max-steps", type=count, metavar="N", help=cutting)
    add("--max-episode-steps", type=count, metavar="N", help="replaces the task's time limit")
    add("--seed", type=int, default=0, help="fixes the episodes and the drawn actions (0)")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    add("--video", action="store_true", help="also film the agent, into videos/ in the run folder")
    add("--video-seconds", type=count, default=300, metavar="N", help="the longest that the film may last (300)")
    add("--look-back", action="store_true", help="also score it with only the last 1, 2, 4, ... steps of history")
    add("--look-back-seconds", type=count, default=60, metavar="N", help="about the longest that this may take (60)")
    add("--open-loop", action="store_true", help="Dreamer: also the error of its predictions at each step ahead")
    add("--open-loop-trials", type=count, default=10, metavar="N", help="trials of six sequences for this (10)")
    add("--num-envs", type=count, default=16, metavar="N", help="environments at a time; MAML keeps its own (16)")
    add("--device", default="cpu", help="cpu, mps, cuda, cuda:N or auto (cpu)")
    add("--threads", type=count, metavar="N", help="CPU threads (one for vectors, up to eight for images)")
    add("--gym-id", "--env-id", help="replaces the run's task; one of the form my_module:MyEnv-v0 must be repeated")
    add("--env-kwargs", metavar="JSON", help="replaces the run's keyword arguments for the environment")
    add("--core", metavar="NAME", help="the run's own core; one of the form my_module:MyCore must be repeated")
    add("--script", type=Path, metavar="PATH", help="the run's edited script, as in RUN_DIR/ppo.py; it will be run")
    return parser


def main(argv: list[str] | None = None) -> None:
    options = make_parser().parse_args(argv)
    try:
        with redirect_stdout(sys.stderr):  # whatever a task or a library prints is no part of the result
            result = evaluate(options)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted: no result, since the episodes that have ended are the short ones", file=sys.stderr)
        sys.exit(130)
    print(json.dumps(result) if options.json else describe(result))
