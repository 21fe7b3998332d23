from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from tests.train.samples import random_dataset, recipe
from train import capture, fast
from train.feed import Feed
from train.learner import Learner

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

KINDS = [
    {"precision": "bf16", "width": 1},
    {"precision": "bf16", "width": 16},
    {"precision": "fp16", "accumulate": 2},
    {"precision": "fp32"},
    {"precision": "fp16", "model": "cnn", "optimizer": "sgd", "lr": 0.02},
]


def study(**changes):
    """CIFAR's shapes, last batch of 80 included, with labels that can be learnt: an image's brightness."""
    if changes["precision"] == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    torch.compiler.reset()
    noise = random_dataset(count=10 * 128 + 80, side=32)
    images = noise.train_images // 4 + 20 * noise.train_labels.byte().view(-1, 1, 1, 1)
    dataset = replace(noise, train_images=images, test_images=images[:20])
    chosen = recipe(**{"width": 8, "batch_size": 128, "lr": 1e-3, **changes})
    return chosen, Feed(dataset, 128, True, torch.device("cuda"))


def mean_losses(step, feed, epochs):
    shuffle = torch.Generator().manual_seed(1)
    return [
        torch.stack([step(picks).clone() for picks in feed.epoch(shuffle)]).mean().item()
        for _ in range(epochs)
    ]


@pytest.mark.parametrize("name", fast.MAKERS)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_fast_path_is_accepted_learns_as_the_plain_one_does_and_resumes(name, kind):
    chosen, feed = study(**kind, fast_path=name)
    path, plain = fast.start(chosen, feed), Learner(chosen, feed)
    assert path.name == name
    wanted = mean_losses(plain.step, feed, 5)
    assert wanted[-1] < wanted[0]
    assert mean_losses(path.step, feed, 5) == pytest.approx(wanted, rel=0.1)

    path.learner.evaluate(*feed.train)  # its memory must not be the graph's
    mean_losses(plain.step, feed, 10)
    path.learner.load_state_dict(deepcopy(plain.state_dict()))
    assert path.learner.evaluate(*feed.train) == pytest.approx(plain.evaluate(*feed.train), abs=0.01)
    assert mean_losses(path.step, feed, 1) == pytest.approx(mean_losses(plain.step, feed, 1), rel=0.1)


@pytest.mark.parametrize("name", ["plain", "graph"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_nothing_in_an_epoch_waits_for_the_gpu(name, kind):
    chosen, feed = study(**kind, fast_path=name)
    path, batches = fast.start(chosen, feed), feed.epoch(torch.Generator())
    for picks in batches:
        path.step(picks)
    before = deepcopy(path.learner.tensors()["weights"])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for picks in batches:
            path.step(picks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(before["0.weight"], path.learner.tensors()["weights"]["0.weight"])


def test_the_winner_of_auto_still_trains_once_the_others_are_freed():
    chosen, feed = study(precision="fp16", width=2, epochs=100_000)
    path = fast.start(chosen, feed)
    assert path.name in fast.MAKERS
    wanted = mean_losses(Learner(chosen, feed).step, feed, 3)
    assert mean_losses(path.step, feed, 3) == pytest.approx(wanted, rel=0.1)


def test_training_goes_on_after_a_capture_fails(monkeypatch, capsys):
    def reads_a_value_back(learner, example):
        def hook(module, inputs, output):
            output.sum().item()

        learner.model.register_forward_hook(hook)
        return capture.graph(learner, example)

    monkeypatch.setitem(fast.MAKERS, "graph", reads_a_value_back)
    chosen, feed = study(precision="fp32", fast_path="graph")
    path = fast.start(chosen, feed)
    assert path.name == "plain" and "Not using the graph path" in capsys.readouterr().out
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    losses = mean_losses(path.step, feed, 3)
    assert losses[-1] < losses[0]
    assert path.learner.evaluate(*feed.train)[1] > 0  # a new shape, for which cuDNN runs its trials
