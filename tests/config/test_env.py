"""`sweeper.env` as it is read: its values, its part in ids, and the keys that it must not hold."""

import json

import pytest

from sweeper.config import check_continuity, identity
from sweeper.errors import SweeperError
from sweeper.store.differences import with_differences

KEY = "hf_" + "aB3d" * 9


def test_values_are_text_as_written_and_each_run_has_its_own(here):
    env = "{A: 1, B: false, C: 1.10, D: null, E: off, F: 's${seed}', G: '${v}', H: '', I: '${add:${seed},1}'}"
    here.config("seed: 0\nv: 1e-3", f"env: {env}")
    fixed = {"A": "1", "B": "false", "C": "1.10", "D": None, "E": "off", "G": "1e-3", "H": ""}
    assert [run.variables for run in here.load("seed=0,1").runs] == [
        fixed | {"F": "s0", "I": "1"},
        fixed | {"F": "s1", "I": "2"},
    ]


def test_a_variable_is_part_of_the_id(here):
    here.config("x: 1")
    plain = here.one()
    assert plain.id == identity.digest([identity.digest(["job:main", None, "1"]), {"x": 1}])
    assert here.one("sweeper.env={}").id == here.one("sweeper.env=null").id == plain.id
    runs = [here.one(f"sweeper.env.A={value}") for value in ("1", "2", "null", "''")]
    assert len({plain.id, *(run.id for run in runs)}) == 5
    assert here.one("sweeper.env.A='1'").id == runs[0].id
    told_apart = with_differences([plain, *runs[:2]], [], [], {})
    assert [run.params for run in told_apart] == [{"sweeper.env.A": value} for value in (None, "1", "2")]


def test_a_new_variable_does_not_train_finished_runs_again_unasked(here):
    here.config("x: 1")
    finished = here.one()
    with pytest.raises(
        SweeperError, match=r"gained sweeper\.env\.A(?s:.*)identity\.ignore=\[sweeper\.env\.A\]"
    ):
        check_continuity(here.load("sweeper.env.A=1"), [finished])
    for rule in ("ignore=[sweeper.env.A]", "ignore=[sweeper.env]", "added={sweeper.env.A:1}"):
        kept = here.one("sweeper.env.A=1", f"sweeper.identity.{rule}")
        assert (kept.id, kept.variables) == (finished.id, {"A": "1"})


def test_neither_a_secret_nor_the_shells_path_nor_the_time_changes_the_id(here, monkeypatch):
    here.config("", "env: {HF_TOKEN: '${oc.env:MY_TOKEN}', PATH: 'bin:${oc.env:PATH}', T: '${now:%f}'}")
    sweeps = []
    for number in "12":
        monkeypatch.setenv("MY_TOKEN", KEY + number)
        monkeypatch.setenv("PATH", number, prepend=":")
        sweeps.append(here.load())
    assert sweeps[0].runs[0].id == sweeps[1].runs[0].id
    assert sweeps[0].secrets == ("MY_TOKEN",) and KEY not in repr(sweeps)


def test_a_key_that_the_shell_typed_is_kept_by_its_name(here, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", KEY)
    here.config()
    sweep = here.load(f"sweeper.env.HF_TOKEN={KEY}")
    assert sweep.runs[0].variables == {"HF_TOKEN": "<secret:HF_TOKEN>"} and KEY not in repr(sweep)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", KEY),
        ("ANYTHING", KEY),
        ("DB_PASS", "swordfish"),
        ("AWS_SECRET_ACCESS_KEY", "/swordfish"),
        ("DATABASE", "postgres://me:swordfish@db/x"),
        ("OPENAI_API_KEY", "${oc.env:MINE}"),
        ("HF_TOKEN", f"${{oc.env:OTHER_TOKEN,{KEY}}}"),
    ],
)
def test_a_key_that_would_be_stored_is_refused_and_not_shown(here, monkeypatch, name, value):
    monkeypatch.setenv("MINE", "swordfish")
    monkeypatch.setenv("OTHER_TOKEN", "x")
    here.config("", f"env: {json.dumps({name: value})}")
    said = here.refusal()
    assert f"s.yaml: sweeper.env.{name} looks like a key" in said
    assert KEY not in said and "swordfish" not in said


def test_settings_that_only_sound_like_keys_are_taken(here):
    env = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "OPENAI_API_KEY": "EMPTY", "MAX_TOKENS": "1000000"}
    env |= {"GOOGLE_APPLICATION_CREDENTIALS": "account.json", "HF_TOKEN_PATH": "/etc/hf/token"}
    here.config("", f"env: {json.dumps(env)}")
    assert here.one().variables == env


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ("[A=1]", "should hold names with their values"),
        ("{A=1}", "'A=...' cannot name a variable"),
        ("{A: [1]}", "A should be one piece of text"),
        ("{CUDA_VISIBLE_DEVICES: 1}", "sweeper.resources.gpus"),
        ("{WANDB_MODE: online}", "sweeper.wandb.mode"),
        ("{SWEEPER_ROOT: x}", "sets SWEEPER_ROOT itself"),
        ("{A: '${sed}'}", "Did you mean seed"),
        ("{A: '${oc.decode:${oc.env:PATH}}'}", "only inside the training process"),
    ],
)
def test_a_mistake_is_named(here, env, said):
    here.config("seed: 0", f"env: {env}")
    refusal = here.refusal()
    assert refusal.startswith("s.yaml: sweeper.env") and said in refusal


def test_a_value_for_a_shell_gets_a_note(here):
    here.config("", "env: {HF_HOME: $SCRATCH/hf}")
    assert "Write ${oc.env:SCRATCH}." in here.load().notes[0]


def test_a_slurm_jobs_variable_is_left_for_the_job(here):
    here.config("", "env: {HF_HOME: '${oc.env:SLURM_TMPDIR}/hf'}")
    assert here.one(slurm=True).variables == {"HF_HOME": "<env:SLURM_TMPDIR>/hf"}
