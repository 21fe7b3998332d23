"""Builds the paper's networks, each scaled by one width, with PyTorch's default initialisation."""

import math
from collections.abc import Sequence

from torch import Tensor, nn


class Block(nn.Module):
    """A pre-activation residual block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        )
        reshapes = stride != 1 or inputs != outputs
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        out: Tensor = self.residual(activated) + (x if self.project is None else self.project(activated))
        return out


def resnet18k(k: int, shape: Sequence[int], classes: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(shape[0], k, 3, padding=1, bias=False)]
    for inputs, outputs, stride in ((k, k, 1), (k, 2 * k, 2), (2 * k, 4 * k, 2), (4 * k, 8 * k, 2)):
        layers += [Block(inputs, outputs, stride), Block(outputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * k, classes))


def cnn(k: int, shape: Sequence[int], classes: int) -> nn.Module:
    widths = (shape[0], k, 2 * k, 4 * k, 8 * k)
    pools = (nn.Identity(), nn.MaxPool2d(2), nn.MaxPool2d(2), nn.MaxPool2d(shape[-1] // 4))
    layers: list[nn.Module] = []
    for inputs, outputs, pool in zip(widths, widths[1:], pools, strict=False):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        layers.append(pool)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * k, classes))


def mlp(width: int, shape: Sequence[int], classes: int) -> nn.Module:
    # batched.py has this network's gradients written out. If you change it, set fast_path to plain.
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), width), nn.ReLU(inplace=True), nn.Linear(width, classes)
    )


# Each takes the width, one image's (channels, height, width) and the number of classes.
MODELS = {"resnet18k": resnet18k, "cnn": cnn, "mlp": mlp}
