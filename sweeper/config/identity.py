"""Gives runs their ids, and notices when an edit would change the id of every finished run.

An id is a hash of what runs (`entry` or `command`, `identity.version` and `identity.files`) and of the run's view.
The view is its resolved config and `sweeper.env`, without the ignored keys, and with placeholders for what must not
change the id.
"""

import hashlib
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.config import tree
from sweeper.config.expanding.axes import as_hydra
from sweeper.config.reading.variables import Environment
from sweeper.config.tree import ABSENT, KeyPath, Tree
from sweeper.errors import SweeperError
from sweeper.model import Run, Sweep
from sweeper.nested import leaves
from sweeper.project import inputs, scan


def digest(value: Any) -> str:
    return hashlib.sha256(tree.canonical(value).encode()).hexdigest()[:12]


def identify(
    what: str, config: Tree, masked: Tree, left_out: Sequence[KeyPath]
) -> tuple[str, dict[str, Any]]:
    """Return a run's id, and the record that rebuilds its view from its config."""
    view = _without(masked, left_out)
    identity: dict[str, Any] = {"of": what}
    if left_out:
        identity["out"] = [list(path) for path in left_out]
    if masked is not config:
        changes = [[list(path), one] for path, one in _changes(config, view, ())]
        identity |= {"masked": changes} if changes else {}
    return digest([what, view]), identity


def file_hashes(names: Iterable[str], world: Environment) -> dict[str, str]:
    """Return a hash for each file in `sweeper.identity.files`. A file is read once for the whole sweep."""
    root = Path(world.root)
    located = sorted({inputs.locate(root, name) for name in names})
    for name in (name for name in located if name not in world.files):
        try:
            if not (root / name).is_file():
                raise SweeperError(
                    f"{world.source}: sweeper.identity.files names {name}, which is not a file in {root}. "
                    "Name each file by its path from there."
                )
            world.files[name] = scan.file_hash(root / name)
        except OSError as error:
            raise SweeperError(
                f"{world.source}: sweeper.identity.files names {name}, which cannot be read: {error.strerror}."
            ) from None
    return {name: world.files[name] for name in located}


def with_typed_ids(sweep: Sweep, typed: Sweep) -> Sweep:
    """Note in each run of a Hydra app the id that it has in `typed`, the same command read without its config.

    A folder holds such ids if the app could not be asked for its config when the runs were made.
    """

    def meaning(run: Run) -> tuple[str, ...]:
        if run.argv is None:
            return (tree.canonical(run.params),)
        words = (word for word in run.argv if not re.match(r"(-m|--multirun|~sweeper)$|hydra\.", word))
        return tuple(sorted(words))

    ids = {meaning(run): run.id for run in typed.runs}
    runs = (
        replace(run, identity=run.identity | {"typed": other}) if (other := ids.get(meaning(run))) else run
        for run in sweep.runs
    )
    return replace(sweep, runs=tuple(runs))


def keep_ids(sweep: Sweep, started: Collection[str]) -> Sweep:
    """Return the sweep with the ids under which a folder has already started its runs."""
    runs = (
        replace(run, id=run.identity["typed"])
        if run.identity.get("typed") in started and run.id not in started
        else run
        for run in sweep.runs
    )
    return replace(sweep, runs=tuple(runs))


