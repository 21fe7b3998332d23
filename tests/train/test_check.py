"""The check of fast paths, on real images and narrow networks. A GPU's rounding is emulated."""

import math

import pytest
import torch

from tests.train.samples import fashion, photographs, recipe
from train import check
from train.feed import Feed, epoch_of
from train.learner import Learner, in_turn


def checked(plant, images=photographs, members=1, seed=0, batch_size=16, **changes):
    """Check a stack whose last member steps as `plant` makes it. The others take the plain step."""
    recipes = [recipe(**{"width": 1, "seed": seed + index, **changes}) for index in range(members)]
    feed = Feed(images(6 * batch_size + batch_size * 5 // 8, seed), batch_size, True, torch.device("cpu"))
    learners = [Learner(chosen, feed) for chosen in recipes]
    batches = epoch_of([feed] * members, [torch.Generator().manual_seed(index) for index in range(members)])
    last = plant(learners[-1], batches[0][-1]) or learners[-1].step
    check.require_right_steps(learners, in_turn([*(one.step for one in learners[:-1]), last]), batches)
    return True


def after_convolutions(learner, change):
    for layer in learner.model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, __, output: change(output))


def rounds_less(learner, example):
    """Compiled code keeps the norms, activations and sums between two convolutions in fp32."""
    after_convolutions(learner, torch.Tensor.float)


def rounds_otherwise(learner, example):
    """Another kernel adds in another order, so any value may end on the next number up or down."""
    random = torch.Generator().manual_seed(0)

    def nudged(output):
        nudge = torch.finfo(output.dtype).eps * (2 * torch.rand(output.shape, generator=random) - 1)
        return (output.double() * (1 + nudge.double() / 2)).to(output.dtype)

    after_convolutions(learner, nudged)


@pytest.mark.parametrize(
    ("rounding", "changes"),
    [
        (rounds_less, {"precision": "bf16"}),
        (rounds_otherwise, {"precision": "bf16"}),
        (rounds_otherwise, {"precision": "bf16", "images": fashion, "width": 2}),
        (rounds_less, {"precision": "fp16", "images": fashion}),
        (rounds_otherwise, {"precision": "fp32"}),
        (rounds_otherwise, {"precision": "bf16", "model": "cnn", "optimizer": "sgd", "lr": 0.1}),
    ],
)
def test_rounding_passes(rounding, changes):
    assert checked(rounding, **changes)


def replays_one_batch(learner, example):
    return lambda picks: learner.step(example if len(picks) == len(example) else picks)


def pads_the_short_batch(learner, example):
    return lambda picks: learner.step(torch.cat([picks, example])[: len(example)])


def loses_one_step(learner, example):
    calls = iter(range(100))
    return lambda picks: next(calls) == 4 or learner.step(picks)


def keeps_old_gradients(learner, example):
    learner.optimizer.zero_grad = lambda: None


def loses_the_norms_statistics(learner, example):
    for module in learner.model.modules():
        module.momentum = 0.0


def freezes_one_layer(learner, example):
    learner.model[6].requires_grad_(False)


def steps_a_fifth_too_far(learner, example):
    learner.optimizer.param_groups[0]["lr"] *= 1.2


def makes_nan(learner, example):
    next(learner.model.parameters()).register_hook(lambda gradient: gradient * math.nan)


MISTAKES = [
    replays_one_batch,
    pads_the_short_batch,
    loses_one_step,
    keeps_old_gradients,
    loses_the_norms_statistics,
    freezes_one_layer,
    steps_a_fifth_too_far,
    makes_nan,
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_caught_where_rounding_is_worst(mistake):
    with pytest.raises(ArithmeticError, match="should move by"):
        checked(mistake, precision="bf16")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("mistake", [replays_one_batch, makes_nan])
def test_a_mistake_in_any_member_is_caught(mistake, precision):
    with pytest.raises(ArithmeticError, match="should move by"):
        checked(mistake, members=2, model="mlp", width=8, precision=precision)
