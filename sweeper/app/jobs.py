"""Looks at, pulls and stops a sweep, wherever it is."""

from collections.abc import Sequence

from sweeper.backends import registry
from sweeper.backends.base import Backend, BackendStatus, Listener
from sweeper.errors import ExitStatus, SweeperError
from sweeper.store.folder import Folder
from sweeper.waiting import side_by_side


def status(folder: Folder, listener: Listener) -> BackendStatus:
    found = [backend.status() for backend in registry.of(folder, listener)]
    aside = (backend for one in folder.side_sweeps() for backend in remote(one, listener))
    found += [backend.status() for backend in aside if backend.find()]
    records: dict[str, list[dict[str, object]]] = {}
    for name, rows in (item for one in found for item in one.records.items() if item[1]):
        records.setdefault(name, []).extend(rows)
    return BackendStatus(
        [line for one in found for line in one.lines],
        [line for one in found for line in one.warnings],
        records,
        any(one.is_queued for one in found),
    )


def remote(folder: Folder, listener: Listener) -> list[Backend]:
    return [backend for backend in registry.of(folder, listener) if backend.is_remote]


def holder(folder: Folder, listener: Listener) -> Backend:
    """Return the back end whose machines have the sweep's newest files."""
    elsewhere = (backend for backend in remote(folder, listener) if backend.find())
    return next(elsewhere, None) or registry.load(registry.HERE)(folder, listener)


def stop(folder: Folder, listener: Listener) -> tuple[list[Folder], int]:
    """Stop a sweep, its benches and its trials. Return those that were running, and the exit status."""
    places = [backend for one in (folder, *folder.side_sweeps()) for backend in registry.of(one, listener)]
    # Stopping what is on this disk also ends a launch, which holds the folder's lock.
    stopped = [_stop(backend, listener) for backend in places if not backend.is_remote]
    ended, worst = release([backend for backend in places if backend.is_remote], listener)
    return [*filter(None, (one for one, _ in stopped)), *ended], max(
        [worst, *(status for _, status in stopped)]
    )


def release(chosen: Sequence[Backend], listener: Listener, save: bool = True) -> tuple[list[Folder], int]:
    """Do as `stop` does on these back ends, side by side."""
    stopped = side_by_side(lambda backend: _stop(backend, listener, save), chosen)
    return [one for one, _ in stopped if one], max([ExitStatus.DONE, *(status for _, status in stopped)])


def _stop(backend: Backend, listener: Listener, save: bool = True) -> tuple[Folder | None, int]:
    """Return the folder if it was running there, and an exit status. No trouble may keep the next machine billing."""
    try:
        return backend.folder if backend.stop(save) else None, ExitStatus.DONE
    except SweeperError as error:
        listener.alarm(str(error))
        return None, error.exit_status
    except OSError as error:
        listener.alarm(str(error))
        return None, ExitStatus.UNFINISHED
