"""A branch of the cgroup tree for one test cluster, so that clusters can share a machine."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
V1_CONTROLLERS = ("freezer", "devices")

# On v2 Slurm's place is fixed, system.slice/<node>_slurmstepd.scope. So slurmd gets a mount
# namespace in which our branch stands there; the mount goes with the last process.
ENTER_V2 = f"""set -e
echo $$ >"$0/daemons/cgroup.procs"
mount --bind "$0/system.slice" {ROOT}/system.slice
exec "$@"
"""


class Cgroups:
    """Raises OSError where cgroups can't be had."""

    def __init__(self, name: str, folder: Path) -> None:
        self.version = 2 if (ROOT / "cgroup.controllers").exists() else 1
        self._branches: list[Path] = []
        self._links: list[Path] = []
        self.conf = f"CgroupPlugin=cgroup/v{self.version}\nConstrainDevices=yes\n"
        self.launcher: list[str] = []  # what slurmd is started through
        try:
            if self.version == 1:
                self._make_v1(name, folder / "cgroup")
            else:
                self._make_v2(name)
        except OSError:
            self.remove(timeout=1)
            raise

    def _make_v1(self, name: str, mountpoint: Path) -> None:
        # Slurm takes links for mounts, and no clean-up of the folder will descend into a link.
        mountpoint.mkdir(exist_ok=True)
        for controller in V1_CONTROLLERS:
            (ROOT / controller / "tasks").stat()
            branch = self._branch(ROOT / controller / name)
            (mountpoint / controller).symlink_to(branch)
            self._links.append(mountpoint / controller)
        self.conf += f"CgroupMountpoint={mountpoint}\n"

    def _make_v2(self, name: str) -> None:
        branch = self._branch(ROOT / name)
        for path in (ROOT / "system.slice", branch / "system.slice", branch / "daemons"):
            path.mkdir(exist_ok=True)
        self.conf += "IgnoreSystemd=yes\n"
        self.launcher = ["unshare", "--mount", "sh", "-c", ENTER_V2, str(branch)]
        trial = subprocess.run([*self.launcher, "true"], capture_output=True, text=True, timeout=60)
        if trial.returncode:
            raise OSError(trial.stderr)

    def _branch(self, path: Path) -> Path:
        path.mkdir()
        self._branches.append(path)
        return path

    def remove(self, timeout: float) -> None:
        """Kill what is left in our groups, and remove them."""
        for link in self._links:
            link.unlink(missing_ok=True)
        deadline = time.monotonic() + timeout
        while left := [branch for branch in self._branches if branch.exists()]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"cgroups still in use: {left}")
            for branch in left:
                for group, _, _ in os.walk(branch, topdown=False):
                    with contextlib.suppress(OSError):
                        _remove_group(Path(group))
            time.sleep(0.01)


def _remove_group(group: Path) -> None:
    for pid in map(int, (group / "cgroup.procs").read_text().split()):
        if pid:  # 0 stands for a process of another PID namespace
            os.kill(pid, signal.SIGKILL)
    if (group / "freezer.state").exists():
        (group / "freezer.state").write_text("THAWED")  # a suspended job can't die
    group.rmdir()
