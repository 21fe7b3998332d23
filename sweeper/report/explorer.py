"""Every run's curves for the page's zoomable plot, thinned so that the page stays small."""

from typing import Any

from sweeper.report.plots import numbers
from sweeper.report.scales import shades
from sweeper.report.series import Curves, thin
from sweeper.report.values import distinct, is_number, key, shorten, show, show_params
from sweeper.report.view import View
from sweeper.store.results import Results

_MAX_RUNS = 1000
_MAX_METRICS = 12
_POINTS = 400_000  # at most 4 MB once compressed. The ranked metric gets half


def explorer(results: Results, view: View, curves: Curves) -> dict[str, Any] | None:
    logged = [run for config in view.ranking.configs for run in config.runs if len(curves[run.id].steps) > 1]
    runs = logged[:_MAX_RUNS]
    names = dict.fromkeys(name for run in runs for name in curves[run.id].columns)
    numeric = [name for name in names if any(len(curves[run.id].numbers(name)[0]) > 1 for run in runs)]
    metrics = sorted(numeric, key=lambda name: name != view.ranking.metric)[:_MAX_METRICS]
    if not metrics:
        return None
    shares = [1 / 2, *(1 / 2 / (len(metrics) - 1) for _ in metrics[1:])]
    records: list[dict[str, Any]] = []
    for run in runs:
        series = []
        for metric, share in zip(metrics, shares, strict=True):
            steps, values = curves[run.id].numbers(metric)
            kept = thin(values, int(_POINTS * share / len(runs)))
            series.append([steps[kept].tolist(), numbers(values[kept].tolist())])
        label = shorten(show_params(run.run.params), 160) or run.id
        records.append({"id": run.id, "state": run.state.value, "label": label, "series": series, "at": []})
    axes = []
    for axis in results.axes:
        values_of_axis = distinct(run.run.params.get(axis) for run in results.runs)
        index = {key(value): number for number, value in enumerate(values_of_axis)}
        places = [index[key(run.run.params.get(axis))] for run in runs]
        used = {place: number for number, place in enumerate(sorted(set(places)))}
        for record, place in zip(records, places, strict=True):
            record["at"].append(used[place])
        texts = [shorten(show(values_of_axis[place]), 80) for place in used]
        axes.append(
            {"name": axis, "values": texts, "colours": shades(len(used), all(map(is_number, values_of_axis)))}
        )
    notes = ["Drag to zoom in, double-click to zoom out. Long curves are thinned to their highs and lows."]
    if len(logged) > len(runs):
        notes.append(f"The page holds the best {len(runs):,} of {len(logged):,} runs.")
    if len(numeric) > len(metrics):
        notes.append(f"It holds {len(metrics)} of {len(numeric):,} metrics; --y picks another.")
    colour_by = results.axes.index(view.along) if view.along else 0
    caption = " ".join([*notes, "curves.csv has every step."])
    return {"metrics": metrics, "axes": axes, "runs": records, "colour_by": colour_by, "caption": caption}
