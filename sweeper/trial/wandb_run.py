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
from sweeper.trial.wandb_artifacts import Artifacts
from sweeper.trial.wandb_config import CommandLine
from sweeper.trial.wandb_steps import Steps

if TYPE_CHECKING:  # their private parts differ between the versions that a script may bring
    ClientConfig = Any
    ClientRun = Any
else:
    from wandb.sdk.wandb_config import Config as ClientConfig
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
        self.may_send = wandb_files.Filter(context).allows
        self.command_line, self.artifacts = CommandLine(context), Artifacts(context, self.note, self.may_send)
        stored = json.loads(context.attempt.config.read_text())
        self.config = fill(stored, context.run_dir, context.root, context.secrets, os.environ)
        self.media: dict[str, Any] = {}
        self.runs: list[AttemptRun] = []  # oldest first
        self._notes = Appender(context.attempt.wandb)
        self._redactor = Redactor(context.secrets, os.environ)

    @property
    def active(self) -> list["AttemptRun"]:
        return [run for run in self.runs if not run._is_finished]

    def note(self, **line: Any) -> None:
        if rank() == 0:
            self._notes.append(self._redactor.value(json.loads(json_dumps_safer_history(line))))


@cache
def _attempt() -> _Attempt:
    context = AttemptContext.received()
    assert context, "the bridge is installed only in an attempt"
    if context.stack:
        raise RuntimeError(
            "With sweeper.stack, wandb.init cannot tell the members apart. Call sweeper.log with a value for "
            "each, and every member gets a W&B run of its own."
        )
    return _Attempt(context)


def init(*_: Any, config: Any = None, **asked: Any) -> "AttemptRun":
    """Replace `wandb.init`. The sweep decides id, name, project and mode."""
    attempt, reinit = _attempt(), _reinit(asked)
    if reinit in (True, "finish_previous"):
        for run in attempt.active:
            run.finish()
    if not attempt.runs:
        steps = Steps(attempt.recorder, attempt.context)
        kept = [*Path(attempt.context.run_dir).rglob("*"), *attempt.context.attempt.script_files.glob("*")]
        # Without a file to resume from, even a script that allows resuming starts over.
        resumed = bool(asked.get("resume")) and any(path.is_file() for path in kept) and steps.resume()
        attempt.runs.append(AttemptRun(attempt, steps, resumed))
    elif reinit == "create_new" or not attempt.active:
        attempt.runs.append(AttemptRun(attempt, attempt.runs[-1]._steps.following(), resumed=False))
    run = attempt.active[-1]
    run._take_config(config, asked)
    if reinit != "create_new" or wandb.run is None:
        vars(wandb).update({name: getattr(run, name) for name in _BEFORE_INIT}, run=run)
    return run


def _reinit(asked: dict[str, Any]) -> Any:
    """Return what the script wants done with its active runs: by an argument, in `settings` or for all calls."""
    settings = asked.get("settings") or {}
    in_settings = settings.get("reinit") if isinstance(settings, Mapping) else settings.reinit
    for_all = getattr(getattr(wandb.sdk.wandb_setup, "_singleton", None), "settings", None)
    given = (
        asked.get("reinit"),
        in_settings,
        getattr(for_all, "reinit", None),
        os.environ.get("WANDB_REINIT"),
    )
    return next((one for one in given if one not in (None, "default")), None)