def _changes(config: Any, view: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(config, dict) and isinstance(view, dict):
        for key, item in view.items():
            if item != config.get(key):
                yield from _changes(config.get(key), item, (*path, key))
    else:
        yield path, view


def _without(view: Tree, paths: Sequence[KeyPath]) -> Tree:
    """Remove keys from a view. A dict left empty goes too, so that a key in a new section can be ignored."""
    for path in paths:
        if tree.at(view, path) is ABSENT:
            continue
        if isinstance(path[-1], int):
            view = tree.put(view, path, None)  # the items after it keep their places
            continue
        while len(path) > 1 and isinstance(path[-2], str) and len(tree.at(view, path[:-1])) == 1:
            path = path[:-1]
        view = tree.put(view, path, ABSENT)
    return view


def view_of(run: Run) -> Tree:
    """Return the part of a run's config that its id is made of."""
    view = _without(run.config_and_env, [tuple(path) for path in run.identity.get("out", [])])
    for path, value in run.identity.get("masked", []):
        view = tree.put(view, tuple(path), value)
    return view


def afresh(sweep: Sweep) -> str:
    """Return the sentence that says how to give all the sweep's runs new ids."""
    now = sweep.settings.identity.version
    version = now + 1 if isinstance(now, int) else f"{now}b"
    return f"To start afresh, set sweeper.identity.version={version}, or name another folder with --dir."


def check(sweep: Sweep, runs: Sequence[Run], earlier: Sequence[Run], before: Mapping[str, Any]) -> None:
    finished = {run.id for run in earlier}
    if not runs or any(run.id in finished for run in runs):
        return
    identity, way_out = sweep.settings.identity, afresh(sweep)
    if _is_respelled(sweep, runs, earlier, before):
        typed, now = (
            shlex.join(filter(None, one)) for one in (before["command"], sweep.settings.command or [])
        )
        raise SweeperError(
            f"{sweep.source}: the command is only spelled differently from that of the finished runs, and would "
            f"train them again.\nThey had:  {typed}\nThis is:   {now}\nTo keep them, write it as before.\n{way_out}"
        )
    what = runs[0].identity["of"]
    earlier = [run for run in earlier if run.identity.get("of") == what]
    if not earlier:
        return
    count = f"all {len(earlier)} finished runs" if len(earlier) > 1 else "the finished run"

    old = [view_of(run) for run in earlier]
    for shape in {frozenset(path for path, _ in leaves(view)) for view in old}:
        matches = []
        for run in runs:
            view = view_of(run)
            added = [path for path, _ in leaves(view) if path not in shape]
            declared = any(_within(tree.dotted(path), key) for path in added for key in identity.added)
            if added and not declared and digest([what, _without(view, added)]) in finished:
                matches.append({tree.dotted(path): tree.at(run.config_and_env, path) for path in added})
        if matches:
            raise SweeperError(
                f"{sweep.source}: the config has gained {', '.join(matches[0])}, which would make {count} new.\n"
                f"{_how_to_keep(sweep, matches)}\n{way_out}"
            )

    now_out = [tuple(path) for path in runs[0].identity.get("out", [])]
    planned = {run.id for run in runs}
    for view in old:
        held = [path for path in now_out if tree.at(view, path) is not ABSENT]
        if held and digest([what, _without(view, held)]) in planned:
            names = ", ".join(map(tree.dotted, held))
            raise SweeperError(
                f"{sweep.source}: sweeper.identity now leaves out {names}, which would make {count} new: "
                f"their ids include it.\nTo keep them, take {names} out of sweeper.identity again.\n{way_out}"
            )


def _is_respelled(
    sweep: Sweep, runs: Sequence[Run], earlier: Sequence[Run], before: Mapping[str, Any]
) -> bool:
    """Return whether some run would be a finished one, but for the spelling of the command."""
    old, new = before.get("command"), sweep.settings.command
    if not old or not new or old == new or _meaning(old) != _meaning(new):
        return False
    if str(before["identity"]["version"]) != str(sweep.settings.identity.version):
        return False
    finished = {digest([run.identity.get("files"), view_of(run)]) for run in earlier}
    return any(digest([run.identity.get("files"), view_of(run)]) in finished for run in runs)


def _meaning(command: Sequence[str]) -> list[list[str]]:
    """Return a command in a form that is the same for `--a 1` and `--a=1`, and for any order of its options."""
    groups = [[re.sub(r"^python3$", "python", command[0])]]
    for word in command[1:]:
        if re.match(r"--?[A-Za-z_]|\+*[\w.]+=", word):
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word.removeprefix("./"))
    return [groups[0], *sorted(groups[1:], key=lambda group: group[0])]


def _within(key: str, outer: str) -> bool:
    return f"{key}.".startswith(f"{outer}.")


def _how_to_keep(sweep: Sweep, matches: list[dict[str, Any]]) -> str:
    identity, first = sweep.settings.identity, matches[0]
    swept = [key for key in first if any(_within(key, axis) for axis in sweep.axes)]
    follows = [
        key for key in first if key not in swept and any(one.get(key) != first[key] for one in matches)
    ]
    added = {key: value for key, value in first.items() if key not in follows}
    edits = [f"sweeper.identity.added={as_hydra(added)}"] if added else []
    edits += [f"sweeper.identity.ignore={as_hydra([*identity.ignore, *follows])}"] if follows else []
    advice = "To keep them, say what they ran with, here or in the file: " + " ".join(map(_for_shell, edits))
    if added and not swept:
        ignore = _for_shell(f"sweeper.identity.ignore={as_hydra([*identity.ignore, *first])}")
        advice += f"\nOr, if no value of it can change a result: {ignore}"
    return advice


def _for_shell(override: str) -> str:
    return f'"{override}"' if "'" in override and not set('"$`\\!') & set(override) else shlex.quote(override)
