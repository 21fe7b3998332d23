"""Finds the named numbers in one line of output."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from sweeper.metrics.names import SPLITS, counter_kind, is_result
from sweeper.metrics.rows import position
from sweeper.nested import flatten
from sweeper.store.series.numbering import Counters

_NUMBER = r"""[-+]? (?: (?:[1-9]\d{0,2}(?:,\d{3})+ | \d+)(?:\.\d*)?(?:[eE][-+]?\d+)? | \.\d+(?:[eE][-+]?\d+)?
                        | (?i:nan|inf(?:inity)?) )"""
_SPLIT = f"(?i:{'|'.join(SPLITS)})"
_PAIR = re.compile(
    rf"""
    (?<![\w./\\@-])
    (?P<best>(?i:best)[ ])? (?:(?P<split>{_SPLIT})[ ])?
    (?P<name>[A-Za-z_][\w./@-]{{0,79}})
    (?: ['"]? [ ]{{0,60}} (?P<sign> = | :(?![0-9]+(?![.e\d])) )     # cuda:0 and localhost:8080 are not metrics
        [ \t]{{0,60}}
        (?: (?:tensor|(?:Device)?[aA]rray|tf\.Tensor|(?:np|numpy)\.(?:float|u?int)\d\d?) \( )?
        (?: (?P<bracket>\[{{1,3}}[ ]{{0,9}}) | (?P<quote>['"]) )?
      | [ \t]{{1,20}} )
    (?P<number> {_NUMBER} )
    (?(bracket) [ ]{{0,9}}\] ) (?(quote) %?['"] )
    (?! \w | [.,:/-]\d | %\|                # 3s, 1.2.3, 0,31, 12:30, 3/10, a date, a progress bar
      | \.?[ ][KMBG]\b(?![ ]?\w*[:=]) )     # 122 K
    (?: %? [ ]{{0,3}} \( [ ]{{0,9}} (?:avg:?[ ])? (?P<mean> {_NUMBER} ) %? \) )?
    """,
    re.VERBOSE | re.ASCII,
)
_COUNTER = re.compile(
    rf"""
    (?: (?<![A-Za-z][ ]) | (?=(?:{_SPLIT}|global)[ ]) ) (?<![\w./\\@-])     # not "saved at step 3"
    (?: (?:(?:{_SPLIT}|global)[ ])? (?P<name>epoch|step|iter|iteration) (?:\([a-z]+\))?
        (?:[:=][ ]{{0,9}}|[ ]{{1,9}}|(?=\[))
      | train:[ ](?=\d+[ ]\[) )
    [\[\#]? [ ]{{0,9}} (?P<count>\d{{1,3}}(?:,\d{{3}})+|\d{{1,15}}) (?![\w%]|\.\d)
    """,
    re.VERBOSE | re.ASCII | re.IGNORECASE,
)
# This says what data the rest of the line is from, as in "Test set: ..." or "[val] ...".
_LABEL = re.compile(
    rf"""(?<![\w./\\@'"-]) ({_SPLIT}) (?:[ ]\((\w{{1,9}})\))?
    (?= [ ]{{0,9}} (?: [:|\[\]] | -[ ] | (?i:set|final|epoch|step|iter|results?|metrics)\b ) )""",
    re.VERBOSE | re.ASCII,
)
_MAY_HAVE_ANY = re.compile(r"[:=|│]|\.\d|\de[-+]?\d|nan|inf(?!o)|epoch|step|iter")  # a quick first look
_BEST = re.compile("best", re.IGNORECASE)
_SAME_DIGIT = bytes.maketrans(b"123456789", b"000000000")
# These digits bear on how a line is read: those of a name, and the 0 that makes 0,310 no thousands.
TELLING_DIGITS = re.compile(r"(?<![A-Za-z_])[A-Za-z_][\w./@-]{0,79}\d|(?<![\d.])0\d?\d?,\d")
_NAMED_SET = re.compile(rf"\b({_SPLIT}(?:_\d+)?)(?:'s)? $")  # valid_1 auc, training's auc
_BATCH = re.compile(r"\[ {0,9}(\d{1,9}) ?/ {0,9}(\d{1,9})\b")
_NOT_METRICS = re.compile(
    r"""
    (?<!tf\.)\b(?!(?:Device)?Array\()[A-Z]\w{0,60}\(\w+[=,].*   # Linear(in_features=64, ...)
    | ^\s*File[ ]".*
    | `[^`]{0,200}`                         # `max_epochs=3` reached
    | ^[│ ]{0,200}[├└│](?!.*│).*             # a config drawn as a tree, but not a box
    # What Lightning, Transformers and model summaries say of the machine, the model and the job
    | \b[A-Z]PU[ ]available:.* | \[rank:[ ]\d+\] | \b(?:LOCAL|GLOBAL)_RANK:.* | \bv_num[=:][ ]?[\d.]+
    | \b(?i:total|trainable|all)[ ](?i:params|parameters|FLOPs|mult-adds)[^:]{0,20}:[ ]*[\d.,]+
    | \bModules[ ]in[ ]\w+[ ]mode:.* | \btrainable%.* | \benvironment[ ]variable[ ]\w+=\S*
    | \b(?:Num|Number[ ]of|Total|Instantaneous|Gradient[ ]Accumulation)[ ][\w ().,&]{1,80}[ ]=[ ][\d,]+$
    | \{.*'input_ids':[ ]\[.*              # a sample of the data
    | ^Generating[ ]\w+[ ]split:.* | ^Overriding:.* | \bparameter[ ]tensors:.*
    """,
    re.VERBOSE,
)
_FRACTION = re.compile(r"\b(\w{1,80}): \d+/\d+ (?:\(|= )([\d.]+)%\)?")  # Accuracy: 49/50 (98%)
_WORD_BEFORE = re.compile(r"(?<![\w.])([A-Za-z][\w-]*)(?:'s|:)? $")


class Pair(NamedTuple):
    name: str
    value: float
    split: str = ""  # the data that the line said it is from, before it came to this name
    bracketed: float | None = None  # the 0.3 of `0.9 (0.3)`
    before: str = ""  # the text that leads up to the name

    @property
    def label(self) -> str:
        """Return the word before the name, as the G of `G loss: 1`."""
        return found[1] if (found := _WORD_BEFORE.search(self.before)) else ""


@dataclass(frozen=True)
class ParsedLine:
    pairs: list[Pair] = field(default_factory=list)
    at: Counters = field(default_factory=dict)
    label: str = ""  # the data that the whole line is from
    batch: tuple[int, int] | None = None  # the 3 and the 50 of `[3/50]`
    layout: "Layout | None" = None  # if earlier lines had the same


class Layout(NamedTuple):
    """Says where a line's numbers are. It serves for every line that differs only in their digits."""

    # Each with the places of its value and of the one in brackets.
    pairs: list[tuple[Pair, slice, slice | None]]
    counters: dict[str, slice]
    label: str
    batch: tuple[slice, slice] | None

    def read(self, text: str, is_known: bool = False) -> ParsedLine:
        pairs = [
            Pair(
                pair.name, number(text[value]), pair.split, number(text[mean]) if mean else None, pair.before
            )
            for pair, value, mean in self.pairs
        ]
        at = {kind: number(text[place]) for kind, place in self.counters.items()}
        at |= position({pair.name: pair.value for pair in pairs})
        batch = (int(text[self.batch[0]]), int(text[self.batch[1]])) if self.batch else None
        return ParsedLine(pairs, dict(sorted(at.items())), self.label, batch, self if is_known else None)


class Parser:
    """Reads lines. Without a colon or an equals sign, only results, `metric` and a pair alone on its line count."""

    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._layouts: dict[object, Layout] = {}  # a training loop prints a few shapes of line over and over

    def parse(self, text: str) -> ParsedLine:
        if not _MAY_HAVE_ANY.search(text.lower()):
            return ParsedLine()
        if nested := _nested(text):
            return ParsedLine([Pair(name, value) for name, value in nested.items()], position(nested))
        shape = text.encode(errors="replace").translate(_SAME_DIGIT), *TELLING_DIGITS.findall(text)
        if layout := self._layouts.get(shape):
            return layout.read(text, is_known=True)
        plain = _NOT_METRICS.sub("", text)
        if "%" in plain:
            plain = _FRACTION.sub(lambda one: f"{one[1]}: {one[2]}" if is_result(one[1]) else one[0], plain)
        layout = _layout(plain, self._metric)
        if plain == text and len(text) < 2000:
            if len(self._layouts) >= 1000:
                self._layouts.clear()
            self._layouts[shape] = layout
        return layout.read(plain)


def _layout(text: str, metric: str | None) -> Layout:
    # "best: 0.9 (epoch 3)" is not now.
    counted = _COUNTER.finditer(text, 0, best.start() if (best := _BEST.search(text)) else len(text))
    counters = {
        counter_kind(match["name"] or "epoch") or "": slice(*match.span("count")) for match in counted
    }
    labels = [(m.start(), "_".join(filter(None, m.groups())).lower()) for m in _LABEL.finditer(text)]
    pairs, split, line_label = [], "", labels[0][1] if labels else ""
    for match in _PAIR.finditer(text):
        while labels and labels[0][0] <= match.start():
            split = labels.pop(0)[1]
        split = (match["split"] or split).lower()
        bare = match["name"]
        name = bare if counter_kind(bare) else f"{match['best'] or ''}{match['split'] or ''} {bare}"
        name, value = "_".join(name.split()), number(match["number"])
        if match["sign"]:  # `Train: 3` counts epochs
            taken = bare.lower() != line_label or not isinstance(value, int)
        else:
            whole = isinstance(value, int) or match["number"].endswith(".")
            taken = (is_result(bare) or metric in (name, bare)) and (bool(counters) or not whole)
            taken |= not whole and match[0] == text.strip()
        if taken:
            before = text[max(0, match.start() - 40) : match.start()]
            named = not (metric or "").startswith(name) and _NAMED_SET.search(before)
            pair = Pair(name, value, named[1].lower() if named else split, None, before)
            pairs.append(
                (pair, slice(*match.span("number")), slice(*match.span("mean")) if match["mean"] else None)
            )
    batches = [(slice(*match.span(1)), slice(*match.span(2))) for match in _BATCH.finditer(text)]
    return Layout(pairs, counters, line_label, batches[-1] if batches else None)


def _nested(text: str) -> dict[str, float]:
    """Return the numbers of a line that is a dict of dicts, in JSON or as Python prints it, by dotted name."""
    if text.startswith("{") and "{" in text[1:]:
        for load in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(found := load(text), dict):
                    return {name: one for name, one in flatten(found).items() if type(one) in (int, float)}
    return {}


def number(text: str) -> float:
    if "," in text and not text.lstrip("+-").startswith("0"):
        text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    return int(text) if text.lstrip("+-").isdecimal() and len(text) < 19 else float(text)
