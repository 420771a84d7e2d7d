"""A report's figures. Each series has its own colour, and its own line and marker for print without colour."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from rightnet.stored.metrics import CURVE_POINTS
from rightnet.stored.runs import Baseline, Run

from . import document
from .document import printable
from .groups import Entry
from .intervals import LEAST_SEEDS, Estimate, mean_band
from .look_back_record import LookBack

COLOURS = {  # from the colour-blind palettes of Okabe and Ito and of Tol, with a grey and a brown
    "ppo-1": "#000000",
    "ppo-4": "#999999",
    "lstm": "#0072B2",
    "gru": "#56B4E9",
    "trxl": "#E69F00",
    "gtrxl": "#D55E00",
    "mamba": "#009E73",
    "mamba2": "#999933",
    "mingru": "#CC79A7",
    "lru": "#332288",
    "deltanet": "#882255",
    "mamba3": "#664411",
}
SPARE_ORDER = (8, 5, 6, 9, 4, 10, 2, 7, 3, 11, 0, 1)  # in which other series take the looks that are free
DASHES = ["-", (0, (4, 2)), (0, (1, 1.5)), (0, (6, 2, 1, 2)), (0, (9, 3)), (0, (4, 1.5, 1, 1.5, 1, 1.5))]
MARKERS = "osD^vP*X<>ph"
STYLE = {
    "text.parse_math": False,  # users' names stay text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType, as journals ask
    "svg.hashsalt": "rightnet",  # so that the same runs give the same file
}
WIDTH, PLOT_HEIGHT, LEGEND_ROW = 10.0, 3.6, 0.24  # inches
MOST_LEGEND_ROWS = 40

Style = dict[str, Any]  # keyword arguments for a line of Matplotlib's


class Series(NamedTuple):
    label: str
    architecture: str


def look(number: int) -> Style:
    """Beyond the colours, a colour comes again with another line and marker."""
    turn, place = divmod(number, len(COLOURS))
    colour = [*COLOURS.values()][place]
    line = {"color": colour, "linestyle": DASHES[(place + turn) % len(DASHES)], "linewidth": 1.6}
    face = "white" if (place + turn // len(MARKERS)) % 2 else colour
    return line | {"marker": MARKERS[(place + 5 * turn) % len(MARKERS)], "markerfacecolor": face, "markersize": 6}


def styles_for(series: list[Series]) -> list[Style]:
    """The first series of one of our architectures always looks the same. No two series look alike."""
    names = [architecture for _, architecture in series]
    own = {names.index(name): number for number, name in enumerate(COLOURS) if name in names}  # by the series' places
    spare = (number for number in chain(SPARE_ORDER, count(len(COLOURS))) if number not in own.values())
    return [look(own[place] if place in own else next(spare)) for place in range(len(series))]


@contextmanager
def drawing() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def make_figure(title: str, series: list[Series], panels: int) -> tuple[Figure, list[Axes]]:
    """Panels side by side, above a strip that is the legend's alone."""
    labels = [shorten(label, 60) for label, _ in series]
    columns = max(1, min(8, 112 // (max(map(len, labels), default=0) + 8)))
    labels = labels[: columns * MOST_LEGEND_ROWS]
    strip = LEGEND_ROW * -(-len(labels) // columns) + 0.1
    figure = Figure((WIDTH, height := PLOT_HEIGHT + strip), dpi=110)
    edges = {"left": 0.085, "right": 0.975, "bottom": (strip + 0.55) / height, "top": 1 - 0.4 / height, "wspace": 0.08}
    axes = list(figure.subplots(1, panels, sharey=True, squeeze=False, gridspec_kw=edges)[0])
    figure.suptitle(shorten(title, 100), y=1 - 0.08 / height)
    if series:
        handles = [Line2D([], [], **style) for style in styles_for(series)][: len(labels)]
        figure.legend(handles, labels, loc="lower center", ncols=columns, handlelength=3, columnspacing=1.2)
    return figure, axes


def shorten(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length - 1]}…"


def as_png(figure: Figure) -> bytes:
    figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
    return png.getvalue()


def block(name: str, description: str, figure: Figure) -> document.Figure:
    return document.Figure(name, description, as_png(figure), figure)


def series_of(entries: list[Entry]) -> list[Series]:
    return [Series(entry.label, entry.architecture) for entry in entries]


def returns_at(grid: np.ndarray, runs: list[Run], axis: str) -> np.ndarray:
    """[runs, points]"""
    return np.array([np.interp(grid, getattr(run.curve, axis), run.curve.returns) for run in runs])


def align(runs: list[Run], axis: str) -> tuple[np.ndarray, np.ndarray]:
    """The stretch of the axis that all the runs cover, [points], and their returns along it, [runs, points]."""
    positions = [getattr(run.curve, axis) for run in runs]
    first, last = max(x[0] for x in positions), min(x[-1] for x in positions)
    grid = np.linspace(min(first, last), last, CURVE_POINTS)
    return grid, returns_at(grid, runs, axis)


def view_of(runs: list[Run]) -> tuple[float, float]:
    """The lowest and the highest return to show. Huge costs in the first tenth would flatten the rest, and are cut."""
    curves = [run.curve for run in runs]
    lowest = min(curve.returns.min() for curve in curves)
    highest = max(curve.returns.max() for curve in curves)
    later = min(curve.returns[curve.steps >= curve.steps[-1] / 10].min() for curve in curves)
    return (1.1 * later if lowest < 3 * later < 0 else lowest), highest


def draw_curves(axes: Axes, entries: list[Entry], axis: str, unit: float = 1) -> None:
    """The runs set the view, and a wide band may leave it."""
    all_runs = [run for entry in entries for run in entry.runs]
    for place, (entry, style) in enumerate(zip(entries, styles_for(series_of(entries)))):
        grid, curves = align(entry.runs if axis == "steps" else entry.timed, axis)
        axes.plot(grid / unit, curves.mean(0), markevery=slice(10 + 3 * place % 30, None, 30), **style)
        if len(curves) >= LEAST_SEEDS:
            everyone = returns_at(grid, all_runs, axis)
            band = mean_band(curves, (everyone.min(0), everyone.max(0)) if entry.humps else None)
            axes.fill_between(grid / unit, *band, color=style["color"], alpha=0.1, linewidth=0)
    low, high = view_of(all_runs)
    if margin := 0.05 * (high - low):
        axes.set_ylim(low - margin, high + margin)


def draw_baseline(panels: list[Axes], baseline: Baseline | None) -> None:
    """The panels share their axis of returns, which is widened to show it."""
    if baseline is None:
        return
    low, high = panels[0].get_ylim()
    margin = 0.08 * (max(high, baseline.mean) - min(low, baseline.mean))
    panels[0].set_ylim(min(low, baseline.mean - margin), max(high, baseline.mean + margin))
    for axes in panels:
        axes.axhline(baseline.mean, color="#555555", linewidth=1, linestyle=(0, (2, 2)), zorder=1)
        axes.text(0.01, baseline.mean, "baseline", transform=axes.get_yaxis_transform(), color="#555555", va="bottom")


def learning_curves(title: str, entries: list[Entry], baseline: Baseline | None = None) -> Figure:
    figure, (by_steps, by_time) = make_figure(title, series_of(entries), 2)
    longest = max(run.curve.seconds[-1] for entry in entries for run in entry.timed)
    unit, seconds = ("hours", 3600) if longest > 10_800 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    draw_curves(by_steps, entries, "steps")
    draw_curves(by_time, entries, "seconds", seconds)
    draw_baseline([by_steps, by_time], baseline)
    by_steps.set(xlabel="environment steps", ylabel="return", xlim=(0, None))
    by_steps.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(6, steps=[1, 2, 5, 10]))
    by_time.set(xlabel=f"wall time, {unit}", xlim=(0, None))
    return figure


def draw_estimate(axes: Axes, x: float, estimate: Estimate, style: Style) -> None:
    if estimate.bounds:
        axes.plot([x, x], estimate.bounds, color=style["color"], linewidth=1.2, alpha=0.7)
    point: Style = style | {"linestyle": "none", "markersize": 8}
    axes.plot([x], [estimate.value], **point)


def return_against_cost(title: str, entries: list[Entry], baseline: Baseline | None = None) -> Figure:
    costs = {
        "training minutes": [entry.minutes for entry in entries],
        "inference latency, ms": [entry.cost("inference_latency_ms") for entry in entries],
        "peak memory, GB": [entry.cost("peak_rss_gb") for entry in entries],
    }
    if any(gpu := [entry.cost("gpu_allocated_gb") for entry in entries]):
        costs["GPU memory allocated, GB"] = gpu
    figure, panels = make_figure(title, series_of(entries), len(costs))
    for axes, (name, values) in zip(panels, costs.items()):
        for entry, value, style in zip(entries, values, styles_for(series_of(entries))):
            if value is not None:
                draw_estimate(axes, value, entry.final_return, style)
        axes.set(xlabel=name, xlim=(0, 1.1 * max(filter(None, values), default=1)))
        axes.xaxis.set_major_locator(MaxNLocator(5, prune="upper"))
    panels[0].set_ylabel("final return")
    draw_baseline(panels, baseline)
    return figure


def scores_across_tasks(scores: dict[str, Estimate]) -> Figure:
    figure, (axes,) = make_figure("Across tasks", [], 1)
    for place, (score, style) in enumerate(zip(scores.values(), styles_for([Series(name, name) for name in scores]))):
        draw_estimate(axes, place, score, style)
    axes.set_xticks(range(len(scores)), [textwrap.fill(shorten(name, 28), 14) for name in scores])
    axes.set(ylabel="interquartile mean, normalised", ylim=(-0.03, 1.03), xlim=(-0.5, len(scores) - 0.5))
    return figure


def over_doublings(title: str, lines: list[tuple[Series, dict[int, Estimate]]], ticks: dict[int, str]) -> Figure:
    """Lines of estimates over a logarithmic axis."""
    series = [series for series, _ in lines]
    figure, (axes,) = make_figure(title, series, 1)
    for place, ((_, points), style) in enumerate(zip(lines, styles_for(series))):
        shift = 2 ** (0.25 * ((place + 0.5) / len(lines) - 0.5))  # or equal scores would hide each other
        axes.plot([x * shift for x in points], [point.value for point in points.values()], **style)
        for x, point in points.items():
            draw_estimate(axes, x * shift, point, style)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(ticks), ticks.values())
    axes.xaxis.set_minor_locator(NullLocator())
    return figure


