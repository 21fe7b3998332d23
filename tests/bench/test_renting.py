"""The command, from the catalog to the table, on a provider that remembers what is billing."""

import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from sweeper.app import bench_plan, driver
from sweeper.app.request import Request
from sweeper.backends.base import Finding
from sweeper.backends.cloud import backend, lease_guard, passes, renting
from sweeper.backends.cloud.pricing import rank
from sweeper.backends.cloud.trial import Trial
from sweeper.backends.remote import follow, payload, readiness, release
from sweeper.backends.remote.provider import NotLaunched
from sweeper.cli import bench as cli
from sweeper.cli import stop
from sweeper.cli.listener import refreshed
from sweeper.errors import SweeperError
from sweeper.project import requirements
from sweeper.store import leases
from sweeper.store.folder import Folder
from tests.bench.rig import Code, machine, play
from tests.cloud.folder_provider import FolderProvider, new_sweep, ordered
from tests.cloud.markets import row, sell, sign_up
from tests.project import wait_for

PRICES = {"A10": 0.75, "A6000": 1.0, "H100": 3.0}


class Market(FolderProvider):
    """A card's fate is the code's speed on it, "sold out", "hangs", a failed stage, or an exception."""

    def __init__(self, path):
        super().__init__(path)
        self.cards = {"A10": Code(step_s=1.0), "A6000": Code(step_s=0.4), "H100": Code(step_s=0.2)}
        self.stop_bench, self._renting = threading.Event(), threading.Lock()

    def terminate(self, lease):
        with self._renting:  # as the real one, it waits for a launch, and a launch looks for a release
            return super().terminate(lease)

    def launch(self, lease, task):
        self.step("launch")
        with self._renting:
            if leases.get(lease.id).cancelled:
                raise NotLaunched("cancelled")
            self._rent(lease)

    def _rent(self, lease):
        card, lease = lease.offer.card, leases.write(lease, "rented")
        if (fate := self.cards[card]) == "sold out":
            leases.write(lease, "refused", why=fate)
            raise NotLaunched(fate)
        there = Folder(self.path / lease.id)
        stage = fate if str(fate).startswith("failed") else "ready"
        self.billing[lease.id] = SimpleNamespace(folder=there, stage=stage, work=True)
        self.rented.append(card)
        if isinstance(fate, Exception):
            raise fate
        shutil.copytree(lease.folder.path, there.path, ignore=shutil.ignore_patterns(".*"))
        leases.report(there, lease.id, "beat")
        if isinstance(fate, Code):
            on = machine(f"NVIDIA {card}", gib=lease.offer.gpu_memory_gib)
            play(there, fate, on, lease.id, "lambda", lease.usd_per_hour, setup_s=120)
            self.stop(lease.id)
        leases.write(lease, "launched")


@pytest.fixture
def market(tmp_path, monkeypatch):
    market = Market(tmp_path / "machines")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    settings = {"command": ["python", "job.py"], "grid": {"x": [1, 2]}, "resources": {"gpus": 1}}
    settings |= {"wandb": {"mode": "disabled"}, "cloud": {"budget_usd": 50, "clouds": ["lambda"]}}
    Path("s.yaml").write_text(yaml.safe_dump({"x": 1, "name": "a", "sweeper": settings}))
    Path("job.py").touch()
    sell("lambda", *(row(card, price) for card, price in PRICES.items()))
    sign_up("lambda", "api_key = a-key")
    monkeypatch.setattr(backend, "clouds", lambda: market)
    monkeypatch.setattr(cli, "_on_signals", lambda: nullcontext(market.stop_bench))
    monkeypatch.setattr(payload, "pack_sweep", lambda path, *_: path.touch())
    monkeypatch.setattr(requirements, "needs", lambda *_: requirements.Requirements([], [], []))
    monkeypatch.setattr(release, "PAUSES_S", ())
    for module, name in (
        (readiness, "POLL_S"),
        (follow, "ROUND_S"),
        (follow, "RECONNECT_S"),
        (driver, "TICK_S"),
        (renting, "TICK_S"),
    ):
        monkeypatch.setattr(module, name, 0.02)
    return market


@pytest.fixture
def bench(market, capsys):
    def bench(cards=None, budget_usd=None, status=0):
        assert cli.bench(Request("s.yaml"), cards, None, budget_usd, yes=True, as_json=True) == status
        out, bench.said = capsys.readouterr()
        assert market.billing == {} and leases.open_of_user() == []
        return json.loads(out)["rows"]

    return bench


