"""A sweep's name, after a follow-up, a redo or a changed grid."""

import shlex
import time
from pathlib import Path

import pytest

from sweeper.app import bench_plan, regrid, steer
from sweeper.app.export import export
from sweeper.app.selecting import select
from sweeper.backends.local.backend import LocalBackend
from sweeper.cli import terminal
from sweeper.cli.listener import Printer
from sweeper.errors import SweeperError
from sweeper.store import grids, lock
from sweeper.store.journal import Journal
from sweeper.store.results import Results
from tests.app.sweeps import FILES, ids, planned, ran, request, write


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    write(FILES, tmp_path)
    monkeypatch.chdir(tmp_path)


def redo(folder, *words):
    results = Results(folder, all=True)
    steer.redo(results, select(results, words), Printer(terminal.console()))


@pytest.mark.parametrize("lr", [1, 3])
def test_a_follow_up_trains_what_was_set_aside_and_keeps_its_choice(lr):
    ran("s.yaml lr=1,2,3")
    more = ran("s seed=2", top=1)
    redo(more.folder, f"lr={lr}")
    assert ids(planned("s")) == ids(more)


def test_a_new_sweep_is_made_of_a_follow_ups_first_grid():
    first = ran("s.yaml lr=1,2")
    more = ran("s seed=2", top=1)
    for new in (planned("s sweeper.name=new"), planned("s", dir=Path("new"))):
        assert (ids(new), new.folder.path.name) == (ids(first), "new")
    assert ids(planned("s sweeper.name=s")) == ids(planned("s", dir=Path("sweeps/s"))) == ids(more)


def test_the_line_in_full_plans_the_same_runs():
    ran("-- python app.py lr=1,2 seed=0,1")
    plan = planned("config seed=0")
    line = plan.notes[0].partition("sweeper run ")[2]
    assert (ids(planned(line)), shlex.split(line).count("lr=1,2")) == (ids(plan), 1)


def test_an_error_does_not_repeat_a_key_that_it_refuses():
    ran("s.yaml")
    with pytest.raises(SweeperError, match="looks like a key") as error:
        planned("s sweeper.env.HF_TOKEN=swordfish")
    assert "swordfish" not in str(error.value)


def test_a_grid_that_is_handed_over_stays_where_the_sweep_runs(monkeypatch):
    first = ran("s.yaml", local=True, jobs=2)
    monkeypatch.setattr(steer, "wait_until_taken", lambda *_: None)  # no controller is there to take it
    regrid.regrid(planned("s.yaml lr=1,2,3"), Printer(terminal.console()))
    assert len(grids.paths(first.folder)) == 2
    assert "lr=1,2,3 --jobs 2 --local" in planned("s").notes[0]


def test_the_advice_for_a_variable_with_commas_works():
    with pytest.raises(SweeperError, match="Quote") as error:
        planned("s.yaml sweeper.env.no_proxy=a,b")
    advice = str(error.value).rpartition(" ")[2]
    assert planned(f"s.yaml {advice}").sweep.runs[0].variables == {"no_proxy": "a,b"}


def test_from_names_a_sweep_where_it_is_typed(monkeypatch):
    ran("s.yaml")
    ran("s.yaml lr=1,2 sweeper.name=base")
    write(FILES, Path("other"))
    monkeypatch.chdir("other")
    ran("s.yaml lr=5,6 sweeper.name=base")
    assert "  lr=5: " in planned("../sweeps/s", from_sweep="base").sweep.notes[0]


def test_export_says_that_it_leaves_out_notify():
    folder = ran("s.yaml sweeper.notify=json://127.0.0.1:9/hush").folder
    made = export(Results(folder, all=True), [])
    assert "hush" not in made.text and "sweeper.notify" in made.notes[0]


def test_fit_takes_the_name_of_a_follow_up():
    ran("-- python t.py --lr=1,2 --seed=0 --batch=4,8")
    sweep = ran("t seed=0,1", top=1).sweep
    small = bench_plan._to_fit(request("t").resolved(), sweep, "batch")
    assert len({(run.config["lr"], run.config["seed"]) for run in small.runs}) == 1


def test_a_sweep_goes_before_the_program_that_it_is_named_after():
    write({"train": "#!/bin/sh"})
    Path("train").chmod(0o755)
    assert ids(ran("-- ./train --lr=1,2")) == ids(planned("train"))


@pytest.mark.parametrize(("jobs", "warns"), [(None, False), (3, True)])
def test_watching_by_name_warns_only_of_another_j(capsys, jobs, warns):
    folder = ran("s.yaml", jobs=2).folder
    grids.save(folder, planned("s lr=7").sweep)
    with lock.held(folder):
        Journal(folder).write("start", t=time.time(), usd_per_hour=0.0, lease=None, cloud=None)
        LocalBackend(folder, Printer(terminal.console())).attach(
            planned("s", jobs=jobs).launch, may_start=True
        )
    assert ("-j" in capsys.readouterr().out) == warns


def test_a_config_that_has_become_another_sweeps_is_not_run_into_this_one():
    first = ran("s.yaml")
    Path("s.yaml").write_text(Path("s.yaml").read_text().replace("0.1]", "7]") + "  name: next\n")
    ran("s.yaml")
    with pytest.raises(SweeperError, match=r"(?s)s.yaml now describes next.*sweeper export s >"):
        planned("s")
    Path("again.yaml").write_text(export(Results(first.folder, all=True), []).text)
    assert (ids(planned("again.yaml")), planned("s sweeper.name=s").folder) == (ids(first), first.folder)
