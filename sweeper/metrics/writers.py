"""Keeps apart the metrics of several writers that use one name, as the folds of a cross-validation do."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import PurePosixPath

from sweeper.metrics.names import counter_kind, split_rank

# These differ from run to run, or from attempt to attempt: times, Lightning's versions and checkpoints.
_VOLATILE = re.compile(r".*(\d{6}|\d\d[-_:.]\d\d[-_:.]\d\d).*|version_\d+|checkpoint-\d+")
_SUFFIX = re.compile(r"\.(csv|tsv|jsonl?|ndjson)(?=$|/)")


def stable(writer: str) -> tuple[str, ...]:
    """Return the parts of a writer's path that would be the same in another attempt."""
    return tuple(part for part in _parts(writer) if not _VOLATILE.fullmatch(part))


def _parts(writer: str) -> tuple[str, ...]:
    return PurePosixPath(_SUFFIX.sub("", writer)).parts


class Names:
    """Names each writer's tags. A tag with one writer is its own name, and so is a counter."""

    def __init__(self) -> None:
        self._by_tag: defaultdict[str, dict[str, str]] = defaultdict(dict)  # each writer's name for it
        self._whole: set[str] = set()

    def of(self, writer: str, tag: str) -> str:
        return self._by_tag[tag][writer]

    def unknown(self, writer: str, tags: Iterable[str]) -> list[str]:
        return [tag for tag in tags if writer not in self._by_tag[tag]]

    def add(self, writer: str, tags: Iterable[str], whole: bool) -> dict[str, str]:
        """Name a writer's new tags, and return the new name of each metric that has to make way."""
        if whole:
            self._whole.add(writer)
        renames: dict[str, str] = {}
        for tag in self.unknown(writer, tags):
            before = self._by_tag[tag]
            writers = [*before, writer]
            labels = dict.fromkeys(writers, "") if counter_kind(tag) else _labels(tag, writers, self._whole)
            after = self._by_tag[tag] = {
                one: f"{labels[one]}/{tag}" if labels[one] else tag for one in writers
            }
            renames |= {name: after[one] for one, name in before.items() if name != after[one]}
        return renames


def _labels(tag: str, writers: list[str], whole: Collection[str]) -> dict[str, str]:
    """Return what tells each writer from the others. It is empty for one that speaks for the whole run."""
    if len(writers) == 1:
        return {writers[0]: ""}
    paths = [stable(writer) for writer in writers]
    labels = _differences(paths)
    main = _outermost([_parts(writer) for writer in writers]) or _outermost(paths)
    # A summary that is named for a split speaks only for that split.
    main = main or [
        at
        for at, one in enumerate(writers)
        if one in whole and (split_rank(tag) or not split_rank(labels[at]))
    ]
    others = [at for at in range(len(writers)) if main != [at]]
    labels = _differences([paths[at] for at in others]) if len(others) > 1 else [labels[others[0]]]
    found = dict.fromkeys(writers, "")
    for place, (at, label) in enumerate(zip(others, labels, strict=True), 1):
        found[writers[at]] = label if label and labels.count(label) == 1 else f"{label or 'run'}_{place}"
    return found


def _differences(paths: list[tuple[str, ...]]) -> list[str]:
    """Return the paths without the first and last parts that they share."""
    start = _shared(paths)
    end = _shared([path[start:][::-1] for path in paths])
    return ["/".join(path[start : len(path) - end]) for path in paths]


def _shared(paths: list[tuple[str, ...]]) -> int:
    """Return how many first parts the paths have in common."""
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _outermost(paths: list[tuple[str, ...]]) -> list[int]:
    """Return the place of the one path that all the others lie under, if there is one."""
    shared = _shared(paths)
    found = [at for at, path in enumerate(paths) if len(path) == shared]
    return found if len(found) == 1 else []
