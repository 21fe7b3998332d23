"""The trial before a first rental, and the rules that all of a sweep's machines are rented by."""

import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sweeper.app import jobs
from sweeper.app.request import Request
from sweeper.backends.cloud import fleet, lease_guard, passes, rent, trial
from sweeper.backends.cloud.machines import Machines
from sweeper.backends.remote.provider import NotLaunched
from sweeper.cli import run as cli
from sweeper.cli import stop
from sweeper.cli.bench import bench
from sweeper.cli.doctor import doctor
from sweeper.errors import SweeperError, Unfinished
from sweeper.settings.cloud import Cloud
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.funds import Funds
from sweeper.store.remote.lease import FleetTerms
from sweeper.store.results import Results
from sweeper.store.storage import Disk
from tests.cloud.folder_provider import FolderProvider, new_sweep, offer, order
from tests.cloud.markets import put, row, sell, sign_up, sweep_of
from tests.cloud.test_rented_run import cloud, run  # noqa: F401
from tests.project import wait_for

ONE_RUN = "x=1"


@pytest.fixture
def new(cloud, monkeypatch):  # noqa: F811
    """Is a cloud whose key has had no trial."""
    passes.path().unlink()
    monkeypatch.setattr(lease_guard, "guarding", nullcontext)
    monkeypatch.setattr(trial, "RELEASE_S", 0.2)
    launch = cloud.launch
    cloud.launch = lambda *given: (vars(cloud).update(stopped=False), launch(*given))
    return cloud


def sweep():
    return Folder(Path("sweeps/s").absolute())


