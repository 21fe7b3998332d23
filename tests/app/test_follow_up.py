"""`--top` and `--from`. Runs are written straight into the folder, but for the two that need real ones."""

import shutil
import tarfile
from pathlib import Path

import pytest

from sweeper.app.debug import debug
from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.backends.remote import node_paths, payload
from sweeper.cli import terminal
from sweeper.cli.summary import show_best
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Ending, Status
from sweeper.engine.ray.transfer import RemoteDisk, RunFiles
from sweeper.errors import SweeperError
from sweeper.model import Reason, Usage
from sweeper.project.requirements import Requirements
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store import grids, lock, sources
from sweeper.store.folder import Folder
from sweeper.store.placeholders import fill
from sweeper.store.results import Results
from sweeper.sync import mirror
from tests.standins import pool

CONFIG = """
lr: 1
wd: 0
epochs: 5
seed: 0
out: ${lr}-${seed}
sweeper:
  entry: json:loads
  metric: {name: loss}
  grid: {lr: [1, 2, 3, 4]}
"""
EXTEND = "sweeper.identity.extend=epochs"
FOLDER = "+weights=${sweeper:from_dir}/model.pt"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.yaml").write_text(CONFIG)
    Path("t.py").touch()


def loss(config):
    """lr=3 is best, and then 2, but lr=3 is unlucky with every seed after the first."""
    return (
        abs(config["lr"] - 2.9)
        + 5 * bool(config.get("seed") and config["lr"] == 3)
        + 1 / config.get("epochs", 1)
    )


def plan(*overrides, config="s.yaml", **options):
    return make_plan(Request(config, list(overrides), local=True, **options))


def run(*overrides, most=None, **options):
    """Record a result for each run that is left, and return their labels."""
    made = plan(*overrides, **options)
    made.folder.create()
    grids.save(made.folder, made.sweep)
    ledger = Ledger(made.folder, "s", retries=0)
    runs = [one.run for one in Results(made.folder).remaining().to_do][:most]
    for one in runs:
        name, _ = ledger.begin(one, machine="m", gpus=[])
        made.folder.run_dir(one.id).mkdir(parents=True, exist_ok=True)
        (made.folder.run_dir(one.id) / "model.pt").write_text(one.label)
        last = one.config.get("epochs", 1) - 1
        ledger.end(
            one, Ending(Reason.DONE, Status(name, Usage(), last, {"loss": loss({"lr": 0} | one.config)}))
        )
    return [one.label for one in runs]


def ranking(name="s"):
    return [(config.label, config.count) for config in ranked(Results.open(name)).configs]


def test_the_best_get_more_seeds_and_the_rest_stay_ranked(capsys):
    run()
    assert run("seed=0,1,2", top=2) == ["lr=3 seed=1", "lr=3 seed=2", "lr=2 seed=1", "lr=2 seed=2"]
    assert ranking() == [("lr=2", 3), ("lr=4", 1), ("lr=1", 1), ("lr=3", 3)]
    show_best(terminal.console(), Results.open("s"))
    header, first, second = (line.split() for line in capsys.readouterr().out.splitlines()[:3])
    assert (header[-2:], first[-2:], second[-2:]) == (["seeds", "steps"], ["3", "5"], ["1", "5"])


def test_the_same_command_resumes_its_choice_although_the_ranking_has_changed():
    run()
    assert run("seed=0,1", top=2, most=1) == ["lr=3 seed=1"]
    assert run("seed=0,1", top=2) == ["lr=2 seed=1"]
    assert run("seed=0,1", top=2) == []
    assert run("seed=0,1,2", top=2) == ["lr=2 seed=2", "lr=4 seed=1", "lr=4 seed=2"]


@pytest.mark.parametrize("settings", [(), (EXTEND,)])
def test_more_epochs_go_to_every_seed_and_are_not_averaged_with_fewer(settings):
    run(*settings)
    run("seed=0,1", top=2)
    assert run("epochs=50", top=1) == ["lr=2 seed=0 epochs=50", "lr=2 seed=1 epochs=50"]
    shorter = [] if settings else [("lr=2 epochs=5", 2)]
    assert ranking()[: 2 + len(shorter)] == [("lr=2 epochs=50", 2), *shorter, ("lr=4 epochs=5", 1)]
    assert run("seed=2", top=1) == ["lr=2 seed=2 epochs=50"]


