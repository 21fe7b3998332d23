"""Axes that `choice(a,b)` marks in a typed command, and words with commas or several values."""

import pytest

from sweeper.config import identity
from sweeper.errors import SweeperError
from tests.config.test_commands import arguments, typed


@pytest.mark.parametrize(
    ("words", "key", "expected"),
    [
        ("--hp n:2 lr:choice(1e-3,0.10)", "lr", ["--hp n:2 lr:1e-3", "--hp n:2 lr:0.10"]),
        ("--hp lr:choice(1,2)", "lr", ["--hp lr:1", "--hp lr:2"]),
        ("-p lr choice(1,2)", "lr", ["-p lr 1", "-p lr 2"]),
        ("a.yaml choice(x,y)", "arg", ["a.yaml x", "a.yaml y"]),
        ("SOLVER.LR choice(-1e-1,1)", "SOLVER.LR", ["SOLVER.LR -0.1", "SOLVER.LR 1"]),
        ("--data=sets/choice(a,b).csv", "data", ["--data=sets/a.csv", "--data=sets/b.csv"]),
        ("--size=choice(1,2)k", "size", ["--size=1k", "--size=2k"]),
        ('--kw={"n":choice([1,2],(3,)),"m":4}', "n", ['--kw={"n":[1,2],"m":4}', '--kw={"n":(3,),"m":4}']),
        ("--hidden 64 choice(32,16)", "hidden_", ["--hidden 64 32", "--hidden 64 16"]),
        ("--lr=choice(1,2)", "lr", ["--lr=1", "--lr=2"]),
        ("--hp lr:0.001,0.01", "hp", ["--hp lr:0.001", "--hp lr:0.01"]),
        ("--set=amp=true,false", "set", ["--set=amp=true", "--set=amp=false"]),
    ],
)
def test_an_axis_in_any_word(here, words, key, expected):
    sweep = typed(here, *words.split())
    assert [" ".join(one) for one in arguments(sweep)] == expected
    assert (sweep.axes, sweep.notes) == ((key,), ())


def test_marks_before_the_script_and_several_in_a_word(here):
    command = [
        "env",
        "N=choice(1,2)",
        "sh",
        "-c",
        "python job.py --a choice(x, y) ${HOME} b=choice(1.1,1.10)",
    ]
    sweep = here.load(config=None, command=command)
    assert len({run.id for run in sweep.runs}) == 8
    assert sweep.runs[-1].params == {"N": 2, "a": "y", "b": "1.10"}
    assert sweep.runs[-1].argv == ("env", "N=2", "sh", "-c", "python job.py --a y ${HOME} b=1.10")


def test_a_marked_axis_can_grow(here):
    assert typed(here, "lr:choice(0.1)").runs[0].id == typed(here, "lr:choice(0.2,1e-1)").runs[1].id


def test_code_is_not_marked(here):
    words = ["--f=random.choice(a,b)", "--g=my_choice(a,b)", "pick = choice([1,2])", "choice(a"]
    assert arguments(typed(here, *words)) == [words]


def test_an_empty_choice_is_refused(here):
    with pytest.raises(SweeperError, match="lr has an empty value"):
        typed(here, "lr:choice(1,)")


@pytest.mark.parametrize(
    ("words", "runs", "says"),
    [
        ("-p lr 0.1,0.5", 1, "0.1,0.5 has a comma that does not split it"),
        ("0.1,0.5", 1, "write choice(a,b)"),
        ("--hp act:relu,tanh", 2, "write act:choice(a,b)"),
        ("--hidden 64,128 32", 2, "hidden is only the first value after --hidden"),
    ],
)
def test_a_doubtful_comma_gets_a_note(here, words, runs, says):
    sweep = typed(here, *words.split())
    assert (len(sweep.runs), [says in note for note in sweep.notes]) == (runs, [True])


def test_several_numbers_are_a_list_under_the_id_of_their_first(here):
    sweep = typed(here, "--hidden", "64", "32", "--lr", "0.1", "data")
    (run,) = sweep.runs
    assert (run.config, sweep.notes) == ({"hidden": [64, 32], "lr": 0.1}, ())
    assert run.argv[2:] == ("--hidden", "64", "32", "--lr", "0.1", "data")
    assert run.id == identity.digest([run.identity["of"], {"hidden": 64, "lr": 0.1}])
    assert identity.view_of(run) == {"hidden": 64, "lr": 0.1}
