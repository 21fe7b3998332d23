"""Shows what `plan`, `run` and `status` have to say about SSH hosts."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.filesize import decimal

from sweeper.cli.billing import LeaseLines, host_states
from sweeper.cli.terminal import one_line, say
from sweeper.formatting import count
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.leases import Lease
from sweeper.store.results import Results

if TYPE_CHECKING:
    from sweeper.backends.remote.preflight import Upload
    from sweeper.backends.ssh.choosing import Survey


class HostsView(LeaseLines):
    def __init__(self, out: Console, detach: bool) -> None:
        super().__init__(out)
        self._detach = detach

    def surveyed(self, found: Sequence["Survey"]) -> None:
        show_hosts(self._out, found)

    def sending(self, upload: "Upload") -> None:
        for text in upload.warnings:
            self.warn(text)
        size = f"{count(len(upload.files), 'file')}, {decimal(upload.upload_bytes)}"
        secrets = f" The hosts get {', '.join(upload.credentials)}." if upload.credentials else ""
        self.say(
            f"Sending the project ({size}) and setting up. The first time, that can take minutes.{secrets}"
        )

    def set_up(self, lease: Lease) -> None:
        say(self._out, f"{lease.head} runs the controller, and this computer may sleep.", "green")

    def watch(self, lease: Lease, following: Callable[[], bool]) -> None:
        from sweeper.cli.live import Watcher  # `plan` does without it

        last = leases.get(lease.id, lease.folder)
        missed: set[str] = set()
        began = Results(lease.folder).live.get("t")  # a dead head's last heartbeat is no sign of life

        def footer(results: Results) -> str:
            nonlocal last
            now = next((one for one in results.leases if one.id == lease.id), last)
            for text in now.warnings[len(last.warnings) :]:
                self.warn(text)
                self.shown.add(text)
            if not (now.ended or now.cancelled):
                for name, trouble in now.troubles.items():
                    if trouble and trouble != last.troubles.get(name):
                        self.warn(f"{name} {trouble}")
                        missed.add(name)
                missed.update(set(last.joined) - set(now.joined))
                for name in sorted(missed & set(now.joined) - set(last.joined)):
                    self.say(f"{name} is back.")
            last = now
            away = [name for name, state in host_states(now).items() if state == "away"]
            return f"On {', '.join([now.head, *now.joined])}" + f" · away: {', '.join(away)}" * bool(away)

        def is_under_way(results: Results) -> bool:
            return (
                self._detach
                and results.running
                and results.live.get("t", began) != began
                and bool(results.live["attempts"])
            )

        Watcher(self._out, lease.folder, footer).watch(
            lambda results: not following() or is_under_way(results)
        )


def show_hosts(out: Console, found: Sequence["Survey"]) -> None:
    for one in found:
        name = one.host.name
        if one.problem:
            then = "It is taken in when it answers" if one.may_return else "It is left out"
            say(out, one_line(f"{name} {one.problem}"), "yellow")
            if any(not other.problem for other in found):
                say(out, f"  {then}, and the others go on.", "yellow")
        else:
            say(out, one_line(f"{name}: {one.description}"))
        for note in one.notes:
            say(out, one_line(f"{name} {note}"), "yellow")


def hosts_json(found: Sequence["Survey"]) -> list[dict[str, Any]]:
    return [
        {
            "name": one.host.name,
            "problem": one.problem or None,
            "cores": one.machine.cores,
            "memory_bytes": one.machine.memory_bytes,
            "gpus": [
                {key: getattr(gpu, key) for key in ("id", "card", "memory_bytes", "used_bytes")}
                for gpu in one.machine.gpus
            ],
        }
        for one in found
    ]


def say_detached(out: Console, folder: Folder) -> None:
    name = folder.name
    if open_ones := [lease for lease in leases.unsettled(folder) if lease.launched and not lease.cancelled]:
        say(out, f"Detached. It keeps running on {open_ones[-1].title}.")
        say(out, f"Watch: the same command   Look: sweeper status {name}   End it: sweeper stop {name}")
    else:
        say(out, "Interrupted. The same command resumes it.")