class _Config(ClientConfig):  # type: ignore[misc]
    """Lets a value that the script parsed replace the sweep's, which is locked against its defaults."""

    def _update(self, d: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._update(self._without_parsed(parse_config(d)), *args, **kwargs)  # type: ignore[no-untyped-call]

    def __setitem__(self, key: str, value: Any) -> None:
        if self._without_parsed({key: value}):
            super().__setitem__(key, value)

    __setattr__ = __setitem__

    def _without_parsed(self, values: dict[str, Any]) -> dict[str, Any]:
        """Set those of the values that the script parsed, and return the others."""
        attempt = _attempt()
        parsed = {
            key: value
            for key, value in values.items()
            if key in attempt.config and attempt.command_line.is_parsed(key, value, attempt.config[key])
        }
        self.update_locked(parsed, user="sweep", _allow_val_change=True)
        return {key: value for key, value in values.items() if key not in parsed}


class AttemptRun(ClientRun):  # type: ignore[misc]
    url = project_url = sweep_url = None

    def __init__(self, attempt: _Attempt, steps: Steps, resumed: bool) -> None:
        self._attempt, self._steps, self._is_finished = attempt, steps, False
        self._noted: dict[str, str] = {}
        self._names: dict[str, str] = {}  # each logged name, and the name of its metric
        self._files = attempt.context.attempt.script_files
        self._files.mkdir(parents=True, exist_ok=True)
        variables = {"run_id": "RUN_ID", "run_group": "RUN_GROUP", "run_name": "NAME", "project": "PROJECT"}
        given: dict[str, Any] = {key: os.environ.get(f"WANDB_{name}") for key, name in variables.items()}
        settings = wandb.Settings(
            mode="offline", entity=os.environ.get("WANDB_ENTITY"), resumed=resumed, **given
        )
        super().__init__(settings=settings, sweep_config=attempt.config)
        object.__setattr__(self._config, "__class__", _Config)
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
        return self._steps.own

    def _take_config(self, config: Any, asked: dict[str, Any]) -> None:
        defaults = config_util.dict_from_config_file("config-defaults.yaml") or {}
        keys = {"include": asked.get("config_include_keys"), "exclude": asked.get("config_exclude_keys")}
        own = parse_config(config or {}, **keys)  # type: ignore[no-untyped-call]
        self._config._update(defaults | own, allow_val_change=True, ignore_locked=True)
        given = {key: value for key, value in self._attempt.config.items() if key in defaults | own}
        merged = self._attempt.command_line.merged(given, defaults | own)
        self._config.merge_locked(merged, user="sweep", _allow_val_change=True)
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
        self._record(data, self._steps.of(self._attempt.recorder.plain(scalars), step, commit))

    def _record_summary(self, record: Any) -> None:
        self._record({".".join(item.key): item.value for item in record.update}, self._steps.newest)

    def _record(self, data: Mapping[str, Any], step: int) -> None:
        metrics: dict[str, Any] = {}
        media: dict[str, Any] = {}
        for key, value in named_values(data).items():
            if _is_scalar(value):
                metrics[self._metric(key)] = value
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

    def _metric(self, name: str) -> str:
        """Return a logged name's metric. It is `run2/loss` if another active run of the script has `loss`."""
        if name not in self._names:
            taken = any(run._names.get(name) == name for run in self._attempt.active)
            self._names[name] = f"run{self._attempt.runs.index(self) + 1}/{name}" if taken else name
        return self._names[name]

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
        copies = artifact.type != "run_table" and rank() == 0  # a table is kept as media
        return self._attempt.artifacts.keep(artifact, aliases, copies)

    def log_model(self, path: Any, name: str | None = None, aliases: Any = None) -> None:
        self.log_artifact(path, name, "model", aliases)

    def use_artifact(self, artifact_or_name: Any, type: str | None = None, **_: Any) -> Any:
        """Return an artifact. One that the run did not log itself is all that needs the server, and an account."""
        if isinstance(artifact_or_name, str):
            own = self._attempt.artifacts.find(artifact_or_name)
            return wandb.Api().artifact(artifact_or_name, type) if own is None else own
        return artifact_or_name

    def use_model(self, name: str) -> Any:
        return self.use_artifact(name).download()

    def link_artifact(self, *_: Any, **__: Any) -> None:
        print("sweeper: an artifact cannot be linked before it is uploaded; link it in W&B.", file=sys.stderr)

    link_model = link_artifact

    def finish(self, *_: Any, **__: Any) -> None:
        self._keep_saved_files()
        self._is_finished = True
        if wandb.run is self:
            vars(wandb).update(_BEFORE_INIT, run=None)

    _finish = finish

    def _keep_saved_files(self) -> None:
        for link in list(self._files.rglob("*")):
            if link.is_symlink() and link.is_file():
                source = link.resolve()
                link.unlink()
                shutil.copyfile(source, link)


def _additions(config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return what the script added to the config. The given part is stored already, with its secrets hidden.

    A list counts as added where the sweep knows only its first item, as for `--tags a b`.
    """
    own = {
        key: value
        for key, value in config.items()
        if key not in given or (isinstance(value, list) and value[1:] and value[0] == given[key])
    }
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
