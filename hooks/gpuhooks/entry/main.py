"""Where the launchers and the background helpers enter: ROLE ROOT [ARGUMENT...]."""

# A task hook has 5 ms to spend, of which importing os would take 2.
import posix
import sys

# The launchers treat every other status as success, so that no crash can drain a node.
STOP = 75
# The module in this folder whose function of the role's name carries it out.
_ROLES = {
    **dict.fromkeys(("prolog", "epilog"), "hooks"),
    "task_prolog": "task_prolog",
    "task_epilog": "task_epilog",
    **dict.fromkeys(("sampler", "bridge", "filing", "cancel", "drain", "idle"), "helpers"),
    **dict.fromkeys(("recover", "follow", "expiry", "hold", "snapshots", "govern"), "helpers"),
    "gpu_counters": "helpers",
}


def keep_to_this_release() -> None:
    """An upgrade moves a link to the new release. What is imported later must not follow it."""
    packages = [sys.modules[name].__path__ for name in ("gpuhooks", "gpuhooks.entry")]
    link = packages[0][0].rpartition("/")[0]
    try:
        target = posix.readlink(link)
    except OSError:
        return
    folder = target if target[0] == "/" else f"{link.rpartition('/')[0]}/{target}"
    sys.path[:] = [folder if path == link else path for path in sys.path]
    for paths in packages:
        paths[0] = folder + paths[0].removeprefix(link)
    from gpuhooks.system.layout import LINKS

    LINKS[folder] = link


def main() -> None:
    keep_to_this_release()
    role, *arguments = sys.argv[1:]
    if role not in _ROLES:
        sys.exit(f"gpuhooks: no such hook: {role}")
    posix.umask(0o022)
    if role in ("prolog", "epilog", "govern"):  # they end before garbage could matter
        import gc

        gc.disable()
    # structlog imports rich where it finds it, which takes longer than all the rest.
    sys.modules["rich"] = None  # type: ignore[assignment]
    sys.excepthook = lambda _, error, __: _log_crash(role, arguments, error)
    try:
        module = __import__(f"gpuhooks.entry.{_ROLES[role]}", fromlist=[role])
        status = getattr(module, role)(*arguments)
    except Exception as error:
        status = 1
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        sys.stdout.flush()
    posix._exit(status)  # don't wait for a thread that is stuck in the driver


def _log_crash(role: str, arguments: list[str], error: BaseException) -> None:
    """This serves until the process has opened its own log."""
    sys.__excepthook__(type(error), error, error.__traceback__)
    from gpuhooks.entry import crash

    crash.report(role, arguments, error)
