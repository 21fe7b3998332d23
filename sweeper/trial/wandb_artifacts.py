"""Keeps the artifacts that a script logs in the attempt's folder, and serves them back from there.

They are uploaded only when the attempt ends, so the server cannot answer for them while the script runs.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wandb.sdk.artifacts.staging import get_staging_dir

from sweeper.store import jsonl
from sweeper.store.attempt_context import AttemptContext

if TYPE_CHECKING:
    ClientArtifact = Any  # its private parts differ between the versions that a script may bring
else:
    from wandb import Artifact as ClientArtifact


class KeptArtifact(ClientArtifact):  # type: ignore[misc]
    """An artifact of the client's class that answers as a logged one, from its copy in the sweep folder."""

    # These replace properties that ask the server.
    name = version = source_version = entity = project = ""
    aliases: Sequence[str] = ()
    tags: Sequence[str] = ()
    url = None
    kept_in: Path
    store: "Artifacts"

    def is_draft(self) -> bool:
        return False

    def wait(self, *_: Any, **__: Any) -> "KeptArtifact":
        return self

    def save(self, *_: Any, **__: Any) -> None:
        self.store.describe(self)

    def download(self, root: Any = None, *_: Any, **__: Any) -> str:
        # The client's default, ./artifacts/NAME, would be shared by all runs.
        root = root or Path(self.store.context.run_dir, "artifacts", self.name)
        return str(shutil.copytree(self.kept_in, root, dirs_exist_ok=True))

    checkout = download

    def file(self, root: Any = None) -> str:
        if len(self.manifest.entries) != 1:
            raise ValueError(f"{self.name} does not hold exactly one file. Call download() for all of them.")
        return os.path.join(self.download(root), *self.manifest.entries)

    def get_entry(self, name: Any) -> Any:
        return _Entry(super().get_entry(name), self)

    get_path = get_entry


class _Entry:
    def __init__(self, entry: Any, artifact: KeptArtifact) -> None:
        self._entry, self._artifact = entry, artifact

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def download(self, root: Any = None, *_: Any, **__: Any) -> str:
        return os.path.join(self._artifact.download(root), self._entry.path)


class Artifacts:
    """Holds the artifacts of all of a run's attempts. `note` adds a line to this attempt's wandb.jsonl."""

    def __init__(
        self, context: AttemptContext, note: Callable[..., None], may_send: Callable[[str, str], bool]
    ) -> None:
        self.context, self._note, self._may_send = context, note, may_send

    def keep(self, artifact: Any, aliases: list[str], copies: bool) -> Any:
        """Make a finalized artifact a logged one. Unless it `copies`, its files are left to another process."""
        if isinstance(artifact, KeptArtifact):
            artifact.aliases = list(dict.fromkeys([*artifact.aliases, *aliases]))
            self.describe(artifact)
            return artifact
        folder = self.context.attempt.script_artifacts / os.urandom(4).hex()
        for entry in (one for one in artifact.manifest.entries.values() if one.local_path):
            if copies and self._may_send(entry.local_path, entry.path):
                (folder / entry.path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(entry.local_path, folder / entry.path)
            # An upload would have deleted this copy.
            if Path(entry.local_path).is_relative_to(get_staging_dir()):
                Path(entry.local_path).unlink(missing_ok=True)
        self._serve(artifact, folder, len(self._versions(artifact.name)), aliases)
        if copies:
            self.describe(artifact)
        return artifact

    def describe(self, artifact: KeptArtifact) -> None:
        """Ask for an artifact's upload. W&B takes the same files again as the same version, with new aliases."""
        if artifact.kept_in.parent == self.context.attempt.script_artifacts:
            about = {key: getattr(artifact, key) for key in ("type", "description", "metadata", "aliases")}
            self._note(
                artifact=about | {"name": artifact.name.partition(":")[0], "folder": artifact.kept_in.name}
            )

    def find(self, path: str) -> KeptArtifact | None:
        """Return the artifact that the run has logged as `[entity/project/]name:alias`, if it has."""
        name, _, alias = path.rpartition("/")[2].partition(":")
        for number, (folder, record) in reversed(list(enumerate(self._versions(name).items()))):
            if (alias or "latest") in (f"v{number}", "latest", *record["aliases"]) and folder.is_dir():
                artifact = ClientArtifact(name, record["type"], record["description"], record["metadata"])
                artifact.add_dir(str(folder), skip_cache=True, policy="immutable")
                artifact.finalize()
                return self._serve(artifact, folder, number, record["aliases"])
        return None

    def _versions(self, name: str) -> dict[Path, dict[str, Any]]:
        """Return each version's folder and newest record, with the oldest version first."""
        return {
            attempt.script_artifacts / line["artifact"]["folder"]: line["artifact"]
            for attempt in self.context.lineage
            for line in jsonl.read(attempt.wandb)
            if line.get("artifact", {}).get("name") == name
        }

    def _serve(self, artifact: Any, folder: Path, number: int, aliases: list[str]) -> KeptArtifact:
        name, version = artifact.name, f"v{number}"
        artifact.__class__ = KeptArtifact  # the script keeps using the object that it made
        vars(artifact).update(
            name=f"{name}:{version}",
            version=version,
            source_version=version,
            entity=os.environ.get("WANDB_ENTITY", ""),
            project=os.environ.get("WANDB_PROJECT", ""),
            aliases=list(aliases),
            tags=[],
            kept_in=folder,
            store=self,
        )
        return artifact  # type: ignore[no-any-return]
