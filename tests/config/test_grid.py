import json
import sys

import pytest

from sweeper.config import bundle_root
from sweeper.store import grids
from sweeper.store.folder import Folder

ABC = "a: 0\nb: 0\nc: 0"
MODEL = "defaults: [{model: mlp}, _self_]\nlr: 1"


def test_the_last_axis_varies_fastest(here):
    here.config(ABC, "grid: {a: [1, 2], b: 'range(2)'}")
    assert here.params() == [(1, 0), (1, 1), (2, 0), (2, 1)]
    assert here.load().runs[2].config == {"a": 2, "b": 0, "c": 0}


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("1,2", [1, 2]),
        ("choice(x, y)", ["x", "y"]),
        ("range(0.1,0.4,0.1)", [0.1, 0.2, 0.3]),
        ("range(3,0,-1)", [3, 2, 1]),
        ("sort(range(1,10,4),reverse=true)", [9, 5, 1]),
        ("shuffle(1,2,3)", [1, 2, 3]),
        ("[[1, 2], [3]]", [[1, 2], [3]]),
        ("7", [7]),
        ("${list}", [4, 5]),
        ("['${b}', null]", [0, None]),
        ("[1, 1.0, 1e0, true]", [1, True]),
    ],
)
def test_forms_of_an_axis(here, axis, values):
    here.config(ABC + "\nlist: [4, 5]", f"grid:\n  a: {axis}")
    assert [run.config["a"] for run in here.load().runs] == values


def test_an_override_sets_collapses_adds_or_removes_an_axis(here):
    here.config(ABC, "grid: {a: [1, 2], b: [3, 4]}")
    assert here.params("a=7,8", "b=3") == [(7, 3), (8, 3)]
    assert here.load("a=7").axes == ("b", "a")
    assert here.load("c=5").axes == ("a", "b")
    assert len(here.params("c=5,6")) == 8
    assert here.params("~sweeper.grid.a") == [(3,), (4,)]
    assert here.params("sweeper.grid.a=[9]", "b=3") == [(9, 3)]
    assert here.one("~a", "b=1", "+d.e=x", "++c=2").config == {"b": 1, "c": 2, "d": {"e": "x"}}


def test_groups_are_composed_first_and_values_applied_after(groups):
    groups.config(MODEL, "grid: {model.width: [1, 2], model: glob(*)}")
    configs = [run.config["model"] for run in groups.load().runs]
    assert configs[:2] == [{"kind": "cnn", "width": 1, "kernel": 3}, {"kind": "mlp", "width": 1}]
    assert groups.params("model=cnn", "model.width=5") == [(5, "cnn")]
    assert "model.kernel, which the config does not have with model=mlp" in groups.refusal("model.kernel=5")


def test_an_option_may_be_named_by_a_number(groups):
    groups.write("model/18.yaml", "depth: 18")
    groups.config(MODEL, "grid: {model: [18]}")
    assert groups.one().config["model"] == {"depth": 18}


def test_zip_exclude_and_include(here):
    here.config(
        ABC,
        """
        grid: {a: [1, 2], b: [10, 20], c: [0.5, 1]}
        zip: [[a, b]]
        exclude: [{a: 2, c: 1.0}]
        include: [{a: 9, +d: 1}]
        """,
    )
    assert here.params() == [(1, 10, 0.5, None), (1, 10, 1, None), (2, 20, 0.5, None), (9, 0, 0, 1)]
    # An override picks its partner in the zip, and has the last word over the extra point.
    assert [run.config for run in here.load("a=2").runs] == [{"a": 2, "b": 20, "c": 0.5}]
    assert [run.config for run in here.load("a=5", "c=3").runs] == [
        {"a": 5, "b": b, "c": 3} for b in (10, 20)
    ]


GRIDS = "grid: [{a: [x], b: [1, 2]}, {a: [y], c: [3, 4, 5]}]\n"


def test_a_list_of_grids_is_their_union(here, tmp_path_factory):
    here.config(ABC + "\nseed: 0", GRIDS)
    assert here.params() == [("x", 1, 0), ("x", 2, 0), ("y", 0, 3), ("y", 0, 4), ("y", 0, 5)]
    assert len(here.params("seed=0,1")) == 10
    assert here.params("a=x") == [(1, "x"), (2, "x")]  # it picks, and gives no grid another's value
    assert here.params("c=9") == [("x", 1, 9), ("x", 2, 9), ("y", 0, 9)]
    assert here.params("sweeper.grid.1.c=[7]")[2:] == [("y", 0, 7)]
    assert len(here.params("~sweeper.grid.0")) == 3
    assert "sweeper.grid.0.c" in here.refusal("sweeper.grid.c=[7]")
    folder = Folder(tmp_path_factory.mktemp("sweep"))
    grids.save(folder, sweep := here.load())
    assert grids.load(folder).settings == sweep.settings


