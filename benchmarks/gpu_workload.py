"""Trains the study's network on random CIFAR-shaped images. It is the code of `gpu_report.py`'s sweeps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

import sweeper
from train import data, fast
from train.feed import epoch_of, feeds_for
from train.recipe import Recipe


def main(cfgs: Sequence[Any]) -> None:
    cfg = cfgs[0]
    recipes = [replace(Recipe(**cfg.recipe), seed=member.seed) for member in cfgs]
    images = torch.randint(256, (cfg.images, 32, 32, 3), dtype=torch.uint8)
    labels, mean, deviation = torch.randint(10, (cfg.images,)), torch.tensor(128.0), torch.tensor(64.0)
    dataset = data.Dataset(images, labels, images[:1], labels[:1], 10, mean, deviation)
    feeds = feeds_for(
        [dataset] * len(cfgs), cfg.recipe.batch_size, cfg.recipe.augment, torch.device(cfg.device)
    )
    path = fast.start(recipes, feeds)
    shuffles = [torch.Generator().manual_seed(recipe.seed) for recipe in recipes]
    for _ in sweeper.steps(cfg.recipe.epochs, learner=list(path.learners), shuffle=shuffles):
        for picks in epoch_of(feeds, shuffles):
            path.step(picks)
        sweeper.log(loss=path.evaluate("test")[1])
