"""The guide, over a real sweep folder. The controller's part is played here."""

import itertools
import json
import math
import statistics
from collections import Counter

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.config import check_continuity, load_sweep
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Ending, Status
from sweeper.errors import SweeperError
from sweeper.model import Reason, State, Usage
from sweeper.offers.work import work_left
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.store.jsonl import Appender
from sweeper.store.results import Results
from sweeper.worker import searching
from tests.search.rig import play

CONFIG = """
x: 0
y: 0
path: here
sweeper:
  entry: json:loads
  metric: {name: loss}
  identity: {ignore: [path]}
  grid: {x: 'interval(-10,10)'}
  search: {method: tpe, runs: 12, startup_runs: 4}
"""


def load(*overrides, **options):
    return searching.with_known_runs(load_sweep("s.yaml", overrides, **options))


class Session:
    def __init__(self, folder, *overrides):
        self.folder = Folder(folder)
        self.folder.create()
        grids.save(self.folder, load(*overrides))
        self.ledger, self.notes = Ledger(self.folder, "s", retries=0), []
        self.guide = searching.guide(
            grids.load(self.folder), self.folder, self.ledger.proposed, self.notes.append
        )
        self.waiting = [one.run for one in Results(self.folder).runs if one.state is State.WAITING]

    def take(self):
        if self.waiting:
            return self.waiting.pop(0)
        if proposal := self.guide.propose():
            self.ledger.proposed(*proposal)
        return proposal and proposal[0]

    def train(self, run, losses, metric="loss"):
        name, _ = self.ledger.begin(run, machine="m", gpus=[])
        log, reason, step, latest = Appender(self.folder.attempt(run.id, name).metrics), Reason.DONE, None, {}
        for step, loss in enumerate(losses or []):
            log.append({"t": 0, "step": step, "values": (latest := {metric: loss})})
            if not self.guide.keep(run.id, step):
                reason = Reason.PRUNED
                break
        log.close()
        self.ledger.end(
            run, Ending(reason if losses else Reason.CRASHED, Status(name, Usage(), step, latest))
        )
        self.guide.ended(run.id)

    def go(self, losses=lambda x: [(x - 3) ** 2], most=1000, **options):
        tried = []
        while len(tried) < most and not self.guide.enough() and (run := self.take()):
            tried.append(run.config["x"])
            self.train(run, losses(run.config["x"]), **options)
        return tried


@pytest.fixture(autouse=True)
def config(tmp_path):
    (tmp_path / "s.yaml").write_text(CONFIG)


def test_a_seeded_random_search_is_known_in_full_and_grows():
    def xs(*overrides, count):
        return [run.config["x"] for run in load("sweeper.search.method=random", *overrides, count=count).runs]

    assert len(set(xs(count=20))) == 20
    assert xs(count=20)[:5] == xs(count=5) != xs("sweeper.search.seed=1", count=5)


def test_a_killed_search_goes_on_as_if_unbroken(tmp_path):
    unbroken = Session(tmp_path / "a").go()
    first = Session(tmp_path / "b")
    before = first.go(most=7)
    first.take()  # proposed, and never started
    assert len(unbroken) == 12 and before + Session(tmp_path / "b").go() == unbroken
    assert Session(tmp_path / "b").go() == []
    assert len(Session(tmp_path / "b", "sweeper.search.runs=14").go()) == 2


def test_a_proposed_run_gets_a_corrected_path(tmp_path):
    first = Session(tmp_path / "a")
    first.go(most=4)
    run = first.take()
    (again,) = Session(tmp_path / "a", "path=there").waiting
    assert (again.id, again.config["path"]) == (run.id, "there")


@pytest.mark.parametrize("goal", ["minimize", "maximize"])
def test_tpe_closes_in_past_failures_and_nan(tmp_path, goal):
    def losses(x):
        return None if x < -5 else [math.nan if x > 7 else (x - 3) ** 2 * (1 if goal == "minimize" else -1)]

    settings = ("sweeper.search={runs:40,startup_runs:10}", f"sweeper.metric.goal={goal}")
    tried = Session(tmp_path / "a", *settings).go(losses)
    assert len(tried) == 40 and any(x < -5 for x in tried) and any(x > 7 for x in tried)
    assert statistics.median(abs(x - 3) for x in tried[20:]) < 3  # by chance it would be 5