def test_zip_exclude_and_include_hold_for_a_list_of_grids(here):
    lists = "grid: [{a: [1, 2], b: [3, 4]}, {a: [5, 6], c: [7]}]\nzip: [[a, b]]\n"
    here.config(ABC, lists + "exclude: [{a: 6}]\ninclude: [{a: 9}]")
    assert here.params() == [(1, 3, 0), (2, 4, 0), (5, 0, 7), (9, 0, 0)]
    assert [run.config for run in here.load("a=2").runs] == [{"a": 2, "b": 4, "c": 0}]
    here.config(ABC, lists + "exclude: [{a: 8}]")
    assert "matches no point" in here.refusal()
    here.config(ABC, "grid: [{a: [1]}, {d: [1]}]")
    assert "sweeper.grid.1 varies d" in here.refusal()


@pytest.mark.parametrize(
    ("point", "noted"),
    [("a: [1, 2]", True), ("a: range(3)", True), ("sizes: [1, 2]", False), ("a: x", False)],
)
def test_what_looks_like_an_axis_in_include_is_pointed_out(here, point, noted):
    here.config("a: 0\nsizes: [3]", f"include: [{{{point}}}]")
    sweep = here.load()
    assert len(sweep.runs) == 2 and any("list of grids" in note for note in sweep.notes) == noted


def test_a_child_inherits_all_but_the_name(here):
    here.config(ABC, "name: parent\nretries: 7\ngrid: {a: [1, 2], b: [1, 2]}")
    here.write("child.yaml", "defaults: [s, _self_]\nsweeper: {grid: {a: [3]}}")
    child = here.load(config="child.yaml")
    assert (here.load().name, child.name, child.settings.retries) == ("parent", "child", 7)
    assert [run.params for run in child.runs] == [{"a": 3, "b": 1}, {"a": 3, "b": 2}]


def test_settings_are_overridden_without_a_plus(here):
    here.config()
    settings = here.load("sweeper.cloud.budget_usd=5", "+sweeper.timeout=1h30m", "sweeper.name=007").settings
    assert (settings.cloud.budget_usd, settings.timeout, settings.name) == (5, 5400, "007")


def test_a_runs_needs_may_follow_its_config(here):
    here.config(
        ABC,
        """
        grid: {a: [1, 2]}
        tflop: ${mul:0.5,${a}}
        timeout: ${a}m
        resources: {gpus: '${a}', cpus: '${add:${a},1}'}
        """,
    )
    needs = [(run.tflop, run.timeout_s, run.gpus, run.cpus, run.min_seconds) for run in here.load().runs]
    assert needs == [(0.5, 60, 1, 2, None), (1, 120, 2, 3, None)]


def test_a_rehearsal_is_small_local_and_takes_overrides_last(here):
    here.config(
        ABC,
        """
        grid: {a: [1, 2, 3]}
        rehearsal: ['a=5,6', b=1, sweeper.retries=0]
        resources: {gpus: 2}
        tflop: 3
        cloud: {budget_usd: 1}
        """,
    )
    sweep = here.load("b=2", rehearse=True)
    assert (sweep.name, sweep.rehearsal, sweep.settings.cloud, sweep.settings.retries) == (
        "s-rehearsal",
        True,
        None,
        0,
    )
    assert [(run.config["a"], run.config["b"], run.gpus, run.tflop) for run in sweep.runs] == [
        (5, 2, 0, None),
        (6, 2, 0, None),
    ]


def test_a_sweep_survives_its_folder_and_loading_writes_nothing(groups, tmp_path_factory):
    groups.config(
        MODEL + "\nby_class: {0: .inf}", "grid: {lr: [1e-3, 2]}\ncheckpoint_every: 1ms\ntimeout: 2d"
    )
    before = sorted(groups.path.rglob("*"))
    sweep = groups.load()
    assert sorted(groups.path.rglob("*")) == before and "job" not in sys.modules
    folder = Folder(tmp_path_factory.mktemp("sweep"))
    grids.save(folder, sweep)
    assert grids.load(folder) == sweep
    assert "\\u0000" not in json.dumps(grids.newest(folder))


def test_the_bundled_study_is_found_from_an_empty_folder(here):
    sweep = here.load(config="conf/ddd.yaml")
    assert (len(sweep.runs), sweep.root, sweep.bundled) == (21, bundle_root(), True)
    assert "bundled" in sweep.notes[0]
    assert len(here.load(config="conf/ddd.yaml", rehearse=True).runs) == 117
    assert len(here.load(config="conf/ddd-paper.yaml").runs) == 192


def test_root_says_where_the_code_is(here):
    here.write("elsewhere/far.py", "from job import *")
    here.config(section="entry: far:main\nroot: elsewhere")
    assert here.load().root == here.path / "elsewhere"


@pytest.mark.parametrize(
    ("source", "entry"),
    [
        ("from other import run as main", "job:main"),
        ("try:\n    main = make()\nexcept OSError:\n    pass", "job.py:main"),
        ("class Trainer: ...", "job:Trainer.fit"),
        ("", "json.tool:main"),
    ],
)
def test_an_entry_may_be_any_name_of_any_module(here, source, entry):
    here.write("job.py", source)
    here.write("s.yaml", "a: 1")
    assert here.load(entry=entry).settings.entry == entry.replace(".py", "")
