"""Where `sweeper.run` sends a sweep. tests/slurm and tests/hosts run it there."""

import os

import pytest

import sweeper
from sweeper.app import notebook


@pytest.mark.parametrize(
    ("where", "flags"),
    [
        ({"slurm": True}, ["--slurm"]),
        ({"hosts": "lab1,lab2"}, ["--hosts=lab1,lab2"]),
        ({"hosts": ["lab1:0,1", "me@lab2"]}, ["--hosts=lab1:0,1,me@lab2"]),
    ],
)
def test_an_interrupt_leaves_the_users_own_machines_working_and_says_so(monkeypatch, capsys, where, flags):
    typed = []

    def finish(command, *_):
        typed.append(command._words)
        command.interrupts, command._said = 1, ["The jobs go on.\n"]
        return 130, {"dir": os.path.abspath("sweeps/s")}

    monkeypatch.setattr(notebook._Command, "finish", finish)
    with pytest.raises(KeyboardInterrupt):
        sweeper.run("s.yaml", quiet=True, **where)
    assert typed == [["run", "s.yaml", *flags]]
    assert capsys.readouterr().out == "The jobs go on.\n"


def test_jobs_reaches_the_command(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.code("def main(cfg): pass")
    project.config()
    with pytest.raises(sweeper.SweeperError, match=r"^-j .* this machine"):
        sweeper.run("s.yaml", jobs=2, slurm=True)


def test_a_place_must_be_one_and_plain():
    for where in ({"slurm": "no"}, {"hosts": True}, {"hosts": [1]}):
        with pytest.raises(TypeError):
            sweeper.run("s.yaml", **where)
    with pytest.raises(sweeper.SweeperError, match="only one of"):
        sweeper.run("s.yaml", cloud=True, hosts=[])
