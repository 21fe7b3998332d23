"""Whole sweeps on RunPod, Vast and AWS, and `doctor --cloud`, through the real `sweeper` and SkyPilot."""

import shutil

import pytest

from sweeper.store import leases
from tests.standins.cloud import aws, runpod_api, vast_api
from tests.standins.cloud.vast_api import ask
from tests.standins.cloud.world import wait_for

pytestmark = [pytest.mark.cloud, pytest.mark.timeout(1800)]

RTX4090 = "NVIDIA GeForce RTX 4090"


def on(*clouds):
    return pytest.mark.parametrize("scene", clouds, indirect=True)


def sell(scene, *asks):
    scene.api.asks = {one["id"]: one for one in asks}


def leave_the_sweep_alone(scene):
    """Start a sweep, switch the laptop off while its runs are held, and return the machine's rental."""
    scene.use_bucket()
    scene.config["held"] = [1, 2, 3]
    run = scene.run()
    run.until(lambda: scene.printed("step 4"), "a run to be under way")
    assert "this computer may sleep" in run.text
    scene.laptop.switch_off()
    return run, scene.world.rentals[-1]


def see_it_end_by_itself(scene, rental):
    scene.let_go()
    wait_for(lambda: not scene.world.billing, "the machine to release itself", 600)
    assert rental.ended_by == rental.machine.address
    scene.laptop.switch_on()
    scene.laptop.sweeper("pull", "demo")
    scene.assert_settled()
    scene.assert_whole()


def kill_the_watchdog(rental):
    rental.machine.run("kill -9 $(lsof -t ~/.sweeper/node/watchdog.lock)").check_returncode()


def keys_that_ended_it(scene):
    return [
        request.key
        for request, status, _ in scene.api.exchanges
        if request.method == "DELETE" and status < 300
    ]


@pytest.mark.ci
@on("vast")
def test_a_vast_machine_releases_itself_with_its_own_key(scene):
    """The API ignores every filter, the best hosts fail, and the user has a SkyPilot server running."""
    sell(
        scene,
        ask(9, 21.0, "H200", gpus=8),
        ask(1, 0.30),
        ask(2, 0.31, machine_id=1001),
        ask(3, 0.32),
        ask(4, 0.33, cuda_max_good=12.6),
    )
    scene.api.ignores_filters, scene.api.stuck[1] = True, "unknown"
    scene.api.taken.add(3)
    scene.use_bucket()
    scene.config["held"] = [1, 2, 3]
    scene.laptop.machine.run("sky api start").check_returncode()
    run, rental = leave_the_sweep_alone(scene)
    assert "unknown before it had booted" in run.text and "its offer was gone" in run.text
    assert [order["id"] for order in scene.api.orders] == [1, 4]
    [instance] = scene.api.instances
    see_it_end_by_itself(scene, rental)
    assert keys_that_ended_it(scene)[-1] == vast_api.container(instance)["CONTAINER_API_KEY"]
    rejected = scene.laptop.json("plan", "demo.yaml", "x=7")["rejected"]
    assert {one["instance"] for one in rejected if "avoided" in one["reason"]} == {"1", "2", "3"}


@pytest.mark.ci
@on("runpod")
def test_a_runpod_machine_releases_itself_with_its_own_key(scene):
    """The cheapest pod has no public address, the next type is sold out, and one host's driver is too old."""
    scene.api.types[RTX4090].hosts += [("COMMUNITY", None, "13.0", False)] * 2
    run, rental = leave_the_sweep_alone(scene)
    assert "no public address" in run.text
    assert [order["cloud"] for order in scene.api.orders] == ["COMMUNITY", "SECURE"]
    assert rental.machine.hardware.cuda == 12080 and rental.machine.run("command -v cc gcc").stdout == ""
    assert scene.api.orders[-1]["ports"] == ["22/tcp"]
    [pod] = scene.api.instances
    see_it_end_by_itself(scene, rental)
    assert keys_that_ended_it(scene)[-1] == runpod_api.container(pod)["RUNPOD_API_KEY"]
    assert all(request.path.startswith("/v2/") for request, *_ in scene.api.exchanges)


@pytest.mark.ci
@on("aws")
def test_an_aws_spot_machine_releases_itself_with_its_role(scene):
    scene.cloud["spot"] = True
    _, rental = leave_the_sweep_alone(scene)
    [launch] = scene.api.launches
    [lease] = leases.of_sweep(scene.folder)
    assert "InstanceMarketOptions.MarketType" in launch and (lease.offer.zone, lease.proof) == (
        aws.ZONE_ID,
        "role",
    )
    assert launch["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert aws.ZONE in scene.folder.lease_log(lease.id, "launch").read_text()
    found = rental.machine.run(
        f"ls -d ~/.aws; grep -rlI {aws.SECRET} ~/.sky ~/.sweeper/node/*.json ~/sky_workdir"
    )
    assert found.stdout == ""
    see_it_end_by_itself(scene, rental)


@on("runpod")
def test_autodown_is_the_second_guard(scene):
    """It is the account's first rental, so a trial comes before it, and is part of its bill."""
    scene.api.pod_key_methods, scene.has_passed_trials = {"GET"}, False
    scene.api.types[RTX4090].hosts *= 2
    run, rental = leave_the_sweep_alone(scene)
    trial, _ = scene.world.rentals
    assert trial.ended_by == trial.machine.address and trial.ended < rental.started
    assert "Trial first, a few minutes of" in run.text and "RunPod has passed its trial" in run.text
    kill_the_watchdog(rental)
    see_it_end_by_itself(scene, rental)
    assert keys_that_ended_it(scene) == [runpod_api.KEY] * 2


@on("runpod", "aws")
def test_a_hung_run_ends_at_the_budget_with_the_laptop_off(scene):
    scene.use_bucket()
    scene.cloud["budget_usd"] = round(7.5 / 60 * (1.01 if isinstance(scene.api, aws.Aws) else 0.7), 4)
    scene.config["held"] = [3]
    run = scene.run()
    run.until(lambda: scene.printed("step 9") == 2, "two runs to finish")
    scene.laptop.switch_off()
    wait_for(lambda: not scene.world.billing, "the budget's end", 600)
    assert scene.world.rentals[0].ended_by == scene.machines[0].address
    scene.laptop.switch_on()
    assert "2 done" in scene.laptop.sweeper("pull", "demo").text
    scene.assert_settled()
    scene.assert_whole([1, 2])


@on("vast")
def test_an_outbid_instance_is_destroyed_and_the_sweep_goes_on_elsewhere(scene):
    """There the watchdog dies with the laptop off, and autodown is the second guard."""
    scene.use_bucket()
    vast = scene.api
    sell(scene, ask(1, 0.30), ask(2, 0.40))
    scene.cloud["spot"] = True
    scene.config["held"] = [3]
    run = scene.run()
    run.until(lambda: scene.printed("step 9") == 2, "two runs to finish")
    # The machine stops, and its instance stays, billing for its disk.
    vast.stuck[1], vast.asks[1]["rented"] = "exited", True
    vast.machines.end(*vast.instances)
    run.until(lambda: len(scene.world.rentals) == 2, "another machine")
    assert [instance["ask_contract_id"] for instance in vast.instances.values()] == [2]
    run.until(lambda: run.text.count("this computer may sleep") == 2, "it to be set up")
    scene.laptop.switch_off()
    kill_the_watchdog(scene.world.rentals[1])
    see_it_end_by_itself(scene, scene.world.rentals[1])

    assert keys_that_ended_it(scene) == [vast_api.KEY, vast_api.container(9_000_002)["CONTAINER_API_KEY"]]
    assert [(order["id"], order["price"]) for order in vast.orders] == [(1, 0.18), (2, 0.24)]
    assert vast.instances == {}


@on("vast")
def test_an_instance_that_restarts_with_the_laptop_gone_saves_and_ends(scene):
    sell(scene, ask(1, 0.30))
    scene.use_bucket()
    scene.config["held"] = [3]
    run = scene.run()
    run.until(lambda: scene.printed("step 9") == 2, "two runs to finish")
    run.until(lambda: sum(one.state == "done" for one in scene.results().runs) == 2, "them to be done")
    scene.laptop.switch_off()
    shutil.rmtree(scene.folder.path / "runs")
    scene.api.machines.restart()
    wait_for(lambda: not scene.api.instances, "the machine to release itself")

    scene.laptop.switch_on()
    assert "The machine was restarted" in scene.laptop.sweeper("pull", "demo").text
    scene.assert_settled()
    scene.assert_whole([1, 2])


@on("lambda", "runpod")
def test_doctor_tries_a_first_rental(scene):
    cloud, overrides = scene.cloud["clouds"][0], []
    if cloud == "runpod":
        overrides = [
            f"sweeper.cloud.results={scene.bucket.url}",
            f"sweeper.cloud.results_env=[{','.join(scene.bucket.env)}]",
        ]
    assert (
        "--yes" in scene.laptop.sweeper("doctor", "--cloud", cloud, status=2).text and not scene.world.rentals
    )
    doctor = scene.laptop.sweeper("doctor", "--cloud", cloud, "--yes", *overrides, cwd="")
    print(doctor.stdout)
    for step in ("Rent", "Sees itself", "GPU", "Run", "Upload", "Self-release", "Released"):
        assert f"ok {step} " in doctor.text
    [rental] = scene.world.rentals
    assert rental.ended_by == rental.machine.address and scene.world.bill_usd < 0.1
    assert not list(scene.laptop.machine.file(".sweeper").glob("open/*"))
