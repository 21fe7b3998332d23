"""Whole fleets, with the real jobs and controllers on machines that are folders.

The longest runs with the cloud scenarios, in `make test-scenarios`.
"""

import json

import pytest

from sweeper.report.figures.timeline import timeline
from tests.cloud.markets import row
from tests.fleet.rig import Rig, power_off
from tests.project import wait_for
from tests.standins import wandb_server

pytestmark = pytest.mark.timeout(400)

SIZES = [("small", 1.0, 16), ("medium", 1.1, 32), ("large", 1.2, 64)]


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    rig.cloud["mirror_checkpoints_every"] = "2s"
    yield rig
    rig.close()


@pytest.mark.slow
def test_a_lost_machines_run_moves_and_is_one_run_in_wandb_and_the_fleet_is_steered(rig):
    rig.config["held"], rig.settings["wandb"] = [1, 2], {"project": "p"}
    with wandb_server.WandbServer() as server:
        rig.env |= {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": wandb_server.KEY}
        assert "Detached. The fleet has 2 machines" in rig.sweeper("run", "demo.yaml", "--yes", "--detach")
        lost, other = rig.home_of(1), rig.home_of(2)
        rig.sweeper("stop", "demo", "x=4")
        assert "1 run added" in rig.sweeper("run", "demo.yaml", "--detach", "x=1,2,3,4,5")
        power_off(lost)
        wait_for(lambda: [one.id for one in rig.there(other).working] == [other.name])
        rig.let_go(1, 2)
        wait_for(lambda: not rig.billing, 120)
    said = rig.sweeper("pull", "demo")
    assert "4 done, 1 pruned" in said and "went away" in said
    rig.assert_whole([1, 2, 3, 5])
    moved = rig.results().runs[0]
    assert [one.reason for one in moved.attempts] == ["node_lost", "done"]
    assert '"resume"' in rig.results().attempt_dir(moved.attempts[1]).metrics.read_text()
    curves = {one.config["x"]: one.steps for one in server.runs.values() if "x" in one.config}
    assert curves == {x: list(range(10)) for x in (1, 2, 3, 5)} and len(server.runs) == 5  # with the summary
    status = json.loads(rig.start("status", "demo", "--json").output())
    assert status["cost_usd"] == pytest.approx(sum(lease["spent_usd"] for lease in status["leases"]))


@pytest.mark.slow
def test_stop_saves_and_releases_every_machine_and_the_sweep_goes_on_here(rig):
    rig.config["held"] = [1, 2]
    (rig.path / "loses-replies").touch()
    watching = rig.start("run", "demo.yaml", "--yes")
    rig.home_of(1), rig.home_of(2)
    said = rig.sweeper("stop", "demo")
    assert said.count("Released sweeper-") == 2 and not rig.billing
    rig.ends(watching, 130)
    assert len(rig.homes) == 2
    rig.let_go(1, 2)
    rig.sweeper("run", "demo.yaml", "--local")
    rig.sweeper("pull", "demo")
    rig.assert_whole()


@pytest.mark.cloud
def test_a_machine_that_is_cut_off_stops_its_runs_and_overwrites_nothing_when_it_is_back(rig):
    rig.config["held"] = [1, 2]
    rig.sweeper("run", "demo.yaml", "--yes", "--detach")
    cut_off, other = rig.home_of(1), rig.home_of(2)
    (away := rig.path / f"away-from-{cut_off.name}").touch()
    wait_for(lambda: any(one.outcome == "stalled" for one in rig.there(cut_off).history.sessions.values()))
    assert "could not reach the bucket" in rig.sweeper("status", "demo")
    (rig.there(cut_off).folder.run_dir(rig.results().runs[0].id) / "answer.txt").write_text("stale")
    rig.let_go(1, 2)
    wait_for(lambda: rig.billing == [cut_off], 120)
    away.unlink()
    wait_for(lambda: not rig.billing)
    rig.sweeper("pull", "demo")
    rig.assert_whole()
    assert rig.there(other).remaining().is_over


@pytest.mark.slow
def test_an_attached_laptop_replaces_a_sold_out_machine_and_a_lost_one(rig):
    rig.sell(*(row("", price, name=name, cores=2, memory=gib) for name, price, gib in SIZES))
    (rig.machines / "sold-out-small").touch()
    rig.settings["grid"]["x"], rig.cloud["finish_within"] = list(range(1, 9)), "50m"
    rig.config |= {"held": [1, 2], "steps": 2}  # too few steps to be timed
    watching = rig.start("run", "demo.yaml", "--yes")
    wait_for(
        lambda: len(rig.billing) == 2 and all(rig.there(home).live.get("attempts") for home in rig.billing)
    )
    power_off(rig.billing[0])
    wait_for(lambda: len(rig.homes) == 3)
    rig.let_go(1, 2)
    said = rig.ends(watching)
    assert len(timeline(rig.results()).lanes) >= 2  # although the machines have one host name
    assert "Gave up on small" in said and "Adding a machine to the fleet, to meet finish_within" in said
    rig.assert_whole()


@pytest.mark.slow
def test_without_conditional_writes_a_single_lease_is_offered(rig):
    (rig.path / "ignores-conditions").touch()
    said = rig.sweeper("run", "demo.yaml", status=2)
    assert "8 of 8 writers" in said and "Offer 2 cores on Paperspace" in said and not rig.homes
