"""`sweeper plan`."""

from typing import Any

from sweeper.app.own_estimate import OwnEstimate, own_estimate
from sweeper.app.plan import Plan, make_plan
from sweeper.app.request import Request
from sweeper.backends import registry
from sweeper.backends.cloud.pricing import how_to_estimate, rank
from sweeper.backends.cloud.quote import within_budget
from sweeper.cli import terminal
from sweeper.cli.listener import Printer
from sweeper.cli.offers import offers_json, show_offers
from sweeper.cli.terminal import one_line, say
from sweeper.errors import SweeperError
from sweeper.formatting import and_more, count, duration, span
from sweeper.model import label
from sweeper.offer import BASES, Fleet
from sweeper.offers.ranking import Ranked
from sweeper.store.caveats import caveats
from sweeper.store.folder import shown
from sweeper.store.results import Results
from sweeper.worker.searching import describe, search_length

_MOST_ROWS = 40
_REHEARSES = "There is no CUDA GPU here, so `run` would train the rehearsal instead (see --rehearse)."


def plan(request: Request, as_json: bool) -> None:
    made = make_plan(request)
    out = terminal.console(stderr=as_json)
    for note in made.notes:
        say(out, note, "yellow")
    for note in caveats(Results(made.folder)) if made.sessions else ():
        say(out, note, "yellow")
    has_cloud = made.sweep.settings.cloud is not None and made.mode in ("local", "cloud", "rehearsal")
    may_rent = request.cloud or (has_cloud and not request.places)
    ranked = rank(made.sweep, made.folder, fleets=True) if may_rent else Ranked()
    runs_here = request.rehearse or (made.mode == "local" and not request.address)
    own = own_estimate(made, runs_here) if runs_here or not ranked.offers else None
    preview = registry.load(made.backend)(made.folder, Printer(out)).preview(made.launch)
    if as_json:
        for note in ranked.notes:
            say(out, note, "yellow")
        document = _document(made) | offers_json(ranked) | {"estimate": _estimate_json(own)}
        terminal.print_json(document | preview.fields)
        return
    runs = made.sweep.runs
    listed = runs if len(runs) <= _MOST_ROWS or not out.is_terminal else runs[: _MOST_ROWS // 2]
    if listed:
        rows = [[run.id, made.state(run.id).value, one_line(label(run.params))] for run in listed]
        terminal.table(
            out, ["id", "state", "run"], rows, [terminal.STYLES.get(row[1]) for row in rows], keep=3
        )
    if len(listed) < len(runs):
        say(out, f"{and_more(len(runs) - len(listed))}; --json lists them all.", "dim")
    say(
        out,
        f"\n{made.sweep.name}: {count(len(made.states), 'run')} ({made.tally()}) in {shown(made.folder.path)}",
    )
    if search := describe(made.sweep):
        later = "" if (made.sweep.recipe or {})["more"] == 0 else "; those not listed are drawn as it goes"
        say(out, f"This is a {search['method']} search {search_length(search)}{later}. It draws:")
        for name, law in search["space"].items():
            say(out, one_line(f"  {name}: {law}"))
        if search["learns_from"]:
            say(out, f"It learns from {count(search['learns_from'], 'earlier run')}.")
        if repeats := search.get("repeats"):
            say(
                out,
                f"A config gets up to {repeats} of the runs, one for each seed, while it is in contention.",
            )
    if may_rent:
        out.print()
        show_offers(out, ranked)
        out.print()
    if own and not preview.has_estimate:
        if own.estimate.hours is not None:
            say(out, _estimate_line(own))
        elif not ranked.offers and _misses_estimate(made, runs_here):
            say(out, how_to_estimate(made.sweep))
    for level, line in preview.lines:
        say(out, line, terminal.STYLES.get(level))
    rehearses = made.mode == "rehearsal" and not request.rehearse
    if rehearses:
        say(out, _REHEARSES)
    elif made.is_over:
        say(out, "Nothing is left for `run` to train.")
    else:
        say(out, _about_renting(made, ranked) or preview.verdict)


def _misses_estimate(made: Plan, runs_here: bool) -> bool:
    """Say whether to explain how to get an estimate. Here a sweep times itself, so only a user who tried is told."""
    if runs_here:
        return made.sweep.settings.takes is not None
    return not any(run.tflop for run in made.sweep.runs)


def _estimate_line(own: OwnEstimate) -> str:
    estimate = own.estimate
    low, mid, high = (
        duration((hours or 0.0) * 3600) for hours in (estimate.low_hours, estimate.hours, estimate.high_hours)
    )
    return f"Estimate {own.where}: {mid}; its range is {span(low, high)} ({BASES[estimate.basis]})."


def _estimate_json(own: OwnEstimate | None) -> dict[str, Any] | None:
    if own is None or own.estimate.hours is None:
        return None
    estimate = own.estimate
    hours = {"est_hours_low": estimate.low_hours, "est_hours_high": estimate.high_hours}
    return {"where": own.where, "est_hours": estimate.hours, **hours, "basis": estimate.basis}


def _about_renting(made: Plan, ranked: Ranked) -> str | None:
    """Return what `run` would do instead of renting one of these offers."""
    if made.mode == "cloud":
        if not ranked.set_up:
            return "`run --cloud` needs a cloud account, and says how to set one up."
        if not ranked.rentable:
            return "`run` would find nothing to rent."
        try:
            if isinstance(within_budget(made.sweep, made.folder, ranked, partial=False).offers[0], Fleet):
                return "`run` would try the bucket, and rent a fleet, after asking."
        except SweeperError as error:
            return f"`run` would not rent. {error}"
    return None


def _document(made: Plan) -> dict[str, Any]:
    return {
        "name": made.sweep.name,
        "dir": str(made.folder.path),
        "mode": made.mode,
        "search": describe(made.sweep),
        "starts_over": sorted(made.starting_over),
        "runs": [
            {
                "id": run.id,
                "state": made.state(run.id),
                "params": run.params,
                "config": run.config,
                "argv": run.argv,
            }
            for run in made.sweep.runs
        ],
    }
