"""Is the back end for SSH hosts. It starts the sweep again on the others if its head dies."""

import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

from sweeper.backends.base import (
    BackendStatus,
    Finding,
    Job,
    JobResult,
    Launch,
    Listener,
    Phase,
    Preview,
    Proposal,
)
from sweeper.backends.remote.backend import RemoteBackend, are_over, record
from sweeper.backends.remote.provider import Provider
from sweeper.backends.remote.slots import Slot
from sweeper.backends.ssh import choosing, rejoining
from sweeper.backends.ssh import provider as ssh
from sweeper.backends.ssh.survey import Survey
from sweeper.errors import SweeperError
from sweeper.formatting import count, size
from sweeper.model import Sweep
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.remote.hosts import HEAD_DIED, SSH, HostSet
from sweeper.store.remote.job import LAPTOP
from sweeper.store.results import Results

if TYPE_CHECKING:
    from sweeper.backends.remote.preflight import Upload

_MOST_RESTARTS = 5
_LOOK_EVERY_S = 0.25


class SshBackend(RemoteBackend[HostSet]):
    kind = HostSet

    def __init__(self, folder: Folder, listener: Listener) -> None:
        super().__init__(folder, listener)
        self._upload: Upload | None = None
        self._restarts_left, self._look_at = _MOST_RESTARTS, 0.0
        self._said: set[str] = set()  # those of a lease's warnings that need no repeating
        self._away: set[str] = set()

    def provider(self, gives_up: bool = False) -> Provider[HostSet]:
        return ssh.Hosts(gives_up)

    @classmethod
    def examine(cls, named: str | Sweep) -> Iterator[Finding]:
        return choosing.examine(named)

    def preview(self, launch: Launch) -> Preview:
        found = choosing.survey(launch.sweep, launch.hosts)
        try:
            choosing.usable(launch.sweep, found, [one.run for one in launch.remaining().to_do])
            verdict = "`run` would train them on the hosts that can be used."
        except SweeperError as error:
            verdict = f"`run` would not start. {error}"
        return Preview(verdict, list(_describe(found)), {"hosts": list(map(_survey_record, found))})

    def propose(self, launch: Launch) -> Proposal:
        from sweeper.backends.remote import preflight

        sweep, found = launch.sweep, choosing.survey(launch.sweep, launch.hosts)
        for level, text in _describe(found):
            (self.listener.say if level == "note" else self.listener.warn)(text)
        usable = choosing.usable(sweep, found, [one.run for one in launch.remaining().to_do])
        if not self._upload:  # a restart sends what the first start did
            secrets = [name for name in sweep.secrets if os.environ.get(name)]
            variables = preflight.variables_for(sweep, secrets, LAPTOP)
            self._upload = preflight.check(sweep, LAPTOP, variables)
        return Proposal(partial(self._start, self._upload, found, usable), self._upload.warnings)

    def _start(self, upload: "Upload", found: list[Survey], usable: list[Survey], launch: Launch) -> None:
        from sweeper.backends.ssh.launching import HostLauncher

        sent = f"{count(len(upload.files), 'file')}, {size(upload.upload_bytes)}"
        secrets = f" The hosts get {', '.join(upload.credentials)}." if upload.credentials else ""
        self.listener.say(
            f"Sending the project ({sent}) and setting up. The first time, that can take minutes.{secrets}"
        )
        lease = HostLauncher(upload, self.folder, launch.code, self.listener).start(found, usable)
        if not lease.cancelled:
            self.listener.reassure(f"{lease.head} runs the controller, and this computer may sleep.")
        self._follow(lease, launch)

    def attach(self, launch: Launch, may_start: bool) -> None:
        lease = (self.unsettled() or self.all_jobs())[-1]
        if may_start and not are_over([lease]):
            _ = launch.code  # as it is now, for a restart
        else:
            self._restarts_left = 0
        if lease.launched and leases.is_ours(lease) and not are_over([lease]):
            rejoining.start(lease, ssh.others(lease))
        self._follow(lease, launch)

    def _follow(self, lease: HostSet, launch: Launch) -> None:
        self._launch, self._lease = launch, lease
        self._beat_before = Results(self.folder).live.get("t")  # a dead head's last one is no sign of life
        self._slot = Slot(self.provider(gives_up=True), lease)
        self._slot.start()

    def poll(self, results: Results) -> Job | None:
        is_over = self._slot.is_over
        for text in self._slot.take_messages():
            self.listener.say(text)
        if is_over or time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + _LOOK_EVERY_S
            self._tell_news(leases.reread(self._lease))
        if not is_over:
            has_beaten = results.running and results.live.get("t", self._beat_before) != self._beat_before
            return Job(Phase.WORKING if has_beaten and results.live["attempts"] else Phase.STARTING)
        if self._slot.error:
            raise self._slot.error
        self.wind_up([self._lease])
        if not (self._restarts_left and _was_cut_off(self._lease)) or self._launch.remaining().is_over:
            return None
        self._restarts_left -= 1
        self.propose(self._launch).start(self._launch)
        return Job(Phase.STARTING)

    def _tell_news(self, lease: HostSet) -> None:
        before, self._lease = self._lease, lease
        for text in lease.machine.warnings[len(before.machine.warnings) :]:
            self.listener.warn(text)
            self._said.add(text)
        if lease.machine.ended or lease.cancelled:
            return
        for name, trouble in lease.troubles.items():
            if trouble and trouble != before.troubles.get(name):
                self.listener.warn(f"{name} {trouble}")
                self._away.add(name)
        self._away.update(set(before.machine.joined) - set(lease.machine.joined))
        for name in sorted(self._away & set(lease.machine.joined) - set(before.machine.joined)):
            self.listener.say(f"{name} is back.")

    def footer(self, results: Results) -> str:
        lease = self._lease
        away = [name for name, state in _host_states(lease).items() if state == "away"]
        return f"On {', '.join([lease.head, *lease.machine.joined])}" + f" · away: {', '.join(away)}" * bool(
            away
        )

    def finish(self, results: Results) -> JobResult:
        lease, session = self._lease, Results(self.folder, since=results).history.session
        ours = session if session and session.lease == lease.id else None
        self.point_to_logs(lease, ours)
        return JobResult(ours, _was_cut_off(lease), bool(lease.machine.why))

    def leave(self) -> None:
        if working := [lease for lease in self.unsettled() if lease.launched and not lease.cancelled]:
            self.listener.say(f"Detached. It keeps running on {working[-1].title}.")
            self.listener.say(f"Watch: sweeper run {self.folder.name}   {self.how_to_go_on}")
        else:
            self.listener.say("Interrupted. The same command resumes it.")

    def stop(self, save: bool = True) -> bool:
        for lease in self.all_jobs():
            if lease.not_ended and leases.is_ours(lease):  # they did not answer when it was released
                ssh.end_processes(lease, lease.not_ended)
                for name in (lease := leases.reread(lease)).not_ended:
                    self.listener.warn(f"{name} {lease.troubles[name]}")
        return super().stop(save)

    def status(self) -> BackendStatus:
        ours = self.all_jobs()
        lines = [line for lease in ours if not lease.released for line in _status_lines(lease)]
        records = [
            record(
                lease,
                {"cloud": SSH, "region": "", "instance": lease.directory, "usd_per_hour": 0.0},
                0.0,
                f"ssh {lease.head}",
            )
            | {"hosts": _host_states(lease)}
            for lease in ours
        ]
        return BackendStatus(lines, records={"leases": records})

    def announce_release(self, lease: HostSet) -> None:
        for text in filter(None, [*lease.machine.warnings, lease.machine.why]):
            if text not in self._said:
                self.listener.warn(text)
        if lease.lost:
            self.listener.warn(
                f"{lease.head}, which ran the controller, is lost. What had been copied from it is kept."
            )
        if leases.is_ours(lease) and (ended := sorted(set(lease.borrowed) - set(lease.not_ended))):
            self.listener.say(f"No process of this sweep is left on {', '.join(ended)}.")
        for name in lease.not_ended:
            self.listener.warn(
                f"{name} {lease.troubles[name]}\nOnce it answers again: sweeper stop {self.folder.name}"
            )

    def describe_open(self, lease: HostSet) -> str:
        return f"It is still on {lease.title}."

    def describe_ending(self, lease: HostSet, save: bool) -> str:
        return f"{'Saving and ending' if save else 'Ending'} {self.folder.name} on {lease.title}."

    def if_it_is_down(self, lease: HostSet) -> str:
        if lease.borrowed[1:]:
            return " If it is down, the command that started the sweep resumes it on the other hosts."
        return f" To go on without its newest results: sweeper down {self.folder.name} --discard"


