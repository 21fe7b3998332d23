"""Record the training curves that `benchmarks/search.py` replays: three small problems, at every point of four axes.

    python -m benchmarks.search_curves

Each point is trained on all of a problem's data and on a third of it. The curves are kept in the user's cache folder.
The images are those of Debian's `dataset-fashion-mnist`, and the text is Python's own `pydoc` topics.
"""

import gzip
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sweeper" / "search-curves"
IMAGES = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
EPOCHS = 9
AXES: dict[str, dict[str, tuple[float, ...]]] = {
    "convnet": {
        "lr": (0.001, 0.003, 0.01, 0.03, 0.06, 0.1, 0.3, 1.0),
        "momentum": (0.0, 0.6, 0.9, 0.98),
        "decay": (1e-4, 1e-3, 1e-2, 1e-1),
        "width": (2, 4, 8, 16),
    },
    "trees": {
        "lr": (0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.0),
        "leaves": (2, 4, 10, 24),
        "leaf_size": (2, 10, 50, 200),
        "features": (0.03, 0.1, 0.3, 1.0),
    },
    "transformer": {
        "lr": (3e-4, 1e-3, 3e-3, 6e-3, 0.01, 0.03, 0.1, 0.3),
        "beta1": (0.0, 0.6, 0.9, 0.98),
        "decay": (0.003, 0.03, 0.3, 3.0),
        "width": (8, 16, 24, 40),
    },
}


class Curve(NamedTuple):
    validation: list[float]  # the loss after each epoch
    test: float  # the loss at the end, on data that no search sees
    seconds: float  # of CPU


@cache
def _fashion(side: int) -> tuple[Any, Any]:
    """Return the first 20,000 training images, averaged down to `side` pixels a side, and their labels."""
    with gzip.open(IMAGES / "train-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(16 + 20_000 * 784), np.uint8, offset=16)
    with gzip.open(IMAGES / "train-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(8 + 20_000), np.uint8, offset=8)
    small = images.reshape(-1, side, 28 // side, side, 28 // side).mean((2, 4), dtype=np.float32)
    return (small - 73) / 80, labels.astype(np.int64)


def _fit(model: Any, optimizer: Any, data: list[tuple[Any, Any]], batch: int) -> tuple[list[float], float]:
    import torch

    def loss(inputs: Any, targets: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    (inputs, targets), validation, test = data
    curve = []
    for _ in range(EPOCHS):
        for picks in torch.split(torch.randperm(len(inputs)), batch):
            optimizer.zero_grad()
            loss(inputs[picks], targets[picks]).backward()
            optimizer.step()
        with torch.no_grad():
            curve.append(loss(*validation).item())
    with torch.no_grad():
        return curve, loss(*test).item()


def convnet(share: float, lr: float, momentum: float, decay: float, width: int) -> tuple[list[float], float]:
    import torch
    from torch import nn

    images, labels = map(torch.from_numpy, _fashion(14))
    parts = (slice(int(960 * share)), slice(2000, 3000), slice(3000, 6000))
    model = nn.Sequential(
        nn.Conv2d(1, width, 4, 2),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * width, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum, weight_decay=decay)
    return _fit(model, optimizer, [(images[part, None], labels[part]) for part in parts], 64)


def trees(share: float, lr: float, leaves: int, leaf_size: int, features: float) -> tuple[list[float], float]:
    """Tell shirts from T-shirts, pullovers and coats, with six more trees an epoch."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    def loss(scores: Any, is_shirt: Any) -> float:
        return float(np.logaddexp(0, np.where(is_shirt, -1, 1) * scores.ravel()).mean())

    images, labels = _fashion(7)
    tops = np.isin(labels, (0, 2, 4, 6))
    inputs, is_shirt = images[tops].reshape(-1, 49), labels[tops] == 6
    model = HistGradientBoostingClassifier(
        learning_rate=lr,
        max_iter=6 * EPOCHS,
        max_leaf_nodes=leaves,
        min_samples_leaf=leaf_size,
        max_features=features,
        max_bins=31,
        early_stopping=False,
        random_state=0,
    ).fit(inputs[: int(2400 * share)], is_shirt[: int(2400 * share)])
    stages = itertools.islice(model.staged_decision_function(inputs[2400:4400]), 5, None, 6)
    curve = [loss(scores, is_shirt[2400:4400]) for scores in stages]
    return curve, loss(model.decision_function(inputs[4400:]), is_shirt[4400:])


@cache
def _text() -> Any:
    """Return shuffled pieces of 13 characters, as numbers below 32."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).lower().split())
    codes = np.array(['abcdefghijklmnopqrstuvwxyz .,-"'.find(letter) + 1 for letter in text])
    return np.random.default_rng(0).permutation(codes[: len(codes) // 13 * 13].reshape(-1, 13))


def transformer(share: float, lr: float, beta1: float, decay: float, width: int) -> tuple[list[float], float]:
    """Predict the next character with one block."""
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.letters, self.places = nn.Embedding(32, width), nn.Parameter(torch.randn(12, width))
            self.attend = nn.Linear(width, 3 * width, bias=False)
            self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
            self.head = nn.Linear(width, 32)

        def forward(self, codes: Any) -> Any:
            state = self.letters(codes) + self.places
            query, key, value = self.attend(state)[:, None].chunk(3, -1)
            state = (
                state + nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0]
            )
            return self.head(state + self.mlp(state))

    pieces, model = torch.from_numpy(_text()), Model()
    parts = (slice(int(384 * share)), slice(1000, 1250), slice(2000, 3000))
    optimizer = torch.optim.AdamW(model.parameters(), lr, (beta1, 0.99), weight_decay=decay, fused=True)
    return _fit(model, optimizer, [(pieces[part, :-1], pieces[part, 1:]) for part in parts], 32)


def _record(problem: str, share: float) -> Iterator[Curve]:
    import torch
    from threadpoolctl import threadpool_limits

    trainers: list[Callable[..., tuple[list[float], float]]] = [convnet, trees, transformer]
    train = trainers[list(AXES).index(problem)]
    points = list(itertools.product(*AXES[problem].values()))
    train(share, *points[0])  # imports and data are not charged to the first run
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for seed, point in enumerate(points):
            torch.manual_seed(seed)
            began = time.process_time()
            yield Curve(*train(share, *point), time.process_time() - began)


def curves(problem: str, share: float = 1.0) -> dict[tuple[int, ...], Curve]:
    """Return the curve at each point, by its position on each axis. This trains them if the cache has none."""
    file = CACHE / f"{problem}-{share:.2f}.json"
    if not file.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(list(_record(problem, share))))
    points = itertools.product(*(range(len(values)) for values in AXES[problem].values()))
    return {point: Curve(*row) for point, row in zip(points, json.loads(file.read_text()), strict=True)}


if __name__ == "__main__":
    for share, problem in itertools.product((1.0, 1 / 3), AXES):
        seconds = sum(curve.seconds for curve in curves(problem, share).values())
        print(f"{problem}, {share:.0%} of the data: {seconds:.0f} CPU-seconds", flush=True)
