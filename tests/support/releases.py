"""An earlier release, taken from git and installed where a later one can replace it."""

import io
import os
import shutil
import subprocess
import tarfile

import pytest

from support.installation import Installation
from support.paths import CHECKOUT

FIRST = "d4a65ec"  # version 0.1.0, which wrote format 1 of everything


class Release(Installation):
    def __init__(self, folder, commit):
        argv = [
            "git",
            "-c",
            "safe.directory=*",
            "-C",
            CHECKOUT,
            "archive",
            commit,
            "hooks/gpuhooks",
        ]
        done = subprocess.run(argv, capture_output=True)
        if done.returncode:
            why = f"this needs the checkout's git history: {os.fsdecode(done.stderr)}"
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why)
        super().__init__(folder)
        self._package, self._current = self.lib / "gpuhooks", folder / "current"
        self._package.rename(self._current)
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                path = self.lib / member.name.removeprefix("hooks/")
                path.parent.mkdir(0o755, parents=True, exist_ok=True)
                path.write_bytes(tar.extractfile(member).read())
        subprocess.run([self.python, "-m", "compileall", "-q", self._package], check=True)
        subprocess.run(["chmod", "-R", "a+rX,go-w", folder], check=True)

    def upgrade(self):
        """In place, as pip does it: nothing restarts, and the launchers stay as they are."""
        shutil.rmtree(self._package)
        self._current.rename(self._package)
