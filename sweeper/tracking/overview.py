"""Writes the sweep's summary run, and a saved view that compares its runs."""

import json
import math
from importlib import import_module
from typing import Any
from urllib.parse import quote

import wandb

from sweeper import axis_names
from sweeper.store.results import Results
from sweeper.tracking import content, open_run, server
from sweeper.tracking.account import RunGroup, log_error, run_name, shortened

SUMMARY = "summary"  # the id of the summary run

_SPENDING_POINTS = 50  # for each billed period
_PANELS = 12


def stamp(results: Results) -> str:
    runs = [(run.id, run.state, run.step, len(run.attempts)) for run in results.runs]
    return content.stamp([runs, results.cost.bill, results.folder.figure.exists()])


def write_summary(results: Results, place: RunGroup, online: bool) -> None:
    name = shortened(f"{results.name} summary")
    client = open_run.start(results.folder, place, SUMMARY, online, live=False, name=name, job_type=SUMMARY)
    try:
        client.define_metric("sweep/spent_usd", step_metric="sweep/hours")
        for second, usd in _spending(results):
            if second >= client.starting_step:
                client.log({"sweep/hours": second / 3600, "sweep/spent_usd": usd}, step=second, commit=True)
        values: dict[str, Any] = {
            f"sweep/{line}_usd": results.cost.line_usd(line) for line in results.cost.lines
        }
        values["sweep/spent_usd"] = results.cost.usd
        _add_table(client, _table(results))
        if results.folder.figure.exists():
            values["sweep/figure"] = wandb.Image(str(results.folder.figure))
        client.summary.update(values | {content.STAMP: stamp(results)})
    finally:
        client.finish()


def _add_table(client: wandb.Run, table: wandb.Table) -> None:
    """Attach the table as an artifact, which takes more rows. If that fails, attach it as a file of the run."""
    if not client.offline:
        try:
            client.summary["sweep/results"] = table
            return
        except Exception as error:  # no storage left, say
            log_error(error)
    table.bind_to_run(client, "sweep/results", "summary")  # type: ignore[no-untyped-call]
    client.summary["sweep/results"] = table


def _spending(results: Results) -> list[tuple[int, float]]:
    """Return the dollars spent by each of some whole seconds since the sweep began."""
    periods = results.cost.periods
    began = min((period.start for period in periods), default=0.0)
    seconds = {
        math.ceil(period.start + (period.end - period.start) * part / _SPENDING_POINTS - began)
        for period in periods
        for part in range(_SPENDING_POINTS + 1)
    }
    return [(second, results.cost.usd_by(began + second)) for second in sorted(seconds)]


def _table(results: Results) -> wandb.Table:
    records = []
    for run in results.runs:
        facts = content.facts(results, run) if run.attempts else {"state": run.state.value}
        own = {"run": run_name(run.run), "run_id": run.id} | facts
        params = {f"config.{key}" if key in own else key: value for key, value in run.run.params.items()}
        taken = {*own, *params}
        metrics = {f"metric.{key}" if key in taken else key: value for key, value in run.metrics.items()}
        records.append({"run": own["run"]} | params | content.fitted(metrics) | own)
    columns = list(dict.fromkeys(key for record in records for key in record))
    cells = [[_cell(record.get(column)) for column in columns] for record in records]
    return wandb.Table(columns=list(columns), data=cells, allow_mixed_types=True)


def _cell(value: object) -> object:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _project_url(place: RunGroup) -> str:
    return f"{wandb.setup().settings.app_url}/{quote(place.entity or '')}/{quote(place.project)}"


def group_url(place: RunGroup) -> str:
    return f"{_project_url(place)}/groups/{quote(place.group, safe='')}"


def workspace_url(results: Results, place: RunGroup) -> str:
    """Return the view's address. Save the view only if it is missing, as the user may have rearranged it."""
    short = f"sweeper{place.salt}"
    if not server.has_view(place, f"nw-{short}-v"):
        _save_workspace(results, place, f"nw-{short}-v")
    return f"{_project_url(place)}?nw={short}"


def _save_workspace(results: Results, place: RunGroup, internal_name: str) -> None:
    # These are slow to import, and are imported by name because their annotations hide most exports.
    panels, ws = import_module("wandb_workspaces.reports.v2"), import_module("wandb_workspaces.workspaces")

    logged = [
        key for run in results.runs for key, value in run.metrics.items() if type(value) in (int, float)
    ]
    goal = results.settings["metric"]
    metrics = list(dict.fromkeys([goal["name"], *logged] if goal else logged))[:_PANELS]
    repeats = axis_names.repeats(results.settings["repeat"], results.axes)
    axes = [axis for axis in results.axes if axis not in repeats]
    finals = [panels.SummaryMetric(name) for name in metrics[:1]]
    columns = [panels.ParallelCoordinatesPlotColumn(item) for item in (*map(panels.Config, axes), *finals)]
    compare = [
        *(panels.ScatterPlot(x=panels.Config(axis), y=final) for axis in axes for final in finals),
        panels.ParallelCoordinatesPlot(columns=columns),
        panels.BarPlot(title="Cost (USD)", metrics=["sweeper/cost_usd"]),
    ]
    workspace = ws.Workspace(
        entity=place.entity,
        project=place.project,
        name=place.group,
        sections=[
            ws.Section(name="Curves", panels=[panels.LinePlot(y=[name]) for name in metrics], is_open=True),
            ws.Section(name="Compare", panels=compare, is_open=True),
        ],
        runset_settings=ws.RunsetSettings(
            filters=[ws.Metric("Group") == place.group, ws.Metric("JobType") == "run"],
            groupby=[ws.Config("sweeper.setting")],
        ),
    )
    workspace._internal_name = internal_name  # left to itself, it draws a new one for every save
    workspace.save()
