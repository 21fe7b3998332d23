"""Writes the table of configs for a paper, as Markdown and as LaTeX. Users' text is escaped in both."""

import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sweeper.errors import SweeperError
from sweeper.formatting import count
from sweeper.metrics import names
from sweeper.report.figures.view import full_name
from sweeper.report.ranking.evidence import Standing, interval, weigh
from sweeper.report.ranking.leaderboard import Config, Ranking, metric_names
from sweeper.report.ranking.source import Source
from sweeper.report.values import decimal_places, shorten, show, show_number

_MOST_METRICS = 4
# These columns are no axis and no metric. The prefix tells them from a user's with the same name.
_RUNS, _STEPS, _CI = "table.runs", "table.steps", "table.ci"
_TITLES = {_RUNS: "runs", _STEPS: "steps", _CI: "95% CI"}
_MOST_PLACES, _HUGE = 7, 1e12
_ROUNDING = 1e-12  # a spread this far below its mean comes from floating point alone
_ROWS_ON_A_PAGE = 40
_MARKS = {Standing.CLOSE: "†", Standing.UNLIKE: "‡"}
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{
        letter: f"{{{letter}}}" for letter in "[*-'"
    },  # these would be an argument of \\, or part of a ligature
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "–": "--",
    "…": r"\ldots{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "\N{MICRO SIGN}": r"$\mu$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau"
)
_LATEX |= {
    chr(0x3B1 + at): f"$\\{name}$"
    for at, name in enumerate(f"{_GREEK} upsilon phi chi psi omega".split())
    if name != "-"
}


@dataclass(frozen=True)
class TableStyle:
    """Holds `--columns`, `--digits` and `--top`."""

    columns: Sequence[str] = ()
    digits: int | None = None
    top: int | None = None


PLAIN = TableStyle()


@dataclass(frozen=True)
class PaperTable:
    header: list[str]
    rows: list[list[str]]
    figures: range  # the columns that hold figures, which are set flush right
    bold: tuple[int, int] | None  # the row and column of the best value
    notes: list[str]

    def markdown(self) -> bytes:
        rule = ["--:" if column in self.figures else "---" for column in range(len(self.header))]
        header, *rows = self._cells(lambda text, _: _markdown(text), "**{}**")
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        return "\n".join([*lines, "", *map(_markdown, self.notes), ""]).encode()

    def latex(self) -> bytes:
        """Return a `tabular` for each page's worth of rows, as one cannot be broken across pages."""
        header, *rows = (f"{' & '.join(row)} \\\\" for row in self._cells(_latex, "\\textbf{{{}}}"))
        columns = "".join("r" if column in self.figures else "l" for column in range(len(self.header)))
        notes = [
            f"\\multicolumn{{{len(columns)}}}{{l}}{{\\footnotesize {_latex(n)}}} \\\\" for n in self.notes
        ]
        tables = []
        for first in range(0, len(rows) or 1, _ROWS_ON_A_PAGE):
            body = [header, "\\midrule", *rows[first : first + _ROWS_ON_A_PAGE], "\\bottomrule", *notes]
            tables.append(
                "\n".join([f"\\begin{{tabular}}{{{columns}}}", "\\toprule", *body, "\\end{tabular}"])
            )
        return ("% Needs \\usepackage{booktabs}.\n" + "\n\n".join(tables) + "\n").encode("ascii")

    def _cells(self, escape: Callable[[str, bool], str], bold: str) -> list[list[str]]:
        rows = [[escape(text, at in self.figures) for at, text in enumerate(row)] for row in self.rows]
        if self.bold:
            row, column = self.bold
            rows[row][column] = bold.format(rows[row][column])
        return [[escape(name, False) for name in self.header], *rows]


def paper_table(results: Source, ranking: Ranking, footnote: str, style: TableStyle = PLAIN) -> PaperTable:
    """Return a row for each config that has a value in it, best first."""
    if style.top and not ranking.metric:
        raise SweeperError("--top needs a metric to rank by. Name one with --y, or set sweeper.metric.name.")
    axes = [axis for axis in results.axes if axis not in ranking.repeats]
    metrics = metric_names(results)
    keys, shown = _chosen(results, ranking, axes, style.columns)
    logged = [name for name in shown if name in metrics]
    rows = [
        _Row(config, standing, {name: config.mean_of(name) for name in logged})
        for config, standing in zip(ranking.configs, weigh(ranking).standings, strict=True)
    ]
    valued = [row for row in rows if row.has_value]
    rows = valued[: style.top]
    configs = [row.config for row in rows]

    columns = [(key, [show(one.params[key]) if one.has(key) else "–" for one in configs]) for key in keys]
    bold, standings = None, []
    for name in shown:
        cells = _metric(rows, name, style.digits) if name in metrics else _own(configs, name, style.digits)
        title = name if name in metrics else _TITLES[name]
        if name == ranking.metric:
            title, standings = ranking.title, [row.standing for row in rows]
            cells = [cell + _MARKS.get(mark, "") for cell, mark in zip(cells, standings, strict=True)]
            bold = (standings.index(Standing.BEST), len(columns)) if Standing.BEST in standings else None
        says_nothing = len(set(cells) - {"–"}) < (2 if name == _STEPS else 1)
        if style.columns or name == ranking.metric or not says_nothing:
            columns.append((title, cells))
    figures = range(len(keys), len(columns))
    remarks = ["; ".join(filter(None, [one.note, "older" * bool(one.older)])) for one in configs]
    if any(remarks):
        columns.append(("note", remarks))

    counts = sorted({one.count for one in configs if one.count}) or [0]
    runs = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    over = ranking.repeat if _RUNS in shown else f"{ranking.repeat} ({runs} runs)"
    empty = len(ranking.configs) - len(valued)
    applies = {
        f"The best {len(rows):,} of {len(valued):,} configs.": len(rows) < len(valued),
        f"Left out: {count(empty, 'config')} without a result.": bool(empty),
        f"Mean ± standard deviation over {over}.": counts[-1] > 1,
        "† Not distinguishable from the best, at 95% confidence.": Standing.CLOSE in standings,
        "‡ Not comparable with the best.": Standing.UNLIKE in standings,
        f"Assumed: the goal is to {ranking.goal}.": ranking.assumes_goal and ranking.best is not None,
        "Without a spread, a config is not tested against the best.": (
            Standing.UNKNOWN in standings or Standing.NO_NOISE in standings
        ),
        footnote: bool(footnote),
    }
    body = [list(row) for row in zip(*(cells for _, cells in columns), strict=True)]
    return PaperTable(
        [name for name, _ in columns], body, figures, bold, [note for note in applies if applies[note]]
    )


