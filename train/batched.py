"""Steps a stack of MLPs on a CPU with batched matrix products. `fast.py` checks it against the plain step.

A plain step of a small MLP is mostly Python and autograd, so this one writes the gradients out, once for all members.
Examples lie along the last axis, where a CPU's softmax and sums are several times faster.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from train.feed import Feed
from train.learner import Learner
from train.recipe import Recipe

# Members with this many hidden values are taken one at a time, so that those stay in the processor's cache.
_WIDE = 60_000
_EVALUATED_AT_ONCE = 1024


def suits(recipe: Recipe) -> bool:
    return (recipe.model, recipe.optimizer, recipe.precision, recipe.accumulate) == ("mlp", "adam", "fp32", 1)


class Batched:
    """Is a stack's step. The learners keep their state, as views of tensors whose first axis is the member."""

    def __init__(self, learners: Sequence[Learner], example: Sequence[Tensor]) -> None:
        self._feeds = [learner.feed for learner in learners]
        first = learners[0]

        def joined(kind: str) -> list[Tensor]:
            return [_join(same) for same in zip(*(_state(one, kind) for one in learners), strict=True)]

        weights, means, squares = joined("weights"), joined("exp_avg"), joined("exp_avg_sq")
        gradients = [torch.empty_like(weight) for weight in weights]
        # All are equal, as the members step together.
        self._counts = _join([count for learner in learners for count in _state(learner, "step")])
        settings = first.optimizer.param_groups[0]
        self._adam = partial(
            torch._fused_adam_,  # what `Adam.step` calls, at a tenth of its cost
            *(weights, gradients, means, squares, [], [self._counts[0]] * len(weights)),
            beta1=settings["betas"][0],
            beta2=settings["betas"][1],
            **{name: settings[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
        )
        is_wide = first.recipe.width * first.feed.batch_size >= _WIDE
        self._groups = len(learners) if is_wide else 1
        has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        self._product = _onednn_product if is_wide and has_onednn else torch.bmm
        self._weights, self._gradients = self._grouped(*weights), self._grouped(*gradients)
        # Once glibc has freed a block this large it keeps smaller ones. Page faults would otherwise double the time.
        torch.empty(30 << 20, dtype=torch.uint8)
        self._whole = self._batches(example) if first.feed.whole else None

    def __call__(self, picks: Sequence[Tensor]) -> None:
        batches = self._whole or self._batches(picks)
        # A confident network's probabilities are often denormal, and many processors are slow on those.
        torch.set_flush_denormal(True)
        try:
            for (inputs, targets), weights, out in zip(batches, self._weights, self._gradients, strict=True):
                self._backward(inputs, targets, weights, out)
            self._counts.add_(1)
            self._adam()
        finally:
            torch.set_flush_denormal(False)

    def logits(self, part: str) -> Tensor:
        """Return what `Learner.logits` would, for all members."""
        pieces = []
        for inputs in zip(*(feed.unaugmented(part, _EVALUATED_AT_ONCE) for feed in self._feeds), strict=True):
            groups = zip(self._grouped(torch.stack(inputs).flatten(2)), self._weights, strict=True)
            pieces.append(torch.cat([self._forward(own, weights)[1] for (own,), weights in groups]))
        return torch.cat(pieces, 2)

    def _batches(self, picks: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        inputs, labels = zip(*map(Feed.batch, self._feeds, picks), strict=True)
        targets = torch.stack(labels)[:, None] == torch.arange(self._feeds[0].classes)[:, None]
        return self._grouped(torch.stack(inputs).flatten(2), targets.float())

    def _grouped(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """Return each group's views of these tensors. A bias becomes a column, to be added to every example."""
        views = (tensor if tensor.dim() == 3 else tensor[..., None] for tensor in tensors)
        return list(zip(*(view.tensor_split(self._groups) for view in views), strict=True))

    def _forward(self, inputs: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        w1, b1, w2, b2 = weights
        hidden = self._product(w1, inputs.mT).add_(b1).relu_()
        return hidden, self._product(w2, hidden).add_(b2)

    def _backward(
        self, inputs: Tensor, targets: Tensor, weights: Sequence[Tensor], out: Sequence[Tensor]
    ) -> None:
        w1_grad, b1_grad, w2_grad, b2_grad = out
        hidden, logits = self._forward(inputs, weights)
        logits_grad = logits.softmax(1).sub_(targets).mul_(1 / inputs.shape[1])
        w2_grad.copy_(self._product(logits_grad, hidden.mT))
        torch.sum(logits_grad, 2, keepdim=True, out=b2_grad)
        hidden_grad = self._product(weights[2].mT, logits_grad)
        torch.ops.aten.threshold_backward.grad_input(hidden_grad, hidden, 0, grad_input=hidden_grad)  # ReLU's
        w1_grad.copy_(self._product(hidden_grad, inputs))
        torch.sum(hidden_grad, 2, keepdim=True, out=b1_grad)


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `bmm`'s product for one member, twice as fast on an AMD processor, where MKL leaves AVX-512 unused."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right[0].T, None, "none", [], "")
    return product


def _state(learner: Learner, kind: str) -> list[Tensor]:
    parameters = learner.model.parameters()
    return [own if kind == "weights" else learner.optimizer.state[own][kind] for own in parameters]


def _join(tensors: Sequence[Tensor]) -> Tensor:
    """Stack the members' tensors, and make each a view of its row, so that its learner sees every update."""
    joined = torch.stack([tensor.detach() for tensor in tensors])
    for tensor, row in zip(tensors, joined, strict=True):
        tensor.data = row
    return joined
