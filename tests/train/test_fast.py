import math
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.train.samples import feed_for, recipe, same_state
from train import fast
from train.learner import Learner


def choose(makers, timed=False, **changes):
    chosen = recipe(**changes)
    feed = feed_for(chosen)
    path = fast.choose(chosen, feed, makers, timed)
    assert same_state(path.learner, Learner(chosen, feed)), "the trials must not count as training"
    return path


def faithful(learner, example):
    learner.step(example)  # a warm-up, as a graph has
    return learner.step


def cannot_be_made(learner, example):
    raise RuntimeError("Failed to find C compiler")


def fails_half_way(learner, example):
    learner.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    return learner.step


def replays_one_batch(learner, example):
    return lambda picks: learner.step(example if len(picks) == len(example) else picks)


def pads_the_short_batch(learner, example):
    return lambda picks: learner.step(torch.cat([picks, example])[: len(example)])


def never_updates(learner, example):
    return lambda picks: learner.loss(*learner.feed.batch(picks)).detach()


def keeps_old_gradients(learner, example):
    learner.optimizer.zero_grad = lambda: None
    return learner.step


def loses_the_norms_statistics(learner, example):
    for module in learner.model.modules():
        module.momentum = 0.0
    return learner.step


def makes_nan(learner, example):
    next(learner.model.parameters()).register_hook(lambda gradient: gradient * math.nan)
    return learner.step


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "faulty",
    [
        cannot_be_made,
        fails_half_way,
        replays_one_batch,
        pads_the_short_batch,
        never_updates,
        keeps_old_gradients,
        loses_the_norms_statistics,
        makes_nan,
    ],
)
def test_a_faulty_path_is_dropped_with_its_reason(faulty, precision, capsys):
    assert choose({"sound": faithful, "faulty": faulty}, precision=precision).name == "sound"
    assert "Not using the faulty path. " in capsys.readouterr().out


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("no room"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ],
)
def test_a_full_gpu_ends_the_attempt_and_condemns_no_path(error, wrapped):
    def crowded(learner, example):
        try:
            raise error
        finally:
            if wrapped:
                raise RuntimeError("operation failed due to a previous error during capture")

    with pytest.raises(torch.cuda.OutOfMemoryError, match="The fast path ran out of memory"):
        choose({"fast": crowded}, model="mlp")
    assert choose({"fast": faithful}, model="mlp").name == "fast"


def test_a_path_that_breaks_the_device_is_left_out_of_the_next_attempt(monkeypatch, capsys):
    def lost(device):
        raise RuntimeError("an illegal memory access was encountered")

    def fatal(learner, example):
        process.setattr(fast.machine, "synchronize", lost)
        lost(learner.device)

    with monkeypatch.context() as process, pytest.raises(RuntimeError, match="illegal memory"):
        process.setenv("SWEEPER_SHARING", "mps")  # where it may be another run's fault
        choose({"fatal": fatal}, model="mlp")
    assert choose({"fatal": faithful}, model="mlp").name == "fatal"
    with monkeypatch.context() as process, pytest.raises(RuntimeError, match="illegal memory"):
        choose({"sound": faithful, "fatal": fatal}, model="mlp")
    assert choose({"sound": faithful, "fatal": faithful}, model="mlp").name == "sound"
    assert "broke the device before" in capsys.readouterr().out
    assert choose({"fatal": faithful}, model="mlp", width=3).name == "fatal"


@pytest.mark.parametrize("changes", [{"precision": "fp16"}, {"model": "cnn", "optimizer": "sgd", "lr": 0.1}])
def test_a_sound_path_passes_with_a_scaler_and_with_sgd(changes):
    assert choose({"sound": faithful}, **changes).name == "sound"


@pytest.mark.parametrize(
    ("costs", "winner"),
    [
        ({"a": 2, "b": 1}, "b"),
        ({"a": 1, "b": 2}, "a"),
        ({"a": 4, "b": 5}, "plain"),
        ({"a": 2, "b": None}, "a"),
    ],
)
def test_the_fastest_sound_path_wins(costs, winner, monkeypatch):
    """On a made-up clock, where a plain step takes 3. A cost of None fails once the checks are over."""
    clock, real_step = SimpleNamespace(now=0), Learner.step

    def step(learner, picks, cost=3):
        clock.now += 0 if cost is None else cost
        learner.taken = getattr(learner, "taken", 0) + 1
        if cost is None and learner.taken > 10:
            raise RuntimeError("worn out")
        return real_step(learner, picks)

    monkeypatch.setattr(Learner, "step", step)
    monkeypatch.setattr(fast, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    makers = {
        name: lambda learner, _, cost=cost: partial(learner.step, cost=cost) for name, cost in costs.items()
    }
    assert choose(makers, timed=True, model="mlp").name == winner


def test_auto_on_a_cpu_neither_compiles_nor_asks_the_clock(monkeypatch, capsys):
    monkeypatch.setattr(fast, "time", None)
    fast.start(recipe(), feed_for(recipe()))
    assert capsys.readouterr().out == "Training on cpu in fp32, by the plain path.\n"


def test_a_graph_without_a_gpu_falls_back(capsys):
    assert fast.start(recipe(fast_path="graph"), feed_for(recipe())).name == "plain"
    assert "graphs need a CUDA GPU" in capsys.readouterr().out


@pytest.mark.slow
def test_the_compiled_path_follows_the_plain_one_and_uses_the_machines_cache(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torchinductor_someone"))
    chosen = recipe(model="mlp", width=8, lr=0.01, fast_path="compile")
    feed, shuffle = feed_for(chosen), torch.Generator().manual_seed(0)
    path, plain = fast.start(chosen, feed), Learner(chosen, feed)
    output = capsys.readouterr().out
    if "InvalidCxxCompiler" in output:
        pytest.skip("needs a C++ compiler")
    assert output == "Training on cpu in fp32, by the compile path.\n"
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            for picks in feed.epoch(shuffle):
                assert float(path.step(picks)) == pytest.approx(float(plain.step(picks)), rel=1e-3)
            assert path.learner.evaluate(*feed.test) == pytest.approx(plain.evaluate(*feed.test), rel=1e-3)
    assert os.listdir(tmp_path / "cache/sweeper/compiled")
