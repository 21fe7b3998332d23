"""What a plain local sweep is not told, and when the same things matter."""

import io
import os
import subprocess
import sys

import pytest
from rich.console import Console

from sweeper import tracking
from sweeper.cli.status import status
from sweeper.cli.summary import show_best
from sweeper.report.ranking.evidence import weigh
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store.results import Results
from tests.folders import Writer


@pytest.fixture
def without_a_key(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.chdir(tmp_path)

    def follow(calls_init=False, **wandb):
        writer = Writer(tmp_path / "sweeps" / "s", [{"lr": 1}], wandb=wandb)
        with tracking.follow(writer.folder) as following:
            first = following.messages()
            attempt = writer.attempt(writer.runs[0], [{"loss": 1}])
            if calls_init:
                attempt.wandb.touch()
            last = following.finish(60)
        assert not writer.folder.wandb.exists(), "no client is started, so none can hold up the exit"
        return "".join(first), "".join(last)

    return follow


@pytest.mark.parametrize("settings", [{}, {"mode": "disabled", "project": "p", "calls_init": True}])
def test_wandb_is_not_mentioned_to_someone_who_does_not_use_it(without_a_key, settings):
    assert without_a_key(**settings) == ("", "")


@pytest.mark.parametrize("settings", [{"mode": "online"}, {"project": "p"}, {"entity": "e"}])
def test_someone_who_asked_for_wandb_is_told_at_once_that_there_is_no_key(without_a_key, settings):
    first, last = without_a_key(**settings)
    assert "no key. Run `wandb login`" in first and last.endswith("Then: sweeper sync s")


def test_someone_whose_script_uses_wandb_is_told_how_to_send_it(without_a_key):
    assert without_a_key(calls_init=True)[1].startswith("Nothing was sent to W&B, as there is no key.")


@pytest.mark.parametrize("seeds", [[{}], [{"seed": 0}, {"seed": 1}]])
def test_the_terminal_asks_for_more_seeds_only_of_a_sweep_that_has_some(tmp_path, seeds):
    writer = Writer(tmp_path, [{"lr": lr} | seed for seed in seeds for lr in (1, 2)])
    for run in writer.runs[:2]:
        writer.attempt(run, [{"loss": run.params["lr"]}])
    show_best(out := Console(file=io.StringIO(), width=200), results := Results(writer.finish()))
    assert ("seeds" in out.file.getvalue()) == (len(seeds) > 1)
    assert "several seeds" in weigh(ranked(results)).verdict, "the report's page always says it"


@pytest.mark.parametrize("usd_per_hour", [0, 3600])
def test_the_list_of_sweeps_has_costs_only_if_one_cost_something(tmp_path, monkeypatch, capsys, usd_per_hour):
    monkeypatch.chdir(tmp_path)
    Writer(tmp_path / "sweeps" / "a", [{}]).finish()
    Writer(tmp_path / "sweeps" / "b", [{}], usd_per_hour=usd_per_hour).finish()
    status(None, everything=False, as_json=False)
    said = capsys.readouterr().out
    assert ("$3.00" in said and "cost" in said) if usd_per_hour else ("$" not in said and "cost" not in said)


def test_a_command_does_its_work_although_nobody_reads_its_output(tmp_path):
    writer = Writer(tmp_path / "s", [{"lr": 1}])
    writer.attempt(writer.runs[0], [{"loss": 1}])
    writer.finish()
    reader, pipe = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "sweeper", "redo", str(writer.folder.path), "lr=1"]
    exit_status = subprocess.call(words, stdout=pipe, stderr=pipe, timeout=60)
    os.close(pipe)
    assert (exit_status, Results(writer.folder).runs[0].state) == (0, "waiting")