def test_parallel_proposals_never_repeat_and_a_small_space_ends(tmp_path):
    session = Session(tmp_path / "a", "x=range(4)", "y=0,1", "sweeper.exclude=[{x:0,y:0}]")
    session.go(most=4)
    assert len({session.take().id for _ in range(3)}) == 3 and session.take() is None
    points = {tuple(one.run.params.values()) for one in Results(session.folder).runs}
    assert points == {(x, y) for x in range(4) for y in (0, 1)} - {(0, 0)}
    assert "all 7 points" in session.notes[0]


def test_a_wider_space_reuses_finished_runs(tmp_path):
    assert sorted(Session(tmp_path / "a", "x=range(6)").go()) == list(range(6))
    assert sorted(Session(tmp_path / "a", "x=range(8)").go()) == [6, 7]
    assert [one.state for one in Results.open(tmp_path / "a").runs] == [State.DONE] * 8


def test_a_target_ends_a_search_for_good(tmp_path):
    settings = ("sweeper.search={method:random,runs:null}", "sweeper.metric.target=0.1")
    losses = [(x - 3) ** 2 for x in Session(tmp_path / "a", *settings).go()]
    assert losses[-1] <= 0.1 < min(losses[:-1])
    assert "target was 0.1" in Session(tmp_path / "a", *settings).guide.enough()


def test_a_search_stops_when_its_metric_never_comes(tmp_path):
    with pytest.raises(SweeperError, match="It has val_loss: set"):
        Session(tmp_path / "a").go(metric="val_loss")


def test_a_search_goes_by_the_metrics_summary(tmp_path):
    def overfits(x):
        return [(x - 3) ** 2, 500 - x]

    by_best = Session(tmp_path / "a", "sweeper.metric.summary=best").go(overfits)
    assert by_best == Session(tmp_path / "b").go() != Session(tmp_path / "c").go(overfits)
    aiming = ("sweeper.metric.summary=best", "sweeper.metric.target=200")
    assert len(Session(tmp_path / "d", *aiming).go(overfits)) == 1
    assert Results.open(tmp_path / "d").state == "finished"


def test_a_new_key_does_not_restart_a_search_unasked():
    with pytest.raises(SweeperError, match="gained dropout"):
        check_continuity(load("+dropout=0", "sweeper.search.seed=1"), load().runs)
    assert load("+dropout=0", "sweeper.identity.added={dropout:0}").space == load().space


def test_early_stopping_on_a_grid_remembers_across_sessions(tmp_path):
    settings = ("~sweeper.search", "x=2,3,1,4", "sweeper.early_stop={min_steps:2,eta:3}")
    Session(tmp_path / "a", *settings).go(lambda x: [x] * 10, most=1)
    Session(tmp_path / "a", *settings).go(lambda x: [x] * 10)
    ended = [(one.state.value, one.step) for one in Results.open(tmp_path / "a").runs]
    assert ended == [("done", 9), ("pruned", 1), ("done", 9), ("pruned", 1)]


def test_plan_describes_the_space():
    assert searching.describe(load("y=a,b", "x=tag(log,interval(1e-4,1))")) == {
        "method": "tpe",
        "runs": 12,
        "space": {"x": "0.0001 to 1, log scale", "y": "one of a, b"},
        "learns_from": 0,
    }


GRID = ("~sweeper.search", "x=1,2,3,4,5")


def left(folder, *overrides, **options):
    """Return how many runs a rental would be priced for, or None if nothing would be rented."""
    work = work_left(load(*overrides), Folder(folder), **options)
    return None if work.is_over else len(work.runs)


def test_nothing_is_left_while_the_target_that_is_asked_for_is_reached(tmp_path):
    folder, target = tmp_path / "a", "sweeper.metric.target=0.5"
    assert Session(folder, *GRID, target).go(lambda x: None if x == 1 else [(x - 3) ** 2]) == [1, 2, 3]
    assert Results.open(folder).state == "finished"
    assert left(folder, *GRID, target) is None
    assert left(folder, *GRID, target, retry_failed=True) is None
    assert left(folder, *GRID, target, "x=range(1,9)") is None
    assert left(folder, *GRID, target, whole=True) == 5
    assert left(folder, *GRID, target, "x=1,2,4") == 1  # the run that reached it has left the grid
    assert left(folder, *GRID, target, "sweeper.metric.goal=maximize") is None
    assert left(folder, *GRID, "sweeper.metric.target=-1") == left(folder, *GRID) == 2
    assert left(folder, *GRID, retry_failed=True) == 3
    notes = make_plan(Request("s.yaml", [*GRID, target], dir=folder, local=True)).notes
    assert "loss has reached 0, and the target is 0.5" in notes[-1]


