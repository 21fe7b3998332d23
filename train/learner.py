"""Holds a network with its optimizer: one update, one evaluation, and the state that a checkpoint needs.

Nothing in `step` reads a value back from the device, and no tensor of the state is ever replaced.
That is what lets a CUDA graph record a step once, and replay it after a resume as well.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from train.feed import Feed
from train.models import MODELS
from train.recipe import Recipe

Step = Callable[[Sequence[Tensor]], None]  # updates every member of a stack, given the picks of its batch

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SGD_DECAYS_EVERY = 512
# Evaluation keeps no activations, so eight times the examples take about the memory that training does.
_EVAL_PASSES = 8


class Learner:
    def __init__(self, recipe: Recipe, feed: Feed) -> None:
        self.recipe, self.feed, self.device = recipe, feed, feed.device
        torch.backends.cudnn.benchmark = True
        # Otherwise fp32 would mean 10 bits on some GPUs and 23 on others.
        torch.backends.cudnn.allow_tf32 = False
        self._require_precision()
        torch.default_generator.manual_seed(recipe.seed)  # weights are drawn on the host
        self.model = MODELS[recipe.model](recipe.width, feed.shape, feed.classes)
        self.model.to(self.device, memory_format=feed.layout)  # type: ignore[call-overload]
        for module in self.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.num_batches_tracked = None  # nothing reads it, and counting costs a kernel
        self.scaler = torch.GradScaler(self.device.type, enabled=recipe.precision == "fp16")
        self._pass_size = math.ceil(feed.batch_size / recipe.accumulate)
        self._updates = torch.zeros((), dtype=torch.long, device=self.device)
        self._sgd_lr = torch.tensor(recipe.lr, device=self.device)
        self.optimizer = self._optimizer()

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with self._autocast():
            logits = self.model(inputs)
        # Transposed, because a CPU's softmax is several times slower along a last axis as short as ten.
        return nll_loss(logits.float().T.log_softmax(0).T, labels)

    def step(self, picks: Tensor, loss_of: Callable[[Tensor, Tensor], Tensor] | None = None) -> Tensor:
        """Update on one batch, and return its loss. `loss_of` is a compiled stand-in for `self.loss`."""
        inputs, labels = self.feed.batch(picks)
        size = self._pass_size
        losses = []
        for start in range(0, len(labels), size):
            loss = (loss_of or self.loss)(inputs[start : start + size], labels[start : start + size])
            if size < len(labels):
                loss = loss * (min(size, len(labels) - start) / len(labels))
            self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
            losses.append(loss.detach())
        if self.recipe.optimizer == "sgd":
            self._sgd_lr.copy_(self.recipe.lr / (1 + self._updates // _SGD_DECAYS_EVERY).sqrt())
            self._updates += 1
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return sum(losses[1:], losses[0])

    @torch.no_grad()
    def logits(self, part: str) -> Tensor:
        """Return the answers for the whole "train" or "test" set, as (class, example)."""
        self.model.eval()
        with self._autocast():
            pieces = list(map(self.model, self.feed.unaugmented(part, _EVAL_PASSES * self._pass_size)))
        self.model.train()
        return torch.cat(pieces).float().T

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state. A view of a stack's tensor would be saved with all the other members."""
        tensors = {
            kind: {name: own.clone() for name, own in named.items()} for kind, named in self.tensors().items()
        }
        return {"tensors": tensors, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load a state in place. The optimizer's own method would replace tensors that a CUDA graph refers to."""
        for kind, tensors in self.tensors().items():
            for name, tensor in tensors.items():
                tensor.copy_(saved["tensors"][kind][name])
        self.scaler.load_state_dict(saved["scaler"])

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """Return every tensor that a step changes, by kind and name."""
        kinds: dict[str, dict[str, Tensor]] = {"weights": {}, "updates": {"sgd": self._updates}}
        for name, parameter in self.model.named_parameters():
            kinds["weights"][name] = parameter.detach()
            for kind, tensor in self.optimizer.state.get(parameter, {}).items():
                kinds.setdefault(kind, {})[name] = tensor
        for name, buffer in self.model.named_buffers():
            kinds.setdefault(name.rpartition(".")[2], {})[name] = buffer
        return kinds

    def _optimizer(self) -> torch.optim.Optimizer:
        parameters = list(self.model.parameters())
        fused = self.device.type != "mps"
        if self.recipe.optimizer == "sgd":
            return torch.optim.SGD(parameters, self._sgd_lr, fused=fused)
        # `capturable` costs fused Adam nothing outside a graph, whatever this warning says.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        adam = torch.optim.Adam(
            parameters, self.recipe.lr, fused=fused, capturable=self.device.type == "cuda"
        )
        # Adam makes its state at its first step. One on zero gradients makes it now, and moves no weight.
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        adam.step()
        adam.zero_grad()
        for state in adam.state.values():
            state["step"].zero_()
        return adam

    def _autocast(self) -> torch.autocast:
        dtype = _DTYPES[self.recipe.precision]
        # A cast weight that was cached outside a graph would be replayed stale.
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)

    def _require_precision(self) -> None:
        """Refuse a precision that the device lacks, which torch would emulate or quietly replace."""
        precision, one = self.recipe.precision, torch.ones(1, 1, device=self.device)
        emulated = (
            self.device.type == "cuda"
            and precision == "bf16"
            and not torch.cuda.is_bf16_supported(including_emulation=False)
        )
        with self._autocast():
            if emulated or (one @ one).dtype != _DTYPES[precision]:
                raise RuntimeError(
                    f"This {self.device.type} device has no {precision}. Set precision to fp16 or fp32."
                )


def in_turn(steps: Sequence[Callable[[Tensor], object]]) -> Step:
    """Return a stack's step, in which the members take theirs one after another."""

    def step_all(picks: Sequence[Tensor]) -> None:
        for step, own in zip(steps, picks, strict=True):
            step(own)

    return step_all


def score(logits: Tensor, labels: Tensor) -> tuple[list[float], list[float]]:
    """Return each member's error, as a fraction, and its mean loss. `logits` is (member, class, example)."""
    best, answers = logits.max(1)
    # A diverged network has no answer, though `max` would report a class.
    wrong = ((answers != labels) | best.isnan()).sum(1)
    losses = -logits.log_softmax(1).gather(1, labels[:, None]).mean((1, 2))
    return [count / labels.shape[1] for count in wrong.tolist()], losses.tolist()
