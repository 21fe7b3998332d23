"""Metrics that are derived again serve a copy from another machine, a search and a target."""

import shutil

from sweeper.config import load_sweep
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Ending, Status
from sweeper.model import Reason, Usage
from sweeper.store import grids, jsonl
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.results import Results
from sweeper.store.series.adding import MetricSettings
from sweeper.sync import mirror
from sweeper.worker import searching
from tests.metrics.test_sweeps import metrics, swept
from tests.standins.pool import planned

PATTERNS = "sweeper.patterns=['off by (?P<miss>[0-9.]+)']"
SEARCH = """
x: 0
sweeper:
  command: [python, job.py]
  metric: {name: miss}
  grid: {x: 'interval(-10,10)'}
  search: {method: tpe, runs: 12, startup_runs: 4}
"""


def test_a_copy_from_another_machine_is_read_again(project, tmp_path_factory):
    code = """
        print("got", 10 * q, "percent right")
        open("shared.csv", "w").write(f"energy\\n9\\n{q}\\n")
        open(f"{out}/long.csv", "w").write("gap\\n" + "9\\n" * 2000 + f"{3 * q}\\n")
    """
    swept(project, code)
    assert metrics(swept(project, patterns=[r"got (?P<first>\d)"])) == [{"first": 1}, {"first": 2}]
    assert project.folder.derived.exists()
    copy = Folder(tmp_path_factory.mktemp("laptop"))
    # These runs' sessions have no lease, so None stands for the machine's.
    mirror.copy(project.folder, copy, mirror.changes(History(project.folder), None, {}, heavy=False))
    assert not copy.derived.exists()
    settings = {"patterns": [r"got (?P<acc>\d+)"], "metric_files": ["*.csv"]}
    project.config(command=["python", "job.py"], grid={"q": [1, 2]}, **settings)
    grids.save(copy, planned(project)[0])
    shutil.rmtree(project.folder.path)
    (project.path / "shared.csv").unlink()
    assert metrics(Results(copy)) == [{"acc": 10 * q, "energy": q, "gap": 3 * q} for q in (1, 2)]


def session(path, *overrides):
    """Return the sweep, its ledger and its guide, as a controller that starts now has them."""
    folder, sweep = Folder(path), searching.with_known_runs(load_sweep("s.yaml", overrides))
    folder.create()
    grids.save(folder, sweep)
    ledger = Ledger(folder, "s", retries=0)
    return sweep, ledger, searching.guide(sweep, folder, ledger.proposed, print)


def first_runs(path, best, logged):
    """Finish the search's first runs. Each says in a sentence how far it is from `best`, or else logs that."""
    sweep, ledger, _ = session(path)
    for run in sweep.runs:
        name, _ = ledger.begin(run, machine="m", gpus=[])
        attempt, miss = ledger.folder.attempt(run.id, name), round(abs(run.config["x"] - best), 3)
        jsonl.write_json(attempt.reading, vars(MetricSettings("miss")))
        attempt.output.write_text("" if logged else f"off by {miss} in the end\n")
        latest = {"miss": miss} if logged else {}
        jsonl.swap_in(attempt.metrics, b'{"t":0,"step":0,"values":{"miss":%r}}\n' % miss * logged)
        ledger.end(run, Ending(Reason.DONE, Status(name, Usage(), 0 if logged else None, latest)))
    return min(round(abs(run.config["x"] - best), 3) for run in sweep.runs)


def test_a_search_and_a_target_go_by_runs_that_were_read_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.yaml").write_text(SEARCH)
    (tmp_path / "job.py").touch()
    proposed = {}
    for best in (-8, 8):
        for logged in (True, False):
            least = first_runs(path := tmp_path / f"{best}-{logged}", best, logged)
            proposed[best, logged] = session(path, PATTERNS)[2].propose()[0].config["x"]
    assert proposed[-8, False] == proposed[-8, True] != proposed[8, True] == proposed[8, False]

    assert not session(path, PATTERNS, f"sweeper.metric.target={least / 2}")[2].enough()
    guide = session(path, PATTERNS, f"sweeper.metric.target={least}")[2]
    assert guide.enough().startswith(f"miss reached {least:g}") and not guide.propose()
