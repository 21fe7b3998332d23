import subprocess
import sys
from dataclasses import replace

import pytest
from pydantic import ValidationError

from sweeper import tracking
from sweeper.model import Reason
from sweeper.settings.wandb import Wandb
from sweeper.store import grids
from sweeper.store.jsonl import Appender
from sweeper.store.results import Results
from sweeper.tracking import account, content
from tests.folders import Writer
from tests.standins.wandb_server import KEY


def rows_of(writer):
    results = Results(writer.folder)
    return content.rows(results, results.runs[0], content.Extras())


def test_a_long_curve_is_thinned_without_changing_what_was_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "_WHOLE_POINTS", 100)
    curves = []
    for length in (150, 3200):
        writer = Writer(tmp_path / str(length), [{"lr": 1}])
        writer.attempt(
            writer.runs[0], [{"a": 1} | ({"rare": 1} if n % 50 == 7 else {}) for n in range(length)]
        )
        curves.append(rows_of(writer))
    short, long = curves
    assert short == {step: row for step, row in long.items() if step < 150}
    assert sum("a" in row for row in long.values()) == 100 + 5 * 10
    assert sum("rare" in row for row in long.values()) == 64


def test_half_a_step_waits_for_the_attempt_that_completes_it(tmp_path):
    writer = Writer(tmp_path / "s", [{"lr": 1}])
    writer.attempt(writer.runs[0], [{"train": 1, "test": 1}, {"train": 2}], reason=Reason.NODE_LOST)
    assert list(rows_of(writer)) == [0]


def test_a_start_up_banner_is_not_sent_as_a_curve(tmp_path):
    writer = Writer(tmp_path / "s", [{"lr": 1}])
    printed = Appender(writer.attempt(writer.runs[0], [], reason=Reason.STOPPED).printed)
    printed.append({"t": 1, "step": 0, "values": {"params": 3}})
    printed.append({"t": 50, "step": 1, "values": {"loss": 3}})
    assert rows_of(writer) == {}
    printed.append({"t": 99, "step": 2, "values": {"loss": 2}})
    assert list(rows_of(writer)) == [0, 1, 2]


def test_names_keep_to_the_limits_and_ids_to_their_folder(tmp_path):
    points = [{"path": "x" * 200 + end} for end in "ab"]
    writers = [Writer(tmp_path / place / "a:b?-rehearsal", points) for place in "12"]
    given = [tracking.run_environment(one.folder, one.sweep, run) for one in writers for run in one.runs]
    assert len({env["WANDB_RUN_ID"] for env in given}) == 4
    assert [len(name) for name in {env["WANDB_NAME"] for env in given}] == [128, 128]
    assert (given[0]["WANDB_PROJECT"], given[0]["WANDB_RUN_GROUP"]) == ("a-b-", "a:b?-rehearsal")
    with pytest.raises(ValidationError, match="refuses the name 'team/x'"):
        Wandb(project="team/x")


def test_a_login_under_the_public_servers_new_name_counts_for_that_server(tmp_path, monkeypatch):
    (netrc := tmp_path / "netrc").write_text(f"machine api.forge.coreweave.com login user password {KEY}")
    monkeypatch.setenv("NETRC", str(netrc))
    assert tracking.api_key() is None
    monkeypatch.setenv("WANDB_BASE_URL", "https://api.wandb.ai")
    assert tracking.api_key() == KEY


def test_the_key_comes_from_wandb_login_for_this_server_only(tmp_path, monkeypatch):
    netrc = tmp_path / "netrc"
    monkeypatch.setenv("NETRC", str(netrc))
    assert tracking.api_key() is None
    for text in ("default login me password other\n", "not a netrc"):
        netrc.write_text(text)
        assert tracking.api_key() is None
    netrc.write_text(f"machine 127.0.0.1:9\r\n  login user\r\n  password {KEY}\r\n")
    assert tracking.api_key() == KEY
    monkeypatch.setenv("WANDB_API_KEY", " other\n")
    assert tracking.api_key() == "other"


def test_the_follower_inherits_nothing_about_some_other_run(tmp_path, monkeypatch):
    for name in ("WANDB_SWEEP_ID", "WANDB_SERVICE", "WANDB_TAGS"):
        monkeypatch.setenv(name, "x")
    assert [name for name, value in account.client_environment(tmp_path).items() if value == "x"] == [
        "WANDB_TAGS"
    ]


def test_importing_it_leaves_the_client_alone():
    script = "import sys, sweeper.tracking.artifacts; sys.exit('wandb' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_key_that_the_config_spells_out_is_not_sent(tmp_path):
    writer = Writer(tmp_path, [{"lr": 1}])
    config = {"hub": {"api_key": "Zq81xLp04mWv73Kd"}, "tokenizer": "gpt2-medium-v12345678"}
    grids.save(writer.folder, replace(writer.sweep, runs=(replace(writer.runs[0], config=config),)))
    results = Results(writer.finish())
    sent = content.config(results, results.runs[0], content.Extras())
    assert (sent["hub"], sent["tokenizer"]) == ({"api_key": "<hidden>"}, config["tokenizer"])
