import math

import pytest

from sweeper.metrics.printed import Printed
from sweeper.metrics.rows import RowLog, Subject
from sweeper.store import jsonl
from sweeper.store.folder import Folder
from sweeper.store.jsonl import Appender
from sweeper.store.series import curves
from sweeper.store.series.adding import MetricSettings


def attempt(tmp_path, text, patterns=None, size=7, metric=None, told_to_resume=False):
    """Feed the output of the run's next attempt, and return the run's curve."""
    folder = Folder(tmp_path)
    earlier = sorted(path.name for path in folder.run("r").glob("*"))
    directory = folder.attempt("r", str(len(earlier) + 1))
    directory.path.mkdir(parents=True)
    settings = MetricSettings(metric, patterns)
    printed = Printed(Subject(directory, directory, settings, {"opt": {"lr": 0.1}}, earlier, told_to_resume))
    data = text.encode()
    for start in range(0, len(data), size):
        printed.feed(data[start : start + size])
    printed.close()
    return curves.table(folder, "r", [*earlier, directory.path.name]).rows()


def read(*args, **options):
    return list(attempt(*args, **options).values())


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("loss: 0.31", {"loss": 0.31}),
        ("epoch=3 loss=3e-4, val/acc = .5.", {"epoch": 3, "loss": 3e-4, "val/acc": 0.5}),
        ("[2024-01-02 12:30:45,120][main][INFO] - loss:-1.5 acc: 95.2%", {"loss": -1.5, "acc": 95.2}),
        ("{'loss': 0.5, \"eval_f1\": 1}", {"loss": 0.5, "eval_f1": 1}),
        ("train loss: 1.0 | val loss: 2.0", {"train_loss": 1, "val_loss": 2}),
        ("G loss: 1.0 D loss: 2.0", {"G_loss": 1, "D_loss": 2}),
        ("loss: tensor(0.25, grad_fn=<X>) tokens: 1,234,567", {"loss": 0.25, "tokens": 1234567}),
        ("\x1b[1mloss\x1b[0m: \x1b[32m0.5\x1b[0m\r", {"loss": 0.5}),
        ("\rEpoch: 10%|# | [loss=0.9]\rEpoch: 100%|##| [loss=0.4]", {"loss": 0.4}),
        ("Epoch 2: 100%|##| 8/8 [00:01<00:00, 7.1it/s, v_num=0, val/acc=0.7]", {"epoch": 2, "val/acc": 0.7}),
        ("│      test/acc       │    0.75     │", {"test/acc": 0.75}),
        ("|    ep_rew_mean     | -20.5    |", {"ep_rew_mean": -20.5}),
        ("Total reward: 200, total loss = 3", {"reward": 200, "loss": 3}),
        ("│ loss: 0.5   │", {"loss": 0.5}),
        ("loss: inf", {"loss": math.inf}),
        ("step 5: train loss 1.50, val loss 2.25", {"train_loss": 1.5, "val_loss": 2.25}),
        ("iter 7: loss 0.5000, time 31.20ms, mfu -100.00%", {"loss": 0.5}),
        ("{'eval_loss': '0.3333', 'epoch': '2'}", {"eval_loss": 0.3333, "epoch": 2}),
        ("  eval_accuracy           =     0.8125", {"eval_accuracy": 0.8125}),
        ("global_step=8, episodic_return=[300.]", {"global_step": 8, "episodic_return": 300}),
        ("a=array([0.5], dtype=float32) b=np.int64(3) c=[1, 2] d=tensor([[2.]])", {"a": 0.5, "b": 3, "d": 2}),
        ("loss: Array(0.5, dtype=float32) acc: tf.Tensor(0.25, shape=())", {"loss": 0.5, "acc": 0.25}),
        ('{"train": {"loss": 1}, "val": {"loss": 2.5}, "ok": true}', {"train.loss": 1, "val.loss": 2.5}),
        ("{'train': {'loss': 1}, 'val': {'loss': 2}}", {"train.loss": 1, "val.loss": 2}),
        ("Test: [ 2/2]  Loss:   9.000 ( 0.333)  Acc@1:   0.000 ( 66.667)", {"Loss": 0.333, "Acc@1": 66.667}),
        ("Test accuracy: 0.91 (0.02)", {"Test_accuracy": 0.91}),
        ("[val] loss: 1 acc: 0.5 lr: 0.2", {"val_loss": 1, "val_acc": 0.5, "lr": 0.2}),
        (
            "train loss: 1 acc: 2 val loss: 3 acc: 4",
            {"train_loss": 1, "train_acc": 2, "val_loss": 3, "val_acc": 4},
        ),
        ("[Info] Iteration:3, valid_1 auc : 0.7", {"valid_1_auc": 0.7}),
        ("best val acc: 0.9", {"best_val_acc": 0.9}),
        ("x" * 5000 + " loss: 1", {"loss": 1}),
    ],
)
def test_lines_with_metrics(tmp_path, line, metrics):
    assert read(tmp_path, line) == [metrics]


