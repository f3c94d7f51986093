"""Two filings follow each job, so what they load is most of its cost to the node."""

import subprocess

import pytest

pytestmark = pytest.mark.installed


def test_the_filing_step_starts_without_structlog(installation):
    code = f"import sys; sys.path.append({str(installation.lib)!r})"
    code += "; import gpuhooks.node.filing.step; print(*sys.modules)"
    loaded = subprocess.check_output([installation.python, "-IS", "-c", code], text=True).split()
    assert "gpuhooks.node.filing.sacct.sink" in loaded
    assert not {"structlog", "asyncio", "yaml"} & set(loaded)
