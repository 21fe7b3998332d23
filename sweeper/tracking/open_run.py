"""Opens a W&B run in the real client, and sends a run's steps, files and summary to it."""

import glob
import json
import shutil
from pathlib import Path
from typing import Any, Literal

import wandb

from sweeper.model import State
from sweeper.store.folder import Folder
from sweeper.store.results import Results, RunResult
from sweeper.store.series.curves import Curve
from sweeper.tracking import content
from sweeper.tracking.account import RunGroup, run_name
from sweeper.tracking.server import ROW, RemoteRun

_STALE = "sweeper/stale_through_step"
_ARTIFACTS = "sweeper/artifacts"

# What the client would gather describes the follower, not the run. Leaving it out also makes `init` 7x
# cheaper, and keeps the client from asking a cloud's metadata address.
_QUIET: dict[str, Any] = {
    "program": "sweeper",
    "console": "off",
    "silent": True,
    "symlink": False,
    "save_code": False,
    "disable_git": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_viewer": True,
    "x_save_requirements": False,
    # Otherwise Stop, pressed on one run's page, would interrupt the follower of them all.
    "stop_fn": lambda: None,
    # `init_timeout` does not bound `init`; these do.
    "x_graphql_retry_max": 2,
    "x_graphql_retry_wait_min_seconds": 0.5,
    "x_graphql_retry_wait_max_seconds": 2,
    "x_graphql_timeout_seconds": 20,
    "x_file_stream_retry_wait_max_seconds": 15,  # so that the end of an outage is soon noticed
}
# A finished run's upload gives up soon. A live run keeps the client's default of retrying for days.
_FEW_RETRIES: dict[str, Any] = {
    f"x_{channel}_{name}": value
    for channel in ("file_stream", "file_transfer")
    for name, value in {"retry_max": 2, "retry_wait_min_seconds": 0.5, "retry_wait_max_seconds": 2}.items()
} | {"x_file_stream_timeout_seconds": 60}


def start(folder: Folder, place: RunGroup, run_id: str, online: bool, live: bool, **about: Any) -> wandb.Run:
    """Open a run. Online it is continued. Offline runs cannot be continued, so their files are written afresh."""
    mode: Literal["online", "offline"] = "online" if online else "offline"
    if not online:
        delete_offline(folder, place, run_id)
    settings: dict[str, Any] = _QUIET | ({} if live else _FEW_RETRIES) | {"x_skip_transaction_log": online}
    try:
        client = wandb.init(
            id=place.id(run_id),
            entity=place.entity,
            project=place.project,
            group=place.group,
            mode=mode,
            dir=None if online else folder.wandb.parent,  # the client adds "wandb"
            resume="allow" if online else None,
            reinit="create_new",
            settings=wandb.Settings(**settings),
            **about,
        )
    except wandb.Error:
        # The client leaves the id taken, and every later try would fail as "in use".
        wandb.setup().assert_service().inform_finish(place.id(run_id))
        raise
    if not online:
        # Its debug logs outweigh the run, and one is a link into our scratch folder.
        shutil.rmtree(Path(client.settings.log_internal).parent, ignore_errors=True)
    return client


def delete_offline(folder: Folder, place: RunGroup, run_id: str) -> None:
    for earlier in folder.wandb.glob(f"offline-run-*-{place.id(run_id)}"):
        shutil.rmtree(earlier)