def look_back(title: str, records: list[tuple[Series, LookBack]]) -> Figure:
    ticks = {window.steps: str(window.steps) for _, record in records for window in record.windows}
    whole = 2 * max(ticks)  # where "all" is drawn
    lines = [(series, {steps or whole: mean for steps, mean in record.means().items()}) for series, record in records]
    figure = over_doublings(f"How far back the agent looks: {title}", lines, ticks | {whole: "all"})
    (axes,) = figure.axes
    for (_, points), style in zip(lines, styles_for([series for series, _ in lines])):
        axes.axhline(points[whole].value, color=style["color"], linewidth=0.8, alpha=0.4, zorder=1)
    axes.set(xlabel="steps of history that the agent is allowed", ylabel="return")
    return figure


def memory_horizon(lines: list[tuple[Series, dict[int, Estimate]]]) -> Figure:
    ticks = {length: str(length) for _, points in lines for length in points}
    figure = over_doublings("Memory horizon on the T-maze", lines, ticks)
    (axes,) = figure.axes
    axes.axhline(0.5, color="#888888", linewidth=0.8, zorder=1)
    axes.set(xlabel="steps from the cue to the choice", ylabel="success rate (chance is 0.5)")
    axes.set_ylim(min(0.35, axes.get_ylim()[0]), 1.04)
    return figure
