"""A member of a stack trains as it would alone."""

import io
import math

import pytest
import torch

import sweeper
from tests.train.samples import rehearsal, write_fashion
from train import ddd

MEMBERS = [("seed=0", "label_noise=0"), ("seed=1", "label_noise=0.2"), ("seed=0", "label_noise=0.1")]


def stack(*overrides):
    return [rehearsal(*member, *overrides) for member in MEMBERS]


def curve(rows, member):
    return [{name: values[member] for name, values in row.items()} for row in rows]


@pytest.mark.parametrize(
    "overrides",
    ["model.width=1", "model.width=256", "model.width=6 batch_size=300", "model.width=5 optimizer.name=sgd"],
)
def test_each_members_curve_is_its_lone_plain_runs(train, overrides, capsys):
    overrides = [*overrides.split(), "epochs=4"]
    rows = train(stack(*overrides))
    assert ("by the batched path" in capsys.readouterr().out) == ("optimizer.name=sgd" not in overrides)
    for member, cfg in enumerate(stack(*overrides, "fast_path=plain")):
        for got, wanted in zip(curve(rows, member), train(cfg), strict=True):
            assert list(got) == list(wanted)
            for name in wanted:
                assert got[name] == pytest.approx(wanted[name], abs=0.003 if "error" in name else 1e-4)


@pytest.mark.parametrize("model", ["resnet18k", "mlp"])
def test_members_that_share_images_have_their_own_labels_and_batches(train, tmp_path, model):
    write_fashion(tmp_path, train=40, test=10)
    overrides = f"data=fashion_mnist data.root={tmp_path} model={model} model.width=2 batch_size=16 epochs=2"
    cfgs = stack(*overrides.split())
    rows = train(cfgs)
    for member, cfg in enumerate(cfgs):
        assert curve(rows, member) == [pytest.approx(row, rel=1e-4) for row in train(cfg)]


def test_a_members_nan_reaches_no_other(train, monkeypatch):
    cfgs = stack("model.width=4", "epochs=5")
    healthy = train(cfgs)

    def poisoning(n, learner, shuffle):
        next(learner[1].model.parameters()).detach().fill_(math.nan)
        return range(n)

    monkeypatch.setattr(sweeper, "steps", poisoning)
    rows = train(cfgs)
    assert [curve(rows, member) for member in (0, 2)] == [curve(healthy, member) for member in (0, 2)]
    assert all(row["test_error"] == 1 and math.isnan(row["train_loss"]) for row in curve(rows, 1))


def test_a_members_state_is_its_own_and_resumes_alone_or_in_another_stack(train, monkeypatch):
    cfgs, saved = stack("model.width=64", "epochs=6"), []

    def saving(n, learner, shuffle):
        yield from range(3)
        for own in learner:
            torch.save(own.state_dict(), file := io.BytesIO())
            saved.append(file.getvalue())
        yield from range(3, n)

    monkeypatch.setattr(sweeper, "steps", saving)
    unbroken = train(cfgs)
    assert len(saved[0]) < 1.5 * 3 * 4 * unbroken[0]["parameters"][0]  # weights and Adam's two means, in fp32
    for members in ([1], [2, 0]):

        def resuming(n, learner, shuffle, members=members):
            for own, member in zip(learner, members, strict=True):
                own.load_state_dict(torch.load(io.BytesIO(saved[member])))
            return range(3, n)

        monkeypatch.setattr(sweeper, "steps", resuming)
        rows = train([cfgs[member] for member in members])
        for place, member in enumerate(members):
            assert curve(rows, place) == [pytest.approx(row, rel=1e-5) for row in curve(unbroken, member)[3:]]


def test_runs_that_differ_in_more_than_the_data_are_refused():
    with pytest.raises(ValueError, match=r"differ in lr\. Keep sweeper\.stack to seed and label_noise"):
        ddd.main([rehearsal(), rehearsal("optimizer.lr=0.1")])
