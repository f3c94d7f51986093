"""A stand-in for a pyxis container: a root with one shell, and what enroot's files mount."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from gpuhooks.admin import containers
from support.cluster import PATH, SLOWNESS

SHELLS = ("dash", "bash", "busybox")


def find_shell(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"install {name}")


class Container:
    """It has no other program, no /dev and, unless that is asked for, no /proc."""

    def __init__(self, node, shell="dash"):
        self.node, self.root = node, node.folder / f"container-{shell}"
        program = find_shell(shell)
        libraries = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        for source, target in [(program, "/bin/sh"), *re.findall(r"((/\S+))", libraries)]:
            shutil.copy(source, self._place(target))
        self.mounts = {}
        wanted = containers.wanted_files(str(node.folder), [str(node.hooks / "task-prolog")])
        for text in wanted.values():
            (fstab := node.folder / "fstab").write_text(text)
            self.mounts |= {m.source: m.target for m in containers.read_mounts([str(fstab)])}

    def _place(self, path):
        (inside := Path(f"{self.root}{path}")).parent.mkdir(parents=True, exist_ok=True)
        return inside

    def start(self, job, gpus="0", also=(), **variables):
        """The TaskProlog of a job of nobody's. `also` are more of the host's paths to mount."""
        commands = []
        for source, target in {**self.mounts, **{path: path for path in also}}.items():
            if Path(source).exists():
                inside = self._place(target)
                inside.mkdir(exist_ok=True) if Path(source).is_dir() else inside.touch()
                commands.append(["mount", "--rbind", source, inside])
        env = {**self.node.variables(job, gpus, user="nobody", **variables), "PATH": PATH}
        user = "--userspec={SLURM_JOB_UID}:{SLURM_JOB_GID}".format(**env)
        commands.append(["exec", "chroot", user, self.root, self.node.hooks / "task-prolog"])
        script = "\n".join(shlex.join(map(str, command)) for command in commands)
        argv = ["unshare", "-m", "sh", "-ec", script]
        return subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True)

    def task_prolog(self, job, gpus="0", status=0, **variables):
        with self.start(job, gpus, **variables) as task:
            output, _ = task.communicate(timeout=120 * SLOWNESS)
        assert task.returncode == status, output
        return output
