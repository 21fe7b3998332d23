"""Gives a script's own `wandb.init` a run of the client's class that writes to the sweep folder.

It starts no wandb-core and opens no connection, so W&B cannot stall it, and it needs no account. The
follower sends on what it writes: metrics from the attempt's log, and the rest from wandb.jsonl.
"""

import atexit
import glob
import json
import numbers
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wandb
from wandb.sdk.artifacts.staging import get_staging_dir
from wandb.sdk.data_types.utils import history_dict_to_json
from wandb.sdk.lib import config_util
from wandb.sdk.wandb_helper import parse_config
from wandb.sdk.wandb_summary import Summary
from wandb.util import json_dumps_safer_history

from sweeper.store.attempt_context import AttemptContext
from sweeper.store.jsonl import Appender
from sweeper.store.placeholders import Redactor, fill
from sweeper.trial import wandb_files
from sweeper.trial.recorder import current, named_values, rank
from sweeper.trial.wandb_steps import Steps

if TYPE_CHECKING:
    ClientRun = Any  # its private parts differ between the versions that a script may bring
else:
    from wandb.sdk.wandb_run import Run as ClientRun

_GLOBALS = (
    "config summary log save use_artifact log_artifact define_metric alert watch unwatch mark_preempting "
    "log_model use_model link_model restore"
)
_BEFORE_INIT = {name: getattr(wandb, name) for name in _GLOBALS.split() if hasattr(wandb, name)}
_FROM_SERVER = _BEFORE_INIT["restore"]
wandb_files.note_originals()


class _Attempt:
    """Holds what the script's W&B runs share, should it start several."""

    def __init__(self, context: AttemptContext) -> None:
        self.context, self.recorder = context, current()
        self.steps = Steps(self.recorder, context)
        stored = json.loads(context.attempt.config.read_text())
        self.config = fill(stored, context.run_dir, context.root, context.secrets, os.environ)
        self.media: dict[str, Any] = {}
        self.run: AttemptRun | None = None
        self.may_send = wandb_files.Filter(context).allows
        self._notes = Appender(context.attempt.wandb)
        self._redactor = Redactor(context.secrets, os.environ)

    def note(self, **line: Any) -> None:
        if rank() == 0:
            self._notes.append(self._redactor.value(json.loads(json_dumps_safer_history(line))))


@cache
def _attempt() -> _Attempt:
    context = AttemptContext.received()
    assert context, "the bridge is installed only in an attempt"
    return _Attempt(context)


def init(*_: Any, config: Any = None, **asked: Any) -> "AttemptRun":
    """Replace `wandb.init`. The sweep decides id, name, project and mode, and `config` supplies only defaults."""
    attempt = _attempt()
    if attempt.run is None:
        kept = [*Path(attempt.context.run_dir).rglob("*"), *attempt.context.attempt.script_files.glob("*")]
        # Without a file to resume from, even a script that allows resuming starts over.
        resumed = (
            bool(asked.get("resume")) and any(path.is_file() for path in kept) and attempt.steps.resume()
        )
        attempt.run = AttemptRun(attempt, resumed)
    elif attempt.run._is_finished:
        attempt.steps.begin_again()
        attempt.run = AttemptRun(attempt, resumed=False)
    run = attempt.run
    run._take_defaults(config, asked)
    vars(wandb).update({name: getattr(run, name) for name in _BEFORE_INIT}, run=run)
    return run


