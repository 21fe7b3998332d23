"""Sources in whole sweeps: what each run is credited with, what is ranked, and deriving it again."""

import errno
import io
import shutil
from pathlib import Path

import pytest
from rich.console import Console

import sweeper
from sweeper.cli.live import Watcher
from sweeper.cli.status import status
from sweeper.report import origins
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store import grids, jsonl, lock
from sweeper.store.journal import History
from sweeper.store.remaining import remaining
from sweeper.store.results import Results
from tests import manual
from tests.folders import T0, Writer
from tests.standins.pool import control, planned

HEAD = "import json, os, sys\nq, out = int(sys.argv[1][4:]), os.environ['SWEEPER_RUN_DIR']\n"


def swept(project, code=None, **settings):
    if code:
        project.code(code, "body.py")
        project.code(HEAD + (project.path / "body.py").read_text())
    project.config(command=["python", "job.py"], grid={"q": [1, 2]}, retries=0, **settings)
    assert "failed" not in control(project)[1]
    return project.results()


def metrics(results):
    return [run.metrics for run in results.runs]


SHARED = {
    "append": """
        with open("all.csv", "a") as file:
            file.write("name,acc\\n" * (not file.tell()) + f"run{q},0.{q}\\n")
    """,
    "overwrite": """
        import pathlib
        pathlib.Path("m.json").write_text(json.dumps({"acc": q / 10}))
    """,
    "swap in": """
        with open(f"{q}.tmp", "w") as file:
            json.dump({"acc": q / 10}, file)
        os.replace(f"{q}.tmp", "m.json")
    """,
    "truncate and write back": """
        with open("all.csv", "a+") as file:
            file.seek(0)
            head, *rows = file.readlines()
            file.truncate(0)
            file.writelines([head, f"run{q},0.{q}\\n", *rows])
    """,
    "read and write back": """
        rows = json.load(open("all.json"))
        with open("all.json", "w") as file:
            json.dump([{"acc": q / 10}, *rows], file)
    """,
}


@pytest.mark.parametrize("code", SHARED.values(), ids=SHARED)
def test_a_shared_file_gives_each_run_only_its_own_numbers(project, code):
    (project.path / "all.csv").write_text("name,acc\nold,0.9\n")
    (project.path / "all.json").write_text('[{"acc": 0.9}]')
    assert metrics(swept(project, code, resources={"per_gpu": 1})) == [{"acc": 0.1}, {"acc": 0.2}]


def test_runs_that_append_to_one_file_at_once_have_their_own_curves(project):
    code = """
        import time
        for epoch in range(3):
            with open("log.jsonl", "a") as file:
                print(json.dumps({"epoch": epoch, "loss": q + epoch}), file=file)
            while len(open("log.jsonl").readlines()) < 2 * epoch + 2:
                time.sleep(0.01)
    """
    results = swept(project, code, resources={"per_gpu": 2, "cpus": 0.1})
    assert [[row["loss"] for row in results.curve(run).values()] for run in results.runs] == [
        [1, 2, 3],
        [2, 3, 4],
    ]


def test_the_text_of_a_file_elsewhere_is_not_kept_and_a_temporary_file_is_no_clash(project):
    project.code("""
        import json, tempfile
        def main(cfg):
            tempfile.NamedTemporaryFile("w").close()
            with open(f"{cfg.q}.json", "w") as file:
                json.dump({"password": "open sesame"[::-1], "loss": cfg.q}, file)
    """)
    project.config({"q": 0}, grid={"q": [1, 2]})
    assert "both write" not in control(project)[1]
    assert metrics(project.results()) == [{"loss": 1}, {"loss": 2}]
    assert not [
        one for one in project.folder.path.rglob("*") if one.is_file() and b"emases" in one.read_bytes()
    ]


