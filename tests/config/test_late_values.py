"""Secrets, variables that the code sets and its own resolvers are in no id, and never pass old results off as new."""

import pytest

from sweeper.errors import SweeperError
from tests.config.test_changes import finish, plan

RESOLVER = """
    from omegaconf import OmegaConf
    import helpers as h
    OmegaConf.register_new_resolver("scaled", lambda x: h.scale(x))
    def main(cfg): {body}
"""


def states(*overrides):
    return set(plan("s.yaml", *overrides).states.values())


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("SORT_KEY", "a", "b"),
        ("PAD_TOKEN", "[PAD]", "<pad>"),
        ("CACHE_KEY", "0cc175b9c0f1b6a831c399e269772661", "92eb5ffee6ae2fec3ad71c777531578f"),
        ("DATABASE", "db://me:hunter2@one/x", "db://me:hunter2@two/x"),
    ],
)
@pytest.mark.parametrize("search", ["", "search: {method: random, runs: 2}"])
def test_a_changed_value_is_refused_until_the_user_says_what_it_is(
    here, monkeypatch, name, first, second, search
):
    here.config(f"x: 0\nvalue: ${{oc.env:{name}}}", f"grid: {{x: [1, 2]}}\n{search}")
    monkeypatch.setenv(name, first)
    finish(plan("s.yaml"))
    assert states() == {"done"}
    monkeypatch.setenv(name, second)
    with pytest.raises(SweeperError, match=rf"(?s)\${name} changed.*version=2.*ignore=\[oc.env:{name}\]"):
        plan("s.yaml")
    assert states(f"sweeper.identity.ignore=[oc.env:{name}]") == {"done"}
    assert states("sweeper.identity.version=2") == {"waiting"}
    finish(plan("s.yaml", "sweeper.identity.version=2"))
    monkeypatch.setenv(name, first)
    assert states() == {"done"}


def test_a_default_differs_from_a_value(here, monkeypatch):
    here.config("value: ${oc.env:SORT_KEY,a}")
    finish(plan("s.yaml"))
    monkeypatch.setenv("SORT_KEY", "b")
    with pytest.raises(SweeperError, match="SORT_KEY changed"):
        plan("s.yaml")


@pytest.mark.parametrize(
    ("name", "value", "section"),
    [
        ("OPENAI_API_KEY", "{}", ""),
        ("HF_TOKEN", "hf_madeupmadeupmadeup{}", ""),
        ("DATABASE", "db://me:hunter{}@host/x", ""),
        ("SORT_KEY", "{}", "identity: {ignore: [value]}"),
    ],
)
def test_a_rotated_credential_changes_nothing(here, monkeypatch, name, value, section):
    here.config(f"value: ${{oc.env:{name}}}", section)
    monkeypatch.setenv(name, value.format(1))
    finish(plan("s.yaml"))
    monkeypatch.setenv(name, value.format(2))
    assert states() == {"done"}


def test_a_fingerprint_is_of_no_use_to_another_account(here, monkeypatch, tmp_path_factory):
    here.config("value: ${oc.env:SORT_KEY}")
    monkeypatch.setenv("SORT_KEY", "a")
    mine = plan("s.yaml")
    finish(mine)
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("other")))
    theirs = plan("s.yaml")
    marks = [set(one.sweep.runs[0].identity["late"]["oc.env:SORT_KEY"].split(":")) for one in (mine, theirs)]
    assert marks[0].isdisjoint(marks[1]) and set(theirs.states.values()) == {"done"}
    assert any("cannot tell whether $SORT_KEY was the same" in note for note in theirs.notes)
    assert (home / ".sweeper" / "fingerprint.key").stat().st_mode & 0o077 == 0


def test_a_changed_resolver_is_refused_and_other_edits_are_not(here):
    here.write("job.py", RESOLVER.format(body="pass"))
    here.write("helpers.py", "FACTOR = 2\ndef scale(x): return FACTOR * x\nx = 1\n")
    here.config("lr: ${scaled:3}")
    finish(plan("s.yaml"))
    here.write("job.py", RESOLVER.format(body="print(1)"))
    here.write("helpers.py", "FACTOR = 2  # twice\ndef scale(x):\n    return FACTOR*x\nx = 2\n")
    assert states() == {"done"}
    here.write("helpers.py", "FACTOR = 3\ndef scale(x): return FACTOR * x\n")
    with pytest.raises(SweeperError, match=r"(?s)the resolver scaled changed.*ignore=\[scaled\]"):
        plan("s.yaml")
    assert states("sweeper.identity.ignore=[scaled]") == {"done"}


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".env", "\ufeffexport DATA='{}'\r\n"),
        ("job.py", "import os\nos.environ['DATA'] = '{}'\nmain = print\n"),
    ],
)
def test_a_variable_that_the_code_sets_counts(here, file, text):
    here.write("job.py", "import dotenv\ndef main(cfg): pass\n")
    here.write(file, text.format("mnist"))
    here.config("data: ${oc.env:DATA}")
    finish(plan("s.yaml"))
    assert states() == {"done"}
    here.write(file, text.format("cifar"))
    with pytest.raises(SweeperError, match="DATA changed"):
        plan("s.yaml")