def offers():
    return rank(Request("s.yaml").load(False), Folder(Path("sweeps/s").absolute())).offers


def best():
    offer = offers()[0]
    return offer.card, offer.basis, offer.est_usd


def test_the_choice_moves_to_the_cheapest_for_the_sweep(bench, market):
    assert best() == ("H100", "unknown", None)
    rows = {one["resources"]: one for one in bench("A10,a6000,H100")}
    a10, a6000, h100 = (rows[f"1×{card} on Lambda"] for card in PRICES)
    promised = "resources status duration_s spent_usd steps sec_per_step usd_per_step est_hours est_usd"
    assert all(a10[key] is not None for key in promised.split())
    marks = [(one["cheapest"], one["fastest"]) for one in (a10, a6000, h100)]
    assert marks == [(False, False), (True, False), (False, True)]
    assert a6000["est_usd"] == pytest.approx((2 * 4000 + 120 + 60) / 3600, rel=0.01)
    assert best() == ("A6000", "measured", pytest.approx(a6000["est_usd"]))
    assert "Cheapest: 1×A6000 on Lambda\nFastest: 1×H100 on Lambda" in bench.said
    assert "Every machine is released" in bench.said
    assert leases.spent_usd(Folder(Path("sweeps/s")), time.time()) == 0


@pytest.mark.parametrize(
    ("fate", "reason"),
    [
        ("sold out", "sold out"),
        ("failed setup", "The task file's setup failed"),
        ("failed check", "no output"),
        (Code(crashes=True), "x=2: Boom"),
        (Code(gib=30), "out of memory"),
        (OSError("no space"), "no space"),
    ],
)
def test_a_candidate_that_fails_is_released_and_is_a_row(bench, market, fate, reason):
    market.cards["A10"] = fate
    failed, good, missing = bench("A10,A6000,L4")
    assert (failed["status"], failed["est_usd"], failed["cheapest"]) == ("failed", None, False)
    assert reason in failed["reason"] and f"1×A10 on Lambda failed: {failed['reason']}" in bench.said
    assert (failed["spent_usd"] > 0) == (fate != "sold out")
    assert (good["status"], good["cheapest"]) == ("finished", True)
    assert (missing["resources"], missing["reason"]) == ("L4", "no offer on lambda")


def test_a_card_that_was_too_small_is_passed_over_until_it_is_benched_by_name(bench, market):
    market.cards["A10"] = Code(gib=30)
    bench("A10", status=1)
    assert "A10" not in [offer.card for offer in offers()]
    market.cards["A10"] = Code(gib=3)
    bench("A10")
    assert ("A10", "measured") in [(offer.card, offer.basis) for offer in offers()]


def test_a_machine_that_cannot_be_reached_is_given_up(bench, market, monkeypatch):
    monkeypatch.setattr(renting, "OWNED_PATIENCE_S", 0)
    market.cards["A10"] = "hangs"
    market.step = lambda name: (
        any(Path("sweeps").rglob("*.machine.jsonl")) and vars(market).update(reachable=False)
    )
    [lost] = bench("A10", status=1)
    assert "could not be reached" in lost["reason"]


@pytest.mark.parametrize("steps", [1, 2, 3, 5, 12])
def test_ctrl_c_at_any_point_leaves_no_machine(bench, market, steps):
    market.cards, seen = dict.fromkeys(PRICES, "hangs"), []
    market.step = lambda name: seen.append(name) or (len(seen) >= steps and market.stop_bench.set())
    assert [one["reason"] for one in bench("A10,A6000", status=130)] == ["It was stopped."] * 2
    assert "Every machine is released" in bench.said


def test_a_release_that_is_not_confirmed_is_an_alarm_and_stop_ends_it(market, capsys, monkeypatch):
    monkeypatch.setattr(lease_guard, "guarding", nullcontext)  # it would try again, with SkyPilot
    monkeypatch.setattr(backend.CloudBackend, "write_report", lambda *_: None)
    market.failing_terminations = 99
    assert cli.bench(Request("s.yaml"), "A10", None, None, yes=True, as_json=False) == 3
    out, err = capsys.readouterr()
    assert "A MACHINE MAY STILL BE BILLING" in err and "eleased" not in out

    with pytest.raises(
        SweeperError, match=r"Another bench or a trial of s still has 1×A10 .* sweeper stop s"
    ):
        bench_plan.prepare(Request("s.yaml"), "A10", None, None)
    refreshed("s")
    assert "For a bench, 1×A10 on lambda in us-east-1 is billing" in capsys.readouterr().err
    market.failing_terminations = 0
    assert stop.stop("s") == 0 and market.billing == {}


