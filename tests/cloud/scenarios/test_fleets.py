"""Fleets on the stand-in clouds, through the real `sweeper` and SkyPilot, with SeaweedFS as their bucket."""

import pytest

from sweeper.backends.remote import node_paths
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.results import Results
from tests.standins.cloud import lambda_api, vast_api
from tests.standins.cloud.vast_api import ask
from tests.standins.cloud.world import wait_for

pytestmark = [pytest.mark.cloud, pytest.mark.timeout(2400)]
on_vast = pytest.mark.parametrize("scene", ["vast"], indirect=True)


def prepare(scene, *asks, runs=4):
    """Have the fastest fleet chosen, and each machine held in its first run."""
    scene.api.asks = {one["id"]: one for one in asks}
    scene.use_bucket()
    scene.cloud |= {
        "max_leases": len(asks),
        "finish_within": "1m",
        "mirror_checkpoints_every": "10s",
        "budget_usd": 5,
    }
    scene.settings |= {"grid": {"x": list(range(1, runs + 1))}, "heartbeat_timeout": "60s"}
    scene.settings["checkpoint_every"] = "0.2s"
    scene.settings |= {"takes": {"gpu": "A100", "time": "20m"}, "resources": {"gpus": 1, "per_gpu": 1}}
    scene.config["held"] = scene.settings["grid"]["x"]


def start(scene, machines, *flags):
    run = scene.run(*flags)
    run.until(lambda: "this computer may sleep" in run.text, "the machines to be set up", 900)
    assert f"on {machines} machines" in run.text
    run.until(lambda: scene.printed("step 4") == machines, "a run to be under way on each")
    return run


def there(rental):
    return Folder(rental.machine.file(node_paths.SWEEP))


def let_go(rental):
    (rental.machine.disk / "tmp/go").touch()


def come_home(scene):
    wait_for(lambda: not scene.world.billing, "the machines to release themselves", 600)
    scene.laptop.switch_on()
    scene.laptop.sweeper("pull", "demo")
    scene.assert_whole()
    return scene.assert_settled()


@on_vast
def test_three_machines_on_two_clouds_go_one_by_one_with_the_laptop_off(scene):
    prepare(scene, ask(1, 0.30), ask(2, 0.31), runs=6)
    other = scene.add_cloud("lambda")
    other.types = {"gpu_1x_a10": lambda_api.TYPES["gpu_1x_a10"]}
    scene.cloud |= {"max_leases": 3, "max_usd_per_hour": 1.45}
    run = start(scene, 3)
    assert run.text.count("Offer ") == 1 and len(other.launches) == 1 and len(scene.api.orders) == 2
    for rental in scene.world.rentals:
        foreign = lambda_api.KEY if rental.machine.user == "root" else vast_api.KEY
        assert rental.machine.run(f"grep -rlIF {foreign} ~/.[a-z]* --exclude-dir=env").stdout == ""
    status = scene.laptop.sweeper("status", "demo").text
    assert "The fleet has 3 machines billing" in status and status.count(": 1 running") == 3
    scene.laptop.switch_off()

    for number, rental in enumerate(scene.world.rentals, 1):
        let_go(rental)
        wait_for(lambda rental=rental: rental.ended, "a machine with nothing left to release itself")
        assert rental.ended_by == rental.machine.address and len(scene.world.billing) == 3 - number
    too_much_usd = come_home(scene)
    too_much_usd -= sum(
        lease.traffic_usd + lease.machine.usage.requests_usd for lease in leases.of_sweep(scene.folder)
    )  # the stand-in bills none
    assert too_much_usd < 1.45 * 60 / 3600  # a minute of the fleet


@on_vast
def test_the_others_resume_a_lost_spot_machines_run_with_the_laptop_off(scene):
    prepare(scene, ask(1, 0.30), ask(2, 0.40))
    scene.cloud["spot"] = True
    scene.cloud["finish_within"] = "100m"
    start(scene, 2)
    [spot] = [lease for lease in leases.of_sweep(scene.folder) if lease.offer.spot]
    scene.laptop.switch_off()
    [lost] = [one for one in scene.world.rentals if one.machine.file(node_paths.mark(spot.id)).exists()]
    [guard] = [one for one in scene.world.rentals if one is not lost]
    wait_for(lambda: scene.bucket.has(f"**/{spot.id}/**/*.ckpt"), "the spot machine to mirror a checkpoint")
    scene.api.machines.lose(lost)

    def is_missed():
        return spot.id not in [one.id for one in Results(there(guard)).working]

    wait_for(is_missed, "the machine on demand to notice the loss")
    let_go(guard)
    come_home(scene)
    [moved] = [run for run in scene.results().runs if len(run.attempts) == 2]
    output = scene.results().attempt_dir(moved.attempts[1]).output.read_text()
    assert "step 9" in output and "step 0" not in output and guard.ended_by == guard.machine.address


@on_vast
def test_machines_stop_their_runs_while_the_bucket_is_away_and_go_on_when_it_is_back(scene):
    prepare(scene, ask(1, 0.30), ask(2, 0.31))
    start(scene, 2)
    scene.laptop.switch_off()
    scene.bucket.freeze()

    def has_stopped(rental):
        return rental.machine.run("pgrep -f 'programs [c]ontroller|[r]aylet.*sweeper-'").stdout == ""

    wait_for(lambda: all(map(has_stopped, scene.world.rentals)), "the runs to be stopped")
    assert len(scene.world.billing) == 2
    scene.bucket.freeze(False)
    scene.let_go()
    come_home(scene)
    assert len(scene.results().history.sessions) == 4


@on_vast
def test_a_laptop_that_is_killed_during_the_launches_leaves_no_machine_idle(scene):
    prepare(scene, ask(1, 0.30), ask(2, 0.31), ask(3, 0.32), runs=3)
    scene.api.stuck[3] = "loading"
    run = scene.run()
    run.until(
        lambda: sum(bool(one.launched) for one in leases.of_sweep(scene.folder)) == 2, "two launches", 900
    )
    assert len(scene.api.orders) == 3
    run.signal("KILL")
    wait_for(lambda: len(scene.api.instances) == 2, "the machine that was still booting to be released")
    scene.laptop.switch_off()
    scene.let_go()
    come_home(scene)


@on_vast
def test_a_fleet_stops_within_its_budget_and_a_larger_one_finishes_the_sweep(scene):
    prepare(scene, ask(1, 6.0), ask(2, 6.1))
    scene.cloud["budget_usd"] = 2.2  # for 11 minutes
    scene.config["held"] = [3, 4]
    run = scene.run("--partial")
    run.until(lambda: "this computer may sleep" in run.text, "the machines to be set up", 900)
    scene.laptop.switch_off()
    wait_for(lambda: not scene.world.billing, "the money to run out", 900)
    scene.laptop.switch_on()
    assert "2 done, 2 waiting" in scene.laptop.sweeper("pull", "demo").text
    scene.assert_settled()
    assert {one.outcome for one in scene.results().history.sessions.values()} <= {"deadline", "finished"}
    assert scene.world.bill_usd > 1.2

    run = scene.run("--partial", "sweeper.cloud.budget_usd=5", "sweeper.cloud.max_leases=1")
    run.until(lambda: "this computer may sleep" in run.text, "one machine to be set up", 900)
    scene.let_go()
    run.ends()
    scene.assert_whole()
    scene.assert_settled(5)
