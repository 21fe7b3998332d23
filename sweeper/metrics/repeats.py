"""Reads in bulk the lines of a loop that prints one form of line over and over."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.metrics.lines import TELLING_DIGITS, ParsedLine
from sweeper.metrics.names import counter_kind, words
from sweeper.metrics.rows import Values
from sweeper.store.series.numbering import Counters

# A number that is spelled like this means the same in JSON, so it is copied as it stands.
_WHOLE = r"(0|[1-9][0-9]{0,14})"
_FRACTION = r"(-?(?:0|[1-9][0-9]*)(?:\.[0-9]+(?:e[-+]?[0-9]+)?|e[-+]?[0-9]+))"


@dataclass(frozen=True)
class Form:
    """Turns lines that differ from a sample only in their numbers into rows like the sample's."""

    pattern: re.Pattern[str]
    template: str  # of a row's fields, for `str.format` with the pattern's groups
    counter: int | None  # the group that gives the step
    values: Values  # the sample's
    at: Counters

    def read(self, lines: Sequence[bytes], start: int) -> tuple[list[str], list[int] | None]:
        """Return the rows and the counts of the lines from `start` on, up to the first of another form."""
        found = []
        for at in range(start, len(lines)):
            if not (match := self.pattern.fullmatch(lines[at].decode(errors="replace"))):
                break
            found.append(match.groups())
        counts = None if self.counter is None else [int(groups[self.counter]) for groups in found]
        return [self.template.format(*groups) for groups in found], counts


def form_of(
    text: str, line: ParsedLine, names: list[str | None], values: Values, at: Counters
) -> Form | None:
    """Return the form of a line that was written as `values` at `at`, or None if it is not that simple.

    `names` has each pair's name in the row, or None if a change in its value calls for a closer look.
    """
    assert line.layout
    places = {name: place for name, (_, place, _) in zip(names, line.layout.pairs, strict=True) if name}
    fixed = [place for name, (_, place, _) in zip(names, line.layout.pairs, strict=True) if not name]
    named = [(kind, place) for name, place in places.items() if (kind := counter_kind(name))]
    counters = line.layout.counters | dict(named)
    if (
        len(places) + len(fixed) < len(names)
        or len(dict(named)) < len(named)
        or not places.keys() <= values.keys()
        or any(pair.bracketed is not None or "timesteps" in words(pair.name) for pair in line.pairs)
        or {kind: text[place] for kind, place in counters.items()} != {k: str(n) for k, n in line.at.items()}
        or not all(text[place].isdecimal() for place in counters.values())
    ):
        return None
    spans = sorted({(place.start, place.stop) for place in (*places.values(), *counters.values())})
    pattern = re.compile(_pattern(text, spans, fixed))
    if not pattern.fullmatch(text):
        return None

    def group(place: slice) -> int:
        return spans.index((place.start, place.stop))

    def fields(numbers: Values, free: dict[str, slice]) -> str:
        items = (
            f"{json.dumps(name).replace('{', '{{').replace('}', '}}')}:"
            + (f"{{{group(free[name])}}}" if name in free else json.dumps(value))
            for name, value in numbers.items()
        )
        return "{{" + ",".join(items) + "}}"

    template = f'"values":{fields(values, places)}' + (f',"at":{fields(at, counters)}' if at else "")
    counter = counters.get("step" if "step" in at else "epoch")
    return Form(pattern, template, group(counter) if counter else None, values, at)


def _pattern(text: str, spans: list[tuple[int, int]], fixed: list[slice]) -> str:
    """Return a pattern with a group for each span. Digits that are not read, such as a time's, may differ too."""
    parts = ["[0-9]" if letter in "0123456789" else re.escape(letter) for letter in text]
    for place in (*fixed, *(slice(*match.span()) for match in TELLING_DIGITS.finditer(text))):
        parts[place] = map(re.escape, text[place])
    for start, end in reversed(spans):
        parts[start:end] = [_WHOLE if text[start:end].isdecimal() else _FRACTION]
    return "".join(parts) + "\r?"
