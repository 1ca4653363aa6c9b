"""The page's pictures, as data URIs. They hold no text of the user's, and leave matplotlib's global state alone."""

from __future__ import annotations

import base64
import contextlib
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_RED, _BLUE, _GREY, _PALE, _AMBER = "#c62828", "#1f63a8", "#8a94a0", "#e9eff5", "#e8a33d"
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "legend.frameon": False,
}


def errors_of(leaf: Mapping[str, Any]) -> str:
    """Draw where a tensor's wrong elements lie, beside the histogram of its errors."""
    with _figure(2.7) as figure:
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        _draw_map(figure, left, leaf["error_map"], len(leaf["shape"]))
        _draw_histogram(right, leaf["histogram"])
        return _data_uri(figure)


def error_by_layer(report: Mapping[str, Any]) -> str:
    """Draw each call's own error and the drift, for the forward pass and the backward pass."""
    rows = report["rows"]
    # A container's row comes before those of its children, but its output after theirs: drift skips it.
    depths = np.array([*(row["depth"] for row in rows), 0])
    innermost = depths[1:] <= depths[:-1]
    with _figure(2.9) as figure:
        forward, backward = figure.subplots(1, 2)
        _draw_phase(forward, "Forward: outputs", [[row["output"]] for row in rows], innermost)
        gradients = [[row["input_gradient"], row["parameter_gradients"]] for row in rows]
        _draw_phase(backward, "Backward: gradients (runs right to left)", gradients, innermost)
        forward.set_ylabel("relative RMS error")
        figure.legend(*forward.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        return _data_uri(figure)


def training_curves(report: Mapping[str, Any]) -> str:
    """Draw both sides' losses, their difference, and each step's own error."""
    fields = ("number", "reference_loss", "device_loss", "update_error", "state_error")
    steps, reference, device, update, state = (_column(report["steps"], field) for field in fields)
    wrong = np.array([bool(step["wrong"]) for step in report["steps"]])
    with _figure(2.9) as figure, np.errstate(invalid="ignore"):
        losses, gap, errors = figure.subplots(1, 3)
        losses.plot(steps, reference, ".-", color=_GREY, label="reference")
        losses.plot(steps, device, ".--", color=_BLUE, label="device")
        losses.set_title("Loss, each side on its own")
        losses.legend()
        gap.axhline(0, color=_GREY, linewidth=0.8)
        gap.plot(steps, device - reference, ".-", color=_BLUE)
        gap.set_title("Device loss minus reference loss")
        update, state = _on_error_axis(errors, update, state)
        errors.plot(steps, update, ".-", color=_BLUE, label="update")
        errors.plot(steps, state, ".-", color=_AMBER, label="state")
        marks = np.nan_to_num(np.fmax(update, state), nan=errors.get_ylim()[1] / 2)
        errors.scatter(steps[wrong], marks[wrong], 60, _RED, marker="X", zorder=3, label="wrong step")
        errors.set_title("Relative RMS error, from the same state")
        errors.legend()
        for axes in (losses, gap, errors):
            axes.set_xlabel("step")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        return _data_uri(figure)


def error_by_operator(report: Mapping[str, Any]) -> str:
    """Draw the error of each operator call, in the order in which they ran."""
    calls = report["calls"]
    numbers, phases = _column(calls, "number"), np.array([call["phase"] for call in calls], dtype=str)
    wrong = np.array([not call["passed"] for call in calls], dtype=bool)
    with _figure(2.5) as figure:
        axes = figure.subplots()
        (errors,) = _on_error_axis(axes, _column(calls, "error"))
        for phase, colour in (("forward", _BLUE), ("backward", _AMBER)):
            shown = ~wrong & (phases == phase)
            axes.scatter(numbers[shown], errors[shown], 12, colour, label=phase)
        axes.scatter(numbers[wrong], errors[wrong], 60, _RED, marker="X", zorder=3, label="wrong")
        axes.set(xlabel="operator call", ylabel="relative RMS error")
        figure.legend(loc="outside lower center", ncols=3)
        return _data_uri(figure)


def _column(rows: Sequence[Mapping[str, Any]], field: str) -> Any:
    return np.array([math.nan if row[field] is None else float(row[field]) for row in rows])


@contextlib.contextmanager
def _figure(height: float) -> Iterator[Figure]:
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(figsize=(10, height), layout="constrained")


def _data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _draw_map(figure: Figure, axes: Axes, error_map: Mapping[str, Any], rank: int) -> None:
    worst = np.ma.masked_less_equal(np.array(error_map["worst"], dtype=float), 0)
    colours = LinearSegmentedColormap.from_list("errors", [_AMBER, _RED, "#4a0d0d"]).with_extremes(bad=_PALE)
    scale = LogNorm(min(1.0, worst.filled(1).min()), max(10.0, worst.filled(1).max()))
    extent = (-0.5, error_map["columns"] - 0.5, error_map["rows"] - 0.5, -0.5)
    image = axes.imshow(worst, cmap=colours, norm=scale, aspect="auto", interpolation="nearest", extent=extent)
    figure.colorbar(image, ax=axes, label="worst error / limit", pad=0.02)
    axes.set(title="Where the errors lie (pale: within the limit)", xlabel="last dimension")
    axes.set_ylabel("" if rank < 2 else "first dimension" if rank == 2 else "other dimensions, flattened")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_histogram(axes: Axes, histogram: Mapping[str, Any]) -> None:
    edges, counts = np.array(histogram["edges"], dtype=float), histogram["counts"]
    colours = [_RED if edge >= 1 else _BLUE for edge in edges[:-1]]
    axes.bar(edges[:-1], counts, np.diff(edges), align="edge", color=colours, edgecolor="white", linewidth=0.5)
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.set(xscale="log", yscale="log", ylim=(0.5, 2 * max(*counts, 1)), ylabel="elements", title="How large they are")
    axes.set_xlabel("error / limit (the end bars hold all beyond them)")


def _draw_phase(axes: Axes, title: str, rows: Sequence[Sequence[Mapping[str, Any] | None]], innermost: Any) -> None:
    cells = [[cell for cell in row if cell] for row in rows]

    def worst(field: str) -> Any:
        figures = ([float(cell[field]) for cell in row if cell[field] is not None] for row in cells)
        return np.array([max(row, default=math.nan) for row in figures])

    errors, drifts = _on_error_axis(axes, worst("error"), worst("drift"))
    numbers = np.arange(1, len(rows) + 1)
    wrong = np.array([not all(cell["passed"] for cell in row) for row in cells])
    known = innermost & ~np.isnan(drifts)
    axes.plot(numbers[known], drifts[known], color=_GREY, linewidth=1.2, label="drift: the model on its own values")
    axes.scatter(numbers[~wrong], errors[~wrong], 12, _BLUE, zorder=2, label="own error, fed the reference's inputs")
    axes.scatter(numbers[wrong], errors[wrong], 60, _RED, marker="X", zorder=3, label="wrong")
    axes.set(title=title, xlabel="module call (row of the table)")


def _on_error_axis(axes: Axes, *series: Any) -> list[Any]:
    """Give the axes a logarithmic scale that fits these errors, and return them as they are to be drawn on it."""
    every = np.concatenate(series)
    shown = every[np.isfinite(every) & (every > 0)]
    low, high = (math.floor(np.log10(shown.min())), math.ceil(np.log10(shown.max()))) if shown.size else (-7, -6)
    # A logarithmic axis has no place for zero or infinity, so each gets a labelled line of its own.
    zero, top = 10.0 ** (low - 1), 10.0 ** (high + bool(np.isinf(every).any()))
    axes.set(yscale="log", ylim=(zero / 2, top * 2))
    exponents = list(range(high, low - 1, -max(1, math.ceil((high - low) / 5))))
    ticks = {zero: "0", top: "inf", **{10.0**exponent: f"1e{exponent}" for exponent in exponents}}
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.minorticks_off()
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return [np.clip(errors, zero, top) for errors in series]
