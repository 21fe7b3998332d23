"""What the training code finds in its config."""

import json
import os
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from sweeper.model import ROOT, RUN_DIR
from sweeper.store.grids import run_record
from sweeper.store.placeholders import fill
from sweeper.trial.entry import as_dictconfig

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "old comment": lambda text: text.encode() + "# café\n".encode("cp1252"),
    "markers": lambda text: text.replace("\n", "\n---\n", 1).encode() + b"...\n",
}


@pytest.mark.parametrize("save", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(here, save):
    here.write("exp/a.yaml", "# @package _global_\nwho: Zoë\nnote: |\n  two\n  lines\n")
    here.config("# A sweep.\ndefaults: [{exp: a}]\nlr: 1", "grid: {lr: [1, 2]}")
    clean = here.load()
    assert clean.runs[0].config == {"who": "Zoë", "note": "two\nlines\n", "lr": 1}
    for path in here.path.rglob("*.yaml"):
        path.write_bytes(SAVED[save](path.read_text()))
    assert here.load() == clean


def test_text_that_cannot_be_read_for_sure_is_refused(here):
    (here.path / "s.yaml").write_bytes("a: 1\nwho: Zoë\n".encode("cp1252"))
    assert "s.yaml, line 2: this is not UTF-8" in here.refusal()
    here.config("model:\n\u00a0\u00a0width: 1")
    assert "line 2: there is a no-break space" in here.refusal()


def test_interpolation_agrees_with_omegaconf(here, monkeypatch):
    monkeypatch.setenv("SOME", "[1, two]")
    top = r"""
        base: &base {x: 1, y: [10, {z: '${...x}'}], flag: no, tiny: 1e-3, none: null}
        merged: {<<: *base, x: 2}
        alias: ${base}
        through: ${alias.y[1].z}
        name: x
        nested: ${base.${name}}
        text: ${base.x}/${base.flag}/${base.tiny}/${base.none}
        escaped: \${base} \\${name}
        sibling: {a: 1, b: '${.a}', c: '${..name}'}
        env: ${oc.env:SOME}
        decoded: ${oc.decode:${env}}
        fallbacks: ['${oc.env:NO_SUCH,3}', '${oc.env:NO_SUCH,null}', '${oc.select:no.such,4}', '${oc.select:name}']
        names: ${oc.dict.keys:sibling}
        items: ${oc.dict.values:sibling}
        made: '${oc.create:{a: 1}}'
        date: 2024-01-02
        """
    here.config(top)
    expected = OmegaConf.to_container(OmegaConf.load("s.yaml"), resolve=True)
    del expected["sweeper"]
    assert json.dumps(here.one().config) == json.dumps(expected)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${add:1,2,3}", 6),
        ("${sub:1,0.5}", 0.5),
        ("${mul:2,${oc.env:NO_SUCH,4}}", 8),
        ("${div:7,2}", 3.5),
        ("${floordiv:7,2}", 3),
        ("${mod:7,2}", 1),
        ("${pow:2,10}", 1024),
        ("${min:2,${max:0,1}}", 1),
        ("${int:${sqrt:10}}", 3),
        ("${ceil:2.1}", 3),
        ("${round:2.26,1}", 2.3),
        ("12e3456", "12e3456"),
        ("${sweeper:run_dir}/a", f"{RUN_DIR}/a"),
        ("${hydra:runtime.output_dir}", RUN_DIR),
        ("${hydra:runtime.cwd}/data", f"{ROOT}/data"),
    ],
)
def test_resolvers(here, text, value):
    here.config(f"a: {text}")
    assert repr(here.one().config["a"]) == repr(value)


def test_what_json_lacks_reaches_the_entry(here):
    here.config(
        r"""
        weights: {0: 1.5, '0': text, 2.5: x}
        blob: !!binary aGk=
        place: !!python/object/apply:pathlib.Path [a, b]
        literal: \${not.interpolated}
        """
    )
    cfg = as_dictconfig(json.loads(json.dumps(here.one().config)))
    assert dict(cfg.weights) == {0: 1.5, "0": "text", 2.5: "x"}
    assert (cfg.blob, cfg.place, cfg.literal) == (b"hi", Path("a/b"), "${not.interpolated}")


def test_a_numbered_key_can_be_an_axis(here):
    here.config("weights: {0: 1}\nsizes: [1, 2]", "grid: {weights.0: [5], sizes.1: [6]}")
    assert as_dictconfig(here.one().config) == {"weights": {0: 5}, "sizes": [1, 6]}


SECRET = "hf_0123456789abcdef"


@pytest.mark.parametrize("name", ["HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "aws_secret_access_key"])
def test_a_secret_is_stored_by_name(here, monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    here.config(
        f"key: ${{oc.env:{name}}}\nurl: https://x/?k=${{key}}\nread: ${{oc.decode:${{key}}}}\ntyped: 0"
    )
    sweep = here.load(f"typed={SECRET}")
    assert SECRET not in repr(sweep) and SECRET not in json.dumps(run_record(sweep.runs[0]))
    assert sweep.secrets == (name,)
    assert sweep.runs[0].config["url"] == f"https://x/?k=<secret:{name}>"
    assert as_dictconfig(fill(sweep.runs[0].config, "", "", sweep.secrets, os.environ)).read == SECRET
    assert SECRET not in here.refusal(f"typed=({SECRET}") + here.refusal(config=SECRET)


def test_a_secret_stays_off_command_lines(here, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    here.config("token: ${oc.env:HF_TOKEN}", "command: [python, job.py]")
    for message in (here.refusal(), here.refusal(config=None, command=["python", "job.py", f"--t={SECRET}"])):
        assert "read $HF_TOKEN" in message and SECRET not in message
    assert here.one("sweeper.args=hydra").argv[2:] == ("token='${oc.env:HF_TOKEN}'",)


def test_other_variables_are_values(here, monkeypatch):
    monkeypatch.setenv("MAX_TOKENS", "512")
    monkeypatch.setenv("TOKENIZER", "bpe")
    monkeypatch.setenv("DATA", str(here.path / "data"))
    monkeypatch.setenv("DATABASE", "postgres://me:hunter2@db/x")
    here.config(
        "all: ['${oc.env:MAX_TOKENS}', '${oc.env:TOKENIZER}', '${oc.env:DATA}', '${oc.env:DATABASE}']"
    )
    assert here.one().config["all"] == ["512", "bpe", f"{ROOT}/data", "<secret:DATABASE>"]
