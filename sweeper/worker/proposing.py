"""Draws a search's runs. It loads Hydra and Optuna, so a plain grid's controller does not import it."""

import json
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from sweeper.config import SearchSpace
from sweeper.model import ENDED, Run, State, Sweep
from sweeper.search.proposer import Pick, Proposer
from sweeper.search.study import Draw
from sweeper.store import grids, schema
from sweeper.store.journal import History

if TYPE_CHECKING:
    from sweeper.engine.claiming import Proposals

MOST_RUNS = 100_000


def open_search(sweep: Sweep, taken: Collection[str]) -> tuple[SearchSpace, Proposer[Run]]:
    """Return a search's space and its proposer. `taken` holds the ids of the sweep's runs, and is to grow."""
    search, metric, space = sweep.settings.search, sweep.settings.metric, SearchSpace(sweep)
    assert search and sweep.recipe
    included = len(sweep.runs) - len(sweep.recipe.get("drawn", ()))

    def make(values: Draw, repeat: int) -> Run | None:
        run = space.run(values, len(taken) - included, repeat)
        return None if run is None or run.id in taken else run

    goal = metric.goal if metric else "minimize"
    return space, Proposer(space.distributions, search, goal, make, lambda run: run.tflop or 0.0)


class SearchRuns:
    """Adds to `runs` those that earlier sessions, other workers and this session draw.

    `record` journals a proposal, and `learn` is given each new run, which may have ended already.
    """

    def __init__(
        self,
        sweep: Sweep,
        history: History,
        runs: dict[str, Run],
        record: Callable[[Run, dict[str, Any]], None],
        learn: Callable[[Run], None],
        proposals: "Proposals | None",
    ) -> None:
        assert sweep.recipe and sweep.settings.search and sweep.space
        self._digest, self._most = sweep.space, sweep.settings.search.runs or MOST_RUNS
        self._history, self._runs, self._proposals = history, runs, proposals
        self._record, self._learn = record, learn
        self._space, self.proposer = open_search(sweep, runs)
        self.drawn = {run_id: Pick(draw) for run_id, draw in sweep.recipe["drawn"].items()}
        self.adopted: list[Run] = []  # from other workers, and not yet passed on
        self.is_behind = self.is_exhausted = False
        self._numbered = 0  # how many of the workers' proposals have been taken in
        self._unclaimed: tuple[Run, Pick] | None = None  # it was drawn, and another worker got the number
        for run, proposal in list(history.proposed.values()):
            if pick := self._new_pick(run, proposal):
                # A key that is left out of ids, such as a path or `timeout`, may have been corrected since.
                fresh = self._made(pick)
                if fresh and _stored(fresh) != _stored(run) and history.state(run) is not State.DONE:
                    record(run := fresh, proposal)
                runs[run.id], self.drawn[run.id] = run, pick
        for pick in self.drawn.values():
            self.proposer.started(pick)

    def _new_pick(self, run: Run, proposal: dict[str, Any]) -> Pick | None:
        is_new = proposal.get("space") == self._digest and run.id not in self._runs
        return Pick(proposal["draw"], proposal.get("repeat", 0)) if is_new else None

    def _made(self, pick: Pick) -> Run | None:
        return self._space.run(self.proposer.study.values(pick.draw), len(self.drawn), pick.repeat)

    def adopt(self, run: Run, proposal: dict[str, Any]) -> None:
        """Take in a run that another worker has proposed."""
        if pick := self._new_pick(run, proposal):
            self._runs[run.id], self.drawn[run.id] = run, pick
            self.proposer.started(pick)
            self.adopted.append(run)
            self._learn(run)

    def _catch_up(self) -> bool:
        """Take in the proposals that have a number, though their journals may not show them yet. Say if any did."""
        events = self._proposals.read(self._digest)[self._numbered :] if self._proposals else []
        self._numbered += len(events)
        for event in events:
            self.adopt(schema.run_from(event["run"]), event["search"])
        return bool(events)

    def _draw(self) -> tuple[Run, Pick] | None:
        """Return the next run. One that lost its number is offered again, unless the winner drew the same."""
        unclaimed, self._unclaimed = self._unclaimed, None
        if unclaimed and unclaimed[0].id not in self._runs:
            return self._made(unclaimed[1]) or unclaimed[0], unclaimed[1]
        return self.proposer.next(self._most - len(self.drawn))

    def has_more(self) -> bool:
        return len(self.drawn) < self._most and not self.is_exhausted

    def propose(self, is_wanted: Callable[[], bool]) -> tuple[Run, dict[str, Any]] | None:
        """Return a new run and what to journal with it. `is_wanted` is asked after all that has been learned."""
        lost_number = self.is_behind = False
        while self.has_more():
            caught_up = self._catch_up()
            if not self.has_more() or not is_wanted():
                break
            if lost_number and not caught_up:  # the winner's claim has yet to come into view
                self.is_behind = True
                break
            if (found := self._draw()) is None:
                if self.proposer.is_over:
                    self._exhaust()
                break
            (run, pick), proposal = found, self._proposal(found[1])
            if lost_number := bool(
                self._proposals and not self._proposals.claim(grids.run_record(run), proposal)
            ):
                self._unclaimed = found
                continue
            self._runs[run.id], self.drawn[run.id] = run, pick
            if self._history.state(run) not in ENDED:
                return run, proposal
            self._record(run, proposal)  # an earlier grid or search in this folder has run it
            self._learn(run)
        return None

    def _proposal(self, pick: Pick) -> dict[str, Any]:
        return {"space": self._digest, "draw": pick.draw} | ({"repeat": pick.repeat} if pick.repeat else {})

    def _exhaust(self) -> None:
        """Journal the last proposal again with the search's size, so that no later session is started in vain."""
        self.is_exhausted = True
        for run_id, pick in list(self.drawn.items())[-1:]:
            self._record(self._runs[run_id], self._proposal(pick) | {"points": len(self.drawn)})


def _stored(run: Run) -> str:
    return json.dumps(grids.run_record(run))
