"""Draws a search's runs. It loads Hydra and Optuna, so a plain grid's controller does not import it."""

import json
import math
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from sweeper.config import SearchSpace
from sweeper.model import ENDED, Run, State, Sweep
from sweeper.search.distributions import value_of
from sweeper.search.proposer import Pick, Proposer
from sweeper.search.study import Draw, nearest
from sweeper.settings.search import BRANCH, GIVEN
from sweeper.store import grids, schema
from sweeper.store.journal import History
from sweeper.store.remaining import budget_left, made_earlier

if TYPE_CHECKING:
    from sweeper.engine.claiming import Proposals

MOST_RUNS = 100_000


def exact_draw(space: SearchSpace, point: dict[str, Any], branch: int) -> tuple[Draw, bool]:
    """Return the draw that makes exactly this point of a branch, and whether the point lies within the space."""
    wanted = space.nearest(point, branch)
    own = space.names(branch)
    is_whole = own.keys() <= wanted.keys()
    draw = nearest(space.distributions, {name: wanted.get(name, 0) for name in (*wanted, *own)})
    values = {name: value_of(space.distributions[name], number) for name, number in draw.items()}
    given = space.differing(point, values)
    # A draw is rounded to six digits, which leaves a longer number within the space.
    is_rounded = all(
        name in wanted
        and space.distributions[name].kind not in ("choice", "ordered")
        and math.isclose(values[name], wanted[name], rel_tol=1e-5)
        for name in own
        if given.keys() & space.keys_of(name)
    )
    is_inside = is_whole and is_rounded and space.point(values | {GIVEN: given}) is not None
    return draw | ({GIVEN: given} if given else {}), is_inside


def start_draws(sweep: Sweep, space: SearchSpace) -> list[Draw]:
    return [
        exact_draw(space, {key: value for key, value in start.items() if key != BRANCH}, start[BRANCH])[0]
        for start in (sweep.recipe or {}).get("starts", ())
    ]


def adopted_picks(sweep: Sweep) -> dict[str, Pick]:
    """Return the runs of the sweep that lie within its search's space, and that the search did not draw."""
    adopted = (sweep.recipe or {}).get("earlier", {}).get("adopted", {})
    return {run_id: Pick(one["draw"], one["repeat"]) for run_id, one in adopted.items()}


def open_search(sweep: Sweep, taken: Collection[str]) -> tuple[SearchSpace, Proposer[Run]]:
    """Return a search's space and its proposer. `taken` holds the ids of the sweep's runs, and is to grow."""
    search, metric, space = sweep.settings.search, sweep.settings.metric, SearchSpace(sweep)
    assert search and sweep.recipe
    included = sum(run.id not in sweep.recipe.get("drawn", ()) for run in sweep.runs)
    earlier = sweep.recipe.get("earlier", {})
    barred = set(earlier.get("barred", ()))

    def make(values: Draw, repeat: int) -> Run | None:
        run = space.run(values, len(taken) - included, repeat)
        return None if run is None or run.id in taken or run.id in barred else run

    starts = start_draws(sweep, space)
    goal, hints = metric.goal if metric else "minimize", earlier.get("hints", ())
    proposer = Proposer(space.distributions, search, goal, make, lambda run: run.tflop or 0.0, starts, hints)
    for pick in adopted_picks(sweep).values():
        proposer.started(pick, is_earlier=True)
    return space, proposer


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
        # Ray forks from other threads of the controller. OpenBLAS can lose its own threads to that, and wait for ever.
        threadpool_limits(1, "blas")
        self._digest, self._most = sweep.space, sweep.settings.search.runs or MOST_RUNS
        self._recipe, self._repeats = sweep.recipe, sweep.settings.search.repeats
        self._history, self._runs, self._proposals = history, runs, proposals
        self._record, self._learn = record, learn
        self._space, self.proposer = open_search(sweep, runs)
        self.drawn = {run_id: Pick(draw) for run_id, draw in sweep.recipe["drawn"].items()}
        self.earlier = adopted_picks(sweep)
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

    def pick(self, run_id: str) -> Pick | None:
        return self.drawn.get(run_id) or self.earlier.get(run_id)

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
        rest = budget_left(self._recipe, self._digest, self._history)
        is_closing = rest and rest.is_closing(
            2 * (self._repeats - 1)
        )  # enough for the two leaders' other seeds
        return self.proposer.next(1 if is_closing else self._most - len(self.drawn))

    def has_more(self) -> bool:
        return len(self.drawn) < self._most and not self.is_exhausted and not self.is_spent()

    def is_spent(self) -> bool:
        rest = budget_left(self._recipe, self._digest, self._history)
        return bool(rest and rest.is_spent)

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
        size = len(self.drawn) + made_earlier(self._recipe)
        for run_id, pick in list((self.earlier | self.drawn).items())[-1:]:
            self._record(self._runs[run_id], self._proposal(pick) | {"points": size})


def _stored(run: Run) -> str:
    return json.dumps(grids.run_record(run))
