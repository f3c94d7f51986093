"""Runs a command, and turns errors into one line and an exit code."""

from __future__ import annotations

import io
import os
import sys

from gpuhooks.system.errors import EXPECTED, Failure, report_crash
from gpuhooks.system.layout import Layout, slurmds_node
from gpuhooks.system.text import printable

TYPE_CHECKING = False  # importing typing would cost every command some milliseconds
if TYPE_CHECKING:
    from argparse import Namespace
    from collections.abc import Callable
    from types import TracebackType

    ExceptHook = Callable[[type[BaseException], BaseException, "TracebackType | None"], object]


def main(argv: list[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # we were started with it closed
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if argv is None and sys.argv[1:2] != ["top"]:
        # structlog imports rich where it finds it, which takes as long as all the rest.
        sys.modules["rich"] = None  # type: ignore[assignment]
    try:
        code = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BrokenPipeError:
        code = 0
    except Failure as error:
        code = _say(printable(str(error), 2**14), error.exit_code)
    except OSError as error:
        named = isinstance(error.filename, str) and error.strerror
        code = _say(printable(f"{error.filename}: {error.strerror}" if named else str(error)), 1)
    except KeyboardInterrupt:
        code = 130
    _drop_unwritable_output()
    return code


def _run(argv: list[str]) -> int:
    from gpuhooks.cli import parser  # here, where Ctrl-C is caught

    try:
        args = parser.parse(argv)
    except SystemExit as done:  # --help and --version
        return int(done.code or 0)
    # Under another name than slurmd's, a command would take running jobs' GPUs for unclaimed.
    args.node = args.node or slurmds_node(args.root) or _host_name()
    before = sys.excepthook
    sys.excepthook = lambda _, error, __: _log_crash(args, argv[0], error, before)
    try:
        return int(args.run(args))
    except EXPECTED:
        raise
    except Exception as error:
        raise report_crash(error) from None
    finally:
        sys.excepthook = before


def _log_crash(args: Namespace, command: str, error: BaseException, show: ExceptHook) -> None:
    """The caller sees the traceback. If the node's log is the caller's own, that gets it too."""
    show(type(error), error, error.__traceback__)
    from gpuhooks.node.logs import structured
    from gpuhooks.policy.loader import last_good

    layout = Layout(args.root, args.node)
    if os.path.isdir(layout.private) and os.stat(layout.private).st_uid == os.geteuid():
        config = last_good(layout)
        log = structured.logger(
            layout, (config and config.paths.log) or layout.default_log, command
        )
        log.error("crashed", error=repr(error), exc_info=error)


def _host_name() -> str:
    return os.uname().nodename.partition(".")[0]


def _say(message: str, code: int) -> int:
    try:  # noqa: SIM105 (contextlib is slow to import)
        print(f"gpuhooks: {message}", file=sys.stderr)
    except OSError:
        pass
    return code


def _drop_unwritable_output() -> None:
    """Python would try it again on its way out, complain, and exit with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
