"""Holds what was typed for `plan`, `run`, `check` or `bench`, and loads the sweep that it stands for."""

import os
import shlex
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from sweeper.app import follow_up, recall
from sweeper.config import (
    Past,
    Top,
    as_override,
    load_sweep,
)
from sweeper.config.load import Written
from sweeper.config.reading import notify_urls, variables
from sweeper.errors import SweeperError
from sweeper.model import Invocation, Sweep
from sweeper.store.folder import SWEEPS, Folder, shown
from sweeper.worker.searching import with_known_runs

Mode = Literal["local", "cloud", "rehearsal", "slurm", "hosts"]
# These are the user's own machines. Each has a flag and a section of this name, and either one selects it.
OWN_MACHINES: tuple[Mode, ...] = ("slurm", "hosts")


@dataclass(frozen=True)
class Request:
    """Holds the command line of `plan`, `run` or `bench`."""

    config: str | None  # or a sweep's name, until it is `resolved`
    overrides: list[str] = field(default_factory=list)
    command: list[str] | None = None
    entry: str | None = None
    count: int | None = None
    dir: Path | None = None
    local: bool = False
    cloud: bool = False
    address: str | None = None
    rehearse: bool = False
    top: int | None = None
    from_sweep: str | None = None
    slurm: bool = False
    hosts: str | None = None
    join: bool = False
    refresh: Callable[[Path], object] | None = None  # brings a rented sweep up to date before it is ranked
    jobs: int | None = None
    recalled: recall.Recalled | None = None  # the sweep whose name was typed

    @property
    def places(self) -> list[str]:
        """Return the names of the flags that were given to say where the sweep runs."""
        names = ("local", "cloud", "address", *OWN_MACHINES, "join", "rehearse")
        return [name for name in names if getattr(self, name) not in (None, False)]

    def resolved(self) -> "Request":
        """Return the request with what a sweep was last run with in place of its name."""
        if self.recalled or self.config is None or not (folder := recall.named(self.config)):
            return self
        recalled = recall.recall(folder)
        if recalled.lacks_config:
            raise recall.missing_config(recalled)
        if not recalled.grid.get("invocation"):
            recalled = _confirmed(recalled)
        return self.added_to(recalled)

    def added_to(self, recalled: recall.Recalled) -> "Request":
        """Return the recalled command line, with whatever this one gives in place of its own."""
        then, grid, name = recalled.invocation, recalled.grid, recalled.folder.name
        earlier, (top, for_top) = list(grid["overrides"]), recalled.follow_up
        names = [one.partition("=")[2] for one in self.overrides if recall.sets(one, "sweeper.name")]
        is_renamed = bool(names) and names[-1].strip("'\"") != grid["name"].removesuffix(recall.REHEARSAL)
        is_moved = self.dir and self.dir.expanduser().resolve() != recalled.folder.path.resolve()
        if self.top or self.from_sweep is not None or is_renamed or is_moved:  # a new sweep has no best yet
            top, for_top = self.top, recall.settings_in(for_top)
        source = None if self.from_sweep is None else Folder.look_up(self.from_sweep)
        if source == recalled.folder or (self.command and not then.config):  # either brings its own values
            earlier = recall.settings_in(earlier)
        elsewhere = [flag for flag in self.places if flag not in ("local", "join", "rehearse")]
        if grid["rehearsal"] and elsewhere:
            raise SweeperError(
                f"{name} is a rehearsal, which runs here. For --{elsewhere[0]}, name the real sweep or its config."
            )

        def overrides_set(*keys: str) -> bool:
            return any(recall.sets(one, f"sweeper.{key}") for one in self.overrides for key in keys)

        has_code = self.command or self.entry or (then.config and overrides_set("entry", "command"))
        place: dict[str, Any] = {} if self.places else then.place
        return replace(
            self,
            config=then.config,
            overrides=recall.merged([*earlier, *for_top], self.overrides, then.command or ()),
            command=self.command if has_code else then.command,
            entry=self.entry if has_code else then.entry,
            count=self.count or (None if overrides_set("search.runs") else then.count),
            dir=self.dir and self.dir.expanduser().absolute(),
            rehearse=self.rehearse or grid["rehearsal"],
            top=top,
            from_sweep=str(source.path) if source and recalled.cwd != Path.cwd() else self.from_sweep,
            jobs=self.jobs or (None if elsewhere or self.join else then.jobs),
            recalled=replace(recalled, is_renamed=is_renamed),
            **place,
        )

    def folder(self, name: str) -> Folder:
        """Return the folder of the sweep with this name. One that was recalled keeps its own, unless it is renamed."""
        if self.dir or not (recalled := self.recalled):
            return Folder((self.dir or SWEEPS / name).expanduser().absolute())
        if recalled.is_renamed and name != recalled.grid["name"]:
            return Folder(recalled.cwd / SWEEPS / name)
        if name.endswith(recall.REHEARSAL) and not recalled.grid["name"].endswith(recall.REHEARSAL):
            return Folder(Path(f"{recalled.folder.path}{recall.REHEARSAL}"))
        return recalled.folder

    def load(self, rehearse: bool, written: Callable[[Written], None] | None = None) -> Sweep:
        if not (recalled := self.recalled):
            return self._load(rehearse, written)
        try:
            with chdir(recalled.cwd):
                return self._load(rehearse, written)
        except SweeperError as error:
            # It may be about a word that was not typed today. Today's are left out, as a refused one may be a key.
            line = Request(None).added_to(recalled)._line(recalled.grid["name"])
            raise type(error)(f"{error}\n{recalled.folder.name} stands for{line}") from None

    def _invocation(self) -> Invocation:
        command = self.command and [
            variables.by_name(one) for one in self.command if not notify_urls.is_given(one)
        ]
        config = self.config and os.path.expanduser(self.config)
        flags = [flag for flag in self.places if flag not in ("join", "rehearse")]
        return Invocation(
            os.getcwd(),
            shown(Path(config)) if config and os.path.isabs(config) else config,
            command,
            self.entry,
            self.count,
            None if self.join else self.jobs,
            {"local": True} if self.join else {flag: getattr(self, flag) for flag in flags},
            self._notifies or bool(self.recalled and self.recalled.invocation.notified),
        )

    @property
    def _notifies(self) -> bool:
        return any(map(notify_urls.is_given, [*self.overrides, *(self.command or ())]))

    def about_name(self, name: str) -> list[str]:
        """Return the notes that spell out a sweep's name, without any secret."""
        if not self.recalled:
            return []
        notes = [f"In full{self._line(name)}"]
        if self.recalled.invocation.notified and not self._notifies:
            notes.append(
                "The sweeper.notify that was typed for it is a secret, and was not kept. Give it again."
            )
        return notes

    def _line(self, name: str) -> str:
        """Return the end of a sentence that gives the whole command line, and where to type it."""
        assert self.recalled
        now, cwd = self._invocation(), self.recalled.cwd
        overrides = [variables.by_name(one) for one in self.overrides if not notify_urls.is_given(one)]
        flags = {"from": self.from_sweep, "top": self.top, "entry": self.entry, "count": self.count}
        flags |= {"jobs": self.jobs, "rehearse": self.rehearse, **now.place}
        if (path := self.folder(name).path.resolve()) != (cwd / SWEEPS / name).resolve():
            flags["dir"] = str(path)
        words = [*filter(None, [now.config]), *recall.beside(overrides, now.command or ())]
        for flag, value in flags.items():
            words += [] if not value else [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
        words += ["--", *now.command] if now.command else []
        where = "" if cwd == Path.cwd() else f", from {cwd}"
        return f"{where}:\n  sweeper run {shlex.join(words)}"

    def _load(self, rehearse: bool, written: Callable[[Written], None] | None) -> Sweep:
        overrides, finder = list(self.overrides), follow_up.Finder(self.refresh)
        if self.from_sweep is not None:
            overrides.append(as_override("sweeper.from_best.sweep", self.from_sweep))
            overrides += [as_override("sweeper.from_best.top", self.top)] if self.top else []

        def loaded(top: Callable[[str], Top] | None = None) -> Sweep:
            return load_sweep(
                self.config,
                overrides,
                rehearse=rehearse,
                entry=self.entry,
                command=self.command,
                count=self.count,
                past=Past(finder, top, written),
                slurm=self.slurm,
            )

        if self.top and self.from_sweep is None:
            sweep = follow_up.with_top(self.top, self.folder, loaded, self.refresh)
        else:
            sweep = loaded()
            if sweep.recipe:
                from sweeper.app.earlier_runs import with_earlier_runs  # it loads Optuna

                sweep = with_known_runs(with_earlier_runs(sweep, self.folder(sweep.name)))
        return replace(finder.completed(sweep, self.folder(sweep.name)), invocation=vars(self._invocation()))


def _confirmed(recalled: recall.Recalled) -> recall.Recalled:
    """Return a folder of an earlier release with the guess at its command line that gives its runs again."""
    grid, fitting = recall.before_follow_ups(recalled.folder), []
    for guess in recall.guesses(recalled.folder):
        with suppress(SweeperError):
            request = Request(None).added_to(replace(recalled, grid=grid, invocation=guess))
            sweep = request.load(request.rehearse)
            ids = {name for run in sweep.runs for name in (run.id, run.identity.get("typed"))}
            has_runs = len(sweep.runs) == len(grid["runs"]) and all(run["id"] in ids for run in grid["runs"])
            search, then = sweep.settings.search, grid["settings"].get("search") or {}
            if sweep.space == grid.get("space") and (search.runs == then.get("runs") if search else has_runs):
                return replace(recalled, invocation=guess)
            programs = {run["identity"].get("of") for run in grid["runs"]}
            if guess.config and any(run.identity["of"] in programs for run in sweep.runs):
                fitting.append(guess)  # the config has been edited since
    if fitting:
        return replace(recalled, invocation=fitting[0])
    raise SweeperError(
        f"{recalled.folder.name} is from a release that did not record what a sweep was run with, and that cannot "
        "be worked out from its runs. Give its config or its command once, and its name will do from then on."
    )
