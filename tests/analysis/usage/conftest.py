import json
import os
import time

import pytest

from gpuhooks.cli.main import main
from gpuhooks.node.filing import ledger, shared_ledger
from gpuhooks.system.layout import Layout
from support.ledgers import DAY, summary_of


@pytest.fixture
def close(tmp_path):
    def close(job, gpus, days_ago=0.1, node="n1", **fields):
        summary = summary_of(job, gpus, time.time() - days_ago * DAY, node=node, **fields)
        ledger.add(layout := Layout(str(tmp_path / "root"), node), summary)
        shared_ledger.send(layout, str(tmp_path / "ledger"), None)
        return summary

    return close


@pytest.fixture
def cli(tmp_path, capsys):
    (config := tmp_path / "gpuhooks.yaml").write_text(
        f"version: 1\npaths: {{ledger: {tmp_path}/ledger}}\nadmin_group: {os.getgid()}\n"
        "usage: {price_per_kwh: 0.25, currency: EUR, co2_g_per_kwh: 200}\n"
    )

    def cli(line, status=0, configured=True):
        assert main([*line.split(), *["--config", str(config)] * configured]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line and out else out + err

    return cli