def said(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_a_first_rental_follows_a_trial_that_is_agreed_capped_billed_and_remembered(new, capsys):
    with pytest.raises(SweeperError, match="--yes"):
        run(ONE_RUN, "sweeper.cloud.cards=H100", yes=False)
    terms = said(capsys)
    assert (
        "Trial first, a few minutes of 1×A10 on Paperspace" in terms and "at most $0.50 of the cap" in terms
    )
    assert not new.rented and not Path("sweeps").exists()

    assert run(ONE_RUN, "sweeper.cloud.cards=H100") == 0
    [first], [second] = leases.of_trials(sweep()), leases.of_sweep(sweep())
    assert (first.offer.card, second.offer.card) == ("A10", "H100") and first.released < second.ordered
    assert second.usd_until(second.limit) == pytest.approx(5 - first.usd(time.time()), abs=1e-5)
    assert Results(sweep()).cost.usd == pytest.approx(first.usd(time.time()) + second.usd(time.time()))
    assert first.usd(time.time()) > 0 and "a-secret-key" not in passes.path().read_text()

    assert "has passed its trial" in said(capsys) and run("x=2") == 0
    assert len(new.rented) == 3 and "Trial" not in said(capsys)
    put(Path("~/.paperspace/config.json").expanduser(), b"another key")
    assert run("x=3") == 0 and len(new.rented) == 5


@pytest.mark.parametrize("fault", ["stays", "cannot see itself", "is lost"])
def test_a_cloud_whose_trial_fails_is_not_used(new, capsys, fault):
    if fault == "stays":
        new.releases_itself = False
    elif fault == "cannot see itself":
        new.fates.append("failed release")
    else:
        new.pulled = lambda lease: new.billing.clear()
    with pytest.raises(Unfinished, match="no cloud with an offer has passed its trial"):
        run(ONE_RUN)
    assert len(new.rented) == 1 and not new.billing and not leases.of_sweep(sweep())
    assert "sweeper doctor --cloud paperspace" in said(capsys) and not passes.covers(
        offer(cloud="paperspace")
    )


def test_a_cloud_is_tried_only_when_the_sweep_falls_back_on_it(new, capsys):
    sign_up("fluidstack")
    sell("fluidstack", row("A10", 0.1))
    both = "sweeper.cloud.clouds=[paperspace,fluidstack]", "sweeper.cloud.max_gpus=1"
    assert run(ONE_RUN, *both) == 0 and not leases.of_trials(sweep())
    assert "Trial before any fallback there" in said(capsys)
    new.fates.append("sold out")
    assert run("x=2", *both) == 0
    assert [one.offer.cloud for one in (*leases.of_trials(sweep()), leases.of_sweep(sweep())[-1])] == [
        "paperspace"
    ] * 2


@pytest.mark.parametrize("when", ["ssh", "is_deleted"])
def test_down_during_a_trial_gives_no_pass_and_nothing_more_is_rented(new, when):
    def down(name="ssh"):
        if name == "ssh":
            new.step = lambda _: None
            stop.down("s", everything=False, discard=True)
        return True

    sign_up("fluidstack")
    sell("fluidstack", row("A10", 5.0))
    vars(new).update({"step": down} if when == "ssh" else {"is_deleted": lambda _: down()})
    with pytest.raises(Unfinished, match="released by another command"):
        run(ONE_RUN, "sweeper.cloud.clouds=[paperspace,fluidstack]")
    assert len(new.rented) == 1 and not new.billing and not passes.covers(offer(cloud="paperspace"))


def test_the_budget_must_cover_the_trial_too(new):
    with pytest.raises(SweeperError, match=r"\$0.52, of which a first trial rental may take \$0.50"):
        run(ONE_RUN, "sweeper.cloud.budget_usd=0.52")
    assert not new.rented


def test_ctrl_c_during_a_trial_leaves_no_machine(new, monkeypatch, capsys):
    def watch(*_):
        wait_for(lambda: new.billing)
        raise KeyboardInterrupt

    new.fates.append("install")
    monkeypatch.setattr(cli.RunView, "watch", watch)
    assert run(ONE_RUN) == 130
    assert len(new.rented) == 1 and not new.billing and "Nothing is billing" in said(capsys)


def test_doctor_gives_a_pass_and_takes_it_away(new):
    assert doctor("paperspace", [], yes=True) == 0 and passes.covers(offer(cloud="paperspace"))
    new.releases_itself = False
    assert doctor("paperspace", [], yes=True) == 2 and not passes.covers(offer(cloud="paperspace"))


def test_a_pass_with_the_accounts_key_says_nothing_of_a_strangers_machine(new):
    secure, community = (offer(cloud="runpod", instance=f"1x_A10_{tier}") for tier in ("SECURE", "COMMUNITY"))
    passes.record("runpod", passes.key_hash("runpod"), marketplace=False)
    with open(passes.path(), "a") as file:
        file.write('{"cloud": "runpod"}\n[]\n{"cloud": "ru')
    assert (passes.covers(secure), passes.covers(community)) == (True, False)


def test_a_rental_without_an_estimate_says_so(cloud, capsys):  # noqa: F811
    with pytest.raises(SweeperError, match="--yes"):
        run(yes=False)
    assert "Estimate none, so the whole cap may be spent" in said(capsys)


@pytest.mark.parametrize("partial", [False, True])
def test_a_replacement_obeys_the_budget_rule_of_the_first(cloud, partial):  # noqa: F811
    pulled = cloud.pulled
    cloud.pulled = lambda lease: (sell("paperspace", row("A10", 30.0, region="west")), pulled(lease))
    with nullcontext() if partial else pytest.raises(Unfinished, match=r"the estimate is .* add --partial"):
        run("sweeper.takes={gpu:A10,time:30m}", "sweeper.cloud.cards=A10", partial=partial)
    assert len(cloud.rented) == 1 + partial and not cloud.billing


@pytest.fixture
def of_fleet(tmp_path, cloud):  # noqa: F811
    """Is an order whose machines draw on a fleet's funds."""
    folder, terms = new_sweep(tmp_path / "s"), FleetTerms("start", 50.0, 10.0, time.time())
    bucket = SimpleNamespace(
        url="bucket", folder=folder, fleet=terms, funds=lambda _: Funds(Disk(tmp_path), 50.0)
    )
    funding = fleet._FleetFunding(bucket, Cloud(max_leases=5), fleet.Laptop(None, bucket))
    return replace(order(folder, 50.0), funding=funding)


def test_after_three_paid_failures_a_fleet_tries_only_the_machines_that_were_agreed(of_fleet, tmp_path):
    provider, planned = FolderProvider(tmp_path / "m"), [offer(f"planned {n}") for n in range(5)]
    provider.fates += [NotLaunched("no runtime")] * 30
    of_fleet.funding.planned = list(planned)
    for first in planned:
        with pytest.raises(Unfinished):
            rent.rent([first, *(offer("spare", instance=name) for name in "abcd")], of_fleet, provider, print)
    assert provider.rented == ["planned 0", "spare", "spare", *(f"planned {n}" for n in range(1, 5))]


def test_a_fleet_has_one_trial_which_its_funds_pay_for(new, of_fleet, tmp_path):
    machines = Machines(of_fleet.folder, new, SimpleNamespace(say=print), print)
    machines.trials, machines.follows = (
        trial.Trials(sweep_of(tmp_path), of_fleet.folder),
        lambda lease, *_: lease,
    )
    slots = [machines.rent([offer(cloud="paperspace")], of_fleet) for _ in range(3)]
    wait_for(lambda: all(slot.is_over for slot in slots))
    machines.close(everything=True)
    [tried] = leases.of_trials(of_fleet.folder)
    assert [slot.error for slot in slots] == [None] * 3 and len(new.rented) == 4
    with of_fleet.funding.funds() as funds:
        assert tried.usd(time.time()) < funds.held()[tried.folder.path.name] < 0.05


def test_doctor_takes_a_pass_away_from_a_key_whose_machine_cannot_see_itself(new):
    assert doctor("paperspace", [], yes=True) == 0
    new.fates.append("failed release")
    assert doctor("paperspace", [], yes=True) == 2 and not passes.covers(offer(cloud="paperspace"))


@pytest.mark.parametrize(
    ("first", "then"), [("run", "run"), ("run", "stop"), ("bench", "stop"), ("bench", "down")]
)
def test_a_trials_machine_that_was_left_is_released_by_the_next_command(new, first, then):
    commands = {
        "run": lambda: run(ONE_RUN),
        "bench": lambda: bench(Request("s.yaml", []), "A10", None, 2.0, yes=True, as_json=False),
        "stop": lambda: stop.stop("s"),
        "down": lambda: stop.down("s", everything=False, discard=True),
    }
    new.releases_itself, new.failing_terminations = False, 99
    with suppress(SweeperError):
        commands[first]()
    [left] = leases.open_of_user()
    assert [one["id"] for one in jobs.status(sweep(), None).records["leases"]] == [left.id]
    new.releases_itself, new.failing_terminations = True, 0
    assert commands[then]() == 0 and not new.billing


@pytest.mark.parametrize(("card", "tier", "l4_usd"), [("L4", "SECURE", 9.0), ("RTX4090", "COMMUNITY", 0.01)])
def test_a_trial_on_runpod_is_in_the_tier_that_the_sweep_rents_from(new, account, card, tier, l4_usd):
    types = account("runpod").types
    for one in types.values():
        one.hosts = [("SECURE", "EU-RO-1", "13.0", True)]
    types["NVIDIA GeForce RTX 4090"].hosts = [("COMMUNITY", "EU-RO-1", "13.0", True)]
    types["NVIDIA L4"].usd_per_hour["SECURE"] = l4_usd
    assert run(ONE_RUN, f"sweeper.cloud={{clouds:[runpod],spot:false,cards:[{card}]}}") == 0
    [tried] = leases.of_trials(sweep())
    assert tried.offer.instance.endswith(tier)


def test_a_trial_is_launched_with_the_config_of_the_sweeps_task_and_nothing_else_of_it(new):
    Path("t.yaml").write_text("{config: {aws: {remote_identity: my-role}}, envs: {OWN: '1'}}")
    tasks, launch = [], new.launch
    new.launch = lambda lease, task: (tasks.append(task), launch(lease, task))
    assert run(ONE_RUN, "sweeper.cloud.task=t.yaml") == 0
    assert [task["config"]["aws"] for task in tasks] == [{"remote_identity": "my-role"}] * 2
    assert ["OWN" in task.get("envs", {}) for task in tasks] == [False, True]
