import os
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock, Timeout

from tests.train.samples import feed_for, recipe, same_state
from train import capture, fast
from train.feed import epoch_of
from train.learner import Learner, in_turn


def choose(makers, timed=False, **changes):
    chosen = recipe(**changes)
    return fast.choose([chosen], [feed_for(chosen)], makers, timed)


def start(members=1, **changes):
    recipes = [recipe(seed=seed, **changes) for seed in range(members)]
    return fast.start(recipes, [feed_for(chosen) for chosen in recipes])


def faithful(learners, example):
    step = in_turn([learner.step for learner in learners])
    step(example)  # a warm-up, as a graph has
    return step


def cannot_be_made(learners, example):
    raise RuntimeError("Failed to find C compiler")


def fails_half_way(learners, example):
    learners[0].optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    return in_turn([learners[0].step])


def does_nothing(learners, example):
    return lambda picks: None


@pytest.mark.parametrize("faulty", [cannot_be_made, fails_half_way, does_nothing])
def test_a_faulty_path_is_dropped_with_its_reason(faulty, capsys):
    assert choose({"sound": faithful, "faulty": faulty}, model="mlp").name == "sound"
    assert "Not using the faulty path. " in capsys.readouterr().out


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_trials_do_not_count_as_training(members, precision, monkeypatch):
    monkeypatch.setitem(fast.MAKERS, "graph", faithful)
    path = start(members, model="cnn", precision=precision, fast_path="graph")
    assert path.name == "graph" and [one.recipe.seed for one in path.learners] == list(range(members))
    assert all(same_state(one, Learner(one.recipe, one.feed)) for one in path.learners)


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
    def crowded(learners, example):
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

    def fatal(learners, example):
        process.setattr(fast.machine, "synchronize", lost)
        lost(learners[0].device)

    with monkeypatch.context() as process, pytest.raises(RuntimeError, match="illegal memory"):
        process.setenv("SWEEPER_SHARING", "mps")  # where it may be another run's fault
        choose({"fatal": fatal}, model="mlp")
    assert choose({"fatal": faithful}, model="mlp").name == "fatal"
    with monkeypatch.context() as process, pytest.raises(RuntimeError, match="illegal memory"):
        choose({"sound": faithful, "fatal": fatal}, model="mlp")
    assert choose({"sound": faithful, "fatal": faithful}, model="mlp").name == "sound"
    assert "broke the device before" in capsys.readouterr().out
    assert choose({"fatal": faithful}, model="mlp", width=3).name == "fatal"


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
        name: lambda learners, _, cost=cost: in_turn([partial(learners[0].step, cost=cost)])
        for name, cost in costs.items()
    }
    assert choose(makers, timed=True, model="mlp").name == winner


@pytest.mark.parametrize(
    ("changes", "name"),
    [({}, "plain"), ({"model": "mlp"}, "batched"), ({"model": "mlp", "optimizer": "sgd"}, "plain")],
)
def test_auto_on_a_cpu_neither_compiles_nor_asks_the_clock(changes, name, monkeypatch, capsys):
    monkeypatch.setattr(fast, "time", None)
    start(2, **changes)
    assert capsys.readouterr().out == f"Training on cpu in fp32, by the {name} path.\n"


def test_an_edited_mlp_is_not_trained_as_the_old_one(monkeypatch, capsys):
    monkeypatch.setattr(torch.nn, "ReLU", lambda inplace: torch.nn.GELU())
    assert start(2, model="mlp").name == "plain"
    assert "Not using the batched path" in capsys.readouterr().out


def test_a_graph_without_a_gpu_falls_back(capsys):
    assert start(2, fast_path="graph").name == "plain"
    assert "graphs need a CUDA GPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("streams_cost", "streams_step", "winner"),
    [
        (1, faithful, "graph+streams"),
        (3, faithful, "graph"),
        (1, does_nothing, "graph"),
        (1, cannot_be_made, "graph"),
    ],
)
def test_a_stack_on_a_gpu_uses_streams_only_if_they_are_right_and_faster(
    streams_cost, streams_step, winner, monkeypatch
):
    """Only `start` is told that the device is a GPU, and the timings are made up."""
    costs, choose = {"plain": 5, "graph": 2, "graph+streams": streams_cost}, fast.choose
    recipes = [recipe(model="mlp", seed=seed, epochs=1) for seed in range(2)]
    feed = feed_for(recipes[0])
    on_gpu = SimpleNamespace(device=torch.device("cuda"), train=feed.train, batch_size=feed.batch_size)
    monkeypatch.setattr(
        fast, "choose", lambda own, _, *rest, **named: choose(own, [feed] * len(own), *rest, **named)
    )
    monkeypatch.setattr(fast, "_seconds_per_step", lambda path, _: costs[path.name])
    monkeypatch.setitem(
        fast.MAKERS, "graph", lambda *given, streams=False: (streams_step if streams else faithful)(*given)
    )
    path = fast.start(recipes, [on_gpu] * 2)
    assert (path.name, len(path.learners)) == (winner, 2)


def test_members_streams_follow_the_callers_work_and_come_before_its_next(monkeypatch):
    class Stream:
        """Notes which work is sure to be done before the next that is queued, by CUDA's rule for `wait_stream`."""

        def __init__(self):
            self.done = set()

        def wait_stream(self, other):
            self.done |= other.done

    current, after = [Stream()], {}

    @contextmanager
    def entered(stream):
        current.append(stream)
        yield
        current.pop()

    def queue(work):
        after[work] = set(current[-1].done)
        current[-1].done.add(work)

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", entered)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current[-1])
    step = capture._on_streams([queue] * 2)
    queue("restore")
    step(["a", "b"])
    queue("save")
    assert after == {"restore": set(), "a": {"restore"}, "b": {"restore"}, "save": {"restore", "a", "b"}}


def test_runs_of_one_network_compile_one_at_a_time_and_never_wait_for_ever(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "new"))
    with capture._one_process_at_a_time("mlp"):
        with pytest.raises(Timeout):
            FileLock(tmp_path / "new/mlp.lock").acquire(timeout=0)
        monkeypatch.setattr(capture, "_LONGEST_COMPILE_S", 0)
        went_on = []
        waiter = threading.Thread(target=capture._one_process_at_a_time("mlp")(lambda: went_on.append(True)))
        waiter.start()
        waiter.join()
        assert went_on
    with FileLock(tmp_path / "new/mlp.lock", timeout=0):
        pass


@pytest.mark.slow
def test_the_compiled_path_follows_the_plain_one_and_compiles_once_for_a_stack(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torchinductor_someone"))
    kind = {"model": "mlp", "width": 8, "lr": 0.01}
    start(1, **kind, fast_path="compile")
    output = capsys.readouterr().out
    if "InvalidCxxCompiler" in output:
        pytest.skip("needs a C++ compiler")
    assert output == "Training on cpu in fp32, by the compile path.\n"
    with torch.compiler.set_stance("fail_on_recompile"):
        path, plain = start(3, **kind, fast_path="compile"), start(3, **kind, fast_path="plain")
        assert path.name == "compile"
        shuffles = [torch.Generator().manual_seed(seed) for seed in range(3)]
        for _ in range(3):
            for picks in epoch_of([learner.feed for learner in path.learners], shuffles):
                path.step(picks)
                plain.step(picks)
            assert path.evaluate("test")[1] == pytest.approx(plain.evaluate("test")[1], rel=1e-3)
    assert any(name.startswith("fxgraph") for name in os.listdir(tmp_path / "cache/sweeper/compiled"))
