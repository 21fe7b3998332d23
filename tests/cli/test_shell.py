"""What the shell and git make of sweeps."""

import subprocess

import pytest

from tests.folders import Writer


@pytest.mark.parametrize(
    ("line", "offered"),
    [("sweeper rep", ["report"]), ("sweeper status ", ["ab", "b"]), ("sweeper report b a", ["ab"])],
)
def test_completion_knows_the_commands_and_the_sweeps(project, line, offered):
    for name in ("ab", "b"):
        Writer(project.path / "sweeps" / name, []).finish()
    project.env |= {
        "_SWEEPER_COMPLETE": "complete_bash",
        "COMP_WORDS": line,
        "COMP_CWORD": str(line.count(" ")),
    }
    assert project.sweeper().split() == offered


def test_git_sees_no_sweep_but_still_the_users_files_beside_them(tmp_path):
    Writer(tmp_path / "sweeps" / "a", []).finish()
    (tmp_path / "sweeps" / "mine.yaml").touch()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    seen = subprocess.check_output(["git", "status", "--short", "-uall"], cwd=tmp_path, text=True)
    assert seen == "?? sweeps/mine.yaml\n"
