"""The figure style, and the figures that every task shares."""

import dataclasses
import io
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from asthma_tf.data import visits
from asthma_tf.data.summary import ParticipantFlow
from asthma_tf.evaluation.evidence import LearningPoint

BLUE, ORANGE, GREEN, PURPLE, GREY = "#1f5fa8", "#c2410c", "#0f766e", "#7e57a8", "#777777"
REFERENCE_LINE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1}
LEGEND: dict[str, Any] = {
    "fontsize": 8.5,
    "title_fontsize": 8.5,
    "labelspacing": 0.3,
    "alignment": "left",
    "edgecolor": "none",
}

# The flow diagram's layout, in inches.
_LINE_HEIGHT, _BOX_GAP, _DIAGRAM_WIDTH = 0.18, 0.45, 8.0
_MAIN_X, _EXCLUSION_X = 1.9, 2.4

_PEOPLE_PER_FIGURE = 20
_BAND_HEIGHT = 0.75  # as a fraction of each person's row in a figure of trajectories


@dataclasses.dataclass(frozen=True)
class Trajectories:
    """The values to plot for each visit. Heights range from 0 to 1, and have the index of the visits."""

    caption: str
    heights: pd.Series  # of the line through each person's visits
    markers: dict[str, pd.Series]  # two series of heights, by legend label; NaN draws no marker


def create_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Returns a square figure with fixed margins, since a layout engine would draw the figure twice."""
    size = 4.2  # in inches, as are the margins
    figure = Figure(figsize=(size, size))
    axes = figure.add_axes((0.75 / size, 0.6 / size, 1 - 0.9 / size, 1 - 0.75 / size))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    return figure, axes


def render_svg(figure: Figure) -> str:
    """Returns deterministic SVG, without a date or random ids."""
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "asthma_tf"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def format_label(text: str, max_length: int = 18) -> str:
    """Truncates user-supplied `text`, and replaces unprintable characters, which are invalid in SVG."""
    printable = "".join(character if character.isprintable() else "?" for character in text)
    return printable if len(printable) <= max_length else printable[: max_length - 1] + "…"


def draw_learning_curve(points: Sequence[LearningPoint], title: str) -> Figure:
    figure, axes = create_axes("People that the probe was fitted to", f"{title} on other training people")
    axes.plot([point.people for point in points], [point.score for point in points], "o-", color=BLUE)
    axes.set(xlim=(0, 1.05 * points[-1].people), ylim=(min(0.5, axes.get_ylim()[0]), 1.01))
    return figure


def draw_flow_diagram(flow: ParticipantFlow) -> Figure:
    """Draws the steps as boxes from top to bottom, with the exclusions on the right."""
    has_classes = flow.class_description != f"{flow.analysed.person_count} people"  # false for regression
    class_lines = textwrap.wrap(format_label(flow.class_description, 400), 46) if has_classes else []
    exclusion_lines = [f"{step.exclusion_text}: {step.title}" for step in flow.exclusions]
    boxes = [
        ([flow.total.title, flow.total.count_text], _MAIN_X),
        *([(["Left out", *exclusion_lines], _EXCLUSION_X)] if flow.exclusions else []),
        ([flow.analysed.title, flow.analysed.count_text, *class_lines], _MAIN_X),
        ([line for step in flow.partitions for line in (step.title, step.count_text)], _MAIN_X),
    ]
    height = sum(len(lines) * _LINE_HEIGHT + _BOX_GAP for lines, _ in boxes)
    figure = Figure(figsize=(_DIAGRAM_WIDTH if flow.exclusions else 2 * _MAIN_X, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, figure.get_figwidth()), ylim=(height, 0))
    axes.set_axis_off()
    frame = {"boxstyle": "square,pad=0.6", "facecolor": "white", "linewidth": 1}
    text_style: dict[str, Any] = {"va": "center", "fontsize": 9, "linespacing": 1.4, "bbox": frame}
    top, centres = _BOX_GAP / 2, []
    for lines, x in boxes:
        y = top + len(lines) * _LINE_HEIGHT / 2
        axes.plot([_MAIN_X, x], [y, y], color="black", linewidth=1)
        alignment = "center" if x == _MAIN_X else "left"
        axes.text(x, y, "\n".join(lines), ha=alignment, parse_math=False, **text_style)
        centres.append(y)
        top += len(lines) * _LINE_HEIGHT + _BOX_GAP
    axes.plot([_MAIN_X, _MAIN_X], [centres[0], centres[-1]], color="black", linewidth=1)
    return figure


def draw_trajectories(units: pd.DataFrame, trajectories: Trajectories) -> Iterator[Figure]:
    """Yields figures with a band for each person, all on one scale. Visits without a time are omitted."""
    rows = units.assign(x=visits.compute_time_in_study(units))
    rows = rows.dropna(subset="x").sort_values(["participant", "x"])
    has_dates = "date" in rows and rows["date"].notna().any()
    if not has_dates:
        rows["x"] = rows.groupby("participant")["x"].rank(method="dense")

    for ids in itertools.batched(rows["participant"].unique(), _PEOPLE_PER_FIGURE, strict=False):
        batch, labels = rows[rows["participant"].isin(ids)], list(map(format_label, ids))
        figure = Figure(figsize=(8.6, 1.3 + 0.5 * len(ids)), layout="constrained")
        axes = figure.add_subplot(xlabel="Days since the first visit" if has_dates else "Visit")
        axes.set_title(trajectories.caption, fontsize=10, loc="left")
        _draw_bands(axes, batch.assign(bottom=-pd.Index(ids).get_indexer(batch["participant"])), trajectories)
        axes.set_yticks(_BAND_HEIGHT / 2 - np.arange(len(ids)), labels, parse_math=False)
        axes.set_ylim(0.8 - len(ids), 0.9)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        yield figure


def _draw_bands(axes: Axes, rows: pd.DataFrame, trajectories: Trajectories) -> None:
    for bottom, person_rows in rows.groupby("bottom"):
        axes.axhspan(bottom, bottom + _BAND_HEIGHT, color="#f1f4f8", linewidth=0, zorder=0)
        y = bottom + _BAND_HEIGHT * trajectories.heights[person_rows.index]
        axes.plot(person_rows["x"], y, color=GREY, linewidth=0.8, zorder=1)
    styles = [(14, BLUE, "o"), (20, ORANGE, "^")]
    for (label, heights), (size, colour, marker) in zip(trajectories.markers.items(), styles, strict=True):
        y = rows["bottom"] + _BAND_HEIGHT * heights[rows.index]
        axes.scatter(rows["x"], y, size, colour, marker=marker, label=label)
