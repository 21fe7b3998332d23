"""Decides which configs of a search get a further seed. Only those that may still turn out best do."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

_DOUBT = 1.0  # a config is out once it trails the leader by this many standard errors
_SHARE = 0.25  # of a search's runs, the most that go to further seeds until its last ones


@dataclass
class _Contender:
    taken: set[int] = field(default_factory=set)  # earlier runs may have left gaps
    busy: set[int] = field(default_factory=set)
    scores: dict[int, float] = field(default_factory=dict)  # by repeat; lower is better
    pruned: set[int] = field(default_factory=set)
    failed: bool = False

    @property
    def started(self) -> int:
        return len(self.taken)

    @property
    def next(self) -> int:
        return min(set(range(self.started + 1)) - self.taken)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores.values())


class Race:
    """Follows each config's repeats, which are numbered from 0. A number stands for the same seed in all configs.

    `eligible` returns those of some configs that can win. With `all_contend`, none of those trails another.
    """

    def __init__(
        self,
        repeats: int,
        goal: str = "minimize",
        eligible: Callable[[list[str]], list[str]] = list,
        all_contend: bool = False,
    ) -> None:
        self._eligible, self._all_contend = eligible, all_contend
        self._repeats, self._sign = repeats, -1 if goal == "maximize" else 1
        self._entries: dict[str, _Contender] = {}

    def started(self, config: str, repeat: int) -> None:
        self.skip(config, repeat)
        self._entries[config].busy.add(repeat)

    def skip(self, config: str, repeat: int) -> None:
        self._entries.setdefault(config, _Contender()).taken.add(repeat)

    def tell(self, config: str, repeat: int, value: float | None, pruned: bool = False) -> None:
        """Record how a repeat ended. A failure or a NaN puts its config out."""
        entry = self._entries[config]
        entry.busy.discard(repeat)
        entry.pruned.discard(repeat)  # it may have come back
        if pruned:
            entry.pruned.add(repeat)
        elif value is None or not math.isfinite(value):
            entry.failed = True
        else:
            entry.scores[repeat] = self._sign * value

    def mean(self, config: str) -> float | None:
        """Return the mean of a config's finished repeats, NaN if one has failed, or None if there are none."""
        entry = self._entries[config]
        return math.nan if entry.failed else self._sign * entry.mean if entry.scores else None

    def leader(self) -> str | None:
        return next(iter(self._standing()), None)

    def should_wait(self, runs_left: float) -> bool:
        """Say whether to keep the search's last runs for contenders that the results still to come may bring."""
        is_ending = self._repeats > 1 and runs_left <= 2 * (self._repeats - 1)
        return is_ending and any(entry.busy for entry in self._entries.values())

    def due(self, runs_left: float, has_new: bool = True) -> tuple[str, int] | None:
        """Return the config and the repeat to run next, or None if a new config should be tried instead.

        `runs_left` is how many more runs the search may make, and `has_new` says that there are configs to try.
        """
        entries, standing = self._entries, self._standing()
        contenders = self._contenders(standing)
        if has_new and runs_left < self._repeats:  # too few to give a new config all its seeds
            contenders += [one for one in standing if entries[one].started < self._repeats]
        elif has_new and runs_left > sum(self._repeats - entries[one].started for one in contenders[:2]):
            runs = sum(entry.started for entry in entries.values())
            may_spend = runs - len(entries) < _SHARE * runs
            contenders = [one for one in contenders if may_spend and not entries[one].busy]
        return (contenders[0], entries[contenders[0]].next) if contenders else None

    def _standing(self) -> list[str]:
        """Return the configs that have a mean, best first."""
        entries = self._entries
        scored = [config for config, entry in entries.items() if entry.scores and not entry.failed]
        return sorted(self._eligible(scored), key=lambda config: entries[config].mean)

    def _contenders(self, standing: list[str]) -> list[str]:
        """Return the configs that lack seeds and may still be the best, the likeliest first."""
        if not standing or self._all_contend:
            return [config for config in standing if self._entries[config].started < self._repeats]
        leader, noise = self._entries[standing[0]], self._noise()
        found = [standing[0]] if leader.started < self._repeats else []
        for config in standing[1:]:
            entry = self._entries[config]
            # A seed that is hard for one config is often hard for all, so only shared seeds are compared.
            gaps = [one - leader.scores[at] for at, one in entry.scores.items() if at in leader.scores]
            if gaps and not entry.pruned and entry.started < self._repeats:
                error = noise * math.sqrt(2 / len(gaps) - 2 / self._repeats)
                found += [config] if statistics.fmean(gaps) < _DOUBT * error else []
        return found

    def _noise(self) -> float:
        """Return how much a config's value typically varies with the seed, or 0 while none has had two."""
        scores = (list(entry.scores.values()) for entry in self._entries.values())
        spreads = [statistics.stdev(values) for values in scores if len(values) > 1]
        return statistics.median(spreads) if spreads else 0.0
