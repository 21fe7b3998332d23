"""Trains a stack of the study's runs: networks of one width, each with its own seed and level of label noise."""

from collections.abc import Sequence
from typing import Any

import torch

import sweeper
from train import data, fast, machine
from train.feed import epoch_of, feeds_for
from train.recipe import read_stack


def main(cfg: Any) -> None:
    """Train a list of configs, as `sweeper.stack` gives them, or a single config."""
    stacked = isinstance(cfg, list)

    def each(items: Sequence[Any]) -> Any:
        return list(items) if stacked else items[0]

    recipes = read_stack(cfg if stacked else [cfg])
    recipe = recipes[0]
    feeds = feeds_for(data.load_stack(recipes), recipe.batch_size, recipe.augment, machine.device())
    path = fast.start(recipes, feeds)
    shuffles = [torch.Generator().manual_seed(member.seed) for member in recipes]
    parameters = sum(parameter.numel() for parameter in path.learners[0].model.parameters())

    for epoch in sweeper.steps(recipe.epochs, learner=each(path.learners), shuffle=each(shuffles)):
        for picks in epoch_of(feeds, shuffles):
            path.step(picks)

        done = epoch + 1
        if done < 10 or done % recipe.eval_every == 0 or done == recipe.epochs:
            train_error, train_loss = path.evaluate("train")
            test_error, test_loss = path.evaluate("test")
            sweeper.log(
                test_error=each(test_error),
                train_error=each(train_error),
                test_loss=each(test_loss),
                train_loss=each(train_loss),
                parameters=each([parameters] * len(recipes)),
            )
