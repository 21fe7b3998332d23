"""`sweeper doctor --cloud`: rents the cheapest machine for a few minutes, and reports what worked."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata

import yaml

from sweeper import tracking
from sweeper.app import rented
from sweeper.app.doctor import Finding, Level
from sweeper.app.plan import Request, make_plan
from sweeper.backends.cloud import lease_guard
from sweeper.backends.cloud.providers import accounts
from sweeper.backends.cloud.quote import Quote, quote
from sweeper.backends.cloud.rent import Say
from sweeper.backends.cloud.rental import Rental
from sweeper.backends.remote import follow, node_paths, preflight
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.provider import NoAnswer
from sweeper.backends.remote.release import StillBilling, release
from sweeper.errors import SweeperError
from sweeper.formatting import dollars, duration, gib
from sweeper.model import State
from sweeper.offers import gpu_specs, torch_builds
from sweeper.settings.cloud import cloud_name
from sweeper.store import leases
from sweeper.store.leases import LAPTOP, WANDB, Ending, Lease
from sweeper.store.results import Results

# Unless the user sets a cap, it is what the cheapest machine costs for _CAP_HOURS, within these limits.
_LEAST_USD, _MOST_USD, _CAP_HOURS = 0.5, 5.0, 1 / 3
POLL_S = 3.0
RUN_S, RELEASE_S = 300.0, 180.0  # how long the run with its upload, and the machine's own release, may take
_STEPS = ("Rent", "Sees itself", "GPU", "torch", "Run", "Upload", "Self-release", "Released")
_KEYS = {
    "own-key": "a key for this machine alone",
    "account-key": "the account's key",
    "role": "the instance's role",
}
_ENTRY = "import sweeper\n\n\ndef main(cfg):\n    sweeper.log(ok=1)\n"


def prepare(cloud: str, overrides: list[str]) -> tuple[Rental, Quote]:
    """Plan a sweep of one empty run, in a project of its own, on the cloud's cheapest GPU machines."""
    try:
        cloud = cloud_name(cloud)
    except ValueError as error:
        raise SweeperError(f"--cloud: {error}") from None
    if steps := accounts.how_to_set_up(cloud):
        raise SweeperError(f"{cloud} is not set up here. Run: {steps}")
    project = leases.user_dir() / "doctor" / f"{time.strftime('%Y%m%d-%H%M%S')}-{cloud}"
    leases.user_dir().mkdir(mode=0o700, exist_ok=True)
    project.mkdir(parents=True, exist_ok=True)
    results = WANDB if tracking.api_key() else LAPTOP
    settings: dict[str, object] = {"entry": "trial_run:main", "resources": {"gpus": 1}, "dashboard": False}
    settings["wandb"] = {"project": "sweeper-doctor", "mode": "auto" if results == WANDB else "disabled"}
    settings["cloud"] = {"clouds": [cloud], "budget_usd": _MOST_USD, "results": results}
    (project / "doctor.yaml").write_text(yaml.safe_dump({"sweeper": settings}))
    (project / "trial_run.py").write_text(_ENTRY)
    with contextlib.chdir(project):
        plan = make_plan(Request("doctor.yaml", overrides, cloud=True))
    upload = preflight.check(plan.sweep)
    quoted = quote(plan.sweep, plan.folder, retry_failed=False, partial=True)
    offers, cap = sorted(quoted.offers, key=lambda offer: offer.usd_per_hour), quoted.budget_usd
    if cap == _MOST_USD:
        cap = min(
            cap, max(_LEAST_USD, round(offers[0].usd_to_start + offers[0].usd_per_hour * _CAP_HOURS, 2))
        )
    quoted = replace(quoted, offers=offers, budget_usd=cap, notes=[])
    return Rental(upload, plan.folder, quoted.offers, quoted.budget_usd, partial=True), quoted


def versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("sweeper", "skypilot", "torch"))


def examine(rental: Rental, say: Say) -> list[Finding]:
    """Rent, run and release, and return a finding for each step. No machine outlasts the call unannounced."""
    found: list[Finding] = []
    with lease_guard.guarding([rental.folder]):
        try:
            lease = rental.start(rented.provider, say)
            found += _gave_up(leases.of_sweep(rental.folder)[:-1], "note")
            found.extend(_check(lease, say))  # what it yields before an error is kept
        except StillBilling:
            pass  # the release is tried again below
        except SweeperError as error:
            found += _gave_up(leases.of_sweep(rental.folder), "fault") or [
                Finding("Rent", "fault", str(error))
            ]
        except Unreachable as error:
            found.append(Finding("Run", "fault", f"the machine could not be reached: {error}"))
        finally:
            last = _release(rental)
    tried = {finding.subject for finding in found}
    return [*found, *(Finding(step, "note", "not tried") for step in _STEPS[:-1] if step not in tried), last]