@pytest.mark.parametrize(
    "text",
    [
        "device cuda:0 at http://localhost:8080/?a",
        "time: 12:30 took: 3.5s version: 1.2.3 date: 2024-01-02 epoch: 3/10 loss: 0,31 mode: inference",
        "Namespace(epochs=3, seed=0)",
        "  (fc): Linear(in_features=64, out_features=10)",
        "lr: 0.1",
        "[rank: 0] Total params: 76.1 K",
        "train.py:42: UserWarning: num_workers=0 is slow",
        "Traceback (most recent call last):\n    fit(epochs=3)\nValueError: got size=3",
        "train.py:42: UserWarning: slow\n  warn(text, level=2)",
        'job.py:5: MigrationWarning: \nbase="1.1" is old.\nSet base="1.3".\n  @main(base="1.1")',
        "[W0101 10:00:00.123456 net.cpp:12] [comm] No name for this peer. err=-3",
        "WARNING:lib:retrying, err=3",
        "box:12:12 [0] NCCL INFO comm ready, err=0",
        "got error 404 from the mirror, return 1",
        "eval_interval = 250 # often\nOverriding: vocab = 65\nloss_scale = 128",
        "TrainingArguments(\nadam_rho=0.9,\nlast=1,\n)",
        'Model config TinyConfig {\n  "range": 0.02\n}',
    ],
)
def test_lines_without(tmp_path, text):
    assert read(tmp_path, text) == []


def test_a_config_that_is_printed_line_by_line_is_no_metric(tmp_path):
    dump = "".join(f"option_{number}={number},\n" for number in range(55))
    assert read(tmp_path / "a", dump + "loss=3\nloss=1\n") == [{"loss": 3}, {"loss": 1}]
    assert read(tmp_path / "b", dump + "energy=3\nenergy=1\n") == [{"energy": 3}, {"energy": 1}]
    assert read(tmp_path / "c", "params: 9\nloss=3\n") == [{"params": 9, "loss": 3}]
    assert read(tmp_path / "d", "\n".join(f"{name}: 1" for name in "abcdef")) == [dict.fromkeys("abcdef", 1)]


@pytest.mark.parametrize(
    "text",
    [
        " ".join(f"class_{number}=0.5" for number in range(900)) + " gap=1.5",
        "gap=1.5 " + "9 " * 140_000,
        "WARNING:root:gap: 1.5",
        "the gap 1.5",
        "Train: gap: 1.5",
        "Train: gap: 1.5 rows: 7\nloss: 1",
        "Train: gap: 7\nVal: gap: 1.5\nTrain: gap: 8",
    ],
    ids=range(7),
)
def test_the_sweeps_metric_is_never_dropped(tmp_path, text):
    assert [row["gap"] for row in read(tmp_path, text, size=1 << 16, metric="gap") if "gap" in row] == [1.5]