class OpenRun:
    """Sends each step once, in order. W&B's history can only grow."""

    def __init__(self, results: Results, run: RunResult, place: RunGroup, held: RemoteRun | None) -> None:
        """Open the run in W&B. `held` is what the server has of it already, and None offline."""
        own = content.extras(results, run)
        self._config = content.config(results, run, own)
        first = results.attempt_dir(run.attempts[0])
        self._files, self._kept_artifacts = first.script_files, first.script_artifacts
        self._client = start(
            results.folder,
            place,
            run.id,
            online=held is not None,
            live=run.state is State.RUNNING,
            name=run_name(run.run),
            job_type="run",
            config=self._config,
        )
        held = held or RemoteRun()
        self.last_step, self.rows, self._to_skip = held.last_step, held.rows, held.rows_not_shown
        self.stale_step: int | None = None
        self._last_row = held.last_row
        self._artifacts: int = held.summary.get(_ARTIFACTS, 0)
        self._defined: set[str] = set()
        self._seen: object = None

    def advance(self, results: Results, run: RunResult) -> None:
        """Send what a running run has added."""
        newest = results.attempt_dir(run.attempts[-1])
        seen = [(path, path.stat().st_size) for path in newest.row_logs if path.exists()]
        if seen != self._seen:
            self._seen = seen
            own = content.extras(results, run)
            self._send(content.rows(results, run, own), own, content.config(results, run, own))
        facts = content.facts(results, run)
        shown = ("state", "cost_usd", "gpu_seconds", "seconds", "card", "cloud", "attempts")
        self._client.summary.update({f"sweeper/{key}": facts[key] for key in shown})

    def complete(self, results: Results, run: RunResult, summary: dict[str, Any]) -> None:
        """Send all the rest of a run that is not running."""
        own = content.extras(results, run)
        rows = content.rows(results, run, own)
        if run.state is not State.WAITING and self.last_step > max(rows, default=-1):
            self.stale_step = self.last_step
        self._send(rows, own, content.config(results, run, own))
        self._save(sorted(self._files.rglob("*")))
        for record in own.artifacts[self._artifacts :]:
            self._log_artifact(self._kept_artifacts / record["folder"], record)
            self._artifacts += 1
        marks = {_STALE: self.stale_step, _ARTIFACTS: len(own.artifacts) or None}
        self._client.summary.update(summary | {key: mark for key, mark in marks.items() if mark is not None})

    def close(self, state: State) -> None:
        """Finish the run. This blocks for as long as an outage lasts."""
        if state is State.WAITING:
            self._client.mark_preempting()
        self._client.finish(exit_code=0 if state in (State.DONE, State.PRUNED) else 1)

    def _send(self, rows: Curve, own: content.Extras, config: dict[str, Any]) -> None:
        if json.dumps(config) != json.dumps(self._config):
            self._config = config
            self._client.config.update(config, allow_val_change=True)  # type: ignore[no-untyped-call]
        # A live run is often opened before its script has called `wandb.init`.
        tags = self._client.tags or ()
        if new := [tag for tag in own.tags if tag not in tags]:
            self._client.tags = (*tags, *new)
        if own.notes and own.notes != self._client.notes:
            self._client.notes = own.notes
        for name in own.definitions.keys() - self._defined:
            self._defined.add(name)
            self._client.define_metric(**own.definitions[name])
        if _differ(rows.get(self.last_step, {}), self._last_row):
            self.stale_step = self.last_step
        for step, values in rows.items():
            if step > self.last_step:
                if self._to_skip:
                    self._to_skip -= 1
                else:
                    self._client.log(content.fitted(values) | {ROW: self.rows + 1}, step=step, commit=True)
                    self.rows += 1
                self.last_step, self._last_row = step, values
                if step in own.media:
                    self._save([self._files / path for path in _paths(own.media[step])])

    def _save(self, paths: list[Path]) -> None:
        for path in paths:
            if path.is_file():
                self._client.save(glob.escape(str(path)), base_path=self._files, policy="now")

    def _log_artifact(self, files: Path, record: dict[str, Any]) -> None:
        artifact = wandb.Artifact(record["name"], record["type"], record["description"], record["metadata"])
        if files.is_dir():
            artifact.add_dir(str(files), skip_cache=True, policy="immutable")
            self._client.log_artifact(artifact, aliases=record["aliases"])


def _differ(ours: dict[str, Any], sent: dict[str, Any]) -> bool:
    """Return whether an attempt that did a step again got other numbers than W&B was given."""
    return any(
        isinstance(value, int | float)
        and isinstance(was := sent.get(key), int | float)
        and repr(float(value)) != repr(float(was))
        for key, value in ours.items()
    )


def _paths(media: object) -> list[str]:
    """Return the files that the client's JSON for an image, a table or a list of them refers to."""
    if isinstance(media, list):
        return [path for item in media for path in _paths(item)]
    if not isinstance(media, dict):
        return []
    named = [media.get("path"), *media.get("filenames", [])] if "_type" in media else []
    return [path for path in named if isinstance(path, str)] + _paths(list(media.values()))
