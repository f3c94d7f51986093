"""A copy of the package that unprivileged users can run, wherever the checkout may be."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = ("gpuhooks", "pynvml", "psutil", "yaml", "elftools", "structlog", "typing_extensions")


def _public_python():
    own = os.path.realpath(sys.executable)
    reachable = all(folder.stat().st_mode & 0o001 for folder in Path(own).parents)
    return own if reachable or os.geteuid() != 0 else "/usr/bin/python3"


class Installation:
    def __init__(self, folder):
        self.lib = folder / "lib"
        self.lib.mkdir()
        for spec in filter(None, map(importlib.util.find_spec, PACKAGES)):
            origin = Path(spec.origin)
            if spec.submodule_search_locations:
                shutil.copytree(origin.parent, self.lib / spec.name)
            else:
                shutil.copy2(origin, self.lib)
        self.python = _public_python()
        subprocess.run([self.python, "-m", "compileall", "-q", self.lib], check=True)
        self.gpuhooks = folder / "gpuhooks"
        self.gpuhooks.write_text(
            f"#!{self.python} -IS\nimport sys\nsys.path.append({str(self.lib)!r})\n"
            "from gpuhooks.cli.main import main\nsys.exit(main())\n"
        )
        self.gpuhooks.chmod(0o755)
        subprocess.run(["chmod", "-R", "a+rX,go-w", folder], check=True)
