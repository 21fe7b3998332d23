"""Adds up the sources of an attempt's metrics: says which source gives each name, and which gives the step."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sweeper.metrics import names
from sweeper.store import jsonl
from sweeper.store.folder import AttemptDir

LOGGED, TENSORBOARD, PRINTED, MLFLOW, FILES = SOURCES = "logged", "tensorboard", "printed", "mlflow", "files"
SUMMARIES = ("min", "max", "mean", "first", "last")


def plain_name(metric: str) -> str:
    """Return `acc` for `acc.max`, which is W&B's name for a summary of it. Other names stay as they are."""
    name, _, kind = metric.rpartition(".")
    return name if name and kind in SUMMARIES else metric


@dataclass(frozen=True)
class MetricSettings:
    """Holds the settings that decide what is read from a run."""

    metric: str | None = None
    patterns: list[str] | None = None
    metric_files: list[str] | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "MetricSettings":
        metric = (settings.get("metric") or {}).get("name")
        return cls(metric, settings.get("patterns"), settings.get("metric_files"))

    @classmethod
    def used_by(cls, attempt: AttemptDir) -> "MetricSettings | None":
        """Return the settings that an attempt was read with, or None if it does not say."""
        if not (record := jsonl.read_json(attempt.reading)):
            return None
        return cls(record.get("metric"), record.get("patterns"), record.get("metric_files"))

    @property
    def wanted(self) -> set[str]:
        return {self.metric, plain_name(self.metric)} if self.metric else set()


def add_up(found: Mapping[str, Collection[str]], settings: MetricSettings) -> tuple[dict[str, str], str]:
    """Return the source of each name that counts, and the leading source, whose steps are the run's.

    `found` has the names in each source. Of two sources with one name, the more deliberate one gives it.
    """
    asked = [PRINTED] * bool(settings.patterns) + [FILES] * bool(settings.metric_files)
    order = list(dict.fromkeys([LOGGED, *asked, TENSORBOARD, MLFLOW, FILES, PRINTED]))
    # The user may have named a number that they saw printed. A file that nobody named does not replace it.
    own = next(
        (one for one in (LOGGED, *asked, *SOURCES) if not settings.wanted.isdisjoint(found[one])), None
    )
    if not _output_counts(found, settings, own):
        order.remove(PRINTED)
    lead = own or max(order, key=lambda source: _standing(found[source]))
    sources: dict[str, str] = {}
    for source in order:
        # Another source's counters would go with other steps.
        counts = source in (lead, LOGGED)
        sources |= {
            n: source for n in found[source] if n not in sources and (counts or not names.counter_kind(n))
        }
    if own:
        sources |= {name: own for name in found[own] if name in settings.wanted or names.counter_kind(name)}
    return sources, lead


def needs_output(found: Mapping[str, Collection[str]], settings: MetricSettings) -> bool:
    """Return whether anything that the run may yet print could count."""
    if settings.patterns:
        return True
    if settings.metric:
        return settings.wanted.isdisjoint({*found[LOGGED], *found[TENSORBOARD]})
    return max(_standing(found[source]) for source in SOURCES if source != PRINTED) < _HELD_OUT


_NOTHING, _NUMBERS, _RESULT, _SCORE, _HELD_OUT = range(5)


def _standing(found: Collection[str]) -> int:
    """Return how much the best of these names says of how good a run is."""
    return max(map(_standing_of, found), default=_NOTHING)


def _standing_of(name: str) -> int:
    if not names.is_result(name):
        return _NUMBERS
    return _HELD_OUT if names.split_rank(name) > 0 else _RESULT if names.is_objective(name) else _SCORE


def _output_counts(found: Mapping[str, Collection[str]], settings: MetricSettings, own: str | None) -> bool:
    """Return whether all the printed numbers count. As the last resort, they must say more than the rest."""
    is_logged = bool(found[LOGGED] or found[TENSORBOARD])
    if settings.patterns or (own == PRINTED and not is_logged):
        return True
    if not needs_output(found, settings):
        return False  # its reading has stopped, so the last values would be stale
    recorded = max(_standing(found[source]) for source in SOURCES if source != PRINTED)
    return _standing(found[PRINTED]) > recorded or (recorded == _NUMBERS and not is_logged)
