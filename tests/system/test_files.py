"""Files that others use while they are replaced."""

import os
import subprocess

from gpuhooks.system import files


def test_a_launcher_can_be_run_as_soon_as_it_has_its_name(tmp_path, monkeypatch):
    rename, said = os.rename, []

    def then_run(source, target):
        rename(source, target)
        said.append(subprocess.check_output([target], text=True))

    monkeypatch.setattr(os, "rename", then_run)
    files.write(str(tmp_path / "prolog"), "#!/bin/sh\necho new\n", mode=0o755)
    assert said == ["new\n"]
