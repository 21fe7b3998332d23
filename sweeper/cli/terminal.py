"""Printing. Whatever came from a user stays text: it is never markup, and never a terminal command."""

import io
import json
import math
import os
import re
import signal
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sweeper.errors import SweeperError, Unfinished

if TYPE_CHECKING:
    from rich.console import Console

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COMMAND = re.compile(r"`[^`]*`|(?<=: )(sweeper|pip|ssh|wandb|sudo|export) .*?(?=   |$)")
STYLES = {"done": "green", "failed": "red", "running": "cyan", "error": "red", "warning": "yellow"}


def safe(text: object) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], _COLOURS.sub("", str(text)))


def one_line(text: object) -> str:
    return safe(text).replace("\n", "\\n").replace("\t", " ")


class _Pipe(io.FileIO):
    """Writes to a pipe, and to nothing once its reader has gone."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except (BrokenPipeError, ConnectionResetError):
            return len(data)


def outlast_readers() -> None:
    """Have a closed pipe, as after `| head`, end the output and not the command, which may be training or releasing."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
            by_line = stream.line_buffering or stream.write_through
            setattr(sys, name, io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=by_line))


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    stream: Any = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    # Into a file or a pipe, nothing is cut to fit.
    width = None if stream.isatty() else 1000
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def say(out: "Console", text: str, style: str | None = None) -> None:
    lines = safe(text).split("\n")
    out.print(
        "\n".join(_wrapped(line, out.width) if out.is_terminal else line for line in lines),
        style=style,
        soft_wrap=True,
    )


def _wrapped(line: str, width: int) -> str:
    """Break a line between words. Commands and indented lines stay whole, so that they can be copied."""
    if len(line) <= width or line.startswith(" "):
        return line
    glued = _COMMAND.sub(lambda match: match[0].replace(" ", "\0"), line)
    return textwrap.fill(glued, width, break_long_words=False, break_on_hyphens=False).replace("\0", " ")


def print_json(document: object) -> None:
    try:
        text = json.dumps(document, allow_nan=False)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None))
    print(text)


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if math.isfinite(value) and 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else one_line(value)


def table(
    out: "Console", header: list[str], rows: list[list[str]], styles: list[str | None], keep: int
) -> int:
    """Print aligned columns, and return how many. Those after the first `keep` are dropped until the table fits.

    Rich's own tables take a second for every thousand rows.
    """
    from rich.cells import cell_len, set_cell_size

    widths = [max(cell_len(row[column]) for row in (header, *rows)) for column in range(len(header))]
    while len(widths) > keep and sum(widths) + 2 * len(widths) - 2 > out.width:
        widths.pop()
    while (excess := sum(widths) + 2 * len(widths) - 2 - out.width) > 0 and max(widths) > 8:
        widths[widths.index(max(widths))] -= min(excess, max(widths) - 8, 4)

    def line(cells: list[str]) -> str:
        return "  ".join(
            set_cell_size(cell, width) if cell_len(cell) <= width else set_cell_size(cell, width - 1) + "…"
            for cell, width in zip(cells, widths, strict=False)
        ).rstrip()

    out.out(line(header), style="bold")
    if not out.is_terminal:
        out.file.write("".join(line(row) + "\n" for row in rows))
        return len(widths)
    with out:
        for row, style in zip(rows, styles, strict=True):
            out.out(line(row), style=style)
    return len(widths)


def labelled(out: "Console", rows: Sequence[tuple[str, str]]) -> None:
    """Print an indented list of labels and their texts, leaving out those that have no text."""
    for label, text in rows:
        if text:
            line = f"  {label:<12} {text}"
            say(
                out,
                textwrap.fill(line, max(40, out.width), subsequent_indent=" " * 15, break_on_hyphens=False),
            )


def confirm(question: str, yes: bool) -> None:
    """Ask before renting, and raise unless the answer is yes."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise SweeperError(
            "Nothing was rented: there is no terminal to ask on. To agree to this price, add --yes."
        )
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Unfinished("Nothing was rented.")


@contextmanager
def on_interrupt(handler: Callable[[int], object]) -> Iterator[None]:
    """Have Ctrl-C, SIGTERM and a closed terminal call `handler` instead of raising."""

    def interrupted(number: int, _: object) -> None:
        if number == signal.SIGHUP:  # the terminal is gone, and writing to it would raise
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        handler(number)

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number in before:
        if number != signal.SIGHUP or before[number] != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupted)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
