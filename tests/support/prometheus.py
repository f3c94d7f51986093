"""Debian's Prometheus and node_exporter, on loopback."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import urllib.parse

import pytest
import yaml

from support.cluster import _free_ports


def _program(name):
    if not shutil.which(name):
        why = f"{name} is missing: install Debian's prometheus and prometheus-node-exporter"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why)
    return name


def promtool(*arguments, **options):
    argv = [_program("promtool"), *arguments]
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def running(folder, collector, rules):
    """Yield a function that gives an expression's series, as pairs of labels and value."""
    with _free_ports(2) as port, contextlib.ExitStack() as stack:
        exporter = f"127.0.0.1:{port + 1}"
        config = {
            "global": {"scrape_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [exporter]}]}],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        log = stack.enter_context(open(folder / "prometheus.log", "w"))
        processes = []
        for name, *options in (
            ("prometheus-node-exporter", f"--web.listen-address={exporter}",
             "--collector.disable-defaults", "--collector.textfile",
             f"--collector.textfile.directory={collector}"),
            ("prometheus", f"--web.listen-address=127.0.0.1:{port}",
             f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"),
        ):  # fmt: skip
            process = subprocess.Popen([_program(name), *options], stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def query(expression):
            alive = all(process.poll() is None for process in processes)
            assert alive, (folder / "prometheus.log").read_text()
            path = "/api/v1/query?" + urllib.parse.urlencode({"query": expression})
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                try:
                    connection.request("GET", path)
                except ConnectionRefusedError:
                    return []
                if (response := connection.getresponse()).status == 503:  # it is starting
                    return []
                result = json.load(response)["data"]["result"]
            return [(series["metric"], float(series["value"][1])) for series in result]

        yield query
