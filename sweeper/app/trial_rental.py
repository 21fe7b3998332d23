"""`sweeper doctor --cloud`: rents the cheapest machine for a few minutes, and reports what worked."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Literal

import yaml

from sweeper import tracking
from sweeper.app import driver
from sweeper.app.plan import Request, make_plan
from sweeper.backends.base import Finding, Launch, Listener, Proposal
from sweeper.backends.cloud import checks
from sweeper.backends.cloud.backend import CloudBackend
from sweeper.backends.cloud.providers import accounts
from sweeper.backends.cloud.quote import Quote, quote, terms
from sweeper.backends.cloud.rental import Rental
from sweeper.backends.remote import follow, node_paths
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.provider import NoAnswer, Provider
from sweeper.backends.remote.readiness import Say, give_up
from sweeper.backends.remote.release import StillBilling
from sweeper.errors import SweeperError
from sweeper.formatting import dollars, duration, gib
from sweeper.model import State
from sweeper.offers import gpu_specs, torch_builds
from sweeper.settings.cloud import cloud_name
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.remote.job import LAPTOP, WANDB, ReleaseReason
from sweeper.store.remote.lease import Lease
from sweeper.store.results import Results
from sweeper.waiting import wait_until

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
    checked = checks.check(plan.sweep)
    quoted = quote(plan.sweep, plan.folder, retry_failed=False, partial=True)
    offers, cap = sorted(quoted.offers, key=lambda offer: offer.usd_per_hour), quoted.budget_usd
    if cap == _MOST_USD:
        cap = min(
            cap, max(_LEAST_USD, round(offers[0].usd_to_start + offers[0].usd_per_hour * _CAP_HOURS, 2))
        )
    quoted = replace(quoted, offers=offers, budget_usd=cap, notes=[])
    return Rental(*checked, plan.folder, quoted.offers, quoted.budget_usd, partial=True), quoted


def versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("sweeper", "skypilot", "torch"))


class Trial:
    def __init__(self, cloud: str, overrides: list[str], listener: Listener) -> None:
        rental, quoted = prepare(cloud, overrides)
        self.cloud, self._folder = quoted.offers[0].cloud, rental.folder
        self._backend = CloudBackend(rental.folder, listener)
        self._launch = Launch(rental.upload.sweep, rental.folder, owned=True)
        self._found: list[Finding] = []
        self.proposal = Proposal(
            partial(self._backend.renting.start, rental, follows=self._check),
            rental.upload.warnings,
            terms(rental.upload, quoted, estimate="a few minutes"),
            f"Rent it, and spend at most {dollars(quoted.left_usd)}?",
        )

    def examine(self) -> list[Finding]:
        """Rent, run and release, and return a finding for each step. No machine outlasts the call unannounced."""
        found = self._found
        try:
            driver.run_owned(self._backend, partial(self.proposal.start, self._launch), lambda: False)
        except StillBilling:
            pass  # the last finding says so
        except SweeperError as error:
            failed = [] if found else _gave_up(leases.of_sweep(self._folder), "fault")
            found += failed or [Finding("Rent", "fault", str(error))]
        except Unreachable as error:
            found.append(Finding("Run", "fault", f"the machine could not be reached: {error}"))
        tried = {finding.subject for finding in found}
        untried = (Finding(step, "note", "not tried") for step in _STEPS[:-1] if step not in tried)
        return [*found, *untried, _released(self._folder)]

    def _check(self, lease: Lease, provider: Provider[Lease], say: Say) -> Lease:
        self._found += _gave_up(leases.of_sweep(self._folder)[:-1], "note")
        self._found.extend(_check(lease, provider, say))  # what it yields before an error is kept
        return give_up(lease, provider, ReleaseReason.FINISHED)


def _gave_up(failed: list[Lease], level: Literal["note", "fault"]) -> list[Finding]:
    return [Finding("Rent", level, f"gave up on {lease.title}: {lease.reason}") for lease in failed]


def _check(lease: Lease, provider: Provider[Lease], say: Say) -> Iterator[Finding]:
    if not lease.ready:
        raise Unreachable("it was lost during its set-up")
    took = duration(lease.ready - lease.ordered)
    yield Finding("Rent", "ok", f"{lease.title}, at ${lease.usd_per_hour:.2f} an hour, was ready in {took}")
    yield Finding("Sees itself", "ok", f"with {_KEYS.get(lease.proof, lease.proof)}")
    yield from _check_gpus(lease, provider)
    say("Running one empty run.")
    lease = _wait_for_results(lease, provider)
    [run] = Results(lease.folder).runs
    why = lease.machine.why or (run.attempts[-1].message if run.attempts else "it did not start")
    done = run.state is State.DONE
    yield Finding("Run", "ok", "it was given the GPU, and finished") if done else Finding("Run", "fault", why)
    if lease.machine.left or (lease.results == LAPTOP and done):
        where = "this computer, over SSH" if lease.results == LAPTOP else lease.results.partition("://")[0]
        yield Finding("Upload", "ok", f"its results reached {where}")
    else:
        yield Finding("Upload", "fault", lease.machine.waiting or "nothing arrived")
    say("Waiting for it to release itself.")
    yield _check_self_release(lease, provider)


def _check_gpus(lease: Lease, provider: Provider[Lease]) -> Iterator[Finding]:
    probe = json.loads(provider.remote(lease).read(node_paths.FOUND))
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
            "torch",
            "note",
            f"{build.torch} may have no build for this driver; a sweep would then try another machine",
        )


def _wait_for_results(lease: Lease, provider: Provider[Lease]) -> Lease:
    """Mirror until the machine has uploaded its results or waits with them. Unlike `follow`, do not release it."""
    ends_at = time.monotonic() + RUN_S
    try:
        with provider.remote(lease).mirror(lease) as receiver:
            while time.monotonic() < ends_at and not lease.cancelled:
                over = lease.machine.waiting or lease.machine.left
                receiver.pull(True)
                lease = leases.reread(lease)
                if over:
                    break
                time.sleep(POLL_S)
    except EOFError:  # it may have uploaded everything and gone already
        follow.fetch(lease)
    return leases.reread(lease)


def _check_self_release(lease: Lease, provider: Provider[Lease]) -> Finding:
    if not lease.machine.left:
        with contextlib.suppress(Unreachable):  # it may go before it has answered
            provider.remote(lease).run(f"touch {node_paths.RELEASE_NOW}")

    def is_deleted() -> bool:
        with contextlib.suppress(NoAnswer):
            return provider.is_deleted(lease)
        return False

    if wait_until(is_deleted, RELEASE_S, POLL_S):
        return Finding("Self-release", "ok", "it ended itself, with no request from this computer")
    text = f"it was still there after {duration(RELEASE_S)}. Do not leave a sweep unwatched on this cloud"
    return Finding("Self-release", "fault", text)


def _released(folder: Folder) -> Finding:
    if left := ", ".join(lease.title for lease in leases.unsettled(folder) if not lease.released):
        return Finding("Released", "fault", f"{left} may still be billing", "sweeper down --all")
    spent = dollars(leases.spent_usd(folder, time.time()))
    return Finding(
        "Released", "ok", f"nothing is billing, as the provider confirms. The trial cost about {spent}"
    )
