"""Errors that are the user's to fix. They print as a sentence; anything else is a bug and gets a traceback."""


class SweeperError(Exception):
    """Bad input or set-up. The message says where, what, and the next move."""

    exit_status = 2


class Unfinished(SweeperError):
    """The sweep could not go on (budget, capacity, a full disk). Running it again resumes."""

    exit_status = 3


class Stopped(SweeperError):
    """A job came to join a sweep that `sweeper stop` had ended."""

    exit_status = 130


class RunsFailed(SweeperError):
    """A sweep that was run from Python has halted, or none of its runs has finished."""

    exit_status = 1