def test_a_running_mean_counts_once_its_pass_is_over(tmp_path):
    text = "".join(
        f"Train: {epoch} [   0/8 ( 12%)]  Loss: 5.00 (5.00)  Time: 0.100s,  9.00/s  LR: 1.000e-02\n"
        f"Train: {epoch} [   7/8 (100%)]  Loss: 1.00 ({4 - epoch}.00)  Time: 0.100s,  9.00/s  LR: 1.000e-02\n"
        "Test: [   0/2]  Loss:   0.010 ( 0.010)\n"
        f"Test: [   2/2]  Loss:   9.000 ( {3 - epoch}.000)\n"
        "Test (EMA): [   2/2]  Loss:   9.000 ( 7.000)\n"
        for epoch in range(2)
    )
    ending = '*** Best metric: 2.0 (epoch 0)\n--result\n[\n    {\n        "loss": 6.0\n    }\n]\n'
    same = {"LR": 0.01, "test_ema_Loss": 7}
    assert attempt(tmp_path, text + ending) == {
        0: {"epoch": 0, "train_Loss": 4, "Loss": 3, **same},
        1: {"epoch": 1, "train_Loss": 3, "Loss": 2, "Best_metric": 2, **same},
    }


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("step 0: loss 1.0\nsaved at step 900\nstep 250: loss 1.0", [0, 250]),
        ("Epoch 1/2\nenergy: 1\nEpoch 2/2\nenergy: 1", [1, 2]),
        ("a parameter tensors: 2\nb parameter tensors: 1\nstep\xa00: loss 1.0\nstep 9: loss 1.0", [0, 9]),
        ("Epoch 1/2\nloss: 1\nEpoch 2/2\nloss: 1", [1, 2]),
        ("epoch: 0 loss: 1\nepoch: 0 loss: 1\nepoch: 1 loss: 1", [0, 1, 2]),
        (
            "".join(f"Epoch [{e}/2], Step [{s}/20], loss: 1\n" for e in (1, 2) for s in (10, 20)),
            [10, 20, 30, 40],
        ),
        ("{'loss': 1, 'epoch': 0.5}\n{'loss': 1, 'epoch': 1.0}\n{'loss': 1, 'epoch': 1.5}", [0, 1, 2]),
    ],
)
def test_the_step_is_the_printed_one_and_no_row_is_lost(tmp_path, text, steps):
    assert list(attempt(tmp_path, text)) == steps


@pytest.mark.parametrize(
    "epoch",
    [
        "epoch: {e} loss: {e}\n",
        "Epoch {e}/6\nloss: {e}\nloss: {e}.5\nval loss: {e}\n",
        "epoch {e} step 0 loss {e}.0\nepoch {e} step 10 loss {e}.5\n",
        "step {e}00: val loss {e}.0\niter {e}00: loss {e}.1\niter {e}50: loss {e}.5\n",
    ],
)
def test_a_script_that_resumes_by_itself_has_the_curve_of_an_unbroken_one(tmp_path, epoch):
    def output(first, end):
        return "params: 9\n" + "".join(epoch.format(e=e) for e in range(first, end))

    unbroken = attempt(tmp_path / "a", output(1, 7))
    for first, end in [(1, 4), (3, 5), (2, 4), (4, 5)]:
        attempt(tmp_path / "b", output(first, end))
    assert attempt(tmp_path / "b", output(5, 7)) == unbroken
    assert attempt(tmp_path / "b", output(1, 3)) == attempt(tmp_path / "c", output(1, 3))  # it started over


def test_what_a_trainer_says_of_itself_is_no_metric(tmp_path):
    banner = """
TPU available: False, using: 0 TPU cores
Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/2
LOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0]
├── trainer
│   └── min_epochs: 1
│       max_epochs: 3
└── seed
│ 0  │ net          │ SimpleDenseNet     │  151 K │ train │
Trainable params: 970
Non-trainable params: 0
Total params: 1,970
Modules in train mode: 19
Modules in eval mode: 0
Total FLOPs: 0
trainable params: 4,096 || all params: 65,536 || trainable%: 6.25
  Num examples = 1,000
  Total optimization steps = 375
Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.
`Trainer.fit` stopped: `max_epochs=3` reached.
"""
    assert read(tmp_path, f"{banner}loss: 1\n") == [{"loss": 1}]