def test_a_sweep_is_unfinished_again_once_its_target_is_raised(tmp_path):
    session = Session(tmp_path / "a", *GRID, "sweeper.metric.target=0.5")
    session.go()
    session.ledger.finish("finished", session.guide.enough())
    grids.save(session.folder, load(*GRID, "sweeper.metric.target=-1"))
    assert Results(session.folder).state == "stopped"


@pytest.mark.parametrize(
    ("space", "points"),
    [
        (("x=range(4)", "sweeper.search.method=random"), 4),
        (("x=range(4)",), 4),
        (("x=int(interval(1,3))", "y=a,b", "sweeper.exclude=[{x:1,y:a}]"), 5),
    ],
)
def test_a_small_space_is_priced_by_its_points_and_is_over_once_they_have_run(tmp_path, space, points):
    settings = (*space, "sweeper.search.runs=50")
    assert left(tmp_path / "a", *settings) == searching.describe(load(*settings))["runs"] == points
    assert len(Session(tmp_path / "a", *settings).go()) == points
    assert left(tmp_path / "a", *settings) is left(tmp_path / "a", *space, "sweeper.search.runs=99") is None
    results = Results.open(tmp_path / "a")
    assert (results.state, results.expected) == ("finished", points)


@pytest.mark.parametrize("points", [4, 6])
@pytest.mark.parametrize("runs", ["50", "null"])
def test_a_search_whose_space_turns_out_to_be_finite_is_over(tmp_path, points, runs):
    def floats(count):
        return f"x=interval(1,{1 + (count - 1) * 2**-52})"  # It holds only `count` floating-point numbers.

    rest = (f"sweeper.search.runs={runs}", "sweeper.metric.target=-1")
    Session(tmp_path / "a", floats(points), *rest).go(most=points)
    assert Session(tmp_path / "a", floats(points), *rest).go() == []
    assert left(tmp_path / "a", floats(points), *rest) is None
    assert left(tmp_path / "a", floats(9), *rest) is not None


def test_a_search_goes_on_when_it_is_given_more_runs_or_has_yet_to_reach_its_target(tmp_path):
    session = Session(tmp_path / "a", "sweeper.search.runs=5")
    session.go()
    session.ledger.finish("finished")
    assert left(tmp_path / "a", "sweeper.search.runs=5") is None
    assert left(tmp_path / "a", "sweeper.search.runs=8") == 3
    assert left(tmp_path / "a", "sweeper.search.runs=null", "sweeper.metric.target=-1") == 0
    grids.save(session.folder, load("sweeper.search.runs=8"))
    assert Results(session.folder).state == "stopped"


RELEASED = [-8.44561, 8.62112, 6.64672, 9.77184, -1.72418, 0.857295, 0.684387, -4.97359]


def test_a_released_search_proposes_what_it_did(tmp_path):
    assert Session(tmp_path / "a").go(most=8) == RELEASED


SEEDED = ("+seed=0", "sweeper.search={runs:14,repeats:3}")


def noisy(session, most=1000, steps=1):
    """Train as `go` does. Below x=-2 the first seed is lucky, and the others are far off."""
    tried = []
    while len(tried) < most and not session.guide.enough() and (run := session.take()):
        x, seed = run.config["x"], run.config["seed"]
        tried.append((x, seed))
        session.train(run, [(50 if seed else -1) if x < -2 else abs(x - 3) + seed / 10] * steps)
    return tried


def test_repeats_see_through_a_lucky_seed_and_survive_a_kill(tmp_path):
    tried = noisy(Session(tmp_path / "a", *SEEDED))
    best = ranked(Results.open(tmp_path / "a")).best
    seeds = Counter(x for x, _ in tried)
    assert len(tried) == len(set(tried)) == 14 and min(seeds) < -2 and min(seeds.values()) == 1
    assert (best.count, best.params["x"]) == (3, min(seeds, key=lambda x: abs(x - 3)))
    assert noisy(Session(tmp_path / "b", *SEEDED), most=7) + noisy(Session(tmp_path / "b", *SEEDED)) == tried
    assert Results.open(tmp_path / "b").state == "finished"


def test_repeats_in_a_small_space_end_when_none_is_in_contention(tmp_path):
    settings = (*SEEDED, "x=2.5,8,9", "seed=7,8,9,10")
    session = Session(tmp_path / "a", *settings)
    first = [session.take() for _ in range(3)]
    assert session.take() is None and not session.notes  # it waits for their results
    session.waiting = first
    assert sorted(noisy(session)) == [(2.5, 7), (2.5, 8), (2.5, 9), (8, 7), (9, 7)]
    assert left(tmp_path / "a", *settings) is None


