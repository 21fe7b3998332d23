"""Proves that a cloud's machines can delete themselves, by renting its cheapest for a few minutes."""

import contextlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import yaml

from sweeper.backends.base import Finding, Launch
from sweeper.backends.cloud import checks, lease_guard, passes, quote, rent
from sweeper.backends.cloud.providers.skypilot.task import TaskFile
from sweeper.backends.cloud.rental import Rental
from sweeper.backends.remote import follow, node_paths
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.preflight import Upload
from sweeper.backends.remote.provider import NoAnswer, Provider
from sweeper.backends.remote.readiness import UNSEEN, Say, give_up
from sweeper.backends.remote.release import StillBilling
from sweeper.backends.remote.slots import Follow, Slot
from sweeper.config import load_sweep
from sweeper.errors import SweeperError, Unfinished
from sweeper.formatting import dollars, duration, gib
from sweeper.model import State, Sweep
from sweeper.offer import Offer
from sweeper.offers import gpu_specs, torch_builds
from sweeper.offers.clouds import TERMS, Tier, is_marketplace
from sweeper.settings.cloud import Cloud
from sweeper.store import leases, lock
from sweeper.store.folder import Folder
from sweeper.store.remote.job import LAPTOP, WANDB, ReleaseReason
from sweeper.store.remote.lease import Lease
from sweeper.store.results import Results
from sweeper.waiting import wait_until

# Unless the user sets a cap, it is what the cheapest machine costs for _CAP_HOURS, within these limits.
_LEAST_USD, _MOST_USD, _CAP_HOURS = 0.5, 5.0, 1 / 3
POLL_S = 3.0
_PATIENCE_S = 20.0  # for a launch to notice that its lease is released
RUN_S, RELEASE_S = 300.0, 180.0  # how long the run with its upload, and the machine's own release, may take
_STEPS = ("Rent", "Sees itself", "GPU", "torch", "Run", "Upload", "Self-release", "Released")
_KEYS = {
    "own-key": "a key for this machine alone",
    "account-key": "the account's key",
    "role": "the instance's role",
}
_RELEASED_HERE = Finding("Self-release", "note", "not tried, as this computer released it")
_ENTRY = "import sweeper\n\n\ndef main(cfg):\n    sweeper.log(ok=1)\n"
_INHERITED = {"regions", "datacenter_only", "max_usd_per_hour", "min_reliability", "boot_timeout"}


