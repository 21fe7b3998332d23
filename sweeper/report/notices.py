"""Says what a reader must know before trusting the numbers."""

from collections import Counter

from sweeper.formatting import count
from sweeper.model import State
from sweeper.report.environment import Environments
from sweeper.report.leaderboard import Ranking, metric_names
from sweeper.store.caveats import caveats
from sweeper.store.results import Results


def tally(results: Results) -> str:
    """Return the number of runs in each state, as in `110 done, 7 failed`."""
    counts = Counter(run.state for run in results.runs)
    order = (State.DONE, State.PRUNED, State.FAILED, State.RUNNING, State.WAITING)
    return ", ".join(f"{counts[state]:,} {state}" for state in order if counts[state]) or "no runs yet"


def notices(results: Results, ranking: Ranking, environments: Environments) -> list[str]:
    found = []
    if results.grid.get("rehearsal"):
        found.append("This is the rehearsal: a small local version of the sweep, not the study itself.")
    if results.state == "running":
        found.append(f"The sweep is still running ({tally(results)}). Only finished runs are ranked.")
    elif results.state == "stopped":
        found.append(f"The sweep stopped before its end ({tally(results)}). Run it again to resume.")
    if environments.mixed:
        changed = environments.changed_files()
        more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
        found.append(
            f"Mixed code: these results come from {len(environments.runs_by_code)} versions of the code"
            + (f", which differ in {', '.join(changed[:5])}{more}." if changed else ".")
            + " If the change matters, raise sweeper.identity.version and run the sweep again."
        )
    found += caveats(results)
    logged = metric_names(results)
    if logged and ranking.metric not in logged:
        found.append(
            f"No run has logged a number as {ranking.metric}. Set sweeper.metric.name, or pass --y, "
            f"to one of: {', '.join(logged[:30])}."
        )
    if departed := sum(not run.in_grid for run in results.runs):
        found.append(f"Included: {count(departed, 'run')} no longer in the grid.")
    return found


def footnote(results: Results, environments: Environments) -> str:
    """Return the notices in a few words, for figures, which are shared without the page."""
    notes = {
        "Rehearsal.": results.grid.get("rehearsal"),
        f"Unfinished sweep: {tally(results)}.": results.state != "finished",
        f"From {len(environments.runs_by_code)} versions of the code.": environments.mixed,
    }
    return " ".join(text for text, holds in notes.items() if holds)
