"""A sweep's name stands for what it was last run with."""

import json
import shutil
from pathlib import Path

import pytest

import sweeper
from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.errors import SweeperError
from sweeper.store import grids
from tests.app.sweeps import FILES, ids, planned, ran, write
from tests.store.test_formats import SWEEPS, lay_out

TYPED = "-- python t.py --lr=1e-3,2 --seed=0,1"
KINDS = [
    (TYPED, {}, "t"),
    (r"-- python t.py 'lr:choice(1,2)' '--a=x\,y' --hidden 64 32 '${b}'", {}, "t"),
    ("sweeper.search.method=random -- python t.py '--lr=interval(0,1)' --o=a,b --n=3", {"count": 3}, "t"),
    ("lr=1,2", {"entry": "job:main"}, "job"),
    ("s.yaml epochs=3", {"count": 3}, "s"),
    ("s.yaml -- python job.py", {}, "s"),
    ("w.yaml", {}, "w"),
    ("-- python app.py -m lr=1,2 model=cnn +extra=1", {}, "config"),
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    write(FILES, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")


def values(plan, key):
    return sorted({run.config[key] for run in plan.sweep.runs})


def forget_the_command_line(folder):
    for path in grids.paths(folder):
        grid = grids.read(path)
        del grid["invocation"], grid["cwd_from_folder"]
        path.write_text(json.dumps(grid))


@pytest.mark.parametrize(("line", "flags", "name"), KINDS)
@pytest.mark.slow
def test_a_name_plans_the_same_sweep_also_in_a_folder_of_an_earlier_release(line, flags, name):
    first = ran(line, **flags)
    again = planned(name)
    assert (again.sweep.runs, again.sweep.space, again.folder) == (
        first.sweep.runs,
        first.sweep.space,
        first.folder,
    )
    assert again.sweep.invocation == first.sweep.invocation
    forget_the_command_line(first.folder)
    old = planned(name)
    assert (old.sweep.runs, old.sweep.space) == (first.sweep.runs, first.sweep.space)


@pytest.mark.slow
def test_folders_of_format_1_answer_to_their_names():
    lay_out(Path.cwd())
    for name, (tally, _, _) in SWEEPS.items():
        assert make_plan(Request(name, local=True)).tally() == tally


@pytest.mark.parametrize(
    ("line", "name"), [(TYPED, "t"), ("s.yaml", "s"), ("-- python app.py lr=1,2", "config")]
)
@pytest.mark.slow
def test_overrides_win_and_are_kept(line, name):
    ran(line)
    assert values(ran(f"{name} lr=2,3"), "lr") == [2, 3]
    assert values(ran(f"{name} lr=2,3"), "lr") == values(planned(name), "lr") == [2, 3]
    ran(f"{name} lr=4")
    assert [one for one in planned(name).sweep.overrides if one != "lr=1,2"] == ["lr=4"]
    assert values(planned(f"{name} lr=1,2"), "lr") == [1, 2]


def test_the_name_is_spelled_out():
    ran(f"sweeper.retries=0 {TYPED}", local=True, jobs=2)
    assert planned("t seed=5").notes[0] == (
        "In full:\n  sweeper run sweeper.retries=0 seed=5 --jobs 2 --local -- python t.py --lr=1e-3,2 --seed=0,1"
    )


@pytest.mark.slow
def test_follow_ups_repeat_and_build_on_each_other():
    ran("s.yaml lr=1,2,3")
    more = ran("s seed=0,1,2 sweeper.retries=7", top=2)
    assert len(more.sweep.runs) == 8
    for again in (planned("s"), planned("s seed=0,1,2", top=2)):
        assert (ids(again), again.is_over) == (ids(more), True)
    longer = planned("s epochs=9", top=1)
    assert [run.params["lr"] for run in longer.sweep.runs if run.extent == 9] == [1, 1, 1]
    assert longer.sweep.settings.retries == 7


def test_its_own_best_go_into_a_new_sweep():
    ran("s.yaml lr=1,2,3")
    plan = planned("s sweeper.name=test epochs=5", from_sweep="s", top=1)
    assert (plan.folder.name, values(plan, "lr")) == ("test", [1])


def test_a_search_takes_a_new_length():
    ran(KINDS[2][0], count=3)
    assert planned("t sweeper.search.runs=5").sweep.settings.search.runs == 5
    assert planned("t", count=6).sweep.settings.search.runs == 6


def test_a_folder_of_any_name_is_run_from_any_directory(tmp_path, monkeypatch):
    first = ran("s.yaml", dir=tmp_path / "scratch" / "other")
    monkeypatch.chdir(tmp_path)
    again = planned("scratch/other")
    assert (again.is_over, again.folder, again.sweep.root) == (True, first.folder, tmp_path / "project")
    assert Path.cwd() == tmp_path


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_project_that_was_moved_or_copied_runs_its_own_code(tmp_path, monkeypatch, move):
    ran(TYPED)
    monkeypatch.chdir(tmp_path)
    move("project", "new")
    again = planned("new/sweeps/t")
    assert (again.is_over, again.sweep.root) == (True, tmp_path / "new")


def test_a_folder_that_was_moved_alone_keeps_its_project(tmp_path):
    ran(TYPED)
    shutil.move("sweeps", tmp_path / "sweeps")
    assert planned("../sweeps/t").sweep.root == tmp_path / "project"


def test_a_file_goes_before_a_sweep_and_a_sweep_before_a_directory():
    first = ran(TYPED)
    Path("t").mkdir()
    assert ids(planned("t")) == ids(first)
    Path("t").rmdir()
    write({"t": "{x: 1, sweeper: {entry: 'job:main', name: other}}"})
    assert (planned("t").sweep.name, ids(planned("sweeps/t"))) == ("other", ids(first))


def test_an_edited_config_is_read_again_and_a_deleted_one_is_named():
    first = ran("s.yaml")
    Path("s.yaml").write_text(Path("s.yaml").read_text().replace("0.1]", "0.1, 7]") + "  name: renamed\n")
    assert (planned("s").tally(), planned("s").folder) == ("4 done, 2 new", first.folder)
    Path("s.yaml").unlink()
    with pytest.raises(SweeperError, match=r"(?s)s.yaml, which is gone.*sweeper export s > s.yaml"):
        planned("s")


def test_an_error_shows_the_words_that_the_name_stood_for():
    ran("s.yaml half=1")
    Path("s.yaml").write_text(Path("s.yaml").read_text().replace("half:", "other:"))
    with pytest.raises(SweeperError, match=r"(?s)sets half.*s stands for:\n  sweeper run s.yaml half=1"):
        planned("s")


def test_an_unknown_name_gets_the_known_ones():
    ran(TYPED)
    with pytest.raises(SweeperError, match="or one of the sweeps here: t"):
        planned("other")


@pytest.mark.slow
def test_a_rehearsal_and_the_real_sweep_keep_apart():
    rehearsal = ran("s.yaml", rehearse=True)
    assert (planned("s-rehearsal").is_over, planned("s-rehearsal").folder) == (True, rehearsal.folder)
    with pytest.raises(SweeperError, match="s has only been rehearsed"):
        planned("s")
    with pytest.raises(SweeperError, match="is a rehearsal, which runs here"):
        planned("s-rehearsal", cloud=True)
    real = ran("s.yaml")
    assert (planned("s").folder, planned("s", rehearse=True).folder) == (real.folder, rehearsal.folder)


def test_it_runs_where_it_last_ran_unless_told_otherwise():
    ran("s.yaml", cloud=True)
    assert (planned("s").mode, planned("s", local=True).mode) == ("cloud", "local")
    ran("s.yaml sweeper.slurm.partition=a", local=True, jobs=2)
    assert (planned("s").mode, planned("s").launch.jobs) == ("local", 2)
    assert (planned("s", slurm=True).mode, planned("s", slurm=True).launch.jobs) == ("slurm", None)


@pytest.mark.parametrize(
    "where", [{"cloud": True}, {"slurm": True}, {"hosts": "a"}, {"address": "127.0.0.1:9"}]
)
def test_jobs_are_for_this_machine_only(where):
    with pytest.raises(SweeperError, match="-j limits the runs on this machine"):
        planned("s.yaml", jobs=2, **where)


@pytest.mark.slow
def test_no_typed_secret_reaches_the_folder(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "hush-0123456789abcdef")
    notify = "sweeper.notify=json://127.0.0.1:9/hush"
    first = ran(f"-- python app.py lr=1,2 +token={secret} {notify}")
    again = planned("config")
    assert ids(again) == ids(first)
    assert "was not kept" in again.notes[1] and "hush" not in str(planned(f"config {notify}").notes)
    ran(f"config seed=0,1 {notify}", top=1)
    assert not [path for path in grids.paths(first.folder) if "hush" in path.read_text()]


@pytest.mark.slow
def test_python_runs_a_folder_from_elsewhere_and_returns_its_results(tmp_path, monkeypatch):
    ran(TYPED)
    monkeypatch.chdir(tmp_path)
    assert sweeper.run("project/sweeps/t", quiet=True).best_config().params == {"lr": 1e-3}
