"""Finds a command that would leave the GPUs which it is given, in a way that `trial/devices.py` cannot undo."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from sweeper.errors import SweeperError
from sweeper.model import ROOT, Sweep
from sweeper.project.interpreter import program_words
from sweeper.text import decode

_SETS = re.compile(r"""(?<![\w{])CUDA_VISIBLE_DEVICES=["']?(?!\$\{?CUDA_VISIBLE_DEVICES)(\d|GPU-|MIG-|\$)""")
_PYTHON = re.compile(r"(?i)python(?!path)|\.py\b|torchrun|accelerate|deepspeed")
# The pinning is loaded through PYTHONPATH, which these ignore or replace.
_WITHOUT_OUR_PATH = re.compile(
    r"python[\d.]*(\s+-[A-Za-z]+)*\s+-[bBdOqsuv]*[IES]|\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)|\benv\s+-i\b"
)
_MOST_BYTES = 2**20


def check_pinning(sweep: Sweep) -> None:
    """Raise if the command or its shell script chooses a GPU, and starts no Python in which that can be undone."""
    for argv in {run.argv[: len(sweep.settings.command or ())] for run in sweep.runs if run.argv}:
        # The engine mends a PYTHONPATH that `env` sets.
        typed = shlex.join(word for word in argv if not word.startswith("PYTHONPATH="))
        texts = {"the command": typed, **dict(_scripts(sweep, argv))}
        whole = "\n".join(texts.values())
        if _PYTHON.search(whole) and not _WITHOUT_OUR_PATH.search(whole):
            continue
        if name := next((name for name, text in texts.items() if _SETS.search(text)), None):
            raise SweeperError(
                f"{sweep.source}: {name} sets CUDA_VISIBLE_DEVICES, so every run would use that GPU and not the one "
                "that it is given. Remove that. To choose GPUs, write: CUDA_VISIBLE_DEVICES=2,3 sweeper run ..."
            )


def _scripts(sweep: Sweep, argv: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield each script that the command names, without its comments."""
    for word in program_words(argv)[:3]:
        path = sweep.root / word.replace(ROOT, str(sweep.root))
        with suppress(OSError, ValueError):  # most words are no path
            if path.is_file() and path.stat().st_size <= _MOST_BYTES and path.suffix != ".py":
                text = decode(path.read_bytes())
                yield word, re.sub(r"(?m)(^|\s)#(?!!).*", "", text)
