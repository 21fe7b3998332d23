"""Makes faster versions of a learner's step. `fast.py` checks each before a run relies on it.

Both are made for one shape of batch, and hand an epoch's short last batch to the plain step.
Making one may train the learner for a few steps.
"""

import gc
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from train import machine
from train.learner import Learner

Step = Callable[[Tensor], Tensor]  # a batch's picks -> its loss, which is valid until the next step
_WARM_UP_STEPS = 3


def graph(learner: Learner, example: Tensor) -> Step:
    """Launch the step's several hundred kernels, from the crop to the update, as one CUDA graph."""
    return _for_full_batches(_Recorded(learner.step, example), learner, len(example))


def compiled(learner: Learner, example: Tensor) -> Step:
    """Fuse the norms, activations and casts with `torch.compile`. On a GPU, make a graph of that too."""
    from torch._inductor import config

    # torch's own choice, which it writes into this variable, is under TMPDIR: per job on many clusters.
    if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")).name.startswith("torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(machine.cache_dir() / "compiled")
    # Otherwise each packed run starts a compiler on every core.
    config.compile_threads = torch.get_num_threads()
    if not example.is_cuda:
        config.layout_optimization = False  # it would bring in channels_last: see Feed

    step: Step = partial(learner.step, loss_of=torch.compile(learner.loss, fullgraph=True, dynamic=False))
    if example.is_cuda:
        step = _Recorded(step, example)
    return _for_full_batches(step, learner, len(example))


def _for_full_batches(fast: Step, learner: Learner, size: int) -> Step:
    return lambda picks: fast(picks) if len(picks) == size else learner.step(picks)


class _Recorded:
    def __init__(self, step: Step, example: Tensor) -> None:
        if not example.is_cuda:
            raise RuntimeError("graphs need a CUDA GPU")
        self._step = step  # a graph holds only the addresses of the kernels and tensors that this owns
        self._picks, self._graph = example.clone(), torch.cuda.CUDAGraph()
        # A stream for this graph alone: cuBLAS's workspace belongs to the stream, and goes when a graph does.
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        try:
            # `torch.cuda.graph` enters the stream too, but does not leave it when a capture fails.
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_STEPS):  # compiling and cuDNN's trials cannot happen in a capture
                    step(self._picks)
                gc.collect()  # A rejected graph cannot be freed during a capture either.
                # thread_local: another thread's call into CUDA must not spoil the capture.
                with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                    self._loss = step(self._picks)
        finally:
            torch.cuda.synchronize()

    def __call__(self, picks: Tensor) -> Tensor:
        self._picks.copy_(picks)
        self._graph.replay()
        return self._loss