def test_sources_add_up_and_each_metric_knows_its_own(project):
    code = """
        sys.modules.update(torch=None, boto3=None)
        import sweeper
        from tensorboardX import SummaryWriter
        sweeper.log(size=7)
        with SummaryWriter(f"tb/{q}") as writer:
            for step in range(3):
                writer.add_scalar("loss", q / (step + 1), 10 * step)
        json.dump({"val_acc": q / 10, "loss": 9}, open(f"{out}/end.json", "w"))
        open(f"{out}/guesses.csv", "w").write("id,score\\n1,0.5\\n2,0.7\\n")
        print("disk: 3.5 loss: 8")
    """
    results = swept(project, code)
    found = origins.findings(results, results.runs[1])
    assert [(one.name, one.origin, one.last) for one in found.metrics] == [
        ("val_acc", "end.json", 0.2),
        ("size", "logged", 7),
        ("loss", "TensorBoard", pytest.approx(2 / 3)),
    ]
    assert ([Path(one).name for one in found.files][:2], found.passed_over) == (
        ["end.json", "guesses.csv"],
        ["guesses.csv"],
    )
    assert list(results.table(results.runs[1]).columns["loss"].steps) == [0, 10, 20]


def test_tensorboard_folds_stay_apart_and_their_summary_is_ranked(project):
    code = """
        sys.modules.update(torch=None, boto3=None)
        from tensorboardX import SummaryWriter
        scores = [[0.5, 0.5], [0.25, 1.25]][q - 1]
        for fold, score in enumerate(scores):
            with SummaryWriter(f"tb/{q}/fold{fold}") as writer:
                writer.add_scalar("val_loss", score, 0)
            print("val_loss:", score)
        if q == 2:
            with SummaryWriter(f"tb/{q}") as writer:
                writer.add_hparams({"q": q}, {"val_loss": sum(scores) / 2})
    """
    assert metrics(swept(project, code, metric={"name": "val_loss"})) == [
        {"fold0/val_loss": 0.5, "fold1/val_loss": 0.5},
        {"fold0/val_loss": 0.25, "fold1/val_loss": 1.25, "val_loss": 0.75},
    ]


def test_calls_to_mlflow_are_seen_and_still_arrive(project):
    client = project.path / "mlflow/tracking/_tracking_service/client.py"
    client.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parent.parent / "standins/mlflow_client.py", client)
    code = """
        from mlflow.tracking._tracking_service.client import Metric, TrackingServiceClient
        client = TrackingServiceClient()
        top = client.create_run("0").info.run_id
        for fold in (1, 2):
            inner = client.create_run("0", tags={"mlflow.parentRunId": top}).info.run_id
            client.log_batch(inner, [Metric("rmse", fold, 1, 0), Metric("system/cpu", 5, 1, 0)])
        for value in (9, q):
            client.log_metric(top, key="rmse", value=value)
        assert len(client.stored) == 6
    """
    results = swept(project, code)
    assert metrics(results)[1] == {"run_1/rmse": 1, "run_2/rmse": 2, "rmse": 2}
    assert list(results.table(results.runs[0]).columns["rmse"].values) == [9, 1]
    assert ranked(results).metric == "rmse"


def test_a_stated_metric_that_is_printed_gives_way_only_to_a_named_file(project):
    code = """
        print("loss:", q)
        json.dump({"loss": 10 * q}, open(f"{out}/m.json", "w"))
    """
    assert metrics(swept(project, code))[0] == {"loss": 10}
    assert metrics(swept(project, metric={"name": "loss"}))[0] == {"loss": 1}
    assert metrics(swept(project, metric={"name": "loss"}, metric_files=["m.json"]))[0] == {"loss": 10}