def test_an_abandoned_extension_does_not_cost_the_best_its_place():
    run(EXTEND)
    run("epochs=500", top=1, most=0)
    assert run("epochs=50", top=1) == ["lr=3 epochs=50"]


def test_the_sweeps_own_overrides_hold_whether_or_not_they_are_typed_again():
    run("wd=7", "lr=3,8,9")
    for typed in ((), ("wd=7", "lr=3.0,8,9")):
        made = plan(*typed, "seed=1", top=1)
        assert [one.config for one in made.sweep.runs[3:]] == [
            {"lr": 3, "wd": 7, "epochs": 5, "seed": 1, "out": "3-1"}
        ]
    assert run("lr=2.5,3,3.5", top=1) == ["lr=2.5", "lr=3.5"]


def test_an_edit_of_the_config_is_named_and_keeps_runs_apart():
    run()
    Path("s.yaml").write_text(CONFIG.replace("wd: 0", "wd: 1"))
    assert "wd is 1, and was 0" in "".join(plan("seed=1", top=1).notes)
    assert run("seed=1", top=1) == ["lr=3 seed=1 wd=1"]
    assert {("lr=3 wd=0", 1), ("lr=3 wd=1", 1)} < set(ranking())
    with pytest.raises(SweeperError, match=r"another command, entry, identity\.version"):
        plan("seed=1", "sweeper.identity.version=2", top=1)


def test_a_typed_command_is_followed_up_by_editing_it():
    def typed(seeds, epochs, **options):
        words = ["python", "t.py", "--lr=1,2,3e0", f"--seed={seeds}", f"--epochs={epochs}"]
        return run("sweeper.metric.name=loss", config=None, command=words, **options)

    typed("0", 5)
    assert typed("0,1", 5, top=2) == ["lr=3.0 seed=1", "lr=2 seed=1"]
    assert typed("0,1", 9, top=1) == ["lr=2 seed=0 epochs=9", "lr=2 seed=1 epochs=9"]
    assert ("python", "t.py", "--lr=3e0", "--seed=1", "--epochs=5") in [
        one.run.argv for one in Results.open("t").runs
    ]


def test_the_best_of_a_search_of_a_list_of_grids_or_of_config_groups():
    search = ("lr=interval(0,6)", "sweeper.search={method:random}", "sweeper.name=a")
    run(*search, count=6)
    best = ranked(Results.open("a")).best.params["lr"]
    assert run("sweeper.name=a", "seed=0,1", top=1) == [f"lr={best} seed=1"]
    assert Results.open("a").state == "finished" and len(ranking("a")) == 6

    Path("u.yaml").write_text(CONFIG.replace("{lr: [1, 2, 3, 4]}", "[{lr: [1], +beta: [1, 2]}, {lr: [3]}]"))
    run(config="u.yaml")
    assert run("seed=0,1", config="u.yaml", top=1) == ["lr=3 beta=None seed=1"]

    for group in ("net", "data"):
        Path(group).mkdir()
        for option in "ab":
            Path(group, f"{option}.yaml").write_text(f"name: {option}")
    Path("g.yaml").write_text("defaults: [_self_, {net: a}, {data: a}]" + CONFIG)
    run("net=b,a", "lr=3", config="g.yaml")
    assert run("data=b", config="g.yaml", top=1) == ["net=b lr=3 data=b"]
    assert sorted(ranking("g"))[0] == ("net=a lr=3 data=a", 1)


def test_top_starts_only_its_own_runs_even_past_a_target():
    run("sweeper.metric.target=1.2", most=2)
    assert "Left out: 2 unfinished runs" in "".join(plan("seed=1", top=1).notes)
    assert run("seed=1", top=1) == ["lr=2 seed=1"]


def test_top_keeps_the_waiting_runs_of_a_live_sweep_and_leaves_a_live_search_alone():
    def live(*overrides):
        run(*overrides, most=2)
        folder = plan(*overrides).folder
        with lock.held(folder):
            return [one.label for one in plan(*overrides, "seed=1", top=1).sweep.runs]

    assert live() == [*(f"lr={lr} seed=0" for lr in (1, 2, 3, 4)), "lr=2 seed=1"]
    with pytest.raises(SweeperError, match="still searching"):
        live("sweeper.name=a", "sweeper.search={runs:4}")


def test_a_follow_up_of_a_live_sweep_resumes_all_that_was_interrupted():
    run(most=2)
    with lock.held(plan().folder):
        run("seed=1", top=1, most=0)
    assert run("seed=1", top=1) == ["lr=3 seed=0", "lr=4 seed=0", "lr=2 seed=1"]


def test_nothing_to_choose_from_is_an_error_that_shows_what_there_is():
    run("sweeper.name=other", most=0)
    with pytest.raises(SweeperError, match=r"has not been run.*The sweeps here are: other"):
        plan("seed=1", top=1)
    with pytest.raises(SweeperError, match=r"no config of other to rank. It has 4 waiting"):
        plan(from_sweep="other")
    with pytest.raises(SweeperError, match=r"no sweep othr.*are: other"):
        plan(from_sweep="othr")
    run("sweeper.metric.name=acc")
    with pytest.raises(SweeperError, match=r"No run has logged a number as acc.*loss"):
        plan("seed=1", top=1)


def test_a_second_sweep_keeps_the_labels_and_gets_the_values():
    run("seed=0,1", "wd=7")
    Path("e.yaml").write_text(
        "lr: 0\nsplit: a\ndecay: ${from:wd}\nsweeper: {entry: json:loads, grid: {split: [a, b]}, metric: {name: loss}}"
    )
    made = plan(config="e.yaml", from_sweep="s", top=2).sweep
    assert [one.label for one in made.runs[:3]] == [
        "lr=2 seed=0 split=a",
        "lr=2 seed=0 split=b",
        "lr=2 seed=1 split=a",
    ]
    assert made.runs[-1].config == {"lr": 4, "split": "b", "decay": 7} and len(made.runs) == 8
    run(config="e.yaml", from_sweep="s", top=2)
    assert ranking("e")[0] == ("lr=2 split=a", 2)
    assert run("split=c", config="e.yaml", top=1) == ["lr=2 seed=0 split=c", "lr=2 seed=1 split=c"]
    own = plan("lr=5", "split=a", config="e.yaml", from_sweep="s").sweep.runs[0]
    assert (own.label, own.config["lr"]) == ("from.lr=2 seed=0 lr=5 split=a", 5)


def test_the_first_sweeps_config_serves_the_second_and_an_entry_needs_none():
    run("wd=7")
    for made in (
        plan("sweeper.name=test", from_sweep="s", top=2, entry="json:dumps"),
        plan(config=None, from_sweep="s", top=2, entry="json:dumps"),
    ):
        assert [(one.label, one.config["lr"], one.config["wd"]) for one in made.sweep.runs] == [
            *(("lr=3", 3, 7), ("lr=2", 2, 7))
        ]
    with pytest.raises(SweeperError, match=r"from itself.*sweeper.name=s-test"):
        plan(from_sweep="s")


def test_a_command_gets_only_what_it_names():
    run()
    words = ["python", "t.py", "--rate=${from:lr}", "${sweeper:from_dir}/model.pt"]
    (one,) = plan(config=None, command=words, from_sweep="s").sweep.runs
    assert (one.label, one.argv[:3], len(one.argv)) == ("lr=3", ("python", "t.py", "--rate=3"), 4)
    assert one.argv[3] == f"<sweeper:from>/{one.sources[0]}/model.pt"


def test_a_hydra_app_is_given_the_resolved_values():
    run()
    Path("app.py").write_text(
        "import hydra\n@hydra.main(config_path='.', config_name='e')\ndef main(cfg): pass"
    )
    Path("e.yaml").write_text("lr: 0\nweights: ${sweeper:from_dir}/w\nsweeper: {command: [python, app.py]}")
    (one,) = plan(config="e.yaml", from_sweep="s").sweep.runs
    assert one.argv[2:4] == ("lr=3", f"++weights='<sweeper:from>/{one.sources[0]}/w'")


