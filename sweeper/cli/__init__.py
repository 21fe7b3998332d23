"""The command line: parse, call app/, and render. Each command imports what it needs only when it runs."""

import gc
import os
import sys

from sweeper.errors import SweeperError


def main() -> None:
    gc.set_threshold(20_000)  # at the usual 700, the collector walks a large sweep's runs again and again
    import typer

    from sweeper.cli import terminal
    from sweeper.cli.commands import app

    words, command = sys.argv[1:], None
    if "--" in words:
        words, command = words[: words.index("--")], words[words.index("--") + 1 :]
    if words[:1] != ["logs"]:  # it may follow for ever, and does nothing but print
        terminal.outlast_readers()
    try:
        status = app(words or ["--help"], prog_name="sweeper", obj=command, standalone_mode=False)
        sys.stdout.flush()
    except SweeperError as error:
        status = _fail(str(error), error.exit_status, "--json" in words)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except BrokenPipeError:  # as after `logs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer's usage errors have no public base class
            raise
        path = getattr(getattr(error, "ctx", None), "command_path", "sweeper")
        message = f"{error.format_message()}{_hint(error, words)}\nSee: {path} --help"
        status = _fail(message, 2, "--json" in words)
    sys.exit(status or 0)


def _hint(error: Exception, words: list[str]) -> str:
    """Return a hint for an option that was meant for the user's own script."""
    name = getattr(error, "option_name", None)
    if not name or words[0] not in ("plan", "run", "check", "bench"):
        return ""
    from difflib import get_close_matches

    # Typer counts the dashes, so to it --lr is a misspelling of --dir.
    ours = [option.lstrip("-") for option in getattr(error, "possibilities", None) or ()]
    if get_close_matches(name.lstrip("-"), ours, cutoff=0.7):
        return ""
    return f"\nAn override has no dashes: {name.lstrip('-')}=VALUE. A command and its options go after --."


def _fail(message: str, status: int, as_json: bool) -> int:
    from sweeper.cli.terminal import print_json, safe

    if as_json:
        print_json({"error": message})
    print(safe(message), file=sys.stderr)
    return status