def test_a_bar_that_is_wrapped_between_a_name_and_its_value(tmp_path):
    lines = [
        "Epoch 2/2 ━━ 16/16 0:00:00 v_num: 2.000",
        "val/acc: 0.8",
        "val/best:  ",
        "0.9 train loss:",
        "0.5",
    ]
    assert read(tmp_path, ("\n" + " " * 40).join(lines)) == [
        {"epoch": 2, "val/acc": 0.8, "val/best": 0.9, "train_loss": 0.5}
    ]


def test_a_step_ends_when_a_name_comes_again(tmp_path):
    rows = read(tmp_path, "loss: 3\nacc: 0.1\nloss: 2\nloss: nan\nacc: 0.9\n")
    assert repr(rows) == "[{'loss': 3, 'acc': 0.1}, {'loss': 2}, {'loss': nan, 'acc': 0.9}]"


def test_patterns_replace_the_default(tmp_path):
    text = "Accuracy 97.5% after 3 (loss: 1)\nAccuracy unknown after 4\n"
    assert read(tmp_path / "a", text, [r"Accuracy (?P<acc>\S+) after (?P<n>\d+)"]) == [
        {"acc": 97.5, "n": 3},
        {"n": 4},
    ]
    assert read(tmp_path / "b", text, []) == []


def test_what_a_run_logs_or_returns_wins(tmp_path):
    read(tmp_path, "loss: 1 acc: 2\n")
    attempt = Folder(tmp_path).attempt("r", "1")
    log = Appender(attempt.metrics)
    log.append({"t": 0, "returned": {"loss": 5}})
    assert curves.progress(attempt).latest == {"loss": 5, "acc": 2}
    log.append({"t": 0, "step": 0, "values": {"own": 1}})
    assert curves.progress(attempt).latest == {"loss": 5, "own": 1, "acc": 2}
    log.append({"t": 0, "step": 0, "values": {"f1": 1}})
    log.close()
    assert curves.progress(attempt).latest == {"loss": 5, "own": 1, "f1": 1}


def test_a_line_of_settings_before_the_results_is_no_metric(tmp_path):
    opening = "\tcrop: 0.95\nMade an optimizer: lr: 0.1, momentum: 0.9, dampening: 0, weight_decay: 2e-05\n"
    assert attempt(tmp_path / "a", f"{opening}epoch 0 loss: 2.0\n") == {0: {"epoch": 0, "loss": 2.0}}
    assert attempt(tmp_path / "b", "seed=1 batch=8 objective=3.5\n")[0]["objective"] == 3.5


def test_a_count_of_right_answers_is_read_as_its_percentage(tmp_path):
    text = (
        "val set: loss: 0.5, Accuracy: 49/50 (98%)\ntrain final score: 1/4 = 25.00% right\ndone: 1/2 (50%)\n"
    )
    assert read(tmp_path, text) == [{"val_loss": 0.5, "val_Accuracy": 98, "train_score": 25.0}]


def test_a_printed_sample_of_the_data_is_no_metric(tmp_path):
    assert read(tmp_path / "a", "Generating train split: 480 examples [00:00, 9.5 examples/s]\n") == []
    assert read(tmp_path, "Example: {'text': 'a', 'label': '1', 'input_ids': [101, 102]}.\n" * 3) == []


def test_a_quantity_that_a_line_repeats_keeps_its_labels_and_no_bare_name(tmp_path):
    line = "[10]\ttraining's auc: 0.9\tvalid_1's auc: 0.7\n"
    assert read(tmp_path / "a", line) == [{"training_auc": 0.9, "valid_1_auc": 0.7}]
    assert read(tmp_path / "b", "loss: 1, loss: 2") == [{"loss_1": 1, "loss_2": 2}]
    assert read(tmp_path / "c", line, metric="auc_2")[0]["auc_2"] == 0.7


