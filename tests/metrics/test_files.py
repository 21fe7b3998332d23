"""The tables that a run writes, read while they grow."""

import json

import pytest

from sweeper.metrics.files import TableFiles
from sweeper.metrics.rows import Subject
from sweeper.store.folder import Folder
from sweeper.store.series import curves
from sweeper.store.series.adding import MetricSettings


class Run:
    def __init__(self, path, **settings):
        self.folder, self.names, self.settings = Folder(path), [], MetricSettings(**settings)
        self.start()

    def start(self, told_to_resume=False):
        attempt = self.folder.attempt("r", str(len(self.names) + 1))
        subject = Subject(
            attempt, attempt, self.settings, {"lr": 0.1, "iou": 0.7}, [*self.names], told_to_resume
        )
        self.names.append(attempt.path.name)
        self.files = TableFiles(subject, self.folder.run_dir("r"))
        self.files.follow(self.folder.path / "copies", str(self.folder.path))

    def write(self, name, content, mode="w"):
        path = self.folder.run_dir("r") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        with open(path, mode + "b") as file:
            file.write(content if isinstance(content, bytes) else content.encode())
        self.files.poll()
        return self

    def rows(self):
        return curves.table(self.folder, "r", self.names).rows()

    def end(self, finished=True):
        self.files.close(finished)
        return self.rows()

    def last(self):
        self.end()
        return curves.progress(self.folder.attempt("r", self.names[-1])).latest


CURVE = {1: {"epoch": 1, "val_loss": 0.5}, 2: {"epoch": 2, "val_loss": 0.25}}
CSV = "epoch,val_loss\n1,0.5\n2,0.25\n"
LINES = '{"epoch": 1, "val_loss": 0.5}\n{"epoch": 2, "val_loss": 0.25, "note": "x"}\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.rstrip()),
        ("a.csv", "      epoch,   val_loss \n   1,   0.5\n   2,  0.25 \n"),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", CSV.replace(",", ";")),
        ("a.csv", "# a comment\nepoch,val_loss\n1,0.5\n\nepoch,val_loss\n2,0.25\n"),
        ("a.csv", ",epoch,val_loss,top\n0,1,0.5,\n1,2,0.25,NA\n"),
        ("a.csv", "epoch,split,loss\n1,val,0.5\n2,val,0.25\n"),
        ("deep/a.tsv", CSV.replace(",", "\t")),
        ("a.csv", CSV.replace("0.25", "\"tensor(0.25, device='cuda:0')\"")),
        ("a.jsonl", LINES),
        ("a.jsonl", LINES.replace("0.25", '"0.25"').replace("\n", "\r")),
        ("a.json", LINES),
        ("a.json", list(CURVE.values())),
        ("a.json", {"epoch": [1, 2], "val_loss": [0.5, 0.25]}),
        ("a.json", {"log_history": list(CURVE.values()), "max_steps": 9, "args": {"max_loss": 1}}),
    ],
)
def test_each_form_gives_the_same_curve_however_it_is_cut(tmp_path, name, content):
    assert Run(tmp_path / "whole").write(name, content).end() == CURVE
    data = (tmp_path / "whole/runs/r/files" / name).read_bytes()
    run = Run(tmp_path / "pieces")
    for start in range(0, len(data), 3):
        run.write(name, data[start : start + 3], "a")
    assert run.end() == CURVE


def test_rows_count_while_the_file_grows_but_never_a_torn_one(tmp_path):
    run = Run(tmp_path).write("a.csv", CSV + "3,0.1")
    assert run.rows() == run.end(finished=False) == CURVE


