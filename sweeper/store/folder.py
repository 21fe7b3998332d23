"""Names every path in a sweep folder. No other module knows them."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sweeper.errors import SweeperError
from sweeper.store import permissions
from sweeper.store.jsonl import read_json, write_json
from sweeper.store.storage import Disk, NoLinks

FORMAT = 2  # only a folder that workers have shared has it; any other has format 1
SWEEPS = Path("sweeps")
_NUMBERED = re.compile("[0-9]{4}-.{6}")
STARTS = "starts"
GONE = "claims/gone"  # it holds a mark for each worker that is known to be dead


@dataclass(frozen=True)
class AttemptDir:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def environment(self) -> Path:
        return self.path / "environment.json"

    @property
    def command(self) -> Path:
        """This file holds the command line that a `command` was started with."""
        return self.path / "command.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def printed(self) -> Path:
        """This log holds the metrics read from the output."""
        return self.path / "printed.jsonl"

    @property
    def written(self) -> Path:
        """This log names the first files that the run wrote outside its own folder."""
        return self.path / "written.jsonl"

    @property
    def tensorboard(self) -> Path:
        """This log holds the scalars read from event files."""
        return self.path / "tensorboard.jsonl"

    @property
    def event_writers(self) -> Path:
        """This log says where the run's TensorBoard writers write. trial/wandb_bridge.py knows its name too."""
        return self.path / "event_writers.jsonl"

    @property
    def mlflow(self) -> Path:
        return self.path / "mlflow.jsonl"

    @property
    def mlflow_calls(self) -> Path:
        """This log holds the run's calls to MLflow. trial/mlflow_calls.py knows its name too."""
        return self.path / "mlflow_calls.jsonl"

    @property
    def from_files(self) -> Path:
        """This log holds the metrics read from the tables that the run wrote."""
        return self.path / "from_files.jsonl"

    @property
    def file_rows(self) -> Path:
        """This log keeps the numbers of those tables, so that they can be read again with other settings."""
        return self.path / "file_rows.jsonl"

    @property
    def reading(self) -> Path:
        """This file holds the settings that the attempt's metrics were read with, and where each came from."""
        return self.path / "reading.json"

    @property
    def row_logs(self) -> tuple[Path, ...]:
        """These are the logs that can hold metrics, in the order of `adding.SOURCES`."""
        return self.metrics, self.tensorboard, self.printed, self.mlflow, self.from_files

    @property
    def output(self) -> Path:
        return self.path / "output.log"

    @property
    def wandb(self) -> Path:
        """This log holds what the run gave its own `wandb.init` run besides metrics, such as config and media."""
        return self.path / "wandb.jsonl"

    @property
    def script_files(self) -> Path:
        """This is `wandb.run.dir`, which all of a run's attempts share."""
        return self.path.parent / "wandb" / "files"

    @property
    def script_artifacts(self) -> Path:
        return self.path.parent / "wandb" / "artifacts"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def cleaned(self) -> Path:
        """This file lists the run's files that `clean` deleted after this attempt."""
        return self.path / "cleaned.json"

    @property
    def used(self) -> Path:
        """This log names the files that the run's Python used. trial/used.py knows its name too."""
        return self.path / "used.log"

    @property
    def programs(self) -> Path:
        """This file exists while a program that logs nothing is at work. trial/used.py knows its name too."""
        return self.path / ".programs.partial"

    @property
    def superseded(self) -> Path:
        """This file says that another attempt has taken the run over. store/fence.py knows its name too."""
        return self.path / "superseded"

    @property
    def resume_failed(self) -> Path:
        """This file says that the attempt crashed on the checkpoint that it was to resume from."""
        return self.path / "resume-failed.json"

    @property
    def unusable(self) -> Path:
        """This folder holds the files that were moved aside for that reason."""
        return self.path / "unusable"

    @property
    def left_files(self) -> Path:
        """This folder holds what earlier attempts or `clean` left in `run_dir`, once the run has started over."""
        return self.path / "left-files"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"{step}.ckpt"

    def sibling(self, name: str) -> "AttemptDir":
        return AttemptDir(self.path.parent / name)


