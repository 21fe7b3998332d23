"""Gives a rented machine the C compiler and `Python.h` that Triton, and so `torch.compile`, needs.

Many GPU images have neither. If they cannot be installed, the user is told, and the sweep goes on.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from sweeper import processes

_INSTALL_S = 120


def missing() -> tuple[str, list[str]] | None:
    """Return what Triton would lack, and Debian's packages for it. It looks for them where Triton does."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    include = Path(sysconfig.get_path("include"))
    headers = [] if (include / "Python.h").exists() else [f"python{sysconfig.get_python_version()}-dev"]
    if not compiler:
        return "C compiler", ["gcc", "libc6-dev", *headers]
    if headers:
        return "Python.h", headers
    try:
        processes.output([compiler, "-fsyntax-only", f"-I{include}", "-xc", "-"], 30, "#include <Python.h>\n")
    except (processes.Failed, OSError):
        return "working C compiler", ["gcc", "libc6-dev"]
    return None


def mend() -> str:
    """Install what is missing. Return what to tell the user if that did not help."""
    if not (lacks := missing()):
        return ""
    apt = [
        *(["sudo", "-n"] if os.geteuid() else []),
        "env",
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "-qq",
    ]
    why = "installing one did not help"
    try:
        processes.output([*apt, "update"], _INSTALL_S / 2)
        processes.output([*apt, "install", "-y", "--no-install-recommends", *lacks[1]], _INSTALL_S)
    except (processes.Failed, OSError) as error:
        why = f"installing one failed ({error})"
    if not (lacks := missing()):
        return ""
    return (
        f"The machine has no {lacks[0]}, and {why}. torch.compile and Triton will not work there. If the runs "
        f"use them, stop the sweep, and give sweeper.cloud.task an image that has {' and '.join(lacks[1])}."
    )


def main(note: Path) -> None:
    if text := mend():
        note.write_text(f"{note.read_text()} {text}".strip())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
