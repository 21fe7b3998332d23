import math
from copy import deepcopy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.train.samples import feed_for, recipe, same_state
from train.learner import Learner, score

KINDS = [
    {"precision": "fp32"},
    {"precision": "bf16", "accumulate": 3},
    {"precision": "fp16"},
    {"precision": "fp16", "model": "cnn", "optimizer": "sgd", "lr": 0.1},
]


def learner_for(**changes):
    chosen = recipe(**changes)
    return Learner(chosen, feed_for(chosen))


def epoch(learner):
    return learner.feed.epoch(torch.Generator().manual_seed(0))


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("accumulate", [1, 3, 16])
def test_steps_equal_a_textbook_adam_loop_however_the_batch_is_split(accumulate):
    learner = learner_for(model="mlp", width=8, accumulate=accumulate, lr=0.001)
    model = deepcopy(learner.model)
    adam = torch.optim.Adam(model.parameters(), 0.001)
    for picks in epoch(learner):
        inputs, labels = learner.feed.batch(picks)
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        adam.zero_grad()
        loss.backward()
        adam.step()
        assert float(learner.step(picks)) == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(weights(learner.model), weights(model))


def test_sgd_follows_the_inverse_square_root_schedule():
    learner = learner_for(model="mlp", width=8, optimizer="sgd", lr=0.01)
    picks, rates = epoch(learner)[0], []
    for update in range(1025):
        if update in (0, 511, 512, 1024):
            loss = learner.loss(*learner.feed.batch(picks))
            gradient = torch.cat(
                [part.flatten() for part in torch.autograd.grad(loss, learner.model.parameters())]
            )
            before = weights(learner.model)
            learner.step(picks)
            rates.append(float((before - weights(learner.model)).norm() / gradient.norm()))
        else:
            learner.step(picks)
    assert rates == pytest.approx([0.01, 0.01, 0.01 / math.sqrt(2), 0.01 / math.sqrt(3)], rel=0.01)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_precision_is_what_the_config_says(precision, dtype):
    learner, seen = learner_for(precision=precision), set()
    learner.model[0].register_forward_hook(lambda *args: seen.add(args[-1].dtype))
    learner.step(epoch(learner)[0])
    learner.logits("test")
    assert seen == {dtype}


def test_fp16_skips_a_step_that_overflows_and_lowers_its_scale():
    learner = learner_for(model="mlp", width=8, precision="fp16")
    learner.scaler.load_state_dict(learner.scaler.state_dict() | {"scale": 2.0**40})
    before = weights(learner.model)
    learner.step(epoch(learner)[0])
    assert torch.equal(weights(learner.model), before)
    assert learner.scaler.get_scale() == 2.0**39


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_state_is_complete_and_is_restored_in_place(kind):
    def addresses(learner):
        return [tensor.data_ptr() for tensors in learner.tensors().values() for tensor in tensors.values()]

    unbroken, resumed = learner_for(**kind), learner_for(**kind, seed=1)
    for picks in epoch(unbroken):
        unbroken.step(picks)
    before = addresses(resumed)
    resumed.load_state_dict(deepcopy(unbroken.state_dict()))
    for picks in epoch(unbroken):
        assert torch.equal(unbroken.step(picks), resumed.step(picks))
    assert same_state(unbroken, resumed)
    assert addresses(resumed) == before


def test_the_state_keeps_the_names_of_released_checkpoints():
    """Those also have the norms' counts of batches."""
    trained, resumed = learner_for(model="cnn"), learner_for(model="cnn", seed=1)
    trained.step(epoch(trained)[0])
    saved = trained.state_dict()
    assert {kind: next(iter(named)) for kind, named in saved["tensors"].items()} == {
        **dict.fromkeys(("weights", "step", "exp_avg", "exp_avg_sq"), "0.weight"),
        "updates": "sgd",
        "running_mean": "1.running_mean",
        "running_var": "1.running_var",
    }
    saved["tensors"]["num_batches_tracked"] = {"1.num_batches_tracked": torch.tensor(1)}
    resumed.load_state_dict(saved)
    assert same_state(trained, resumed)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_step_reads_no_value_back(kind):
    """On a GPU each of these would be a wait for the device, and would break a graph's capture."""
    called = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    learner = learner_for(**kind)
    picks = epoch(learner)[0]
    with Watch():
        learner.step(picks)
    assert called & {"_fused_adam_", "_fused_sgd_"}
    assert not called & {"_local_scalar_dense", "item", "nonzero", "equal", "masked_select", "lift_fresh"}


def test_evaluation_covers_every_image_and_changes_nothing():
    learner, untouched = learner_for(batch_size=2), learner_for(batch_size=2)
    images, labels = learner.feed.train
    [error], [loss] = score(learner.logits("train")[None], labels[None])
    assert learner.model.training and same_state(learner, untouched)
    logits = untouched.model.eval()((images.permute(0, 3, 1, 2).float() - 128) / 64)
    assert error == (logits.argmax(1) != labels).sum().item() / 56
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())


def test_a_diverged_network_gets_everything_wrong():
    learner = learner_for(model="mlp")
    learner.model[-1].bias.detach().fill_(math.nan)
    [error], [loss] = score(learner.logits("train")[None], learner.feed.train[1][None])
    assert error == 1 and math.isnan(loss)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("width", [1, 4])
def test_narrow_resnets_get_true_gradients_on_a_cpu(width, channels):
    """oneDNN gets them wrong in channels_last on some processors, so the layout is checked on all."""
    chosen = recipe(width=width)
    learner = Learner(chosen, feed_for(chosen, channels=channels))
    exact = deepcopy(learner.model).double()  # oneDNN has no fp64

    def channels_come_first(_, given, __):
        assert given[0].stride() == torch.empty(given[0].shape).stride()

    for layer in learner.model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(channels_come_first)
    inputs, labels = learner.feed.batch(epoch(learner)[0])
    learner.loss(inputs, labels).backward()
    torch.nn.functional.cross_entropy(exact(inputs.double()), labels).backward()
    for got, wanted in zip(learner.model.parameters(), exact.parameters(), strict=True):
        assert (got.grad - wanted.grad).norm() <= 0.01 * wanted.grad.norm() + 1e-5