@pytest.mark.parametrize("read_only", [False, True])
def test_new_settings_read_finished_runs_again(project, monkeypatch, read_only):
    code = """
        print("got", 10 * q, "percent right")
        open("shared.csv", "w").write(f"energy\\n9\\n{q}\\n")
        open(f"{out}/long.csv", "w").write("gap\\n" + "9\\n" * 2000 + f"{3 * q}\\n")
    """
    results = swept(project, code)
    assert metrics(results) == [{}, {}] and "shared.csv" in origins.why_nothing_is_ranked(results)[0]
    (project.path / "shared.csv").unlink()
    metric = {"name": "acc", "goal": "maximize", "target": 15}
    settings = {"patterns": [r"got (?P<acc>\d+) percent"], "metric_files": ["*.csv"], "metric": metric}
    project.config(command=["python", "job.py"], grid={"q": [1, 2]}, **settings)
    sweep = planned(project)[0]
    grids.save(project.folder, sweep)
    if read_only:
        mkdir = Path.mkdir

        def refusing(path, *args, **kwargs):
            if path.is_relative_to(project.folder.path):
                raise OSError(errno.EROFS, "Read-only file system")
            mkdir(path, *args, **kwargs)

        monkeypatch.setattr(Path, "mkdir", refusing)
    results = project.results()
    assert metrics(results) == [{"acc": 10 * q, "energy": q, "gap": 3 * q} for q in (1, 2)]
    assert [len(run.attempts) for run in results.runs] == [1, 1]
    assert results.finals.so_far(results.runs[1].id, [results.runs[1].attempts[0].name]) == [(0, 20)]
    assert remaining(sweep, History(project.folder)).reached == 20
    assert sweeper.load(project.folder.path).best()[0].metrics["acc"] == 20
    assert project.folder.derived.exists() != read_only


def test_a_run_that_kept_no_settings_is_read_again_from_its_output_and_its_folder(tmp_path):
    writer = Writer(tmp_path, [{"q": 1}])
    writer.attempt(writer.runs[0], [], output="got 50 percent\n")
    run_dir = writer.folder.run_dir(writer.runs[0].id)
    run_dir.mkdir()
    (run_dir / "metrics.json").write_text('{"val_loss": 0.1}')
    assert metrics(Results(writer.finish())) == [{"val_loss": 0.1}]
    later = Writer(tmp_path, [{"q": 1}], patterns=[r"got (?P<acc>\d+)"])
    assert metrics(Results(later.finish())) == [{"acc": 50, "val_loss": 0.1}]


def test_two_readings_rank_nothing_and_come_with_a_line_and_a_setting(project):
    results = swept(project, r'print(f"[0]\tvalidation_0-auc:0.{q}\tvalidation_1-auc:0.{9 - q}")')
    assert ranked(results).metric is None
    assert origins.candidates(results) == [
        origins.MetricCandidate(
            name,
            "[0] validation_0-auc:0.1 validation_1-auc:0.8",
            f"sweeper.metric.name={name} sweeper.metric.goal=maximize",
        )
        for name in ("validation_0-auc", "validation_1-auc")
    ]


def test_status_puts_the_ranked_metric_first_and_says_what_it_cut(tmp_path, capsys):
    writer = Writer(tmp_path, [{"q": 1}])
    writer.attempt(writer.runs[0], [{f"stat_{letter}": 1 for letter in "abcdefghijklmn"} | {"val_reward": 3}])
    status(str(writer.finish().path), False, False)
    said = capsys.readouterr().out
    shown = said.splitlines()[0].split()[5:]
    assert shown[0] == "val_reward" and f"and {15 - len(shown)} more metrics" in said


@pytest.mark.slow
def test_the_manuals_page_shows_real_output(project):
    assert len(manual.follow(project, "guides/metrics.md", exact=True)) == 4


def test_logged_rows_without_a_step_go_on_when_the_run_is_told_to_resume(project):
    project.code("""
        import sys, sweeper
        (sweeper.run_dir() / "saved").touch()
        for loss in (2, 1) if "--resume" in sys.argv else (4, 3):
            sweeper.log(loss=loss)
        sys.exit("--resume" not in sys.argv)
    """)
    project.config(command=["python", "job.py"], resume_args=["--resume"])
    control(project)
    results = project.results()
    assert results.curve(results.runs[0]) == {step: {"loss": 4 - step} for step in range(4)}


def test_a_sweep_without_metrics_says_so_at_its_first_finished_run(tmp_path):
    writer = Writer(tmp_path, [{"q": 1}, {"q": 2}])
    out = Console(file=io.StringIO(), width=300)
    with lock.held(writer.folder):
        watcher = Watcher(out, writer.folder)
        writer.attempt(writer.runs[0], [])
        jsonl.write_json(writer.folder.live(writer.journal.session), {"t": T0 + 9, "seconds_left": 600})
        for _ in range(2):
            watcher.watch(lambda _: True, lambda _: "")
    assert (
        out.file.getvalue().count("No metric was found in run q=1. Name a file in sweeper.metric_files") == 1
    )