def _gave_up(failed: list[Lease], level: Level) -> list[Finding]:
    return [Finding("Rent", level, f"gave up on {lease.title}: {lease.reason}") for lease in failed]


def _check(lease: Lease, say: Say) -> Iterator[Finding]:
    if not lease.ready:
        raise Unreachable("it was lost during its set-up")
    took = duration(lease.ready - lease.ordered)
    yield Finding("Rent", "ok", f"{lease.title}, at ${lease.usd_per_hour:.2f} an hour, was ready in {took}")
    yield Finding("Sees itself", "ok", f"with {_KEYS.get(lease.proof, lease.proof)}")
    yield from _check_gpus(lease)
    say("Running one empty run.")
    lease = _wait_for_results(lease)
    [run] = Results(lease.folder).runs
    why = lease.why or (run.attempts[-1].message if run.attempts else "it did not start")
    done = run.state is State.DONE
    yield Finding("Run", "ok", "it was given the GPU, and finished") if done else Finding("Run", "fault", why)
    if lease.left or (lease.results == LAPTOP and done):
        where = "this computer, over SSH" if lease.results == LAPTOP else lease.results.partition("://")[0]
        yield Finding("Upload", "ok", f"its results reached {where}")
    else:
        yield Finding("Upload", "fault", lease.waiting or "nothing arrived")
    say("Waiting for it to release itself.")
    yield _check_self_release(lease)


def _check_gpus(lease: Lease) -> Iterator[Finding]:
    probe = json.loads(rented.provider.remote(lease).read(node_paths.FOUND))
    gpu, cuda = probe["gpus"][0], torch_builds.driver_cuda(probe["cuda"])
    text = f"{len(probe['gpus'])}×{gpu['name']} of {gib(gpu['bytes'])}, with CUDA {cuda}; memory was written and read"
    yield Finding("GPU", "ok", text)
    build = torch_builds.node_build()
    capability = gpu_specs.GPU_SPECS[lease.offer.card or ""].capability
    if build.known and any(torch_builds.runs(one, cuda, capability) for one in build.cudas):
        yield Finding(
            "torch", "ok", f"{build.torch} has a build for this driver (not installed in this trial)"
        )
    else:
        yield Finding(
            "torch", "note", f"{build.torch} may have no build for this driver; an older one would be used"
        )


def _wait_for_results(lease: Lease) -> Lease:
    """Mirror until the machine has uploaded its results or waits with them. Unlike `follow`, do not release it."""
    give_up = time.monotonic() + RUN_S
    try:
        with rented.provider.remote(lease).mirror(lease) as receiver:
            while time.monotonic() < give_up:
                over = lease.waiting or lease.left
                receiver.pull(True)
                lease = leases.get(lease.id, lease.folder)
                if over:
                    break
                time.sleep(POLL_S)
    except EOFError:  # it may have uploaded everything and gone already
        follow.fetch(lease)
    return leases.get(lease.id, lease.folder)


def _check_self_release(lease: Lease) -> Finding:
    if not lease.left:
        with contextlib.suppress(Unreachable):  # it may go before it has answered
            rented.provider.remote(lease).run(f"touch {node_paths.RELEASE_NOW}")
    give_up = time.monotonic() + RELEASE_S
    while time.monotonic() < give_up:
        with contextlib.suppress(NoAnswer):
            if rented.provider.is_deleted(lease):
                return Finding("Self-release", "ok", "it ended itself, with no request from this computer")
        time.sleep(POLL_S)
    text = f"it was still there after {duration(RELEASE_S)}. Do not leave a sweep unwatched on this cloud"
    return Finding("Self-release", "fault", text)


def _release(rental: Rental) -> Finding:
    try:
        for lease in leases.unsettled(rental.folder):
            leases.write(release(lease, rented.provider, Ending.FINISHED), "collected")
    except StillBilling as error:
        return Finding("Released", "fault", str(error), "sweeper down --all")
    spent = dollars(leases.spent_usd(rental.folder, time.time()))
    return Finding(
        "Released", "ok", f"nothing is billing, as the provider confirms. The trial cost about {spent}"
    )
