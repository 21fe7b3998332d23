"""Small recipes and data sets for the study's tests."""

import gzip
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir

from train import data
from train.feed import Feed
from train.recipe import read

ROOT = Path(__file__).parents[2]
FASHION = Path("/usr/share/datasets/fashion-mnist")


def config(*overrides, name="ddd"):
    with initialize_config_dir(str(ROOT / "conf"), version_base=None):
        return compose(name, list(overrides))


def rehearsal(*overrides):
    return config(*(one for one in config().sweeper.rehearsal if "," not in one), *overrides)


@cache
def _study():
    return read(config())


def recipe(**changes):
    """The study's own recipe, but narrow and in fp32."""
    return replace(_study(), **{"width": 2, "precision": "fp32", "batch_size": 16, **changes})


def random_dataset(count=56, side=16, channels=3):
    random = torch.Generator().manual_seed(0)
    images = torch.randint(1, 256, (count, side, side, channels), dtype=torch.uint8, generator=random)
    labels = torch.randint(10, (count,), generator=random)
    return data.Dataset(images, labels, images[:20], labels[:20], 10, torch.tensor(128.0), torch.tensor(64.0))


def feed_for(recipe, device="cpu", **shape):
    return Feed(random_dataset(**shape), recipe.batch_size, recipe.augment, torch.device(device))


def _dataset(images, labels):
    images, labels = torch.tensor(images), torch.tensor(labels).long()
    return data.Dataset(
        images, labels, images[:20], labels[:20], 10, images.float().mean(), images.float().std()
    )


def photographs(count, seed=0):
    """CIFAR-shaped crops of scikit-learn's two photographs, labelled by where they were cut."""
    from sklearn.datasets import load_sample_images

    photos = [image[::3, ::3] for image in load_sample_images().images]
    places = np.random.default_rng(seed).integers([2, 110, 180], size=(count, 3))
    crops = [photos[photo][top : top + 32, left : left + 32] for photo, top, left in places]
    return _dataset(np.stack(crops), 5 * places[:, 0] + places[:, 2] // 36)


def fashion(count, seed=0):
    files = fashion_files((seed + 1) * count, 0)
    images = np.frombuffer(files["train-images-idx3-ubyte"], np.uint8, offset=16).reshape(-1, 28, 28, 1)
    labels = np.frombuffer(files["train-labels-idx1-ubyte"], np.uint8, offset=8)
    return _dataset(images[-count:], labels[-count:])


def fashion_files(train, test):
    """The first images of Debian's Fashion-MNIST, as the four files that torchvision reads."""
    if not FASHION.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    files = {}
    for part, count in (("train", train), ("t10k", test)):
        for kind, header, size in (("images-idx3", 16, 28 * 28), ("labels-idx1", 8, 1)):
            name = f"{part}-{kind}-ubyte"
            with gzip.open(FASHION / f"{name}.gz") as file:
                content = file.read(header + count * size)
            files[name] = content[:4] + count.to_bytes(4, "big") + content[8:]
    return files


def write_fashion(root, train, test):
    raw = root / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for name, content in fashion_files(train, test).items():
        (raw / name).write_bytes(content)


def same_state(one, other):
    """Whether two learners agree bit for bit."""
    ours, theirs = one.tensors(), other.tensors()
    return one.scaler.state_dict() == other.scaler.state_dict() and all(
        np.array_equal(tensor.cpu(), theirs[kind][name].cpu())
        for kind in ours
        for name, tensor in ours[kind].items()
    )