def test_a_killed_bench_has_its_leases_released_and_no_others(tmp_path):
    ours, other = (ordered(new_sweep(tmp_path / name), name) for name in ("ours", "other"))
    code = (
        "import os, pathlib, sys; from sweeper.backends.cloud.lease_guard import guarding, Folder\n"
        "with guarding([Folder(pathlib.Path(sys.argv[1]))]): os.killpg(0, 9)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code, ours.folder.path], start_new_session=True).returncode
        == -9
    )
    wait_for(lambda: leases.get(ours.id).collected)
    assert leases.get(ours.id).reason == "its bench was killed"
    assert [lease.id for lease in leases.open_of_user()] == [other.id]


def test_the_machines_together_cannot_outlast_the_budget(bench):
    bench("A10,H100", budget_usd=1.5)
    rented = [lease for one in Folder(Path("sweeps/s")).benches() for lease in leases.of_sweep(one)]
    most_usd = [(lease.limit - lease.ordered) / 3600 * lease.usd_per_hour for lease in rented]
    assert most_usd == pytest.approx([0.3, 1.2], abs=0.02)


def test_a_small_budget_takes_fewer_machines_and_nothing_is_rented_unasked(market, capsys):
    with pytest.raises(SweeperError, match="add --yes"):
        cli.bench(Request("s.yaml"), None, None, 0.5, yes=False, as_json=False)
    said = capsys.readouterr().out
    assert said.count("Offer") == 2 and "The bench's budget leaves out 1×H100" in said
    assert market.rented == [] and not Path("sweeps").exists()


@pytest.mark.parametrize(
    ("request_flags", "cards", "key", "budget_usd", "said"),
    [
        ({}, " ,", None, None, "--cards names no GPU"),
        ({}, "A1O", None, None, "--cards: A1O is not a GPU"),
        ({}, "L4", None, None, "There is no offer to bench"),
        ({}, "H100", None, 0.1, "Add --budget 0.73"),
        ({}, None, None, 0.1, "timing 1×A10 takes about"),
        ({}, None, None, float("nan"), "--budget is nan"),
        ({}, None, None, 0.0, "--budget is 0"),
        ({"local": True}, "A10", None, None, "Keep one"),
        ({"rehearse": True}, None, "x", None, "Keep one"),
        ({"overrides": ["sweeper.resources.gpus=0"]}, None, "x", None, "--fit is about GPUs"),
        ({}, None, "nme", None, "Did you mean name"),
        ({}, None, "name", None, "--fit needs a whole number above 0, and name is 'a'"),
    ],
)
def test_mistakes_are_named_before_anything_is_rented(market, request_flags, cards, key, budget_usd, said):
    with pytest.raises(SweeperError, match=said):
        bench_plan.prepare(Request("s.yaml", **request_flags), cards, key, budget_usd)
    assert not Path("sweeps").exists()


def test_fit_composes_every_value_for_a_search_too(market):
    search = [
        "sweeper.search.runs=5",
        "sweeper.metric.name=loss",
        "+lr=interval(0.1,1)",
        "+half='${mul:0.5,${x}}'",
    ]
    runs = bench_plan.prepare(Request("s.yaml", search), "A10", "x", None).small.runs
    assert len({run.config["lr"] for run in runs}) == 1
    assert [(run.config["x"], run.config["half"]) for run in runs[:3]] == [(1, 0.5), (2, 1), (3, 1.5)]


def test_a_first_bench_has_one_trial_within_its_budget_and_says_whose_machines_it_gets(
    bench, market, monkeypatch
):
    def examine(self, provider, say, usd, is_cancelled):
        assert market.rented == []
        passes.record("lambda", passes.key_hash("lambda"))
        return caps.append(usd) or [Finding(step, "ok", "") for step in ("Self-release", "Released")]

    caps = []
    passes.path().unlink()
    monkeypatch.setattr(Trial, "examine", examine)
    bench("A10,H100", budget_usd=2.0)
    rented = [lease for one in Folder(Path("sweeps/s")).benches() for lease in leases.of_sweep(one)]
    assert caps == [0.5] and sum(one.usd_until(one.limit) for one in rented) == pytest.approx(1.5, abs=0.01)
    said = " ".join(bench.said.split())
    assert "Goes to a data centre" in said and "Trial first, a few minutes of 1×A10" in said
