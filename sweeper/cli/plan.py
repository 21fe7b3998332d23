"""`sweeper plan`."""

from typing import Any

from sweeper.app.offers import rank
from sweeper.app.plan import Plan, Request, make_plan
from sweeper.app.searching import describe
from sweeper.cli import terminal
from sweeper.cli.offers import offers_json, show_offers
from sweeper.cli.terminal import one_line, say
from sweeper.formatting import count
from sweeper.model import label
from sweeper.offers.ranking import Ranked
from sweeper.store.caveats import caveats
from sweeper.store.folder import shown
from sweeper.store.results import Results

_MOST_ROWS = 40
_MODES = {
    "local": "`run` would train them here.",
    "cloud": "`run` would rent a cluster, after asking.",
    "rehearsal": "There is no CUDA GPU here, so `run` would train the rehearsal instead (see --rehearse).",
}


def plan(request: Request, as_json: bool) -> None:
    made = make_plan(request)
    out = terminal.console(stderr=as_json)
    for note in made.notes:
        say(out, note, "yellow")
    for note in caveats(Results(made.folder)) if made.sessions else ():
        say(out, note, "yellow")
    here = request.local or request.address or request.rehearse
    may_rent = request.cloud or (made.sweep.settings.cloud is not None and not here)
    ranked = rank(made.sweep, made.folder) if may_rent else Ranked()
    if as_json:
        for note in ranked.notes:
            say(out, note, "yellow")
        terminal.print_json(_document(made) | offers_json(ranked))
        return
    runs = made.sweep.runs
    listed = runs if len(runs) <= _MOST_ROWS or not out.is_terminal else runs[: _MOST_ROWS // 2]
    if listed:
        rows = [[run.id, made.state(run.id).value, one_line(label(run.params))] for run in listed]
        terminal.table(
            out, ["id", "state", "run"], rows, [terminal.STYLES.get(row[1]) for row in rows], keep=3
        )
    if len(listed) < len(runs):
        say(out, f"… and {len(runs) - len(listed):,} more; --json lists them all.", "dim")
    say(
        out,
        f"\n{made.sweep.name}: {count(len(made.states), 'run')} ({made.tally()}) in {shown(made.folder.path)}",
    )
    if search := describe(made.sweep):
        size = count(search["runs"], "run") if search["runs"] else "runs until it reaches its target"
        later = "" if search["runs"] == len(runs) else "; those not listed are drawn as it goes"
        say(out, f"This is a {search['method']} search of {size}{later}. It draws:")
        for name, law in search["space"].items():
            say(out, one_line(f"  {name}: {law}"))
        if repeats := search.get("repeats"):
            say(
                out,
                f"A config gets up to {repeats} of the runs, one for each seed, while it is in contention.",
            )
    if may_rent:
        out.print()
        show_offers(out, ranked)
        out.print()
    where = f"`run` would train them on the Ray cluster at {request.address}." if request.address else None
    say(out, where or _MODES["local" if request.rehearse else made.mode])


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