def test_a_file_that_is_rewritten_gives_each_row_once(tmp_path):
    run = Run(tmp_path / "a").write("m.csv", "epoch,loss\n1,3\n").write("m.csv", "")
    run.write("m.csv", "acc,epoch,loss\n,1,3\n0.5,1,\n,2,2\n")
    assert run.end() == {1: {"epoch": 1, "loss": 3, "acc": 0.5}, 2: {"epoch": 2, "loss": 2}}
    run = Run(tmp_path / "b")
    for row in CURVE.values():
        run.write("last.json", row | {"lr": 0.1}).write("last.json", row | {"lr": 0.1})
    assert run.end() == CURVE


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("out.csv", "id,label,score\n1,0,0.3\n2,1,0.9\n"),
        ("out.csv", "epoch,id,loss\n1,1,0.3\n1,2,0.9\n"),
        ("train.csv", "x,y,score\n1,0,0.3\n2,1,0.9\n"),
        ("classes.csv", "class,val_recall\ncat,0.3\ndog,0.9\n"),
        ("boxes.json", [{"image": 1, "score": 0.3}, {"image": 2, "score": 0.5}]),
        ("config.json", {"max_error": 3}),
        ("run.json", {"lr": 0.1, "iou": 0.7, "layers": 4}),
        ("words.json", {f"word{n}": n for n in range(999)} | {"loss": 7}),
        ("importance.json", {"f0": 10, "f1": 16, "f2": 55}),
        ("wandb/summary.json", {"loss": 1}),
        ("a.json", "[" * 100_000),
        ("a.csv", b"\xff\0\xfe" * 99),
    ],
    ids=range(12),
)
def test_predictions_data_and_settings_are_no_metrics(tmp_path, name, content):
    assert Run(tmp_path).write(name, content).end() == {}


def test_a_large_table_is_given_up_near_its_start(tmp_path):
    run = Run(tmp_path).write("out.csv", "id,score\n" + "1,0.5\n" * 500_000)
    assert run.end() == {} and run.folder.attempt("r", "1").file_rows.stat().st_size < 100_000


def test_metric_files_settles_it(tmp_path):
    run = Run(tmp_path, metric_files=["logs/*.txt", "**/e.csv"])
    run.write("x/logs/a.txt", '{"gap": 2}\n').write("e.csv", "energy\n3\n4\n").write("metrics.csv", CSV)
    assert run.last() == {"gap": 2, "energy": 4}


def test_folds_stay_apart_and_a_summary_has_the_plain_name(tmp_path):
    def folds(path):
        run = Run(path)
        for fold in (0, 1):
            run.write(f"cv/fold{fold}/log.csv", "epoch,acc\n0,0.5\n").write(
                f"cv/fold{fold}/log.csv", f"1,0.{7 + fold}\n", "a"
            )
        return run

    apart = {"epoch": 1, "fold0/acc": 0.7, "fold1/acc": 0.8}
    assert folds(tmp_path / "a").last() == apart
    assert folds(tmp_path / "b").write("all.json", {"acc": 0.75}).last() == apart | {"acc": 0.75}
    column = Run(tmp_path / "c").write("log.csv", "fold,epoch,acc\n0,1,0.7\n1,1,0.8\n")
    assert column.last() == apart
    assert folds(tmp_path / "d").end()[0] == {"epoch": 0, "fold0/acc": 0.5, "fold1/acc": 0.5}


def test_copies_of_one_history_are_one_curve(tmp_path):
    run, rows = Run(tmp_path), list(CURVE.values())
    run.write("epoch1/state.json", {"log": rows[:1]}).write("epoch2/state.json", {"log": rows})
    assert run.write("state.json", {"log": rows}).write("end.json", {"val_loss": 0.25}).end() == CURVE
    assert curves.progress(run.folder.attempt("r", "1")).writers["val_loss"] == "epoch2/state.json"


def test_a_summary_that_differs_from_the_curve_is_the_result(tmp_path):
    last = Run(tmp_path).write("history.csv", CSV).write("eval_results.json", {"val_loss": 0.1}).last()
    assert last == {"epoch": 2, "history/val_loss": 0.25, "val_loss": 0.1}