@dataclass(frozen=True)
class Folder:
    path: Path

    @classmethod
    def look_up(cls, sweep: str | os.PathLike[str]) -> "Folder | None":
        """Return the existing sweep that a user means by a name or a folder, if there is one."""
        for path in (Path(os.path.expanduser(sweep)), SWEEPS / sweep):
            if os.path.isfile((folder := cls(path.absolute()))._header):
                folder.header()
                return folder
        return None

    @classmethod
    def find(cls, sweep: str | os.PathLike[str]) -> "Folder":
        """Return the sweep that `look_up` finds, or raise."""
        if folder := cls.look_up(sweep):
            return folder
        rehearsal = cls((SWEEPS / f"{sweep}-rehearsal").absolute())
        known = ", ".join(folder.path.name for folder in cls.here())
        hint = f"The sweeps here are: {known}." if known else "Start one with: sweeper run CONFIG"
        if rehearsal.exists():
            hint = f"Did you mean {rehearsal.path.name}?"
        raise SweeperError(f"There is no sweep {sweep}, as a folder or under {SWEEPS}/. {hint}")

    @classmethod
    def here(cls) -> list["Folder"]:
        return [cls(path.parent.absolute()) for path in sorted(SWEEPS.glob("*/sweep.json"))]

    @property
    def name(self) -> str:
        """Return what the user would type for this sweep from the current directory."""
        return self.path.name if self.path.parent == SWEEPS.absolute() else shown(self.path)

    def exists(self) -> bool:
        return self._header.is_file()

    def check_usable(self) -> None:
        """Refuse to take over a folder that holds something other than a sweep."""
        if self.exists():
            self.header()
        elif self.path.exists() and (
            not self.path.is_dir()
            # Another worker may have made it a sweep meanwhile.
            or (any(not item.name.startswith(".") for item in self.path.iterdir()) and not self.exists())
        ):
            raise SweeperError(
                f"{self.path} is not a sweep and is not empty. Name another folder with --dir."
            )

    def create(self, project: Path | None = None) -> None:
        """Make the folder unless it exists. A new one is no more readable than the `project` that it copies."""
        self.check_usable()
        if not self.exists():
            try:
                header = {"format": 1, "salt": os.urandom(4).hex(), "created": time.time()}
                self.path.mkdir(parents=True, exist_ok=True)
                if project:
                    permissions.restrict(self.path, project)
                with suppress(NoLinks):  # of several workers that begin at once, only one sets the salt
                    if not Disk(self.path).create(self._header.name, header):
                        return
                write_json(self._header, header, durable=True)
                # Not in sweeps/ itself, where many projects keep W&B sweep files that belong in git.
                if not (ignore := self.path / ".gitignore").exists():
                    ignore.write_text("# Empty this file to let git see the sweep.\n*\n")
            except OSError as error:
                raise SweeperError(
                    f"Cannot write to {self.path}: {error.strerror}. Name another folder with --dir."
                ) from None

    def share(self) -> None:
        """Ask every controller of this folder, now and later, to claim its runs."""
        if (header := self.header())["format"] != FORMAT:
            write_json(self._header, header | {"format": FORMAT}, durable=True)
        (self.path / "claims").mkdir(exist_ok=True)

    def is_shared(self) -> bool:
        return (self.path / "claims").is_dir()

    def header(self) -> dict[str, object]:
        """Return `format`, `created` and `salt`, which sets this folder apart from others with the same runs."""
        header = read_json(self._header)
        if header is None or not isinstance(header.get("format"), int):
            raise SweeperError(
                f'{self._header} is damaged. Restore it, or write {{"format": 1, "salt": "1"}}.'
            )
        if header["format"] > FORMAT:
            raise SweeperError(
                f"{self.path} has format {header['format']}, and this sweeper reads up to {FORMAT}. "
                "Upgrade sweeper."
            )
        return header

    @property
    def _header(self) -> Path:
        return self.path / "sweep.json"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def derived(self) -> Path:
        """This folder holds metrics that were read again with other settings. It can be deleted at any time."""
        return self.path / ".derived"

    @property
    def controller_log(self) -> Path:
        return self.path / "controller.log"

    def worker_log(self, name: str) -> Path:
        """This is the `controller_log` of a worker that joined, since NFS cannot append from two machines."""
        return self.path / "workers" / f"{name}.log"

    @property
    def dashboard(self) -> Path:
        """This file holds the live dashboard's address and the path of its token, which lies outside the folder."""
        return self.path / ".dashboard.json"

    @property
    def grids(self) -> Path:
        return self.path / "grids"

    @property
    def requests(self) -> Path:
        return self.path / "requests"

    def request(self, name: str) -> Path:
        return self.requests / f"{name}.json"

    def set_aside(self, request: str) -> Path:
        """This folder holds the folders of the runs that one `redo` set aside."""
        return self.path / "set-aside" / request

    @property
    def journals(self) -> Path:
        return self.path / "journal"

    def journal(self, session: str) -> Path:
        return self.journals / f"{session}.jsonl"

    def live(self, session: str) -> Path:
        return self.path / heartbeat_name(session)

    @property
    def reserve(self) -> Path:
        """This file reserves disk space.

        It is deleted when the disk fills, so that the journal can still be written.
        """
        return self.path / ".reserve"

    def strays(self, machine: str) -> Path:
        """This folder holds the files that runs on another machine wrote into the project and not their own folder."""
        return self.path / "strays" / machine

    @property
    def sources(self) -> Path:
        """This folder holds copies of the files that unfinished runs take from another sweep."""
        return self.path / "from"

    @classmethod
    def of_run_dir(cls, run_dir: str) -> "Folder":
        return cls(Path(run_dir).parent.parent.parent)

    @property
    def leases(self) -> Path:
        return self.path / "leases"

    def lease(self, lease_id: str) -> Path:
        return self.leases / f"{lease_id}.jsonl"

    def lease_report(self, lease_id: str) -> Path:
        """This is the journal that the rented machine writes."""
        return self.leases / f"{lease_id}.machine.jsonl"

    @property
    def request_meter(self) -> Path:
        """On a rented machine, this file's size counts what its requests to the bucket have cost."""
        return self.path / ".bucket-requests"

    def funds(self, fleet: str) -> Path:
        """This file says what each of a fleet's leases held when this machine last read the bucket."""
        return self.leases / f"{fleet}.funds.json"

    def lease_log(self, lease_id: str, stage: str) -> Path:
        return self.leases / f"{lease_id}.{stage}.log"

    def code(self, digest: str) -> Path:
        """This file holds the commit and uncommitted changes behind a code digest."""
        return self.path / "code" / f"{digest}.json"

    def snapshot(self, digest: str) -> Path:
        """This archive holds the source and config files behind a code digest."""
        return self.path / "code" / f"{digest}.zip"

    def thawed(self, digest: str) -> Path:
        """This folder names the files of a snapshot that the sweep's own programs have written."""
        return self.path / "code" / f"{digest}.thawed"

    def packages(self, digest: str) -> Path:
        """This file holds a list of installed packages, which many attempts share."""
        return self.path / "packages" / f"{digest}.json"

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    def run(self, run_id: str) -> Path:
        return self.runs / run_id

    def run_dir(self, run_id: str) -> Path:
        return self.run(run_id) / "files"

    def attempt(self, run_id: str, name: str) -> AttemptDir:
        return AttemptDir(self.path / f"runs/{run_id}/{name}")  # one join, as this is called for every run

    def cleaned_attempts(self) -> list[AttemptDir]:
        return [AttemptDir(path.parent) for path in self.runs.glob("*/[0-9]*-*/cleaned.json")]

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    @property
    def wandb_link(self) -> Path:
        """This file holds the sweep's address in W&B, if it was sent from this copy of the folder."""
        return self.wandb / "link.json"

    @property
    def slurm(self) -> Path:
        """This folder holds the scripts and logs of Slurm jobs. store/slurm_files.py names what is in it."""
        return self.path / "slurm"

    def trial(self, name: str) -> "Folder":
        return Folder(self.path / "trials" / name)

    def trials(self) -> list["Folder"]:
        """Return the small sweeps of the trial rentals that this one has paid for."""
        return [Folder(path.parent) for path in sorted(self.path.glob("trials/*/sweep.json"))]

    def side_sweeps(self) -> list["Folder"]:
        """Return the sweeps that rent machines on this one's behalf: its benches, and its trials and theirs."""
        return [*self.benches(), *self.trials(), *Folder(self.path / "bench").trials()]

    def benches(self) -> list["Folder"]:
        """Return the small sweeps that `bench` ran for this one."""
        return [Folder(path.parent) for path in sorted(self.path.glob("bench/*/sweep.json"))]

    @property
    def report(self) -> Path:
        return self.path / "report"

    @property
    def figure(self) -> Path:
        return self.report / "figure.png"


def heartbeat_name(session: str) -> str:
    return f"journal/{session}.live.json"


def claim_name(key: str, number: int) -> str:
    return f"claims/{key}/{number}"


def once_name(key: str) -> str:
    return f"claims/once/{key}"


def start_name(start: str) -> str:
    return f"{STARTS}/{start}.json"


def shown(path: Path) -> str:
    """Return a path as the user would type it from here."""
    path = Path(os.path.abspath(path))
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def next_name(existing: list[Path]) -> str:
    """Return a name that sorts after `existing` whatever the clocks say, and that no copy of the folder has."""
    last = max((int(path.name[:4]) for path in existing), default=0)
    return f"{last + 1:04d}-{os.urandom(3).hex()}"


def numbered(directory: Path, suffix: str) -> list[Path]:
    """Return the files that `next_name` named, oldest first."""
    return [directory / f"{name}{suffix}" for name in numbered_names(directory, suffix)]


def numbered_names(directory: Path, suffix: str) -> list[str]:
    """Return the names of those files, without the suffix."""
    try:
        names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return sorted(name[:11] for name in names if name[11:] == suffix and _NUMBERED.match(name))
