"""Makes faster versions of a stack's step from graphs and compiled code. `fast.py` checks each before it is used.

They are made for one shape of batch, and hand an epoch's short last batch to the plain step.
Making one may train the learners for a few steps.
"""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from train import machine
from train.learner import Learner, Step, in_turn

_MemberStep = Callable[[Tensor], object]
_WARM_UP_STEPS = 3
_LONGEST_COMPILE_S = 300  # sweeper takes a run that has been idle for twice as long to be hung


def graph(learners: Sequence[Learner], example: Sequence[Tensor], streams: bool = False) -> Step:
    """Launch each member's several hundred kernels, from the crop to the update, as one CUDA graph."""
    if not example[0].is_cuda:
        raise RuntimeError("graphs need a CUDA GPU")
    return _for_full_batches([learner.step for learner in learners], learners, example, streams)


def compiled(learners: Sequence[Learner], example: Sequence[Tensor], streams: bool = False) -> Step:
    """Fuse the norms, activations and casts with `torch.compile`. On a GPU, make graphs of that too."""
    from torch._inductor import config

    # torch's own choice, which it writes into this variable, is under TMPDIR: per job on many clusters.
    if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")).name.startswith("torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(machine.cache_dir() / "compiled")
    # Otherwise each packed run starts a compiler on every core.
    config.compile_threads = torch.get_num_threads()
    if not example[0].is_cuda:
        config.layout_optimization = False  # it would bring in channels_last: see Feed
    elif hasattr(config, "combo_kernels"):  # from torch 2.5
        config.combo_kernels = True  # small kernels that are independent share one launch

    steps = [
        partial(learner.step, loss_of=torch.compile(learner.loss, fullgraph=True, dynamic=False))
        for learner in learners
    ]
    with _one_process_at_a_time(learners[0].recipe.network):
        step = _for_full_batches(steps, learners, example, streams)
        step(example)  # by now both passes are compiled
    return step


@contextmanager
def _one_process_at_a_time(network: str) -> Iterator[None]:
    """Wait for any run that is compiling this network, so as to find its code in the cache."""
    lock = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], f"{network}.lock")
    with ExitStack() as held:
        # Without the lock, after a timeout or on a disk that has no locks, the run only compiles for itself.
        with suppress(OSError, NotImplementedError):
            held.enter_context(FileLock(lock, timeout=_LONGEST_COMPILE_S))
        yield


def _for_full_batches(
    steps: Sequence[_MemberStep], learners: Sequence[Learner], example: Sequence[Tensor], streams: bool
) -> Step:
    if example[0].is_cuda:
        steps = [_Recorded(step, picks) for step, picks in zip(steps, example, strict=True)]
    fast = _on_streams(steps) if streams else in_turn(steps)
    plain, size = in_turn([learner.step for learner in learners]), len(example[0])
    return lambda picks: fast(picks) if len(picks[0]) == size else plain(picks)


def _on_streams(steps: Sequence[_MemberStep]) -> Step:
    """Give each member a stream, so that their kernels overlap where one network leaves most of the GPU idle.

    The streams start after the caller's work, which then waits for them all. So the caller need not know of them.
    """
    streams = [torch.cuda.Stream() for _ in steps]  # type: ignore[no-untyped-call]

    def step_all(picks: Sequence[Tensor]) -> None:
        caller = torch.cuda.current_stream()
        for step, own, stream in zip(steps, picks, streams, strict=True):
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                step(own)
        for stream in streams:
            caller.wait_stream(stream)

    return step_all


class _Recorded:
    """Replays one member's step. It has a memory pool of its own, so that graphs can run at the same time."""

    def __init__(self, step: _MemberStep, example: Tensor) -> None:
        self._step = step  # a graph holds only the addresses of the kernels and tensors that this owns
        self._picks, self._graph = example.clone(), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        try:
            # `torch.cuda.graph` enters the stream too, but does not leave it when a capture fails.
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_STEPS):  # compiling and cuDNN's trials cannot happen in a capture
                    step(self._picks)
                gc.collect()  # A rejected graph cannot be freed during a capture either.
                # cuBLAS keeps a workspace for each stream, and torch hands out the same 32 streams in turn.
                # Dropping them before and after puts one in this graph's pool, where nothing else can use it.
                torch._C._cuda_clearCublasWorkspaces()
                # thread_local: another thread's call into CUDA must not spoil the capture.
                with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                    step(self._picks)
        finally:
            torch.cuda.synchronize()
            torch._C._cuda_clearCublasWorkspaces()

    def __call__(self, picks: Tensor) -> None:
        self._picks.copy_(picks)
        self._graph.replay()