class AttemptRun(ClientRun):  # type: ignore[misc]
    url = project_url = sweep_url = None

    def __init__(self, attempt: _Attempt, resumed: bool) -> None:
        self._attempt, self._is_finished = attempt, False
        self._noted: dict[str, str] = {}
        self._files = attempt.context.attempt.script_files
        self._files.mkdir(parents=True, exist_ok=True)
        variables = {"run_id": "RUN_ID", "run_group": "RUN_GROUP", "run_name": "NAME", "project": "PROJECT"}
        given: dict[str, Any] = {key: os.environ.get(f"WANDB_{name}") for key, name in variables.items()}
        settings = wandb.Settings(
            mode="offline", entity=os.environ.get("WANDB_ENTITY"), resumed=resumed, **given
        )
        super().__init__(settings=settings, sweep_config=attempt.config)
        self._attach_id = None  # a forked worker writes to the same files, and has no service to attach to
        self.summary = Summary(lambda: attempt.media | attempt.recorder.latest)
        self.summary._set_update_callback(self._record_summary)
        atexit.register(self._keep_saved_files)

    def __reduce__(self) -> tuple[Callable[[], "AttemptRun"], tuple[()]]:
        return init, ()

    @property
    def dir(self) -> str:
        return str(self._files)

    @property
    def step(self) -> int:
        return self._attempt.steps.own

    def _take_defaults(self, config: Any, asked: dict[str, Any]) -> None:
        defaults = config_util.dict_from_config_file("config-defaults.yaml") or {}
        keys = {"include": asked.get("config_include_keys"), "exclude": asked.get("config_exclude_keys")}
        defaults |= parse_config(config or {}, **keys)  # type: ignore[no-untyped-call]
        self._config._update(defaults, allow_val_change=True, ignore_locked=True)
        self._config.merge_locked(
            _with_defaults(self._attempt.config, defaults), user="sweep", _allow_val_change=True
        )
        if asked.get("tags") or asked.get("notes"):
            self.tags, self.notes = tuple(asked.get("tags") or ()), asked.get("notes")
            self._attempt.note(tags=self.tags, notes=self.notes)

    def _config_callback(self, *_: Any, **__: Any) -> None:
        own = _additions(self._config.as_dict(), self._attempt.config)
        new = {
            key: value
            for key, value in own.items()
            if key != "_wandb" and self._noted.get(key) != repr(value)
        }
        if new:
            self._noted |= {key: repr(value) for key, value in new.items()}
            self._attempt.note(config=new)

    def _log(self, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        if not isinstance(data, Mapping):
            raise TypeError("wandb.log must be passed a dictionary")
        scalars = {key: value for key, value in named_values(data).items() if _is_scalar(value)}
        self._record(data, self._attempt.steps.of(self._attempt.recorder.plain(scalars), step, commit))

    def _record_summary(self, record: Any) -> None:
        self._record({".".join(item.key): item.value for item in record.update}, self._attempt.steps.newest)

    def _record(self, data: Mapping[str, Any], step: int) -> None:
        metrics: dict[str, Any] = {}
        media: dict[str, Any] = {}
        for key, value in named_values(data).items():
            if _is_scalar(value):
                metrics[key] = value
                continue
            try:
                media |= history_dict_to_json(self, self._serialize_custom_charts({key: value}), step=step)
                json_dumps_safer_history(media)
            except Exception as error:  # a picture is not worth the run
                media.pop(key, None)
                print(f"sweeper: {key} could not be kept for W&B: {error!r}", file=sys.stderr)
        for described in (value for value in media.values() if isinstance(value, dict)):
            for key in ("artifact_path", "_latest_artifact_path"):  # a table is sent as a file instead
                described.pop(key, None)
        if media:
            self._attempt.media |= media
            self._attempt.note(step=step, media=media)
        self._attempt.recorder.log(metrics, step)

    def define_metric(self, name: str, step_metric: Any = None, *args: Any, **kwargs: Any) -> Any:
        metric = super().define_metric(name, step_metric, *args, **kwargs)
        self._attempt.note(define={"name": name, "step_metric": metric.step_metric, "hidden": metric.hidden})
        if metric.summary:
            self._attempt.note(summary=name, kinds=list(metric.summary))
        return metric

    def save(self, glob_str: Any = "", base_path: Any = None, policy: str = "live") -> list[str]:
        """Link the files now, so that later writes count. `finish` copies them, so that the folder stands alone."""
        base = Path(base_path or ("." if not os.path.isabs(glob_str) else Path(glob_str).parent)).absolute()
        saved = []
        for path in (Path(os.path.abspath(name)) for name in glob.glob(os.fspath(glob_str))):
            if path.is_file() and not path.is_relative_to(self._files) and self._attempt.may_send(path):
                link = self._files / (path.relative_to(base) if path.is_relative_to(base) else path.name)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(path)
                saved.append(str(link))
        return saved

    def restore(self, name: str, run_path: str | None = None, **kwargs: Any) -> Any:
        """Open one of the run's own files from the folder, or another run's from the server."""
        return _FROM_SERVER(name, run_path, **kwargs) if run_path else open(self._files / name)

    def log_artifact(
        self, artifact_or_path: Any, name: Any = None, type: Any = None, aliases: Any = None, **_: Any
    ) -> Any:
        artifact, aliases = self._prepare_artifact(artifact_or_path, name, type, aliases)
        files = {
            entry.path: entry.local_path for entry in artifact.manifest.entries.values() if entry.local_path
        }
        if artifact.type != "run_table" and rank() == 0:  # a table is kept as media
            folder = os.urandom(4).hex()
            for inside, source in files.items():
                if not self._attempt.may_send(source, inside):
                    continue
                target = self._attempt.context.attempt.script_artifacts / folder / inside
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
            about = {key: getattr(artifact, key) for key in ("name", "type", "description", "metadata")}
            self._attempt.note(artifact=about | {"folder": folder, "aliases": aliases})
        for source in files.values():
            if Path(source).is_relative_to(get_staging_dir()):  # an upload would have deleted this copy
                Path(source).unlink(missing_ok=True)
        artifact.wait = lambda *_, **__: artifact  # its upload is the follower's business
        return artifact

    def log_model(self, path: Any, name: str | None = None, aliases: Any = None) -> None:
        self.log_artifact(path, name, "model", aliases)

    def use_artifact(self, artifact_or_name: Any, type: str | None = None, **_: Any) -> Any:
        """Fetch an artifact by name. This is the one call that needs the server, and an account."""
        if isinstance(artifact_or_name, str):
            return wandb.Api().artifact(artifact_or_name, type)
        return artifact_or_name

    def use_model(self, name: str) -> Any:
        return self.use_artifact(name).download()

    def link_artifact(self, *_: Any, **__: Any) -> None:
        print("sweeper: an artifact cannot be linked before it is uploaded; link it in W&B.", file=sys.stderr)

    link_model = link_artifact

    def finish(self, *_: Any, **__: Any) -> None:
        self._keep_saved_files()
        self._is_finished = True
        vars(wandb).update(_BEFORE_INIT, run=None)

    _finish = finish

    def _keep_saved_files(self) -> None:
        for link in list(self._files.rglob("*")):
            if link.is_symlink() and link.is_file():
                source = link.resolve()
                link.unlink()
                shutil.copyfile(source, link)


def _with_defaults(config: dict[str, Any], defaults: Any) -> dict[str, Any]:
    """Return `config`, with the script's defaults filling the gaps in its sections."""
    return {
        key: {**defaults[key], **_with_defaults(value, defaults[key])}
        if isinstance(value, dict) and isinstance(defaults.get(key), dict)
        else value
        for key, value in config.items()
    }


def _additions(config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return what the script added to the config. The given part is stored already, with its secrets hidden."""
    own = {key: value for key, value in config.items() if key not in given}
    for key, section in given.items():
        if (
            isinstance(section, dict)
            and isinstance(config.get(key), dict)
            and (more := _additions(config[key], section))
        ):
            own[key] = more
    return own


def _is_scalar(value: Any) -> bool:
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        return all(size == 1 for size in value.shape)
    return value is None or isinstance(value, str | numbers.Real)