def _was_cut_off(lease: HostSet) -> bool:
    """Say whether a lease is over because its head died or was restarted."""
    gone = lease.lost and bool(lease.machine.why or not lease.machine.ended)
    return bool(lease.released) and (gone or lease.machine.why == HEAD_DIED)


def _host_states(lease: HostSet) -> dict[str, str]:
    """Return what each host does, as far as this computer has heard."""
    if lease.machine.ended or lease.released or not lease.launched:
        return {host["name"]: "starting" if lease.is_working(0) else "over" for host in lease.hosts}
    states = dict.fromkeys(lease.machine.joined, "joined") | {lease.head: "head"}
    return {host["name"]: states.get(host["name"], "away") for host in lease.hosts}


def _status_lines(lease: HostSet) -> list[str]:
    if lease.machine.ended:
        pull = f"To bring the last files home from {lease.head}: sweeper pull {lease.folder.name}"
        return list(filter(None, [*lease.machine.warnings, lease.machine.why, pull]))
    words = {"head": "runs the controller.", "joined": "takes runs.", "starting": "is being set up."}
    lines = [
        f"{name} {words.get(state) or lease.troubles.get(name) or 'is not connected at present.'}"
        for name, state in _host_states(lease).items()
    ]
    return [*lines, *lease.machine.warnings]


def _describe(found: Sequence[Survey]) -> Iterator[tuple[Literal["note", "warning"], str]]:
    for one in found:
        name = one.host.name
        if one.problem:
            yield "warning", f"{name} {one.problem}"
            if any(not other.problem for other in found):
                then = "It is taken in when it answers" if one.may_return else "It is left out"
                yield "warning", f"  {then}, and the others go on."
        else:
            yield "note", f"{name}: {one.description}"
        yield from (("warning", f"{name} {note}") for note in one.notes)


def _survey_record(found: Survey) -> dict[str, object]:
    return {
        "name": found.host.name,
        "problem": found.problem or None,
        "cores": found.machine.cores,
        "memory_bytes": found.machine.memory_bytes,
        "gpus": [
            {key: getattr(gpu, key) for key in ("id", "card", "memory_bytes", "used_bytes")}
            for gpu in found.machine.gpus
        ],
    }
