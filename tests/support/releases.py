"""An earlier release, taken from git and installed where a later one can replace it."""

import io
import shutil
import subprocess
import tarfile

import pytest

from support.installation import Installation
from support.paths import CHECKOUT

RELEASES = {
    "0.1.0": "d4a65ec",
    "0.2.0": "1e4c1f4",
    "0.3.0": "f518dbc",
    "0.4.0": "a161d35",
    "0.5.0": "d78c453",
    "0.6.0": "68cacb6",
    "0.6.1": "e00e970",
}


def _archive(commit):
    """The matrix copies the checkout without git, and leaves the releases in build/ instead."""
    if (saved := CHECKOUT / f"build/releases/{commit}.tar").exists():
        return saved.read_bytes()
    if not (CHECKOUT / ".git").exists() or (CHECKOUT / ".git/shallow").exists():
        pytest.skip("this needs the checkout's whole git history")
    git = ["git", "-c", "safe.directory=*", "-C", CHECKOUT]
    return subprocess.check_output([*git, "archive", commit, "hooks/gpuhooks"])


class Release(Installation):
    def __init__(self, folder, version):
        self.version, archive = version, _archive(RELEASES[version])
        super().__init__(folder)
        self._package, self._current = self.lib / "gpuhooks", folder / "current"
        self._package.rename(self._current)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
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
