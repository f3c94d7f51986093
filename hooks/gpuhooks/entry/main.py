"""Where the launchers and the background helpers enter: ROLE ROOT [ARGUMENT...]."""

# A task hook has 5 ms to spend, of which importing os would take 2.
import posix
import sys

# The launchers treat every other status as success, so that no crash can drain a node.
STOP = 75
_HOOKS = ("prolog", "epilog", "task_prolog", "task_epilog")
_ROLES = (*_HOOKS, "sampler", "cancel", "ship", "recover", "idle", "hold")
_MODULES = {r: f"node.lifecycle.{r}" for r in ("prolog", "epilog", "cancel", "recover", "idle")}
_MODULES |= {"ship": "node.filing.step", "hold": "node.hold.process"}


def _keep_to_this_release() -> None:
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
    _keep_to_this_release()
    role, *arguments = sys.argv[1:]
    if role not in _ROLES:
        sys.exit(f"gpuhooks: no such hook: {role}")
    posix.umask(0o022)
    if role in ("prolog", "epilog"):  # they end before garbage could matter
        import gc

        gc.disable()
    # structlog imports rich where it finds it, which takes longer than all the rest.
    sys.modules["rich"] = None  # type: ignore[assignment]
    status = __import__(
        f"gpuhooks.{_MODULES.get(role) or 'entry.' + role}", fromlist=["main"]
    ).main(*arguments)
    sys.stdout.flush()
    posix._exit(status)  # don't wait for a thread that is stuck in the driver