def test_a_target_is_met_by_a_mean_over_all_the_repeats(tmp_path):
    settings = (*SEEDED, "x=-5,3", "sweeper.metric.target=0.5")
    session = Session(tmp_path / "a", *settings)
    assert len(noisy(session, most=2)) == 2 and left(tmp_path / "a", *settings) is not None
    assert noisy(session)[-1] == (3, 2) and "reached 0.1," in session.guide.enough()
    assert left(tmp_path / "a", *settings) is None


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["sweeper.search.repeats=3"], "no whole number as seed"),
        ([*SEEDED, "seed=0,1"], r"has only 2 of them.*seed=range\(3\)"),
        ([*SEEDED, "sweeper.repeat=null"], "sweeper.repeat is null"),
        ([*SEEDED, "sweeper.search.method=random", "~sweeper.metric"], "needs a metric"),
        (["sweeper.search.cost=tflop"], "sweeper.tflop does not say"),
    ],
)
def test_mistakes_in_repeats_and_cost(overrides, said):
    with pytest.raises(SweeperError, match=said):
        load(*overrides)


def test_a_search_that_weighs_cost_spends_less_where_all_points_are_as_good(tmp_path, monkeypatch):
    def spent(name, *overrides):
        space = (
            "x=tag(log,interval(1,1000))",
            "sweeper.tflop=${x}",
            "sweeper.search={method:random,runs:16}",
        )
        session, costs = Session(tmp_path / name, *space, *overrides), []
        while run := session.take():
            with monkeypatch.context() as patch:
                patch.setattr("sweeper.clock.now", itertools.chain([0], itertools.repeat(run.tflop)).__next__)
                session.train(run, [1])
            costs.append(run.tflop)
        return sum(costs[4:])  # the startup runs are drawn before any time is known

    plain = spent("a")
    assert spent("b", "sweeper.search.cost=tflop") < plain / 2 > spent("c", "sweeper.search.cost=time")


EARLY = ("~sweeper.search", "x=2,3,1,4", "sweeper.early_stop={eta:3}")


def last_steps(folder):
    return [one.step for one in Results.open(folder).runs]


def test_the_first_rung_is_a_third_of_a_run_in_every_session(tmp_path):
    Session(tmp_path / "a", *EARLY).go(lambda x: [x] * 12, most=2)
    Session(tmp_path / "a", *EARLY).go(lambda x: [x] * 12)
    assert last_steps(tmp_path / "a") == [11, 3, 11, 3]


def test_a_loop_tells_its_length_before_any_run_has_finished(tmp_path):
    session, verdicts = Session(tmp_path / "a", *EARLY), []
    for run in (session.take(), session.take()):
        name, _ = session.ledger.begin(run, machine="m", gpus=[])
        log = Appender(session.folder.attempt(run.id, name).metrics)
        log.append({"t": 0, "loop": 9, "first": 0, "resumable": True})
        for step in range(3):
            log.append({"t": 0, "step": step, "values": {"loss": run.config["x"]}})
            verdicts.append(session.guide.keep(run.id, step))
        log.close()
    assert verdicts == [*[True] * 5, False]


def test_a_released_folder_keeps_its_first_rung(tmp_path):
    def first_rung():
        return make_plan(
            Request("s.yaml", list(EARLY), dir=tmp_path / "a")
        ).sweep.settings.early_stop.min_steps

    (path,) = grids.paths(Session(tmp_path / "a", *EARLY, "sweeper.early_stop.min_steps=1").folder)
    assert first_rung() is None
    path.write_text(json.dumps({key: one for key, one in grids.read(path).items() if key != "top"}))
    assert first_rung() == 1


def test_early_stopping_spares_the_runs_that_top_adds(tmp_path):
    Session(tmp_path / "a", *EARLY, "+seed=0").go(lambda x: [x] * 12)
    session = Session(tmp_path / "a", *EARLY, "+seed=0")
    sweep = make_plan(Request("s.yaml", ["seed=1"], dir=tmp_path / "a", top=1)).sweep
    grids.save(session.folder, sweep)
    session.guide = searching.guide(grids.load(session.folder), session.folder, None, None)
    session.train(sweep.runs[-1], [99] * 12)
    assert last_steps(tmp_path / "a")[-1] == 11


def test_a_search_computes_on_one_thread():
    with threadpool_limits(2):
        play(lambda config: 1, most=1)
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}