@pytest.mark.parametrize(
    ("name", "content", "mode"),
    [
        ("version_0/m.csv", "epoch,val_loss\n2,0.25\n", "a"),
        ("version_1/m.csv", "epoch,val_loss\n2,0.25\n", "w"),
        ("brave-owl/m.csv", "epoch,val_loss\n2,0.25\n", "w"),
        ("version_0/m.csv", CSV, "a"),
        ("brave-owl/m.csv", CSV, "w"),
        ("version_0/m.csv", CSV, "w"),
    ],
)
def test_a_later_attempt_has_the_curve_of_an_unbroken_run(tmp_path, name, content, mode):
    run = Run(tmp_path).write("version_0/m.csv", "epoch,val_loss\n1,0.5\n2,0.3\n")
    run.end(finished=False)
    run.start()
    assert run.write(name, content, mode).end() == CURVE


def test_a_resumed_fold_keeps_the_folds_before_it(tmp_path):
    run = Run(tmp_path).write("fold0/m.csv", CSV).write("fold1/m.csv", "epoch,val_loss\n1,0.7\n")
    run.end(finished=False)
    run.start()
    last = run.write("fold1/m.csv", "2,0.6\n", "a").last()
    assert last == {"epoch": 2, "fold0/val_loss": 0.25, "fold1/val_loss": 0.6}


def test_a_resumed_run_with_nothing_left_to_do_keeps_its_metrics(tmp_path):
    run = Run(tmp_path).write("m.csv", CSV)
    run.end(finished=False)
    run.start(told_to_resume=True)
    assert run.last() == CURVE[2]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "epoch,loss,val_loss\n1,3,0.5\n2,2,0.25\n3,9,\n"),
        ("a.csv", "epoch,loss,val_loss\n1,3,0.5\n2,,\n3,,\n"),
        ("a.csv", "epoch,loss,val_loss\n1,3,\n2,2,0.5\n3,2,\n4,1,0.25\n5,9,\n6,9,\n"),
        ("a.csv", "step,loss,val_loss,val_acc\n1,3,,\n1,,0.5,1\n2,2,,\n2,,0.25,1\n3,9,,\n3,,,0\n"),
        ("a.jsonl", LINES + '{"epoch": 3, "val_loss": null}\n{"test_acc": 0.1}\n'),
        ("a.jsonl", '{"val_loss": 0.5}\n{"val_loss": 0.25}\n{"val_loss": null}\n'),
        ("a.json", {"val_loss": [0.5, 0.25, None]}),
    ],
)
def test_a_metric_that_was_due_and_is_blank_has_diverged(tmp_path, name, content):
    assert repr(Run(tmp_path).write(name, content).last()["val_loss"]) == "nan"


def test_a_summary_that_is_rewritten_with_null_has_diverged(tmp_path):
    run = Run(tmp_path).write("a.json", {"val_loss": 0.25}).write("a.json", {"val_loss": None})
    assert repr(run.last()) == "{'val_loss': nan}"


@pytest.mark.parametrize(
    "content",
    [
        "step,loss,val_loss,test_loss\n1,3,,\n1,,0.5,\n2,2,,\n2,,0.25,\n3,1,,\n4,1,,\n4,,,7\n",
        "epoch,loss,val_loss\n1,3,\n2,2,0.5\n3,2,\n4,1,0.25\n5,1,\n",
        "epoch,loss,val_loss\n1,3,1\n2,2,0.5\n3,2,\n4,1,0.25\n5,1,\n6,1,\n7,1,\n",
        "epoch,loss,val_loss\n1,3,0.25\n2,2,\n3,2,\n",
        "epoch,loss,val_loss\n1,3,1\n2,2,0.5\n3,9,\n4,1,0.25\n",
    ],
    ids=["rows of each kind", "not due yet", "ever less often", "once", "recovered"],
)
def test_a_sparse_metric_keeps_its_last_value(tmp_path, content):
    run = Run(tmp_path).write("a.csv", content)
    assert run.last()["val_loss"] == 0.25 and "nan" not in repr(run.rows())


def test_a_checkpoints_history_may_lack_the_last_rows_so_it_counts_only_if_named(tmp_path):
    assert Run(tmp_path / "a").write("checkpoint-2/log.csv", CSV).end() == {}
    assert Run(tmp_path / "b", metric_files=["log.csv"]).write("checkpoint-2/log.csv", CSV).end() == CURVE
