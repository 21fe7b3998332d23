"""Writes the table of configs for a paper, as Markdown and as LaTeX. Users' text is escaped in both."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from sweeper.metrics import names
from sweeper.report.ranking.evidence import Standing, interval, weigh
from sweeper.report.ranking.leaderboard import Ranking, metric_names, summarize
from sweeper.report.ranking.source import Source
from sweeper.report.values import shorten, show

_MOST_METRICS = 4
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


def paper_table(results: Source, ranking: Ranking, footnote: str) -> PaperTable:
    """Return a row for each config, best first, with the ranked metric and a few other losses or scores."""
    configs, standings = ranking.configs, weigh(ranking).standings
    axes = [axis for axis in results.axes if axis not in ranking.repeats]
    wanted = dict.fromkeys([*ranking.goals.names, *filter(names.is_result, metric_names(results))])
    others = [name for name in wanted if name != ranking.metric]
    columns = [
        (axis, [show(config.params[axis]) if config.has(axis) else "–" for config in configs])
        for axis in axes
    ]
    columns.append(("runs", [str(config.count) for config in configs]))
    if len({config.steps for config in configs if config.steps}) > 1:
        columns.append(("steps", [f"{config.steps:,}" if config.steps else "–" for config in configs]))
    bold = (0, len(columns)) if Standing.BEST in standings else None
    if ranking.metric:
        marked = [one.summary + _MARKS.get(mark, "") for one, mark in zip(configs, standings, strict=True)]
        columns.append((ranking.title, marked))
    if any(intervals := [interval(config) for config in configs]):
        columns.append(("95% CI", [one.span(ends) for one, ends in zip(configs, intervals, strict=True)]))
    for name in others[: _MOST_METRICS - 1]:
        columns.append((name, [summarize(one.params, one.runs, name).beside(one) for one in configs]))
    figures = range(len(axes), len(columns))
    remarks = ["; ".join(filter(None, [one.note, "older" * bool(one.older)])) for one in configs]
    if any(remarks):
        columns.append(("note", remarks))
    applies = {
        f"Mean ± standard deviation over {ranking.repeat}.": any(config.count > 1 for config in configs),
        "† Not distinguishable from the best, at 95% confidence.": Standing.CLOSE in standings,
        "‡ Not comparable with the best.": Standing.UNLIKE in standings,
        f"Assumed: the goal is to {ranking.goal}.": ranking.assumes_goal and ranking.best is not None,
        "Without a spread, a config is not tested against the best.": (
            Standing.UNKNOWN in standings or Standing.NO_NOISE in standings
        ),
        footnote: bool(footnote),
    }
    rows = [list(row) for row in zip(*(cells for _, cells in columns), strict=True)]
    return PaperTable(
        [name for name, _ in columns], rows, figures, bold, [note for note in applies if applies[note]]
    )


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", shorten(text, 120))


def _latex(text: str, is_figure: bool = False) -> str:
    spelt = "".join(map(_letter, unicodedata.normalize("NFC", shorten(text, 120))))
    return spelt.replace("{-}", "$-$") if is_figure else spelt


def _letter(letter: str) -> str:
    """Spell a letter in ASCII that any LaTeX takes. One that needs a font of its own is given by its number."""
    if letter in _LATEX or letter.isascii():
        return _LATEX.get(letter, letter)
    base, *accents = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
    return f"(U+{ord(letter):04X})"
