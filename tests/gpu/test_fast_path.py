import math
from dataclasses import replace

import pytest
import torch

from tests.train.samples import photographs, recipe
from train import capture, fast
from train.feed import epoch_of, feeds_for

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

KINDS = [
    {"precision": "bf16", "width": 1},
    {"precision": "bf16", "width": 16},
    {"precision": "fp16", "accumulate": 2},
    {"precision": "fp32"},
    {"precision": "fp16", "model": "cnn", "optimizer": "sgd", "lr": 0.02},
]


def start(fast_path, members=1, **changes):
    """Start on crops of photographs, with CIFAR's shapes and its last batch of 80."""
    if changes["precision"] == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    chosen = recipe(**{"width": 8, "batch_size": 128, "lr": 1e-3, "fast_path": fast_path, **changes})
    feeds = feeds_for([photographs(10 * 128 + 80)] * members, 128, True, torch.device("cuda"))
    return fast.start([replace(chosen, seed=seed) for seed in range(members)], feeds)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.fixture
def streams_win(monkeypatch):
    monkeypatch.setattr(fast, "_fastest", lambda paths, batches: paths[-1])


def epoch(path, number=0):
    shuffles = [torch.Generator().manual_seed(100 * number + one.recipe.seed) for one in path.learners]
    return epoch_of([one.feed for one in path.learners], shuffles)


def train(path, epochs):
    """Return each member's loss after these epochs. It is on a batch, as the norms' statistics still lag."""
    for number in range(epochs):
        for picks in epoch(path, number):
            path.step(picks)
    with torch.no_grad():
        pairs = zip(path.learners, epoch(path)[0], strict=True)
        return [float(one.loss(*one.feed.batch(picks))) for one, picks in pairs]


@pytest.mark.usefixtures("streams_win")
@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("name", ["graph", "compile"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_fast_path_is_accepted_learns_as_the_plain_one_does_and_resumes(name, members, kind):
    path, plain = start(name, members, **kind), start("plain", members, **kind)
    assert path.name == (name if members == 1 else f"{name}+streams")
    untrained, wanted = train(plain, 0), train(plain, 5)
    assert sum(wanted) < sum(untrained)
    assert train(path, 5) == pytest.approx(wanted, rel=0.15)

    path.evaluate("train")  # its memory must not be the graph's
    train(plain, 5)
    for learner, source in zip(path.learners, plain.learners, strict=True):
        learner.load_state_dict(source.state_dict())
    assert path.evaluate("train")[1] == pytest.approx(plain.evaluate("train")[1], abs=0.01)
    assert train(path, 1) == pytest.approx(train(plain, 1), rel=0.15)


@pytest.mark.usefixtures("streams_win")
@pytest.mark.parametrize(("name", "members"), [("plain", 1), ("graph", 1), ("graph", 2)])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_nothing_in_an_epoch_waits_for_the_gpu(name, members, kind):
    path = start(name, members, **kind)
    train(path, 1)
    batches, before = epoch(path), path.learners[-1].state_dict()["tensors"]["weights"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for picks in batches:
            path.step(picks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(before["0.weight"], path.learners[-1].tensors()["weights"]["0.weight"])


@pytest.mark.usefixtures("streams_win")
def test_more_members_than_torch_has_streams_stay_apart_though_one_is_nan():
    kind = {"members": 34, "model": "mlp", "precision": "fp32", "lr": 1e-4}
    path, plain = start("graph", **kind), start("plain", **kind)
    assert path.name == "graph+streams"
    next(path.learners[0].model.parameters()).detach().fill_(math.nan)
    poisoned, *others = train(path, 3)
    assert math.isnan(poisoned) and others == pytest.approx(train(plain, 3)[1:], rel=0.01)


@pytest.mark.parametrize("members", [1, 2])
def test_the_winner_of_auto_still_trains_once_the_others_are_freed(members):
    kind = {"precision": "fp16", "width": 2, "epochs": 100_000}
    path = start("auto", members, **kind)
    assert path.name != "plain"
    assert train(path, 3) == pytest.approx(train(start("plain", members, **kind), 3), rel=0.15)


def test_training_goes_on_after_a_capture_fails(monkeypatch, capsys):
    def reads_a_value_back(learners, example):
        def hook(module, inputs, output):
            output.sum().item()

        learners[0].model.register_forward_hook(hook)
        return capture.graph(learners, example)

    monkeypatch.setitem(fast.MAKERS, "graph", reads_a_value_back)
    path = start("graph", precision="fp32")
    assert path.name == "plain" and "Not using the graph path" in capsys.readouterr().out
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert train(path, 0) > train(path, 3)
    assert path.evaluate("train")[1][0] > 0  # a new shape, for which cuDNN runs its trials
