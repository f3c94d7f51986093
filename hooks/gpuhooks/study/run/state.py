"""Where a run keeps its claim, its log and its record."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace

import psutil

from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.vendors import count_simulated
from gpuhooks.node.control import wake
from gpuhooks.node.site import Site, site_for
from gpuhooks.policy.config import Config
from gpuhooks.policy.loader import find_config
from gpuhooks.slurm.conf import find_slurm_conf
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout, user_records

_HELPERS_END_S = 2


@contextlib.contextmanager
def state_for(node: Layout, config: Config, simulate: str | None) -> Iterator[tuple[Layout, Site]]:
    """Root on real GPUs shares the node's claims. Anyone else gets a private, passing copy."""
    if os.geteuid() == 0 and not simulate:
        site = site_for(config, node)
        if config.path == find_config(find_slurm_conf(os.environ)):  # and is no draft
            site.config_path = config.path
        yield node, site
        return
    layout = Layout(tempfile.mkdtemp(prefix="gpuhooks-"), node.node)
    # MPS takes no pipe folder under /tmp, and a socket's path has at most 107 bytes.
    places = (os.environ.get("XDG_RUNTIME_DIR"), "/dev/shm")
    if place := next((path for path in places if path and os.access(path, os.W_OK)), None):
        layout.mps = tempfile.mkdtemp(prefix="gpuhooks-", dir=place)
    try:
        site = site_for(config, layout)
        site = replace(site, spool=user_records(), archive=None, admin_gid=None)
        site = replace(site, ledger=None, textfile=None, dcgm_mapping=None)
        site.log = layout.default_log
        if simulate:
            count_simulated(simulate)
            site.simulation = Simulation(layout.simulator, node.node, simulate)
        yield layout, site
    finally:
        try:
            _let_helpers_end(layout)
            _print_crashes(layout)
        finally:
            for folder in (layout.mps, layout.root):
                shutil.rmtree(folder, ignore_errors=True)  # a stuck helper may still write there


def _let_helpers_end(layout: Layout) -> None:
    """The sampler and the filing step's lanes outlast the Epilog by a moment."""
    patience, began = Deadline(_HELPERS_END_S), psutil.Process().create_time()

    def is_helper(process: psutil.Process) -> bool:
        try:
            return process.create_time() >= began and layout.root in process.cmdline()
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            return False

    patience.poll(lambda: not wake.poke(layout))
    helpers = list(filter(is_helper, psutil.process_iter()))
    patience.poll(lambda: not any(map(is_helper, helpers)))  # an ended one has no arguments


def _print_crashes(layout: Layout) -> None:
    """The log is about to be removed, and a bug's traceback must not go with it."""
    try:
        with open(f"{layout.default_log}/{layout.node}.log", "rb") as log:
            lines = log.readlines()
    except FileNotFoundError:
        return
    for line in lines:
        try:
            event = json.loads(line)
        except ValueError:  # a kill or a full disk has torn it
            continue
        if "exception" in event:
            print(f"gpuhooks: internal error in the {event['hook']}:", file=sys.stderr)
            print(event["exception"], file=sys.stderr)
