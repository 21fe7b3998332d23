"""Builds the page's plots of a search: its best value so far against what it had cost, and its front."""

import statistics
from collections import defaultdict

from sweeper.report.figures.plots import Plot, numbers, text
from sweeper.report.ranking.leaderboard import Config, Ranking, final_value
from sweeper.store.results import Results

_BLUE, _GREY = "#0072b2", "#b4bac4"


def best_so_far(results: Results, ranking: Ranking) -> Plot | None:
    """Return the plot, with its caption, or None unless a search with one objective has a result."""
    if not results.grid.get("space") or not ranking.best or ranking.front:
        return None
    in_dollars, pick = bool(results.cost.bill), min if ranking.goal == "minimize" else max
    ended = [(config, run) for config in ranking.configs for run in config.runs if run.attempts]
    ended.sort(key=lambda pair: pair[1].attempts[-1].started + results.history.seconds(pair[1].attempts[-1]))
    values: defaultdict[int, list[float]] = defaultdict(list)
    means: dict[int, float] = {}
    spent, costs, bests = 0.0, [], []
    for config, run in ended:
        spent += results.cost.run_usd(run.id) if in_dollars else results.seconds(run) / 60
        value = final_value(run, ranking.metric)
        if value is not None and not (config.not_finite or config.broken):
            values[id(config)].append(value)
            means[id(config)] = statistics.mean(values[id(config)])
        if means:
            costs.append(spent)
            bests.append(pick(means.values()))
    if not bests:
        return None
    line = {"x": numbers(costs), "y": numbers(bests), "mode": "lines+markers", "marker": {"size": 4}}
    return {
        "data": [line | {"line": {"color": _BLUE, "width": 2, "shape": "hv"}}],
        "layout": _titles("dollars spent on runs" if in_dollars else "minutes of all runs", ranking.title),
        "caption": "The best mean of any config as each run ended. Pruned and failed runs count towards the cost."
        + " It gets worse where a further seed undoes a lucky one." * any(map(_has_seeds, ranking.configs)),
    }


def front_plot(ranking: Ranking) -> Plot | None:
    """Return the first two objectives of each config, with a caption, or None if there is no front."""
    if not ranking.front:
        return None
    x, y, *further = (objective["name"] for objective in ranking.goals.objectives)

    def points(configs: list[Config], colour: str, size: int) -> Plot:
        means = [(config.mean_of(x).mean, config.mean_of(y).mean, config) for config in configs]
        known = [
            (across, up, config) for across, up, config in means if across is not None and up is not None
        ]
        return {
            "x": numbers(point[0] for point in known),
            "y": numbers(point[1] for point in known),
            "text": [text(point[2].label) for point in known],
            "hoverinfo": "x+y+text",
            "mode": "markers",
            "marker": {"color": colour, "size": size},
        }

    others = [config for config in ranking.configs if not (config.is_on_front or config.broken)]
    caption = "A point is one config that keeps the constraints. The large ones are on the front."
    return {
        "data": [points(others, _GREY, 6), points(ranking.front, _BLUE, 10)],
        "layout": _titles(x, y),
        "caption": caption + (f" Not drawn: {', '.join(further)}." if further else ""),
    }


def _has_seeds(config: Config) -> bool:
    return config.count > 1


def _titles(x: str, y: str) -> Plot:
    return {"xaxis": {"title": {"text": text(x)}}, "yaxis": {"title": {"text": text(y)}}}
