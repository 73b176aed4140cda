"""Plots of a run's results."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from mha_lab import plots
from mha_lab.bench.results import BASELINE, Results


def case_chart(case: dict[str, Any]) -> Axes:
    """Bars of time relative to the baseline, with ours in colour."""
    return _bars(case, "ratio", f"time ÷ {case[BASELINE]}", "%.2f")


def rate_chart(case: dict[str, Any]) -> Axes:
    return _bars(case, "rate", case["unit"], "%.4g")


def _bars(case: dict[str, Any], field: str, label: str, style: str) -> Axes:
    rows = [row for row in case["rows"] if "ms" in row][::-1]
    ax = plots.axes((3.7, 1.0 + 0.3 * len(rows)), title=case["name"], xlabel=label)
    bars = ax.barh(
        [row["name"] for row in rows],
        [row[field] for row in rows],
        color=[plots.ACCENT if row["ours"] else plots.GREY for row in rows],
    )
    ax.bar_label(bars, fmt=style, padding=3)
    ax.margins(x=0.28)
    return ax


def growth_chart(entry: dict[str, Any]) -> Axes:
    axis = entry.get("axis", "T")
    ax = plots.axes(title=entry["name"], xlabel=axis, ylabel=entry["unit"])
    colours = plots.BACKENDS | {"standard": plots.BACKENDS["naive"]}
    for name, values in entry["series"].items():
        measured = zip(entry["T"], values, strict=True)
        points = [(T, y) for T, y in measured if not isinstance(y, str)]
        colour = colours.get(name.lower())
        ax.plot(*zip(*points, strict=True), marker="o", label=name, color=colour)
    plots.log_axis(ax, "x", entry["T"])
    plots.log_axis(ax, "y")
    ax.legend()
    return ax


def save_all(results: Results, folder: Path) -> None:
    charts = [case_chart(case) for case in results["cases"]]
    charts += [growth_chart(e) for e in results["growth"] if e["name"] == "memory"]
    for entry in results.get("comparisons", ()):
        charts.append((growth_chart if "series" in entry else rate_chart)(entry))
    for n, ax in enumerate(charts, start=1):
        name = "".join(filter(str.isalnum, ax.get_title()))  # it may come from a file
        figure: Any = ax.get_figure()
        figure.savefig(folder / f"{n}_{name}.png", dpi=200)
