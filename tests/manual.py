"""Reads the manual's code blocks, and does what they say."""

import re
import shlex
import subprocess
import sys

from tests.project import CHECKOUT

DOCS = CHECKOUT / "docs"


def blocks(page, *kinds):
    """Return the kind and text of a page's code blocks, or only of those of these kinds."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    return [(kind, text) for kind, text in found if not kinds or kind in kinds]


def name_of(block):
    """Return the file that a block's first line names, if it does."""
    named = re.match(r"# (\S+\.(?:yaml|py))\n", block)
    return named and named[1]


def files(page):
    return {name_of(text): text for _, text in blocks(page, "yaml", "python") if name_of(text)}


def demo_with(page):
    """Return the config of the start page, with the settings that another page adds to it first."""
    return files("start.md")["demo.yaml"] + blocks(page, "yaml")[0][1]


def quiet(named):
    """Return these files, with Ray's dashboard turned off in each config, as it is slow to start."""
    return {
        name: text.replace("\nsweeper:\n", "\nsweeper:\n  dashboard: false\n") for name, text in named.items()
    }


def write(project, named):
    for name, text in named.items():
        (project.path / name).parent.mkdir(parents=True, exist_ok=True)
        (project.path / name).write_text(text)


def transcript(kind, text):
    """Return the arguments of each `sweeper` command in a block, with the lines that are shown as its output."""
    parts = re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if kind == "console" else text.splitlines()
    return [(shlex.split(line, comments=True)[1:], shown) for line, *shown in map(str.splitlines, parts)]


def commands(page):
    return [words for block in blocks(page, "sh", "console") for words, _ in transcript(*block)]


def missing(shown, said, exact=False):
    """Return the shown lines that were not said. A line may be cut short with "…".

    Unless it is `exact`, any number stands for any other.
    """

    def form(line):
        return " ".join((line if exact else re.sub(r"\d[\w.+-]*( \d+s)?", "0", line)).split())

    text = "".join(f"\n{form(line)}" for line in said.splitlines()) + "\n"
    return [line for line in shown if line and f"\n{form(line)}\n".partition("…")[0] not in text]


def follow(project, page, exact=False):
    """Do what each block of a page says, and check the output that it shows. Return each command's output.

    A block of YAML or Python with no file's name is only an illustration, unless it imports sweeper.
    """
    outputs = []
    for kind, text in blocks(page):
        if name := name_of(text):
            write(project, quiet({name: text}))
        elif kind == "diff":
            old, new = (line[1:] for line in text.splitlines())
            (path,) = (one for one in project.path.glob("*.*") if old in one.read_text())
            path.write_text(path.read_text().replace(old, new))
        elif kind == "python" and text.startswith("import sweeper"):
            words = [sys.executable, "-c", text]
            outputs.append(subprocess.check_output(words, cwd=project.path, env=project.env, text=True))
        elif kind in ("sh", "console"):
            for words, shown in transcript(kind, text):
                outputs.append(project.sweeper(*words))
                assert missing(shown, outputs[-1], exact) == [], outputs[-1]
    return outputs
