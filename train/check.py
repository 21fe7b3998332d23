"""Tells a fast path that only rounds differently from one that takes a wrong step.

No fixed limit can. In bf16, rounding alone moves the gradient of a narrow ResNet's first layers by half its length,
and that of its last layer by a hundredth. So each layer's limit is measured, as the plain step's distance from fp32's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

import torch
from torch import Tensor

from train.learner import Learner, Step

# Adam's first updates are the signs of the gradients, which rounding flips, and fp16's scale starts too high.
_STEPS_BEFORE = 8
# The batches to compare on. The short last one comes between full ones, as it does from one epoch to the next.
_BATCHES = (1, 2, -1, 0, 3, 4, -1, 5)
# A path may be this many times as far from fp32 as the plain one, plus this share of the step's length.
_TIMES_ROUNDING, _SLACK = 3, 0.05


def require_right_steps(learners: Sequence[Learner], step: Step, batches: Sequence[Sequence[Tensor]]) -> None:
    """Raise an ArithmeticError unless `step` changes each member as its plain step would. It trains the learners."""
    members = [
        _Member(learner, [picks[index] for picks in batches]) for index, learner in enumerate(learners)
    ]
    for number in _BATCHES:
        picks = batches[number % len(batches)]
        for member in members:
            member.rewind()
        step(picks)
        for member, own in zip(members, picks, strict=True):
            member.compare(own)
    for member in members:
        for part, change, gap, limit in member.distances():
            if not gap <= limit:  # NaN fails too
                raise ArithmeticError(
                    f"{part} should move by {change:.3g}, and ends {gap:.3g} away. Rounding explains {limit:.3g}."
                )


class _Member:
    """Steps a plain and an fp32 twin beside one learner. Each step starts from one state, so nothing builds up."""

    def __init__(self, learner: Learner, batches: Sequence[Tensor]) -> None:
        self._checked = learner
        self._plain = self._exact = Learner(learner.recipe, learner.feed)
        if learner.recipe.precision != "fp32":
            self._exact = Learner(replace(learner.recipe, precision="fp32"), learner.feed)
        for picks in islice(cycle(batches), _STEPS_BEFORE):
            self._plain.step(picks)
        # Near fp16's limit, rounding would decide whether a step overflows and is skipped.
        self._plain.scaler.update(self._plain.scaler.get_scale() / 16)
        self._squares: dict[str, Tensor] = {}

    def rewind(self) -> None:
        self._before = self._plain.state_dict()
        self._checked.load_state_dict(self._before)

    def compare(self, picks: Tensor) -> None:
        """Take the step that the checked learner has just taken, and add up each layer's squared distances."""
        self._plain.step(picks)
        if self._exact is not self._plain:
            self._exact.load_state_dict(self._before)
            torch.backends.cudnn.benchmark = False  # trials of fp32 kernels would only raise the peak memory
            try:
                self._exact.step(picks)
            finally:
                torch.backends.cudnn.benchmark = True
        states = self._before["tensors"], self._plain.tensors(), self._checked.tensors()
        for kind, named in self._exact.tensors().items():
            for name, exact in named.items():
                offsets = torch.stack([state[kind][name] for state in states]) - exact
                # Single tensors are too small: a norm of one channel has one weight, and rounding may spare it.
                part = f"{kind} of layer {name.partition('.')[0]}"
                self._squares[part] = self._squares.get(part, 0) + offsets.reshape(3, -1).square().sum(1)

    def distances(self) -> Iterator[tuple[str, float, float, float]]:
        """Yield each part of the state with its change, the checked learner's gap, and the limit for that."""
        for part, squares in self._squares.items():
            change, rounding, gap = squares.sqrt().tolist()
            yield part, change, gap, _TIMES_ROUNDING * rounding + _SLACK * change
