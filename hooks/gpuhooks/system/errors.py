"""Errors that a command reports in one line, with their exit codes."""


class Failure(Exception):
    """The work could not be done."""

    exit_code = 1


class InputError(Failure):
    """A file, option or value is wrong. The message names it and says why."""

    exit_code = 2
