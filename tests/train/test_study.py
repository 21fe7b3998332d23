import json
import os
import subprocess
import sys
import time
from statistics import mean

import pytest
import torch
from omegaconf import OmegaConf

from sweeper.store import checkpoints
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import Folder
from sweeper.store.series import curves
from tests.train.samples import ROOT, config, rehearsal, write_fashion
from train import machine
from train.recipe import read


def test_the_configs_follow_the_protocol():
    study, cnn = read(config()), read(config("model=cnn"))
    assert (study.model, study.data, study.augment, study.precision) == ("resnet18k", "cifar10", True, "bf16")
    assert (study.optimizer, study.lr, study.batch_size, study.epochs) == ("adam", 1e-4, 128, 4000)
    assert (cnn.optimizer, cnn.lr) == ("sgd", 0.1)
    assert read(config(name="ddd-paper")) == study


@pytest.mark.slow
def test_the_rehearsal_shows_the_peak_and_only_with_noise(train):
    def last(width, noise):
        rows = [
            train(rehearsal(f"model.width={width}", f"label_noise={noise}", f"seed={seed}"))[-1]
            for seed in range(1 if noise == 0 else 2)
        ]
        return {name: mean(row[name] for row in rows) for name in rows[0]}

    tiny, small, critical, wide = (last(width, 0.2) for width in (1, 6, 16, 256))
    assert tiny["test_error"] > small["test_error"] + 0.25
    assert critical["test_error"] > max(small["test_error"] + 0.09, wide["test_error"] + 0.14)
    assert small["train_error"] > 0.15 and critical["train_error"] < 0.02
    assert critical["parameters"] == 65 * 16 + 17 * 10
    assert last(16, 0)["test_error"] < last(6, 0)["test_error"] < 0.1


def test_a_resnet_learns_from_real_images(train, tmp_path):
    write_fashion(tmp_path, train=2000, test=500)
    overrides = "data=fashion_mnist model.width=4 epochs=3 batch_size=32 optimizer.lr=0.003 precision=fp32"
    rows = train(config(*overrides.split(), f"data.root={tmp_path}"))
    assert rows[-1]["test_error"] < 0.6  # guessing gets 0.9; seeds and processors give 0.28 to 0.43
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]


def test_rows_come_early_then_on_the_interval_and_at_the_end_without_changing_the_run(train):
    every, some = (train(rehearsal("epochs=53", f"eval_every={n}")) for n in (1, 25))
    assert some == [every[epoch - 1] for epoch in (*range(1, 10), 25, 50, 53)]


def start_attempt(folder, cfg, earlier):
    attempt = folder.attempt("run", str(len(earlier)))
    attempt.path.mkdir(parents=True)
    stored = {key: value for key, value in OmegaConf.to_container(cfg).items() if key != "sweeper"}
    attempt.config.write_text(json.dumps(stored))
    context = AttemptContext(
        attempt_dir=str(attempt.path),
        run_dir=str(folder.path / "files"),
        root=str(ROOT),
        entry="train.ddd:main",
        earlier=earlier,
        started=time.time(),
        checkpoint_every_s=0,
        stop_file=str(folder.path / "stop"),
        metric=None,
        secrets=[],
        device="cpu",
    )
    env = os.environ | context.environment() | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return attempt, subprocess.Popen([sys.executable, "-m", "sweeper.trial.child"], env=env)


@pytest.mark.slow
def test_a_run_that_was_extended_and_killed_equals_an_unbroken_one_bit_for_bit(train, tmp_path):
    write_fashion(tmp_path, train=72, test=20)
    overrides = "data=fashion_mnist model.width=2 batch_size=32 label_noise=0.2 precision=fp32 eval_every=1"
    short, long = (config(*overrides.split(), f"data.root={tmp_path}", f"epochs={n}") for n in (3, 30))
    folder = Folder(tmp_path / "sweep")

    assert start_attempt(folder, short, [])[1].wait() == 0
    killed, process = start_attempt(folder, long, ["0"])
    while process.poll() is None and not checkpoints.committed([killed]):
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -9
    resumed, process = start_attempt(folder, long, ["0", "1"])
    assert process.wait() == 0

    assert curves.progress(killed).first_step == 3 < curves.progress(resumed).first_step
    assert curves.table(folder, "run", ["0", "1", "2"]).rows() == dict(enumerate(train(long)))


@pytest.mark.parametrize(
    ("card", "given", "wanted"),
    [
        (True, "cuda", "cuda"),
        (True, None, "cuda"),
        (False, None, "mps"),
        (False, "mps", "mps"),
        (False, "cpu", "cpu"),
    ],
)
def test_apples_gpu_is_used_only_when_it_was_given_or_outside_a_sweep(card, given, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: card)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("SWEEPER_DEVICE", given) if given else monkeypatch.delenv("SWEEPER_DEVICE")
    assert machine.device().type == wanted


def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("SWEEPER_DEVICE", "cuda")
    with pytest.raises(RuntimeError, match="cannot use"):
        machine.device()