class Trial:
    """Is a sweep of one empty run, in a project of its own, on a cloud's cheapest machines.

    `limits` go under its `sweeper.cloud`. Its folder lies in that of the `payer`, whose bill it is then part of.
    It stands for the machine that is to be rented: it is on a `marketplace` or not as that one is, and is launched
    with the same `config` for SkyPilot, which may choose the network and the machine's identity.
    """

    def __init__(
        self,
        cloud: str,
        limits: Mapping[str, object],
        overrides: Sequence[str] = (),
        gpus: int = 1,
        payer: Folder | None = None,
        marketplace: bool | None = None,
        config: Mapping[str, object] | None = None,
    ) -> None:
        self._config = {"config": config} if config else {}
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{cloud}-{os.urandom(2).hex()}"
        project = leases.user_dir() / "doctor" / name
        self.cloud, self.folder = cloud, payer.trial(name) if payer else Folder(project / "sweeps/doctor")
        leases.user_dir().mkdir(mode=0o700, exist_ok=True)
        project.mkdir(parents=True)
        settings: dict[str, object] = {"entry": "trial_run:main", "root": str(project), "dashboard": False}
        settings["resources"] = {"gpus": gpus}
        settings["wandb"] = {
            "project": "sweeper-doctor",
            "mode": "auto" if limits["results"] == WANDB else "disabled",
        }
        settings["cloud"] = {"clouds": [cloud], "budget_usd": _MOST_USD, **limits}
        (project / "doctor.yaml").write_text(yaml.safe_dump({"sweeper": settings}))
        (project / "trial_run.py").write_text(_ENTRY)
        self._sweep = load_sweep(str(project / "doctor.yaml"), overrides)
        quoted = quote.quote(self._sweep, self.folder, retry_failed=False, partial=True)
        offers, cap = sorted(quoted.offers, key=lambda offer: offer.usd_per_hour), quoted.budget_usd
        if not (offers := [offer for offer in offers if marketplace in (None, is_marketplace(offer))]):
            raise SweeperError(f"{TERMS[cloud].title} has no machine of that kind for a trial.")
        offers = [offer for offer in offers if not passes.covers(offer)] or offers
        if cap == _MOST_USD:
            usd = offers[0].usd_to_start + offers[0].usd_per_hour * _CAP_HOURS
            cap = min(cap, max(_LEAST_USD, round(usd, 2)))
        self.quote = replace(quoted, offers=offers, budget_usd=cap, notes=[])

    @cached_property
    def checked(self) -> tuple[Upload, TaskFile]:
        upload, task = checks.check(self._sweep)
        return upload, replace(task, config=task.config | self._config)

    def examine(
        self,
        provider: Provider[Lease],
        say: Say,
        usd: float,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> list[Finding]:
        """Rent, run and release for at most `usd`, remember the verdict, and return a finding for each step."""
        found: list[Finding] = []
        key = passes.key_hash(self.cloud)

        def check(lease: Lease, provider: Provider[Lease], say: Say) -> Lease:
            found.extend(_gave_up(leases.of_sweep(self.folder)[:-1], "note"))
            found.extend(_check(lease, provider, say))  # what it yields before an error is kept
            if (level := found[-1].level) != "note":
                passes.record(self.cloud, key, level == "ok", is_marketplace(lease.offer))
            return give_up(lease, provider, ReleaseReason.FINISHED)

        try:
            self._run(provider, check, say, usd, is_cancelled)
        except StillBilling:
            pass  # the last finding says so
        except SweeperError as error:
            failed = [] if found else leases.of_sweep(self.folder)
            found += _gave_up(failed, "fault") or [Finding("Rent", "fault", str(error))]
            for lease in (lease for lease in failed if lease.reason.startswith(UNSEEN)):
                passes.record(self.cloud, key, False, is_marketplace(lease.offer))
        except Unreachable as error:
            found.append(Finding("Run", "fault", f"the machine could not be reached: {error}"))
        tried = {finding.subject for finding in found}
        untried = (Finding(step, "note", "not tried") for step in _STEPS[:-1] if step not in tried)
        return [*found, *untried, _released(self.folder)]

    def _run(
        self,
        provider: Provider[Lease],
        check: Follow[Lease],
        say: Say,
        usd: float,
        is_cancelled: Callable[[], bool],
    ) -> None:
        """Rent a machine and `check` it. It is released however this call or this process ends."""
        rental = Rental(*self.checked, self.folder, self.quote.offers, usd, partial=True)
        code = Launch(self._sweep, self.folder).code
        with (
            lease_guard.guarding([self.folder]),
            lock.held(self.folder),
            tempfile.TemporaryDirectory() as scratch,
        ):
            rental.save()
            rental.try_wandb()
            order = rental.order(Path(scratch, "sweep.tar"), code)
            slot: Slot[Lease] = Slot(
                provider, lambda own: rent.rent(rental.offers, order, own.provider, own.say), check
            )
            try:
                slot.start()
                while not (slot.is_over or is_cancelled()):
                    slot.join(0.1)
                    for text in slot.take_messages():
                        say(text)
            finally:
                slot.provider.is_cancelled = True
                for lease in (lease for lease in slot.leases() if not lease.collected):
                    give_up(lease, provider, ReleaseReason.INTERRUPTED)
                wait_until(lambda: not slot.is_alive(), _PATIENCE_S)
        if slot.error:
            raise slot.error


class Trials:
    """Tries each cloud that has no pass, just before one command first rents there. The `payer` gets the bill."""

    def __init__(self, sweep: Sweep, payer: Folder) -> None:
        self._sweep, self._payer = sweep, payer
        self._planned: dict[Tier, Trial | str] = {}  # its trial, or why it can have none
        self._verdicts: dict[Tier, str] = {}  # why it is not used, unless it has a pass
        self._is_ended = False  # by `sweeper down`, after which nothing more is rented
        self._planning, self._running = threading.Lock(), {cloud: threading.Lock() for cloud in TERMS}

    def _plan(self, tier: Tier) -> Trial | str:
        with self._planning:
            if tier not in self._planned:
                limits = (self._sweep.settings.cloud or Cloud()).model_dump(
                    include=_INHERITED, exclude_defaults=True
                )
                try:
                    self._planned[tier] = Trial(
                        tier.cloud,
                        limits | {"results": LAPTOP},
                        gpus=int(self._sweep.takes_gpus),
                        payer=self._payer,
                        marketplace=tier.is_marketplace,
                        config=checks.task_of(self._sweep).config.get("config"),
                    )
                except SweeperError as error:
                    self._planned[tier] = " ".join(str(error).split())
            return self._planned[tier]

    def _needed(self, offers: Iterable[Offer]) -> dict[Tier, Trial | str]:
        tiers = {Tier.of(one): one for one in quote.machines_of(offers)}
        return {tier: self._plan(tier) for tier, one in tiers.items() if not passes.covers(one)}

    def usd(self, offers: Iterable[Offer]) -> float:
        """Return the most that the trials cost which these offers need."""
        return sum(one.quote.budget_usd for one in self._needed(offers).values() if isinstance(one, Trial))

    def terms(self, first: Iterable[Offer], others: Iterable[Offer] = ()) -> list[tuple[str, str]]:
        """Return what the user is shown of the trials for the first choice, and for the offers to fall back on."""
        certain, rows = self._needed(first), []
        for tier, trial in (certain | self._needed(others)).items():
            if isinstance(trial, str):
                text = f"{TERMS[tier.cloud].title} is not used, as it can have no trial: {trial}"
            else:
                text = (
                    f"{'first' if tier in certain else 'before any fallback there'}, a few minutes of "
                    f"{quote.offer_line(trial.quote.offers[0])}, to prove that a machine can delete itself. "
                    f"It takes at most {dollars(trial.quote.budget_usd)} of the cap"
                )
            rows.append(("Trial", text))
        return rows

    def why_not(self, offer: Offer, order: rent.Order, provider: Provider[Lease], slot: Slot[Lease]) -> str:
        """Return why this offer must not be rented, or nothing. That may take the minutes of a trial."""
        tier = Tier.of(offer)
        with self._running[cloud := offer.cloud]:
            if not (
                passes.covers(offer) or tier in self._verdicts or slot.provider.is_cancelled or self._is_ended
            ):
                self._verdicts[tier] = "its trial was cut short"
                trial = self._plan(tier)
                self._verdicts[tier] = (
                    trial if isinstance(trial, str) else self._run(trial, order, provider, slot)
                )
            if self._is_ended:
                raise Unfinished("The trial's machine was released by another command.")
            if slot.provider.is_cancelled:
                raise Unfinished("interrupted")
            if passes.covers(offer):
                return ""
        return (
            f"No machine like {offer.shape} on {TERMS[cloud].title} has shown that it can delete itself, so none is "
            f"used: {self._verdicts[tier].rstrip('.')}. To try again: sweeper doctor --cloud {cloud}"
        )

    def _run(self, trial: Trial, order: rent.Order, provider: Provider[Lease], slot: Slot[Lease]) -> str:
        """Run a trial on money that is set aside for it, and return what went wrong."""
        usd, name, title = trial.quote.budget_usd, trial.folder.path.name, TERMS[trial.cloud].title
        if order.funding:
            with order.funding.funds() as funds:
                usd = funds.hold(name, usd)
        elif order.folder == self._payer:  # a bench keeps the money back from its machines' shares
            usd = min(usd, order.left_usd())
        slot.say(f"Trying {title} first, to see a machine there delete itself.")
        *found, released = trial.examine(provider, slot.say, usd, lambda: slot.provider.is_cancelled)
        if released.level == "fault":
            raise StillBilling(f"After a trial, {released.text}. Release it: {released.fix}")
        reasons = {lease.reason for lease in leases.of_sweep(trial.folder)}
        is_down = _RELEASED_HERE in found or reasons & {ReleaseReason.DISCARDED, ReleaseReason.STOPPED}
        self._is_ended |= bool(is_down and not slot.provider.is_cancelled)
        spent_usd = leases.spent_usd(trial.folder, time.time())
        if order.funding:
            with order.funding.funds() as funds:
                funds.close(
                    name, spent_usd + sum(one.usd_per_hour / 60 for one in leases.of_sweep(trial.folder))
                )
        if any((one.subject, one.level) == ("Self-release", "ok") for one in found):
            slot.say(f"{title} has passed its trial, which cost about {dollars(spent_usd)}.")
            return "the key has changed since its trial"
        faults = [f"{one.subject}: {one.text}" for one in found if one.level == "fault"]
        return faults[-1] if faults else "its trial was cut short"

    def folders(self) -> list[Folder]:
        return [one.folder for one in self._planned.values() if isinstance(one, Trial)]

    def wait(self) -> None:
        """Return once no trial is under way."""
        for running in self._running.values():
            with running:
                pass


def _gave_up(failed: list[Lease], level: Literal["note", "fault"]) -> list[Finding]:
    return [Finding("Rent", level, f"gave up on {lease.title}: {lease.reason}") for lease in failed]


def _check(lease: Lease, provider: Provider[Lease], say: Say) -> Iterator[Finding]:
    if not lease.ready:
        raise Unreachable("it was lost during its set-up")
    took = duration(lease.ready - lease.ordered)
    yield Finding("Rent", "ok", f"{lease.title}, at ${lease.usd_per_hour:.2f} an hour, was ready in {took}")
    yield Finding("Sees itself", "ok", f"with {_KEYS.get(lease.proof, lease.proof)}")
    if lease.offer.gpus:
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
        provider.remote(lease).read(node_paths.STAGE)  # one that is lost already would prove nothing
        with contextlib.suppress(Unreachable):  # it may go before it has answered
            provider.remote(lease).run(f"touch {node_paths.RELEASE_NOW}")

    def is_deleted() -> bool:
        with contextlib.suppress(NoAnswer):
            return provider.is_deleted(lease)
        return False

    is_gone = wait_until(is_deleted, RELEASE_S, POLL_S)
    if leases.reread(lease).cancelled:
        return _RELEASED_HERE
    if is_gone:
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
