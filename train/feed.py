"""Keeps a data set on the device, and cuts batches from it there."""

from collections.abc import Iterable, Sequence
from copy import copy

import torch
from torch import Tensor
from torch.nn import functional

from train.data import Dataset

PAD = 4
Batch = tuple[Tensor, Tensor]  # inputs and labels


class Feed:
    def __init__(self, dataset: Dataset, batch_size: int, augment: bool, device: torch.device) -> None:
        self.device, self.classes = device, dataset.classes
        # On a CPU, channels_last gives narrow convolutions wrong gradients, or writes past their buffers.
        self.layout = torch.channels_last if device.type == "cuda" else torch.contiguous_format
        count, side, _, channels = dataset.train_images.shape
        self.shape = (channels, side, side)
        self.batch_size = min(batch_size, count)
        self._augment = augment
        self._mean, self._deviation = dataset.mean.to(device), dataset.deviation.to(device)
        self._pixels = torch.arange(side, device=device)

        # Black borders are added once, so that a crop is only a choice of rows and columns.
        self._padded = functional.pad(dataset.train_images, (0, 0, PAD, PAD, PAD, PAD)).to(device)
        self.train = self._padded[:, PAD:-PAD, PAD:-PAD], dataset.train_labels.to(device)
        self.test = dataset.test_images.to(device), dataset.test_labels.to(device)

        # When every step sees the same inputs, they are made once.
        self.whole = self.batch_size == count and not augment
        if self.whole:
            self._made = {"train": self._inputs(self.train[0]), "test": self._inputs(self.test[0])}
            self._in_order = [torch.arange(count, device=device)[:, None]]

    def relabelled(self, train_labels: Tensor) -> "Feed":
        """Return a feed of the same images, which takes no more of the device's memory."""
        feed = copy(self)
        feed.train = self.train[0], train_labels.to(self.device)
        return feed

    def epoch(self, shuffle: torch.Generator) -> Sequence[Tensor]:
        """Return the picks for each batch of an epoch: a row of (image, top, left, flip) for each example.

        They are drawn on the host, so that every kind of device sees the same batches.
        """
        if self.whole:
            return self._in_order
        count = len(self._padded)
        order = torch.randperm(count, generator=shuffle)[:, None]
        corners = torch.randint(2 * PAD + 1, (count, 2), generator=shuffle)
        flips = torch.randint(2, (count, 1), generator=shuffle)
        return torch.split(torch.cat([order, corners, flips], 1).to(self.device), self.batch_size)

    def batch(self, picks: Tensor) -> Batch:
        images, labels = self.train
        if self.whole:
            return self._made["train"], labels
        if not self._augment:
            return self._inputs(images[picks[:, 0]]), labels[picks[:, 0]]
        index, top, left, flip = torch.split(picks, 1, dim=1)
        rows = top + self._pixels
        columns = left + torch.where(flip == 1, self._pixels.flip(0), self._pixels)
        crops = self._padded[index[:, :, None], rows[:, :, None], columns[:, None, :]]
        return self._inputs(crops), labels[picks[:, 0]]

    def unaugmented(self, part: str, size: int) -> Iterable[Tensor]:
        """Return the inputs of the "train" or "test" set, in order, `size` at a time."""
        if self.whole:
            return torch.split(self._made[part], size)
        return map(self._inputs, torch.split(getattr(self, part)[0], size))

    def _inputs(self, images: Tensor) -> Tensor:
        scaled = (images - self._mean) / self._deviation
        # Not `contiguous`, which leaves one channel's strides as they are, and torch takes them for channels_last.
        return scaled.permute(0, 3, 1, 2).to(memory_format=self.layout)


def feeds_for(
    datasets: Sequence[Dataset], batch_size: int, augment: bool, device: torch.device
) -> list[Feed]:
    """Return a feed for each member of a stack. Images that members share go to the device once."""
    by_images = {id(dataset.train_images): dataset for dataset in datasets}
    shared = {key: Feed(dataset, batch_size, augment, device) for key, dataset in by_images.items()}
    return [shared[id(dataset.train_images)].relabelled(dataset.train_labels) for dataset in datasets]


def epoch_of(feeds: Sequence[Feed], shuffles: Sequence[torch.Generator]) -> list[tuple[Tensor, ...]]:
    """Return every member's picks for each step of an epoch."""
    return list(zip(*map(Feed.epoch, feeds, shuffles), strict=True))
