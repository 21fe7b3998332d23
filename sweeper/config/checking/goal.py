"""Settles in which direction a sweep's metric is better, where the config does not say."""

from dataclasses import replace

from sweeper.errors import SweeperError
from sweeper.metrics import names
from sweeper.model import Sweep
from sweeper.store import grids
from sweeper.store.folder import Folder


def with_goal(sweep: Sweep, is_wandb: bool) -> Sweep:
    """Return the sweep with the goal that its metric's name implies. A W&B file keeps W&B's, which is to minimize."""
    settings, metric = sweep.settings, sweep.settings.metric
    if not metric or "goal" in metric.model_fields_set:
        return sweep
    implied = names.goal(metric.name)
    if is_wandb and implied != "minimize":
        return replace(sweep, goal_from="wandb")
    if not implied:
        return replace(sweep, goal_from="default")
    metric = metric.model_copy(update={"goal": implied})
    return replace(sweep, settings=settings.model_copy(update={"metric": metric}), goal_from="name")


def check_goal(sweep: Sweep, folder: Folder) -> None:
    """Raise if the sweep would act on a goal that nobody has given. One that an earlier release began goes on."""
    settings, metric = sweep.settings, sweep.settings.metric
    if not metric or sweep.goal_from != "default":
        return
    for first in map(grids.read, grids.paths(folder)[:1]):
        if "goal_from" not in first and (first["settings"].get("metric") or {}).get("name") == metric.name:
            return
    acting = {
        "early stopping": settings.early_stop,
        "this search": settings.search,
        "its target": metric.target is not None,
    }
    if what := next((what for what, is_set in acting.items() if is_set), None):
        raise SweeperError(
            f"{sweep.source}: {what} depends on whether a lower or a higher {metric.name} is better, and the name "
            "does not say. Add sweeper.metric.goal=minimize or sweeper.metric.goal=maximize."
        )
