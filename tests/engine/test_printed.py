import math

import pytest

from sweeper.metrics.printed import Printed
from sweeper.store import curves
from sweeper.store.folder import Folder
from sweeper.store.jsonl import Appender


def read(tmp_path, text, patterns=None, size=7):
    folder = Folder(tmp_path)
    printed = Printed(folder.attempt("r", "1").printed, 0, patterns, {"opt": {"lr": 0.1}})
    data = text.encode()
    for start in range(0, len(data), size):
        printed.feed(data[start : start + size])
    printed.close()
    return list(curves.curve(folder, "r", ["1"]).values())


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("loss: 0.31", {"loss": 0.31}),
        ("epoch=3 loss=3e-4, val/acc = .5.", {"epoch": 3, "loss": 3e-4, "val/acc": 0.5}),
        ("[2024-01-02 12:30:45,120][main][INFO] - loss:-1.5 acc: 95.2%", {"loss": -1.5, "acc": 95.2}),
        ("{'loss': 0.5, \"eval_f1\": 1}", {"loss": 0.5, "eval_f1": 1}),
        ("train loss: 1.0 | val loss: 2.0", {"train_loss": 1, "val_loss": 2}),
        ("G loss: 1.0 D loss: 2.0", {"loss": 1, "loss_2": 2}),
        ("loss: tensor(0.25, grad_fn=<X>) tokens: 1,234,567", {"loss": 0.25, "tokens": 1234567}),
        ("\x1b[1mloss\x1b[0m: \x1b[32m0.5\x1b[0m\r", {"loss": 0.5}),
        ("\rEpoch: 10%|# | [loss=0.9]\rEpoch: 100%|##| [loss=0.4]", {"loss": 0.4}),
        ("Epoch 2: 100%|##| 8/8 [00:01<00:00, 7.1it/s, v_num=0, val/acc=0.7]", {"val/acc": 0.7}),
        ("│      test/acc       │    0.75     │", {"test/acc": 0.75}),
        ("|    ep_rew_mean     | -20.5    |", {"ep_rew_mean": -20.5}),
        ("Total reward: 200, total loss = 3", {"reward": 200, "loss": 3}),
        ("│ loss: 0.5   │", {"loss": 0.5}),
        ("loss: inf", {"loss": math.inf}),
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
        "x" * 5000 + " loss: 1",
    ],
)
def test_lines_without(tmp_path, text):
    assert read(tmp_path, text) == []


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
        {"val/acc": 0.8, "val/best": 0.9, "train_loss": 0.5}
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
    log.close()
    assert curves.progress(attempt).latest == {"loss": 5, "own": 1}