def test_epochs_in_brackets_are_steps_and_survive_a_resume(tmp_path):
    def output(first, end):
        banner = "  - Build settings: KIND=Release, CUDA_VERSION=13.0, USE_CUDA=1\n"
        banner += f"INFO - resumed epoch: {first - 1}, iter: {first * 40}\n" * (first > 1)
        epoch = "INFO - Epoch(train) [{e}][40/40]  loss: 0.{e}\nINFO - Epoch(val) [{e}][9/9]  accuracy/top1: {e}.5\n"
        return banner + "".join(epoch.format(e=e) for e in range(first, end))

    attempt(tmp_path, output(1, 4))
    assert attempt(tmp_path, output(4, 7)) == {
        e: {"epoch": e, "loss": e / 10, "accuracy/top1": e + 0.5} for e in range(1, 7)
    }


def test_rows_without_a_counter_go_on_only_if_the_run_was_told_to_resume(tmp_path):
    attempt(tmp_path, "loss: 4\nloss: 3\n")
    assert [row["loss"] for row in read(tmp_path, "loss: 2\nloss: 1\n", told_to_resume=True)] == [4, 3, 2, 1]
    assert read(tmp_path, "loss: 9\n") == [{"loss": 9}]


def test_a_bar_counts_when_it_is_full_and_a_last_pass_is_no_epoch(tmp_path):
    epoch = "Epoch {e}/3\n\r7/8 ━━ 0s - loss: 7.0\nEpoch {e}: kept it\n\r8/8 ━━ 1s - loss: 0.{e}\n"
    text = "".join(epoch.format(e=e) for e in (1, 2, 3)) + "\r2/2 ━━ 0s - loss: 9.0\n"
    rows = attempt(tmp_path / "a", text)
    assert (list(rows), rows[3]) == ([1, 2, 3], {"epoch": 3, "loss": 0.3, "test_loss": 9})
    assert read(tmp_path / "b", text, metric="loss")[-1]["loss"] == 9


def test_a_table_is_one_row_at_its_timesteps(tmp_path):
    box = "-----\n| eval/ | |\n|  reward | {n}.5 |\n| time/ | |\n|  total_timesteps | {n}00 |\n-----\n"
    assert attempt(tmp_path, box.format(n=2) + box.format(n=4)) == {
        n * 100: {"eval_reward": n + 0.5, "total_timesteps": n * 100} for n in (2, 4)
    }


def test_lines_that_differ_only_in_digits_keep_their_own_names(tmp_path):
    text = (
        "top1 0.5 m-1=2 n: 1,310\ntop1 0.6 m-2=3 n: 1,310\ntop3 0.7 m-1=4 n: 1,310\ntop1 0.8 m-1=5 n: 0,310\n"
    )
    assert read(tmp_path, text) == [
        {"top1": 0.5, "m-1": 2, "n": 1310},
        {"top1": 0.6, "m-2": 3, "n": 1310},
        {"m-1": 4, "n": 1310},
        {"top1": 0.8, "m-1": 5},
    ]


@pytest.mark.parametrize(
    "text",
    [
        " epoch  train_loss  val_acc  time\n---\n 1  0.5  \x1b[32m0.25\x1b[0m  00:03\nsaved\n  2  0.4  0.75  00:03\n",
        "epoch train_loss val_acc\n1 0.5 0.25\n3 files saved\n2 0.4 0.75\n",
        "| epoch | train loss | val acc |\n|---|---|---|\n| 1 | 0.5 | 0.25 |\n| 2 | 0.4 | 0.75 |\n",
        "E\ttrain loss\tval acc\n1\t0.5\t0.25\n2\t0.4\t0.75\n",
    ],
)
def test_a_table_with_a_row_for_each_epoch(tmp_path, text):
    assert attempt(tmp_path, text) == {
        1: {"epoch": 1, "train_loss": 0.5, "val_acc": 0.25},
        2: {"epoch": 2, "train_loss": 0.4, "val_acc": 0.75},
    }


