"""gpuhooks status"""

from __future__ import annotations

import argparse
import contextlib
import os
from typing import Any

from gpuhooks.admin.doctor.sampler import comes_up
from gpuhooks.cli import common
from gpuhooks.node.capture import wake
from gpuhooks.node.control.claims import Claims, split_id
from gpuhooks.policy import loader
from gpuhooks.policy.config import Config, parse_config
from gpuhooks.records import ledger, store
from gpuhooks.system import files
from gpuhooks.system.errors import InputError
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import paint, printable, table

HELP = "this node's claims, settings in force, dirty GPUs and sampler; it never calls the driver"
EXAMPLE = """\
gpuhooks status
gpuhooks status --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    layout = common.need_node_owner(args)
    others = files.names_in(os.path.dirname(layout.run))
    if others and layout.node not in others:
        common.warn(
            f"the hooks have run here as {', '.join(others)}, not {layout.node}: see --node"
        )
    claims = Claims(layout)
    config = _config_in_use(args, layout)
    needed = any(claim.sampled for claim in claims.live())
    running = comes_up(layout) if needed else wake.poke(layout)
    status: dict[str, Any] = {
        "node": layout.node,
        "mode": config.mode,
        "claims": [_claim(claims, name) for name in claims.live_ids()],
        "gpus": [
            _gpu(claims, uuid)
            for uuid in sorted({*claims.journals.journalled(), *claims.journals.dirty()})
        ],
        "sampler": {
            "running": running,
            "needed": needed and any(claim.sampled for claim in claims.live()),  # after any wait
            "pid": _sampler_pid(layout) if running else None,
        },
        "unclosed_jobs": [split_id(name)[0] for name in claims.ended_ids()],
        "unarchived_records": len(store.Index(layout.outbox).entries()),
        "ledger_waiting": ledger.waiting(layout, config.paths.archive, config.paths.ledger),
    }
    troubled = any(gpu["dirty"] for gpu in status["gpus"]) or status["sampler"]["needed"] > running
    if args.json:
        common.print_json(status)
    else:
        _print(status, troubled)
    return int(troubled)


def _config_in_use(args: argparse.Namespace, layout: Layout) -> Config:
    path = common.config_path(args)
    try:
        return parse_config(path, loader.read_trusted) if path else Config()
    except InputError as error:
        common.warn(str(error))
        return loader.last_good(layout) or Config()


def _claim(claims: Claims, name: str) -> dict[str, Any]:
    claim = claims.load(name)
    return {
        "job_id": split_id(name)[0],
        "user": claim and claim.job.user,
        "state": "running" if claim and claim.started else "starting" if claim else "unreadable",
        "gpus": [hold.uuid for hold in claim.holds] if claim else [],
    }


def _gpu(claims: Claims, uuid: str) -> dict[str, Any]:
    journal, stuck = claims.journals.load(uuid), claims.journals.stuck(uuid)
    return {
        "uuid": uuid,
        "simulated": bool(journal and journal.simulation),
        "in_force": journal and str(journal.in_force),
        "job_id": split_id(journal.holder)[0] if journal and journal.holder else None,
        "changed": sorted(journal.before) if journal else None,
        "dirty": stuck is not None or journal is None,
        "stuck": stuck or {},
    }


def _sampler_pid(layout: Layout) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int(files.read(f"{layout.private}/sampler.pid", 20))
    return None


def _print(status: dict[str, Any], troubled: bool) -> None:
    sampler = status["sampler"]
    stopped = paint("NOT RUNNING", "red") if sampler["needed"] else "not needed"
    print(f"Node {status['node']}, mode {status['mode']}")
    print(f"Sampler: {'running, PID ' + str(sampler['pid']) if sampler['running'] else stopped}")
    rows = [(c["job_id"], c["user"], c["state"], " ".join(c["gpus"])) for c in status["claims"]]
    common.print_lines(table([("Job", "User", "Claim", "GPUs"), *rows]) if rows else ["No claims"])
    for gpu in status["gpus"]:
        whose = f"for job {gpu['job_id']}" if gpu["job_id"] else "as the baseline"
        line = f"{gpu['in_force']} {whose}" if gpu["in_force"] else "nothing in force"
        if gpu["dirty"]:
            why = "; ".join(f"{name}: {why}" for name, why in gpu["stuck"].items())
            line += f"; DIRTY ({why or 'a change is under way, or its driver call is stuck'})"
        line = printable(f"{gpu['uuid']}{' (simulated)' * gpu['simulated']}: {line}")
        print(paint(line, "red") if gpu["dirty"] else line)
    if not status["gpus"]:
        print("No settings in force")
    if status["unclosed_jobs"]:
        print(
            f"Records waiting for a restore or for disk space: {' '.join(status['unclosed_jobs'])}"
        )
    if status["unarchived_records"]:
        print(f"Records waiting for the archive: {status['unarchived_records']}")
    if status["ledger_waiting"]:
        print("Lines are waiting for the shared ledger")
    if troubled:
        print("To repair: gpuhooks recover")
