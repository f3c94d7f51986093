"""Runs our entry points from a process that has imported them, and kills them at a chosen step.

A step is anything that changes the world: a write, a rename, a lock, a new process. Python's
audit hook sees each just before it happens, the simulator's setters included.
"""

import importlib
import json
import mmap
import os
import select
import signal
import subprocess
import sys

AFTER_RETURN = "after the hook's return: "
STEPS = {
    "fcntl.flock", "os.chmod", "os.chown", "os.fork", "os.mkdir", "os.remove", "os.rename",
    "os.rmdir", "os.setxattr", "os.symlink", "os.truncate", "subprocess.Popen",
}  # fmt: skip


class ForkServer:
    def __init__(self, node):
        self._node = node
        self._process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def start(self, role, env, victim=None, step=0, only="", arguments=()):
        """Kill the `victim` (hook, worker, both or any) before its step of that number.

        With `only`, count just the steps that have this word in them.
        """
        request = {"role": role, "root": str(self._node.folder), "env": env}
        request |= {"victim": victim, "step": step, "only": only, "arguments": list(arguments)}
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def wait(self):
        """Return the step at which it was killed, or None if it did not get that far."""
        status, killed_at = json.loads(self._process.stdout.readline())
        assert status in (0, -signal.SIGKILL if killed_at else 0), status
        return killed_at or None

    def has_ended(self):
        return bool(select.select([self._process.stdout], [], [], 0)[0])

    def run(self, role, env, **kill):
        self.start(role, env, **kill)
        return self.wait()


def _changes_something(event, args):
    if event == "open":
        return isinstance(args[0], str) and args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    if event == "os.remove":  # most are precautions against a file that is not there
        return args[1] != -1 or os.path.lexists(args[0])
    if event == "os.mkdir":
        return not os.path.lexists(args[0])
    return event in STEPS


def _arm(request, killed_at):
    from gpuhooks.system.watchdog import Link

    hook, count, returned, done = os.getpid(), [0], [], Link.done
    Link.done = lambda link: (done(link), returned.append(True))

    def watch(event, args):
        if killed_at[0] or not _changes_something(event, args):
            return
        what, is_hook = f"{event} {args[:2]!r}", os.getpid() == hook
        is_victim = request["victim"] == "any" or is_hook == (request["victim"] == "hook")
        if not is_victim or request["only"] not in what:
            return
        # Of the simulator's own work, only the moments before and after a change are ours.
        if "/private/events/" in what and event == "open":  # each comes just after another step
            return
        if "/n1/simulator/" in what and not (event == "os.rename" or "writes.log" in what):
            return
        count[0] += 1
        if count[0] == request["step"]:
            killed_at.write((AFTER_RETURN * bool(returned) + what).encode()[:1000])
            if request["victim"] == "both":
                os.kill(hook, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def _serve():
    sys.modules["rich"] = None
    ours = [f"node.lifecycle.{name}" for name in ("prolog", "start", "epilog", "end", "recover")]
    ours += [
        "entry.hooks",
        "node.capture.sampler",
        "node.filing.step",
        "hardware.amd.backend",
        "hardware.nvidia.backend",
        "hardware.simulator.amdgpu",
        "hardware.simulator.library",
        "records.rows",
    ]
    theirs = ("structlog", "yaml", "csv", "gzip", "shutil", "difflib", "hashlib", "base64")
    for name in (*(f"gpuhooks.{name}" for name in ours), *theirs):
        importlib.import_module(name)
    from workers import wait_for_workers

    from gpuhooks.entry.main import main
    from gpuhooks.system.layout import Layout

    for request in map(json.loads, sys.stdin):
        killed_at = mmap.mmap(-1, 1024)
        ended, alive = os.pipe()  # every fork inherits the second
        if (child := os.fork()) == 0:
            os.dup2(2, 1)
            os.environ.clear()
            os.environ.update(request["env"])
            is_hook = request["role"] in ("prolog", "epilog")
            sys.argv[1:] = [request["role"], request["root"], str(os.getpid()) if is_hook else "n1"]
            sys.argv += request["arguments"]
            if request["victim"]:
                _arm(request, killed_at)
            try:
                main()
            finally:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        os.close(alive)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if request["role"] == "filing":  # the lanes' processes outlive it, and may yet be killed
            os.read(ended, 1)
        os.close(ended)
        wait_for_workers(Layout(request["root"], "n1").events)
        print(json.dumps([status, killed_at[:].rstrip(b"\0").decode()]), flush=True)


if __name__ == "__main__":
    _serve()
