"""A checkpoint from a rented machine resumes as any other does, and can run no code of its own."""

import dataclasses
import os
import pickle
import random
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from sweeper.backends.ssh import provider as ssh
from sweeper.trial import generators, untrusted
from sweeper.trial.state import TrainingState
from tests.cloud.folder_provider import new_sweep, ordered


@dataclasses.dataclass
class Best:
    loss: float


class Calls:
    def __init__(self, function, *arguments):
        self.recipe = function, arguments

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize("save", [torch.save, lambda thing, path: path.write_bytes(pickle.dumps(thing))])
@pytest.mark.parametrize("how", ["mkdir", "eval", "method", "nested"])
def test_it_calls_nothing_that_the_state_does_not_hold(tmp_path, save, how):
    made = str(tmp_path / "made")
    torch.save(Calls(os.mkdir, made), tmp_path / "inner")
    call = {
        "mkdir": Calls(os.mkdir, made),
        "eval": Calls(eval, f"__import__('os').mkdir({made!r})"),
        "method": Calls(Path.mkdir, Path(made)),
        "nested": Calls(torch.storage._load_from_bytes, (tmp_path / "inner").read_bytes()),
    }[how]
    save({"state": call, "objects": {}}, tmp_path / "c")
    state = TrainingState({"s": {"path": Path("a")}})
    with pytest.raises(pickle.UnpicklingError, match="rented machine"):
        state.load(tmp_path / "c", trusted=False)
    assert not os.path.exists(made)
    state.load(tmp_path / "c")
    assert os.path.exists(made)


@pytest.mark.parametrize("with_numpy", [False, True])
def test_a_usual_state_comes_back(tmp_path, with_numpy):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.AdamW(model.parameters())
        more = {"rng": np.random.default_rng(), "seen": np.zeros(2)} if with_numpy else {}
        return more | {
            "model": model,
            "optimizer": optimizer,
            "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1]),
            "scaler": torch.amp.GradScaler("cpu"),
            "draws": [random.Random(), torch.Generator()],
            "cfg": {"all": OmegaConf.create({"lr": 1, "none": None, "list": [1]})},
            "progress": {"losses": deque(), "by": defaultdict(list), "call": model.forward},
        }

    first, second = make(), make()
    state = TrainingState(first)
    first["model"](torch.randn(4, 2)).sum().backward()
    first["optimizer"].step()
    gained = {"best": Best(0.5), "mean": np.float32(2), "ids": {1}, "half": torch.ones(1).bfloat16()}
    first["progress"] |= gained
    (tmp_path / "c").write_bytes(state.dumps(state.get_states(), generators=[generators.capture()]))
    state = TrainingState(second)
    state.restore(state.load(tmp_path / "c", trusted=False))
    assert torch.equal(first["model"][0].weight, second["model"][0].weight)
    assert {name: second["progress"][name] for name in gained} == gained


@pytest.mark.parametrize(("place", "distrusted"), [("sweeps/s", True), (".sweeper/node/sweep", False)])
def test_a_sweep_is_distrusted_at_home_once_it_has_rented(tmp_path, monkeypatch, place, distrusted):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = new_sweep(tmp_path / place)
    checkpoint = folder.attempt("run", "1-abc").checkpoints / "4.ckpt"
    ssh.write_down(folder, [], 0, 1.0)
    assert not untrusted.is_from_elsewhere(checkpoint)
    ordered(folder)
    assert untrusted.is_from_elsewhere(checkpoint) is distrusted
