"""Errors that are the user's to fix. They print as a sentence; anything else is a bug and gets a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class ExitStatus(IntEnum):
    DONE = 0
    FAILED = 1  # some runs did
    BAD_INPUT = 2
    UNFINISHED = 3
    INTERRUPTED = 130


class SweeperError(Exception):
    """Bad input or set-up. The message says where, what, and the next move."""

    exit_status: int = ExitStatus.BAD_INPUT


class Unfinished(SweeperError):
    """The sweep could not go on (budget, capacity, a full disk). Running it again resumes."""

    exit_status = ExitStatus.UNFINISHED


class Stopped(SweeperError):
    """A job came to join a sweep that `sweeper stop` had ended."""

    exit_status = ExitStatus.INTERRUPTED


class RunsFailed(SweeperError):
    """A sweep that was run from Python has halted, or none of its runs has finished."""

    exit_status = ExitStatus.FAILED


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Turn a failure to write into an error that says where, and that the command can be repeated."""
    try:
        yield
    except OSError as error:
        raise Unfinished(
            f"Cannot write to {place}: {error.strerror}. Mend that, and the same command resumes."
        ) from None
