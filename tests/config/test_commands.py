"""The arguments that a plain script gets."""

import argparse

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from sweeper.config.expanding.axes import as_hydra

COMMAND = "command: [python, job.py]\n"
TOP = "on: true\noff: false\nckpt: null\nsizes: [1, 2]".replace("on:", "amp:").replace("off:", "ema:")


def arguments(sweep):
    return [list(run.argv[2:]) for run in sweep.runs]


def typed(here, *words, overrides=()):
    return here.load(*overrides, config=None, command=["python", "job.py", *words])


def test_values_arrive_as_written(here):
    here.config(
        r"""
        version: 1.10
        id: 007
        country: no
        opt: {name: 'a b; $(ls) "c"'}
        empty: ''
        half: ${div:${lr},2}
        """,
        "command: [python, job.py, -n, 1e3]\ngrid: {lr: [1e-3]}",
    )
    assert here.one("+wd=5E-4").argv[2:] == (
        *("-n", "1e3", "--version=1.10", "--id=007", "--country=no", '--opt.name=a b; $(ls) "c"'),
        *("--empty=", "--half=0.0005", "--lr=1e-3", "--wd=5E-4"),
    )


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("", ["--amp=true", "--ema=false", "--sizes=[1, 2]"]),
        (
            "flags: {booleans: python, nulls: python}",
            ["--amp=True", "--ema=False", "--ckpt=None", "--sizes=[1, 2]"],
        ),
        ("flags: {booleans: switch, nulls: value}", ["--amp", "--ckpt=null", "--sizes=[1, 2]"]),
        ("flags: {booleans: negate, separator: ' '}", ["--amp", "--no-ema", "--sizes", "1", "2"]),
        ("args: hydra", ["amp=true", "ema=false", "ckpt=null", "sizes=[1,2]"]),
        ("args: none", []),
    ],
)
def test_styles(here, style, expected):
    here.config(TOP, COMMAND + style)
    assert arguments(here.load()) == [expected]


def test_a_command_may_place_values_itself(here):
    here.config("lr: 1", "command: python job.py ${lr} '--out=${sweeper:run_dir}/a b'\nargs: none")
    assert arguments(here.load("lr=2,3")) == [[lr, "--out=<sweeper:run_dir>/a b"] for lr in "23"]


def test_a_reference_keeps_the_spelling(here):
    words = r"['${v}', 'v${v}-${same}/${n}-${id}', '${mul:${v},2}', '${name}${on_}', '\${v}']"
    top = "v: 1.10\nsame: ${v}\nn: 1.5\nid: 007\nname: é\non_: no"
    here.config(top, f"command: {words.replace('[', '[python, job.py, ', 1)}")
    run = here.one()
    assert run.argv[2:9] == ("1.10", "v1.10-1.10/1.5-007", "2.2", "éno", "${v}", "--v=1.10", "--same=1.10")
    assert here.one("v=11e-1").id == run.id


def test_a_typed_command_can_name_the_runs_folder(here):
    sweep = typed(here, "--out=${sweeper:run_dir}/a", "${sweeper:run_dir}")
    assert arguments(sweep) == [["--out=<sweeper:run_dir>/a", "<sweeper:run_dir>"]]


def test_a_command_typed_as_for_a_shell(here):
    assert "env A=1 ..." in here.refusal(config=None, command=["A=1", "python", "job.py"])
    assert "sweeper run -- sh ..." in here.refusal("job.sh", config="sh")


def test_a_commands_axes_need_no_default_but_a_near_miss_is_caught(here):
    here.config("epochs: 1", COMMAND + "grid: {lr: [1], batch-size: [2]}")
    assert arguments(here.load()) == [["--epochs=1", "--lr=1", "--batch-size=2"]]
    assert "Did you mean epochs?" in here.refusal("epohcs=1,2")


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(min_codepoint=1, codec="utf-8"))
)


@given(
    st.recursive(
        scalars, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "b c"]), inner)
    )
)
def test_hydra_reads_back_what_it_is_given(value):
    assert repr(OverridesParser.create().parse_override(f"k={as_hydra(value)}").value()) == repr(value)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--lr=1e-3,1e-4", "data"], [["--lr=1e-3", "data"], ["--lr=1e-4", "data"]]),
        (["-b", "32,64", "--amp", "--n", "-1"], [["-b", b, "--amp", "--n", "-1"] for b in ("32", "64")]),
        (["seed=range(2)"], [["seed=0"], ["seed=1"]]),
        (["--v=1.1,1.10,007"], [["--v=1.1"], ["--v=1.10"], ["--v=007"]]),
        (["--x=True,None,é=~/a b"], [["--x=True"], ["--x=None"], ["--x=é=~/a b"]]),
        (["--sizes=[1,2],[3]"], [["--sizes=[1,2]"], ["--sizes=[3]"]]),
        (["--betas='0.9,0.99'", r"--gpus=0\,1"], [["--betas=0.9,0.99", "--gpus=0,1"]]),
        (["--tag", "a", "--tag", "b,c"], [["--tag", "a", "--tag", one] for one in "bc"]),
    ],
)
def test_axes_typed_in_a_command(here, words, expected):
    assert arguments(typed(here, *words)) == expected


def test_other_words_pass_untouched(here):
    words = [
        "a,b",
        "--say=hi, you",
        '--json={"a": 1,"b": 2}',
        "--e=",
        r"--p=C:\x\${y}",
        "${z}",
        "???",
        "k='a,b'",
    ]
    assert arguments(typed(here, *words)) == [words]
    launcher = ["env", "CUDA_VISIBLE_DEVICES=0,1", "python", "-c", "print(1,2)"]
    assert list(here.one(config=None, command=launcher).argv) == launcher


def test_a_typed_sweep_can_grow(here):
    first, grown = typed(here, "--lr=0.001"), typed(here, "--lr=1e-3,1e-4", overrides=["sweeper.retries=0"])
    assert (grown.name, grown.axes, grown.settings.retries) == ("job", ("lr",), 0)
    assert [run.params for run in grown.runs] == [{"lr": 0.001}, {"lr": 0.0001}]
    assert first.runs[0].id == grown.runs[0].id


def test_argparse_takes_every_negative_number(here):
    parser = argparse.ArgumentParser()
    parser.add_argument("--shift", type=float)
    parser.add_argument("--ends", type=float, nargs="+")
    here.config("ends: [-1e-2, -1]", COMMAND + "flags: {separator: ' '}\ngrid: {shift: [-1e-3, -0.5]}")
    from_file = arguments(here.load())
    assert [words[3:] for words in from_file] == [["--shift=-1e-3"], ["--shift", "-0.5"]]
    assert vars(parser.parse_args(from_file[0])) == {"shift": -0.001, "ends": [-0.01, -1]}
    inline = arguments(typed(here, "--shift", "1e-3,-1e-3"))
    assert [parser.parse_args(words).shift for words in inline] == [0.001, -0.001]


def test_a_gpu_that_is_named_by_its_number_is_pointed_out(here):
    here.write("job.py", "import net\nfirst = 'cuda:0'  # or 'cuda:2'")
    here.write("net.py", "import os\ndevice = 'cuda:1'")
    assert [note.partition(". ")[0] for note in typed(here, "--device=cuda:0,cuda:3").notes] == [
        "device is cuda:3",
        "net.py, line 2, names GPU 1",
    ]
    assert typed(here, overrides=["sweeper.resources.gpus=2"]).notes == ()