@dataclass(frozen=True)
class _Row:
    config: Config
    standing: Standing
    means: dict[str, Config]  # by the metrics in the table

    @property
    def has_value(self) -> bool:
        return any(one.mean is not None for one in self.means.values() or [self.config])


def _chosen(
    results: Source, ranking: Ranking, axes: list[str], asked: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the axes that name a row, and the columns after them: by default, a few losses and scores."""
    metrics = metric_names(results)
    if asked:
        users = [*axes, *metrics]
        own = {key if (short := key.rpartition(".")[2]) in users else short: key for key in _TITLES}
        named = (
            full_name("--columns", name.strip(), [*users, *own], "a column of this table") for name in asked
        )
        found = dict.fromkeys(own.get(name, name) for name in named)
        return [name for name in found if name in axes] or axes, [name for name in found if name not in axes]
    wanted = dict.fromkeys([*ranking.goals.names, *filter(names.is_result, metrics)])
    others = [name for name in wanted if name != ranking.metric and name in metrics]
    ranked_by = [ranking.metric] if ranking.metric in metrics else []
    return axes, [_RUNS, _STEPS, *ranked_by, _CI, *others[: _MOST_METRICS - 1]]


def _metric(rows: list[_Row], name: str, digits: int | None) -> list[str]:
    """Return a metric's cells. One has its own count if the row's note is not true of it."""
    means = [row.means[name] for row in rows]
    spell, varies = _precision(means, digits), any(one.spread for one in means)
    return [
        spell(one.mean)
        + (f" ± {spell(one.spread)}" if varies and one.spread is not None else "")
        + (f" (of {one.count})" if one.count and (one.count, one.caveat) != (row.count, row.caveat) else "")
        for one, row in zip(means, (row.config for row in rows), strict=True)
    ]


def _own(configs: list[Config], name: str, digits: int | None) -> list[str]:
    if name == _CI:
        spell = _precision(configs, digits)
        return [f"[{', '.join(map(spell, ends))}]" if ends else "–" for ends in map(interval, configs)]
    numbers = (one.count if name == _RUNS else one.steps for one in configs)
    return ["–" if number is None else f"{number:,}" for number in numbers]


def _precision(column: list[Config], digits: int | None) -> Callable[[float | None], str]:
    """Return what spells a column's figures, all to the same decimal place.

    That is `digits`, or else enough for two digits of the usual spread, or without spreads for four of the usual
    value. The smallest of either keeps a digit or two. Where that would take too many places, all get an exponent.
    Whole numbers stay whole.
    """
    means = [one.mean for one in column if one.mean is not None and math.isfinite(one.mean)]
    spreads = [one.spread for one in column if one.spread and one.spread > abs(one.mean or 0) * _ROUNDING]
    sizes = [size for size in spreads or map(abs, means) if 0 < size < math.inf] or [1.0]
    usual = statistics.median_low(sizes)
    if spreads:
        places = max(decimal_places(usual, 2), decimal_places(max(min(sizes), usual / 1000), 1))
    else:
        places = max(decimal_places(usual, 4), decimal_places(min(sizes), 2))
        while places and all(math.isclose(round(mean, places - 1), mean) for mean in means):
            places -= 1
    are_counts = not spreads and all(mean % 1 == 0 for mean in means)
    is_extreme = places > _MOST_PLACES or usual >= _HUGE
    far = min(_HUGE, 1e6 * max(1, abs(statistics.median_low(means or [0]))))

    def spell(value: float | None) -> str:
        if value is None or not math.isfinite(value):
            return show_number(value)
        if is_extreme:
            return f"{value:z.{3 if digits is None else digits}e}"
        if abs(value) >= far:  # one run that diverged must not widen the whole column
            return f"{value:.1e}"
        return f"{value:z,.{places if digits is None or are_counts else digits}f}"

    return spell


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", shorten(text, 120))


def _latex(text: str, is_figure: bool = False) -> str:
    spelt = "".join(map(_letter, unicodedata.normalize("NFC", shorten(text, 120))))
    if is_figure:
        spelt = re.sub(r"e(?:\+|\{(-)\})0?(\d+)", r"$\\times10^{\1\2}$", spelt).replace("{-}", "$-$")
    return spelt


def _letter(letter: str) -> str:
    """Spell a letter in ASCII that any LaTeX takes. One that needs a font of its own is given by its number."""
    if letter in _LATEX or letter.isascii():
        return _LATEX.get(letter, letter)
    base, *accents = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
    return f"(U+{ord(letter):04X})"