def test_a_source_that_was_trained_further_is_a_new_run_and_must_be_ranked_at_that_length():
    second = {"config": None, "entry": "json:dumps", "from_sweep": "s"}
    run(EXTEND)
    assert (run(FOLDER, **second), run(FOLDER, **second)) == (["lr=3"], [])
    run("epochs=50", top=1)
    assert run(FOLDER, most=0, **second) == [] and plan(FOLDER, **second).tally() == "0 done, 1 new"
    run(EXTEND)
    with pytest.raises(SweeperError, match="trained beyond the epochs that it is ranked at"):
        plan(FOLDER, **second)


def test_what_a_source_lacks_is_said_before_anything_runs():
    run()
    second = {"config": None, "entry": "json:dumps", "from_sweep": "s"}
    assert "There is no best.pt" in (notes := "".join(plan("+a=${sweeper:from_dir}/best.pt", **second).notes))
    assert "It has: model.pt" in notes
    for override, said in [
        ("+a=${sweeper:from_checkpoint}", r"has no checkpoint of sweeper\.steps"),
        ("+a=${from:epoch}", "Did you mean epochs"),
        ("+a=${from:zzz}", "It has: lr, wd"),
        ("sweeper.search={runs:2}", "cannot be a search"),
    ]:
        with pytest.raises(SweeperError, match=said):
            plan(override, **second)
    with pytest.raises(SweeperError, match="Add --from SWEEP"):
        plan(FOLDER)
    shutil.rmtree("sweeps/s/runs")
    with pytest.raises(SweeperError, match="has no files"):
        plan(FOLDER, **second)


def test_the_files_reach_a_rented_machine_and_one_in_a_cluster_and_do_not_come_back(tmp_path):
    run()
    second = {"config": None, "entry": "json:dumps", "from_sweep": "s", "top": 2}
    run(FOLDER, most=0, **second)
    results = Results.open("json")
    sources.copy_in(results.folder, grids.load(results.folder))
    payload.pack_sweep(tmp_path / "a.tar", tmp_path, [], results, Requirements([], [], []), "", {})
    with tarfile.open(tmp_path / "a.tar") as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(tmp_path / "rented", [one for one in tar if one.name.startswith(node_paths.SWEEP)])
    rented, joined = Folder(tmp_path / "rented" / node_paths.SWEEP), Folder(tmp_path / "joined")
    for one in results.runs:
        RunFiles(RemoteDisk(), results.folder, joined, one.id, ["1-a"]).push_sources(one.run.sources)
        for there in (rented, joined):
            path = Path(fill(one.run.config["weights"], str(there.run_dir(one.id)), "", (), {}))
            assert path.is_relative_to(there.path) and path.read_text() == one.label
    assert not [name for name in mirror.index(rented) if "model.pt" in name]


def test_a_second_sweep_reads_the_checkpoint_and_cannot_harm_the_first(project, monkeypatch):
    project.code("""
        import pathlib, pickle, sweeper
        def main(cfg):
            model = {"weight": 0}
            for _ in sweeper.steps(3, model=model):
                model["weight"] += cfg.lr
            (sweeper.run_dir() / "note").write_text("kept")
            return {"loss": cfg.lr}
        def test(cfg):
            pathlib.Path(cfg.files, "note").write_text("spoilt")
            return {"weight": pickle.loads(pathlib.Path(cfg.saved).read_bytes())["state"]["model"]["weight"]}
    """)
    project.config({"lr": 0}, grid={"lr": [5, 2]}, metric={"name": "loss"})
    assert pool.control(project)[0] == "finished"
    first, project.folder = project.results(), Folder(project.path / "sweeps" / "test")
    monkeypatch.chdir(project.path)
    overrides = ("sweeper.name=test", "+files=${sweeper:from_dir}", "+saved=${sweeper:from_checkpoint}")
    monkeypatch.setattr(
        pool, "load_sweep", lambda *_: plan(*overrides, entry="job:test", from_sweep="s").sweep
    )
    assert pool.control(project)[0] == "finished"
    assert [(one.label, one.metrics) for one in project.results().runs] == [("lr=2", {"weight": 6})]
    assert {(first.folder.run_dir(one.id) / "note").read_text() for one in first.runs} == {"kept"}
    sources.drop(project.folder)
    assert debug(project.results(), project.results().runs[0], print).metrics == {"weight": 6}
