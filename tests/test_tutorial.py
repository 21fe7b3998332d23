"""docs/tutorial.md, from top to bottom."""

import re
import shlex
import subprocess
import sys

import pytest

import sweeper
from tests.project import CHECKOUT, wait_for
from tests.standins.inbox import TOKEN, Inbox


def follow(project, page):
    """Do what each code block of the page says, and return the commands' outputs, joined by day."""
    said = {}
    for day, kind, text in re.findall(r"^## (\w+)|^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if day:
            outputs = said[day] = []
        elif name := re.match(r"# (\w+\.\w+)\n", text):
            project.code(text + "  dashboard: false\n" * (kind == "yaml"), name[1])  # it is slow to start
        elif kind == "diff":
            old, new = (line[1:] for line in text.splitlines())
            (path,) = (one for one in project.path.glob("*.*") if old in one.read_text())
            path.write_text(path.read_text().replace(old, new))
        elif kind == "python":
            words = [sys.executable, "-c", text]
            outputs.append(subprocess.check_output(words, cwd=project.path, env=project.env, text=True))
        else:
            outputs += [project.sweeper(*shlex.split(line)[1:]) for line in text.splitlines()]
    return {day: "".join(outputs) for day, outputs in said.items()}


@pytest.mark.slow
def test_the_week(project):
    with Inbox() as inbox:
        project.env |= {"NOTIFY_URL": inbox.url, "WANDB_MODE": "disabled"}
        said = follow(project, (CHECKOUT / "docs/tutorial.md").read_text())
        wait_for(lambda: len(inbox.messages) >= 4)
    assert TOKEN not in str(said) and "Best: " in inbox.messages[0][1]
    assert "8 runs added" in said["Monday"] and "Pruned 8 runs" in said["Monday"]
    assert "Nothing was recorded" in said["Tuesday"] and "24 runs (0 done, 24 new)" in said["Tuesday"]
    assert "Differs in" in said["Thursday"] and "Mixed code" not in str(said)
    assert "Share of the variance, by axis: lr" in said["Friday"] and "Freed" in said["Friday"]

    fit, test = (sweeper.load(project.path / "sweeps" / name).summary() for name in ("fit", "test"))
    assert sorted(zip(fit.runs, fit.steps, strict=True)) == [(2, 60)] * 9 + [(5, 80)] * 3
    assert fit.val_loss.min() > 0.2, "the training loss, which the bug logged, goes far below this"
    assert set(zip(test.lr, test.batch, strict=True)) == set(zip(fit.lr[:3], fit.batch[:3], strict=True))
    assert "test\\_loss" in (project.path / "sweeps/test/report/configs.tex").read_text()
    project.assert_nothing_is_left()
