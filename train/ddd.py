"""Trains one run of the study: a network of one width, on labels with one level of noise."""

from typing import Any

import torch

import sweeper
from train import data, fast, machine
from train.feed import Feed
from train.recipe import read


def main(cfg: Any) -> None:
    recipe = read(cfg)
    feed = Feed(data.load(recipe), recipe.batch_size, recipe.augment, machine.device())
    _, learner, step = fast.start(recipe, feed)
    shuffle = torch.Generator().manual_seed(recipe.seed)
    parameters = sum(parameter.numel() for parameter in learner.model.parameters())

    for epoch in sweeper.steps(recipe.epochs, learner=learner, shuffle=shuffle):
        for picks in feed.epoch(shuffle):
            step(picks)

        done = epoch + 1
        if done < 10 or done % recipe.eval_every == 0 or done == recipe.epochs:
            train_error, train_loss = learner.evaluate(*feed.train)
            test_error, test_loss = learner.evaluate(*feed.test)
            sweeper.log(
                test_error=test_error,
                train_error=train_error,
                test_loss=test_loss,
                train_loss=train_loss,
                parameters=parameters,
            )
