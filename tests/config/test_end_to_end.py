"""Each origin through the real command. The docs' examples are run as they are written."""

import pytest

import sweeper
from sweeper.model import State
from sweeper.store import lock
from sweeper.store.results import Results
from tests import manual
from tests.project import wait_for

QUIET = ["sweeper.dashboard=false", "sweeper.wandb.mode=disabled"]


def example(project, page):
    """Write the files that a page names in its code blocks, and return its commands."""
    manual.write(project, manual.files(page))
    return [quietly(words) for words in manual.commands(page)]


def quietly(words):
    end = words.index("--") if "--" in words else len(words)
    return [*words[:end], *QUIET, *words[end:]]


def results(project, name):
    return Results.open(project.path / "sweeps" / name)


@pytest.mark.slow
def test_the_scripts_page(project):
    *_, exported, _ = manual.follow(project, "guides/scripts.md", exact=True)
    table = sweeper.load(project.path / "sweeps" / "train")
    assert dict(zip(table.runs().lr, table.runs().loss, strict=True)) == {0.1: 0.107374, 0.2: 0.006047}
    assert list(table.curves().step) == [0, 1, 2, 3, 4] * 2
    project.code(exported, "train.yaml")
    assert "2 done, 0 new" in project.sweeper("plan", "train.yaml")
    first = project.json("plan", "sweep.yaml")["runs"][0]
    assert first["argv"] == ["python", "train.py", "--epochs=5", "--lr=1e-1"]


@pytest.mark.slow
def test_the_hydra_page(project):
    with_entry, with_command = example(project, "guides/hydra.md")
    project.sweeper(*with_entry)
    done = results(project, "train")
    assert [run.metrics["result"] for run in done.runs] == [10, 11, 100, 101]
    (notes,) = done.folder.run_dir(done.runs[-1].id).glob("notes-*.txt")
    assert notes.read_text() == "large\n"
    assert "4 done, 0 new" in project.sweeper("plan", *with_entry[1:])

    project.sweeper("run", "--dir=sweeps/own", *with_command[1:])
    own = results(project, "own")
    assert [run.run.params for run in own.runs] == [run.run.params for run in done.runs]
    assert [next(own.folder.run_dir(run.id).glob("notes-*")).read_text()[0] for run in own.runs] == list(
        "ssll"
    )


@pytest.mark.slow
def test_the_wandb_page(project):
    (run,) = example(project, "guides/wandb.md")
    project.sweeper(*run)
    runs = results(project, "sweep").runs
    assert len(runs) == 3
    for one in runs:
        assert one.metrics["loss"] == pytest.approx((1 - 2 * one.run.params["optimizer.lr"]) ** 10)


@pytest.mark.slow
def test_the_search_page_with_a_kill(project):
    run, plan = example(project, "guides/search.md")
    journals = project.path / "sweeps" / "search" / "journal"
    process = project.start(*run, "sweeper.resources.per_gpu=1")
    wait_for(lambda: any('"proposed"' in path.read_text() for path in journals.glob("*.jsonl")), 200)
    process.kill()
    process.communicate()
    killed = results(project, "search")
    wait_for(lambda: not lock.holder(killed.folder))
    project.sweeper(*run)
    resumed = results(project, "search")
    assert [one.id for one in resumed.runs[: len(killed.runs)]] == [one.id for one in killed.runs]
    assert [one.state in (State.DONE, State.PRUNED) for one in resumed.runs] == [True] * 8
    assert all(len(resumed.history.attempts[one.id]) == 1 for one in killed.runs if one.state is State.DONE)
    assert "search of 20 runs" in project.sweeper(*plan)


@pytest.mark.slow
def test_a_bad_run_is_pruned_and_a_target_ends_the_grid(project):
    project.code(
        """
        import json, os, sys, time
        os.makedirs("came", exist_ok=True)
        loss = [5, 9, 1][len(os.listdir("came"))]  # in whatever order the runs start
        open(f"came/{json.load(open(sys.argv[1]))['level']}", "w").close()
        for _ in range(2 if loss == 9 else 3):
            print("loss:", loss)
        time.sleep(60 if loss == 9 else 0)
        """
    )
    (project.path / "s.yaml").write_text(
        """
        method: grid
        command: [python, job.py, "${args_json_file}"]
        metric: {name: loss, target: 1}
        early_terminate: {type: hyperband, min_iter: 2}
        parameters: {level: {values: [a, b, c, d]}}
        sweeper: {resources: {per_gpu: 1}}
        """
    )
    assert "the target was 1" in project.run(*QUIET)
    ended = {run.metrics.get("loss"): run.state.value for run in project.results().runs}
    assert ended == {5: "done", 9: "pruned", 1: "done", None: "waiting"}
    assert project.results().state == "finished"


@pytest.mark.slow
def test_a_hydra_app_finds_its_job_and_a_secret_is_in_no_file(project):
    project.env["MY_TOKEN"] = secret = "correct-horse-battery"
    project.code(
        """
        import logging, os, hydra
        from hydra.core.hydra_config import HydraConfig

        @hydra.main(version_base="1.1", config_path=None)
        def main(cfg):
            job = HydraConfig.get()
            assert os.getcwd() == job.runtime.output_dir == os.environ["SWEEPER_RUN_DIR"]
            assert hydra.utils.to_absolute_path("job.py") == __file__
            assert (job.job.name, job.job.override_dirname, os.environ["SIZE"]) == ("job", "n=2", "2")
            print(cfg.token)
            logging.getLogger("job").info("letters: %d, in %s", len(cfg.token), cfg.token)
            logging.getLogger("job").error("refused", exc_info=ValueError(cfg.token))
        """
    )
    project.config({"n": 1, "token": "${oc.env:MY_TOKEN}", "hydra": {"job": {"env_set": {"SIZE": "${n}"}}}})
    project.run("n=2")
    assert project.results().runs[0].metrics == {"letters": len(secret)}
    (log,) = project.folder.path.rglob("job.log")
    assert log.read_text().count("<secret:MY_TOKEN>") == 2
    files = [path for path in project.folder.path.rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []
