"""sweeper's clients for Lambda, RunPod and Vast, and a machine's own release, against strict stand-ins."""

import os
import re
import shutil
import subprocess
import time
from dataclasses import asdict, replace
from pathlib import Path

import jsonschema
import pytest
import yaml

from sweeper.backends.cloud.pricing import rank
from sweeper.backends.cloud.providers import direct, rest, runpod, skypilot
from sweeper.backends.cloud.providers.rest import Boot, NotRented
from sweeper.backends.cloud.providers.skypilot import cluster_record
from sweeper.backends.cloud.providers.skypilot.cluster_record import Cluster
from sweeper.backends.remote import node_paths
from sweeper.backends.remote.provider import NoAnswer
from sweeper.store import jsonl, leases
from sweeper.store.folder import Folder
from tests.cloud.markets import sign_up, sweep_of
from tests.standins.cloud import lambda_api, vast_api

BOOT = Boot("ssh-ed25519 AAAA me@laptop", "an/image", 0)
RTX4090 = "NVIDIA GeForce RTX 4090"
# The providers' OpenAPI descriptions, as lambda.json, runpod.json and vast.yaml. They are not ours to ship.
SPECS = Path(os.environ.get("PROVIDER_SPECS") or Path(__file__).parents[3] / "shared/data/openapi")

every_cloud = pytest.mark.parametrize("cloud", direct.APIS)


def ranked(tmp_path, cloud, to_rent=False, **limits):
    return rank(
        sweep_of(tmp_path, 1, cloud={"clouds": [cloud], **limits}), Folder(tmp_path / "s"), to_rent=to_rent
    )


def rent(tmp_path, cloud, offer=None):
    """Rent as a launch does, and return the lease."""
    offer = offer or ranked(tmp_path, cloud, to_rent=True).rentable[0]
    terms = {
        "limit": time.time() + 3600,
        "boot_by": time.time() + 900,
        "setup_s": 0,
        "results": "laptop",
        "checkpoints_every_s": 1,
    }
    name = f"sweeper-{len(leases.open_of_user())}"
    lease = leases.order(name, Folder(tmp_path / "s"), offer=asdict(offer), **terms)
    cluster_record.rent(lease, name, BOOT)
    return leases.reread(lease)


def test_lambda_is_asked_for_its_stock_and_its_prices(account, tmp_path):
    api = account("lambda")
    api.types = api.types | {"gpu_1x_a6000": replace(api.types["gpu_1x_a6000"], usd_per_hour=1.29)}
    api.sold_out = {("gpu_1x_a10", region) for region in lambda_api.REGIONS} | {("gpu_1x_a6000", "us-east-1")}
    found = ranked(tmp_path, "lambda")
    assert [(one.card, one.region, one.usd_per_hour) for one in found.rentable] == [
        ("A6000", "us-west-1", 1.29)
    ]
    assert [(one.offer.card, one.reason) for one in found.rejected] == [("A10", "sold out")]

    api.failure = 500, b"oops"
    found = ranked(tmp_path, "lambda")
    assert len(found.rentable) == 4 and not any(one.in_stock for one in found.offers)
    assert "Lambda's stock is not known" in found.notes[0]


def test_runpod_lists_both_clouds_in_stock_with_a_usable_driver_and_no_spot(account, tmp_path):
    api = account("runpod")
    api.types[RTX4090].hosts += [("COMMUNITY", None, "13.0", True), ("SECURE", "US-KS-2", "12.2", True)]
    found = ranked(tmp_path, "runpod", spot=True)
    assert [(one.instance, one.region, one.zone, one.cores, one.spot) for one in found.rentable] == [
        ("1x_RTX4090_COMMUNITY", "any region", None, 6, False),
        ("1x_RTX4090_SECURE", "RO", "EU-RO-1", 6, False),
    ]
    assert found.rentable[0].usd_per_hour == pytest.approx(0.34 + 64 * 0.1 / 730)
    assert [(one.offer.card, one.reason) for one in found.rejected] == [("L4", "sold out")]
    rent(tmp_path, "runpod", found.rentable[1])
    assert [pod["cudaVersion"] for pod in api.instances.values()] == ["12.8"]


def test_runpods_catalog_has_no_spot_offer(account, tmp_path):
    account("runpod")
    (tmp_path / ".runpod/config.toml").unlink()
    assert {one.spot for one in ranked(tmp_path, "runpod", spot=True).offers} == {False}


def test_a_pod_without_a_public_address_is_given_up_long_before_the_boot_timeout(account, tmp_path):
    api = account("runpod")
    api.types[RTX4090].hosts = [("COMMUNITY", None, "13.0", False)]
    with pytest.raises(NotRented, match=direct.NO_ADDRESS):
        rent(tmp_path, "runpod")
    [lease] = leases.open_of_user()
    assert runpod.is_community(lease.offer) and api.clock.now < 100
    assert skypilot.SkyPilot().terminate(lease) and api.instances == {}


@every_cloud
def test_the_laptop_releases_by_id_through_the_rate_limits(account, tmp_path, cloud):
    api, provider = account(cloud), skypilot.SkyPilot()
    lease = rent(tmp_path, cloud)
    api.exchanges.clear()
    while 429 not in (status for _, status, _ in api.exchanges):
        rest.account_of.cache_clear()  # as each new command does
        assert provider.is_alive(lease)
    assert provider.terminate(lease) is True and api.instances == {}
    assert (provider.is_alive(lease), provider.terminate(lease)) == (False, False)
    assert not [
        request for request, *_ in api.exchanges if request.path.rstrip("/").endswith(("instances", "pods"))
    ]


@every_cloud
@pytest.mark.parametrize(
    "answer",
    [
        (200, {}),
        (200, []),
        (200, {"data": [], "instances": [], "pods": []}),
        (200, b"<html>Log in to the hotel's network</html>"),
        (200, {"success": False, "msg": "try later"}),
        (301, b"", {"Location": "/elsewhere"}),
        (404, b"Not Found"),
        (404, {"success": False, "error": "auth_error", "msg": "Session expired. Please log in again."}),
        (410, {"success": False, "error": "deprecated_endpoint", "msg": "gone"}),
        (429, b"too frequent"),
    ],
)
def test_no_empty_or_malformed_answer_is_taken_for_gone(account, tmp_path, cloud, answer):
    api, provider = account(cloud), skypilot.SkyPilot()
    lease = rent(tmp_path, cloud)
    api.failure = answer
    for question in (provider.is_alive, provider.terminate):
        with pytest.raises(NoAnswer):
            question(lease)


@every_cloud
def test_a_machine_whose_id_never_arrived_is_found_by_name_and_no_other_is_ended(account, tmp_path, cloud):
    api = account(cloud)
    if cloud == "vast":
        api.asks[2] = vast_api.ask(2, 0.4)
    if cloud == "runpod":
        api.types[RTX4090].hosts *= 2
    ours, theirs = rent(tmp_path, cloud), rent(tmp_path, cloud)
    Cluster(ours.id, {}).save(ours.id)
    assert skypilot.SkyPilot().terminate(ours) is True
    assert list(map(str, api.instances)) == Cluster.of(theirs.id).ids


def test_a_lease_of_the_first_release_is_released(account, tmp_path):
    """It recorded only its head's id, and kept no key."""
    api = account("lambda")
    one = ranked(tmp_path, "lambda").rentable[0]
    lease = rent(tmp_path, "lambda", replace(one, machines=2, usd_per_hour=2 * one.usd_per_hour))
    shutil.rmtree(leases.private_dir(lease.id) / cluster_record.FOR_MACHINE)
    (leases.private_dir(lease.id) / "account-key").unlink()
    record = {"name": lease.id, "provider": {}, "aws_profile": None, "head": next(iter(api.instances))}
    jsonl.write_json(leases.private_dir(lease.id) / "cluster.json", record)
    assert skypilot.SkyPilot().terminate(lease) is True and api.instances == {}


def test_a_lease_is_released_with_the_key_that_rented_it_or_else_with_its_successor(
    account, tmp_path, monkeypatch
):
    api = account("lambda")
    first, second = rent(tmp_path, "lambda"), rent(tmp_path, "lambda")
    sign_up("lambda", "api_key = another")
    assert skypilot.SkyPilot().terminate(first) is True
    monkeypatch.setattr(lambda_api, "KEY", "another")
    assert skypilot.SkyPilot().terminate(second) is True and api.instances == {}


@pytest.mark.parametrize(("status", "alive"), [("EXITED", False), ("SOMETHING_NEW", True)])
def test_a_pod_is_ended_whatever_its_status(account, tmp_path, status, alive):
    api = account("runpod")
    lease = rent(tmp_path, "runpod")
    next(iter(api.instances.values()))["status"] = status
    assert (skypilot.SkyPilot().is_alive(lease), skypilot.SkyPilot().terminate(lease)) == (alive, alive)
    assert api.instances == {}


@pytest.mark.parametrize("word", ["unknown", "offline"])
def test_a_vast_host_that_misses_heartbeats_is_given_time_to_come_back(account, tmp_path, monkeypatch, word):
    api, provider = account("vast"), skypilot.SkyPilot()
    lease = rent(tmp_path, "vast")

    def alive(status, minutes):
        api.stuck[1] = next(iter(api.instances.values()))["actual_status"] = status
        monkeypatch.setattr(time, "time", lambda: lease.ordered + 60 * minutes)
        return provider.is_alive(lease)

    assert alive(word, 0) and alive(word, 19) and alive("running", 20)
    assert alive(word, 30) and alive(word, 49) and not alive(word, 51)
    assert not provider.is_deleted(lease)
    assert provider.terminate(lease) is True and provider.is_deleted(lease)


@every_cloud
def test_a_machine_that_disappears_while_it_boots_is_given_up_soon(account, tmp_path, cloud):
    api = account(cloud)
    offer, began = ranked(tmp_path, cloud, to_rent=True).rentable[0], api.clock.now
    with pytest.raises(NotRented, match="disappeared"):
        direct.rent(direct.APIS[cloud](), offer, "name", BOOT, 900, lambda _: api.instances.clear())
    assert api.clock.now - began < 120


def test_a_runpod_key_that_can_only_read_is_found_out_before_renting(account, tmp_path):
    account("runpod").read_only = True
    found = ranked(tmp_path, "runpod", to_rent=True)
    assert not found.rentable and "permission to write" in " ".join(found.notes)


def test_skypilots_client_is_run_with_the_programs_of_its_environment(account, tmp_path):
    """On Azure it logs in by running `az`."""
    account("lambda")
    release = on_the_machine(tmp_path, rent(tmp_path, "lambda"))
    (tmp_path / node_paths.PROVIDER / "machines").unlink()
    (programs := tmp_path / "skypilot-runtime/bin").mkdir(parents=True)
    for name, line in (("python", "az"), ("az", "echo logged in")):
        (programs / name).touch(0o755)
        (programs / name).write_text(f"#!/bin/sh\n{line}\n")
    assert release("see").stdout == "logged in\n"


def on_the_machine(tmp_path, lease, own_key=None):
    """Lay out what a launch sends, and return a function that runs release.sh there."""
    base = tmp_path / node_paths.BASE
    shutil.copytree(leases.private_dir(lease.id) / cluster_record.FOR_MACHINE, tmp_path / node_paths.PROVIDER)
    shutil.copy(node_paths.SCRIPTS / "release.sh", base)
    if own_key:
        (tmp_path / node_paths.OWN_KEY).write_text(f"{own_key}\n")

    def run(action):
        return subprocess.run(["bash", base / "release.sh", action], capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("cloud", "works", "key"),
    [
        ("lambda", False, "account-key"),
        ("runpod", True, "own-key"),
        ("runpod", False, "own-key"),
        ("vast", True, "own-key"),
    ],
)
def test_a_machine_sees_and_ends_itself_with_the_narrowest_key_that_works(
    account, tmp_path, cloud, works, key
):
    api = account(cloud)
    offers = ranked(tmp_path, cloud, to_rent=True).rentable
    lease = rent(tmp_path, cloud, next(one for one in offers if not runpod.is_community(one)))
    [instance], api.pod_key_methods = api.instances, {"GET", "DELETE"} if works else {"GET"}
    release = on_the_machine(tmp_path, lease, None if cloud == "lambda" else f"only-for-{instance}")
    api.clock.sleep(60)
    assert release("see").stdout == f"{key}\n" and api.instances
    api.clock.sleep(60)
    assert release("end").returncode == 0 and api.instances == {}
    assert api.exchanges[-1][0].key.startswith("only-for") is works


def test_a_pod_whose_own_key_is_refused_is_not_trusted(account, tmp_path):
    """A restart would wipe the account's key from its disk."""
    api = account("runpod")
    lease = rent(tmp_path, "runpod")
    [pod], api.pod_key_methods = api.instances, set()
    release = on_the_machine(tmp_path, lease, f"only-for-{pod}")
    assert release("see").returncode
    assert release("end").returncode == 0 and api.instances == {}


@pytest.mark.parametrize("cloud", ["runpod", "vast"])
def test_a_marketplace_host_never_gets_the_accounts_key(account, tmp_path, cloud):
    api = account(cloud)
    if cloud == "runpod":
        api.types[RTX4090].hosts += [("COMMUNITY", None, "13.0", True)]
    offers = ranked(tmp_path, cloud, to_rent=True).rentable
    lease = rent(tmp_path, cloud, next(one for one in offers if cloud == "vast" or runpod.is_community(one)))
    release, key = on_the_machine(tmp_path, lease, "revoked"), cluster_record.api_of(lease).key
    assert not [path for path in (tmp_path / node_paths.PROVIDER).iterdir() if key in path.read_text()]
    # SkyPilot's client has no key there, and may take the refusal for a machine that is gone.
    (python := tmp_path / "skypilot-runtime/bin/python").parent.mkdir(parents=True)
    python.symlink_to(shutil.which("true"))
    assert release("end").returncode and api.instances


@pytest.mark.parametrize(
    "answer", [(200, {"instances": None}), (200, b"<html>"), (401, {"msg": "no"}), (410, b"")]
)
def test_a_machine_that_cannot_see_itself_says_so(account, tmp_path, answer):
    api = account("vast")
    release = on_the_machine(tmp_path, rent(tmp_path, "vast"), "only-for-9000001")
    api.failure = answer
    done = release("see")
    assert done.returncode and done.stderr and vast_api.KEY not in done.stderr


@every_cloud
def test_our_requests_and_the_stand_ins_replies_follow_the_providers_description(account, tmp_path, cloud):
    if not (path := next(SPECS.glob(f"{cloud}.*"), None)):
        pytest.skip("the providers' OpenAPI descriptions are not here")
    spec, api = yaml.load(path.read_bytes(), yaml.CSafeLoader), account(cloud)
    lease = rent(tmp_path, cloud)
    direct.APIS[cloud]().named(*direct.names(lease.id))
    skypilot.SkyPilot().terminate(lease)
    problems = {problem for exchange in api.exchanges for problem in departures(spec, *exchange)}
    assert len(api.exchanges) > 6
    assert sorted(problems) == KNOWN_DEPARTURES.get(cloud, [])


# Where Vast's description disagrees with its own client and its manual's examples, we go by those.
KNOWN_DEPARTURES = {
    "vast": [
        "GET /api/v0/instances/{id}: $.instances",  # null for one that is gone
        "POST /api/v0/bundles: $.order",  # one pair, where the description asks for exactly two
        "POST /api/v0/bundles: $.type",  # on-demand, which the description spells ondemand
        "POST /api/v0/bundles: ask_contract_id",  # not listed, so `machine_id` is tried after it
    ]
}


def departures(spec, request, status, reply):
    def resolved(node):
        while "$ref" in node:
            parts, node = node["$ref"].split("/")[1:], spec
            for part in parts:
                node = node[part]
        return node

    def errors(described, value):
        for content in resolved(described).get("content", {}).values():
            validator = jsonschema.Draft202012Validator(
                {**content["schema"], "components": spec["components"]}
            )
            yield from (f"{name}: {error.json_path}" for error in validator.iter_errors(value))

    path = request.path.rstrip("/")
    [pattern] = [one for one in spec["paths"] if re.fullmatch(re.sub(r"\{\w+\}", r"[\\da-f]+", one), path)]
    name, operation = f"{request.method} {pattern}", spec["paths"][pattern][request.method.lower()]
    allowed = {resolved(one)["name"] for one in operation.get("parameters", [])}
    yield from (f"{name}: ?{key}" for key in request.query.keys() - allowed)
    if request.body:
        yield from errors(operation["requestBody"], request.body)
        schema = resolved(resolved(operation["requestBody"])["content"]["application/json"]["schema"])
        if "properties" in schema:
            yield from (f"{name}: {key}" for key in request.body.keys() - schema["properties"].keys())
    if status != 429:
        yield from errors(operation["responses"][str(status)], reply)
