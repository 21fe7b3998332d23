"""Prints one run or the best config's, for `sweeper show`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.app.selecting import pick
from sweeper.app.show import describe
from sweeper.cli import terminal
from sweeper.cli.listener import refreshed
from sweeper.cli.status import metrics_by_origin, say_best
from sweeper.cli.terminal import number, one_line, say
from sweeper.formatting import and_more, count, dollars, duration, gib, size, time_of_day
from sweeper.nested import flatten
from sweeper.store.folder import shown
from sweeper.store.placeholders import for_shell
from sweeper.store.results import Results, RunResult

if TYPE_CHECKING:
    from rich.console import Console

_MOST_FILES, _MOST_CHECKPOINTS = 20, 3


def show(sweep: str, words: list[str], as_json: bool) -> None:
    results = Results(refreshed(sweep), all=True)
    runs = pick(results, words)
    say_best(results, words)
    described = [describe(results, run) for run in runs]
    if as_json:
        terminal.print_json({"runs": described} if runs[1:] else described[0])
        return
    out = terminal.console()
    if not runs[1:]:
        _show_run(out, runs[0], described[0])
        _show_config(out, described[0]["config"])
        _show_record(out, described[0])
        return
    for run, about in zip(runs, described, strict=True):
        _show_run(out, run, about)
        out.print()
    say(out, f"For one run's config, attempts and files: sweeper show {results.folder.name} {runs[0].id[:8]}")


def _show_run(out: "Console", run: RunResult, about: dict[str, Any]) -> None:
    where = "" if run.in_grid else ", and has left the grid"
    say(out, f"{one_line(run.label)} [{run.id}] is {run.state}{where}", "bold")
    terminal.labelled(out, _figures(about))
    say(out, "\nCommand" if about["argv"] else "\nEntry", "bold")
    if about["argv"]:
        command = " ".join([*for_shell(about["env"]), shlex.join(about["argv"])])
    else:
        own = for_shell({name: about["env"][name] for name in run.run.variables})
        command = about["entry"] + f" with {' '.join(own)}" * bool(own)
    say(out, f"  {one_line(command)}\n  in {one_line(about['cwd'])}")
    if about["checkpoints"]:
        say(out, "\nCheckpoint", "bold")
        for path in about["checkpoints"][:_MOST_CHECKPOINTS]:
            say(out, f"  {one_line(shown(Path(path)))}")
        if (more := len(about["checkpoints"]) - _MOST_CHECKPOINTS) > 0:
            say(out, f"  {and_more(more)}")
    if about["files_note"]:
        say(out, one_line(f"It {about['files_note']}"), "yellow")


def _show_config(out: "Console", nested: dict[str, Any]) -> None:
    if config := flatten(nested):
        say(out, "\nConfig", "bold")
        for key, value in config.items():
            say(out, f"  {one_line(key)}: {one_line(json.dumps(value, ensure_ascii=False))}")


def _show_record(out: "Console", about: dict[str, Any]) -> None:
    if about["attempts"]:
        _show_attempts(out, about["attempts"])
    if about["files"]:
        _show_files(out, about["dir"], about["files"])
    for path in about["set_aside"]:
        say(out, f"Set aside earlier: {shown(Path(path))}")


def _figures(about: dict[str, Any]) -> list[tuple[str, str]]:
    pace, attempts = about["seconds_per_step"], about["attempts"]
    memory = {"of GPU memory": about["peak_gpu_bytes"], "of RAM": about["peak_host_bytes"]}
    peaks = ", ".join(f"{_memory(peak)} {what}" for what, peak in memory.items() if peak)
    return [
        *metrics_by_origin(about["metrics"], about["sources"]),
        (
            "Step",
            number(about["step"]) + (f", from {one_line(about['step_from'])}" if about["step_from"] else ""),
        ),
        ("Time", f"{duration(about['seconds'])} in {count(len(attempts), 'attempt')}" if attempts else ""),
        (
            "Speed",
            "" if not pace else f"{pace:.3g} s a step" if pace >= 1 else f"{number(1 / pace)} steps a second",
        ),
        ("Peak memory", peaks),
        ("Cost", dollars(about["cost_usd"]) if about["cost_usd"] else ""),
    ]


def _show_attempts(out: "Console", attempts: list[dict[str, Any]]) -> None:
    say(out, "\nAttempts", "bold")
    for one in attempts:
        gpus = f"{one['gpu'] or 'GPU'} ({', '.join(one['gpus'])})" if one["gpus"] else ""
        parts = [
            f"{one['name']}  {one['ending'].replace('_', ' ')}",
            f"from {time_of_day(one['started'])} for {duration(one['seconds'])}",
            "" if one["step"] is None else f"to step {one['step']}",
            f"on {' '.join(filter(None, [one['host'], gpus]))}" if one["host"] or gpus else "",
            f"code {(one['used'] or one['code'])[:6]}" if one["code"] else "",
        ]
        say(out, f"  {one_line(', '.join(filter(None, parts)))}")
        if one["message"]:
            say(out, f"    {one_line(one['message'])}")


def _show_files(out: "Console", directory: str, files: dict[str, int]) -> None:
    say(out, f"\nFiles, {size(sum(files.values()))} in {shown(Path(directory))}", "bold")
    largest = sorted(files, key=lambda name: -files[name])[:_MOST_FILES]
    for name in sorted(largest):
        say(out, f"  {size(files[name]):>10}  {one_line(name)}")
    if len(files) > len(largest):
        say(out, f"  {and_more(len(files) - len(largest), 'file')}")


def _memory(size_bytes: int) -> str:
    return gib(size_bytes) if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"
