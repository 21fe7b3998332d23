"""The study's declared size follows its model and its data."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from sweeper.config import load_sweep
from tests.train.samples import ROOT
from train.models import MODELS

DATA = {"cifar10": (50_000, (3, 32, 32)), "fashion_mnist": (60_000, (1, 28, 28)), "digits": (1000, (1, 8, 8))}


def runs(*overrides):
    return load_sweep(str(ROOT / "conf" / "ddd.yaml"), [f"sweeper.root={ROOT}", *overrides]).runs


def test_tflop_is_near_what_torch_counts():
    for run in runs(
        "model=glob(*)", f"data={','.join(DATA)}", "model.width=32", "label_noise=0", "epochs=10"
    ):
        images, shape = DATA[run.config["data"]["name"]]
        model = MODELS[run.config["model"]["name"]](32, shape, 10).eval()
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, *shape)).sum().backward()
        assert run.tflop == pytest.approx(10 * images * counter.get_total_flops() / 1e12, rel=0.2), run.label


def test_released_ids_stay():
    assert runs()[0].id == "faded603aa63"
    assert runs("model=cnn", "data=digits")[0].id == "c38880d62a4a"
