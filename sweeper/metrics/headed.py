"""Reads a printed table that has a line of headings, and then a row for each epoch or step."""

import re
from contextlib import suppress

from sweeper.metrics.lines import Pair, ParsedLine, number
from sweeper.metrics.names import counter_kind, is_result
from sweeper.metrics.rows import position

_BORDER = re.compile(r"[|│┃]")
_GAP = re.compile(r"\s{2,}|\t")
_HEADING = re.compile(r"[A-Za-z_][\w./@()% -]{0,79}")
_SHORT = {"E": "epoch", "#": "step"}
_STARTS = re.compile(
    r"[\s|│┃]*(?:(?P<row>\d+[\s|│])|(?:E|#|(?i:epoch|step|iter|iteration))[\s|│┃]+[A-Za-z#])"
)


class HeadedTable:
    """The first column must count epochs or steps. Other tables' rows may be classes, folds or models."""

    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._names: list[str] = []

    def row(self, text: str) -> ParsedLine | None:
        """Return the line's numbers if it is a row under the latest headings."""
        if not (start := _STARTS.match(text)):
            return None
        text = _BORDER.sub("  ", text).strip()
        if not start["row"]:
            self._learn(text)
            return None
        if len(cells := text.split()) != len(self._names):
            return None
        values = {}
        for name, cell in zip(self._names, cells, strict=True):
            with suppress(ValueError):
                values[name] = number(cell.removesuffix("%"))
        if 2 * len(values) <= len(cells):  # a sentence that happens to have as many words
            return None
        return ParsedLine([Pair(name, value) for name, value in values.items()], position(values))

    def _learn(self, text: str) -> None:
        cells = _GAP.split(text) if _GAP.search(text) else text.split()
        names = ["_".join(_SHORT.get(cell, cell).split()) for cell in cells]
        if all(map(_HEADING.fullmatch, names)) and counter_kind(names[0]):
            has_result = self._metric in names or any(map(is_result, names))
            self._names = names if has_result and len(set(names)) == len(names) else []