def test_a_table_of_classes_is_no_curve(tmp_path):
    assert read(tmp_path, "class  acc\n0  0.5\n1  0.25\n") == []


def test_results_that_share_only_a_last_word_stay_apart(tmp_path):
    text = "mean loss = 2.5\nmean loss = 1.5\nthe baseline's loss = 9.5\n"
    assert read(tmp_path / "a", text) == [{"mean_loss": 2.5}, {"mean_loss": 1.5, "baseline_loss": 9.5}]
    assert read(tmp_path / "b", text, metric="mean_loss")[-1] == {"mean_loss": 1.5, "baseline_loss": 9.5}
    assert read(tmp_path / "c", text, metric="loss")[-1] == {"loss": 9.5}
    assert read(tmp_path / "d", "INFO loss: 2\nDEBUG loss: 1\n") == [{"loss": 2}, {"loss": 1}]


def test_a_number_may_be_named_only_for_its_split(tmp_path):
    assert read(tmp_path, "fit: 0.5\ttest: 0.75\n") == [{"fit": 0.5, "test": 0.75}]


@pytest.mark.parametrize(
    ("line", "is_bulk"),
    [
        ("epoch: {e} step: {n} loss: {x:.4f} acc: {y:.4f} lr: 0.1", True),
        ("12:00:{s:02} Epoch [{e}/9], Step [{s}/30], mean loss: {x:.2e} top1 {y:.2f}\r", True),
        ("epoch {e} [val] loss={y:.1f} lr=0.{e} seed={e}", True),
        ("loss: {x:.3f} class{e}: {y:.3f}", True),
        ("epoch: {x:.3f} loss: {y:.3f}", False),
        ("G loss: {x:.3f} D loss: {y:.3f}", False),
        ("total_timesteps={n} reward={y:.2f}", False),
        ("step {n:04} loss: {x:.3f} ({y:.3f})", False),
    ],
)
def test_lines_of_one_form_are_read_in_bulk_to_the_same_rows(tmp_path, monkeypatch, line, is_bulk):
    lines = [
        line.format(n=n * 3, e=n // 30, s=n % 30, x=1 / (n + 1), y=math.nan if n == 70 else n / 10 - 5)
        for n in range(150)
    ]
    text = "\n".join(["Epoch 0", *lines[:100], "val acc: 0.5", *lines[100:], "val acc: 0.75", ""])
    repeat, bulk = RowLog.repeat, []
    monkeypatch.setattr(RowLog, "repeat", lambda *args: (bulk.extend(args[3]), repeat(*args)))
    attempt(tmp_path / "a", text, size=500)
    assert (len(bulk) > 50) == is_bulk
    monkeypatch.setattr("sweeper.metrics.printed.form_of", lambda *args: None)
    attempt(tmp_path / "b", text, size=500)
    fast, slow = (jsonl.read(Folder(tmp_path / one).attempt("r", "1").printed) for one in "ab")
    assert repr(fast) == repr(slow)


def test_a_mean_over_part_of_the_held_out_data_says_so(tmp_path):
    text = "Test: [0/5] loss: 2.0 (2.0)\nTest: [2/5] loss: 1.0 (1.5)\n"
    assert read(tmp_path / "a", text) == [{"partial_test_loss": 1.5}]
    assert read(tmp_path / "b", text, metric="loss") == [{"loss": 1.5}]
    assert read(tmp_path / "c", f"{text}Test: [4/5] loss: 1.0 (1.25)\n") == [{"loss": 1.25}]


def test_a_name_and_a_fraction_that_are_a_whole_line_need_no_colon(tmp_path):
    text = "loss: 0.5\nrows\t64\nkappa\t0.25\nit took 3.5\n"
    assert read(tmp_path, text) == [{"loss": 0.5, "kappa": 0.25}]
