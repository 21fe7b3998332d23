"""Trains the study's network on random CIFAR-shaped images. It is the code of `gpu_report.py`'s sweeps."""

from typing import Any

import torch

import sweeper
from train import data, fast
from train.feed import Feed
from train.recipe import Recipe


def main(cfg: Any) -> None:
    recipe = Recipe(**cfg.recipe)
    images = torch.randint(256, (cfg.images, 32, 32, 3), dtype=torch.uint8)
    labels, mean, deviation = torch.randint(10, (cfg.images,)), torch.tensor(128.0), torch.tensor(64.0)
    dataset = data.Dataset(images, labels, images[:1], labels[:1], 10, mean, deviation)
    feed = Feed(dataset, recipe.batch_size, recipe.augment, torch.device(cfg.device))
    _, learner, step = fast.start(recipe, feed)
    shuffle = torch.Generator().manual_seed(cfg.seed)
    for _ in sweeper.steps(recipe.epochs, learner=learner, shuffle=shuffle):
        for picks in feed.epoch(shuffle):
            loss = step(picks)
        sweeper.log(loss=loss)
