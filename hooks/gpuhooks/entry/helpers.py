"""The background processes. Each loads only its own code."""

from __future__ import annotations

from gpuhooks.system.layout import Layout


def sampler(root: str, node: str) -> int:
    from gpuhooks.node.capture.helpers import Helpers
    from gpuhooks.node.capture.sampler import Sampler

    layout = Layout(root, node)
    Sampler(layout, Helpers(layout).start).run()
    return 0


def bridge(root: str, node: str, simulation: str) -> int:
    from gpuhooks.node.capture.bridge import serve

    serve(simulation)
    return 0


def gpu_counters(root: str, node: str, simulation: str) -> int:
    from gpuhooks.node.capture.gpu_counters import serve

    serve(simulation)
    return 0


def filing(root: str, node: str, request: str) -> int:
    from gpuhooks.node.filing.request import Request
    from gpuhooks.node.filing.step import Filing
    from gpuhooks.system import schema

    Filing(Layout(root, node), schema.loads(Request, request)).run()
    return 0


def snapshots(root: str, node: str, sampler_pid: str) -> int:
    from gpuhooks.node.filing.snapshots import Snapshots

    Snapshots(Layout(root, node)).run(int(sampler_pid))
    return 0


def cancel(
    root: str, node: str, claim_id: str, het_leader: str, slurm_conf: str, reason: str, state: str
) -> int:
    from gpuhooks.node.control.claims import split_id
    from gpuhooks.node.lifecycle.cancel import run
    from gpuhooks.slurm.job import Job

    job = Job(split_id(claim_id)[0], node, 0, 0, "", het_leader=het_leader, slurm_conf=slurm_conf)
    run(Layout(root, node), claim_id, job, reason, claimed=state == "claimed")
    return 0


def drain(root: str, node: str, slurm_conf: str, config_path: str, log: str, aim: str) -> int:
    from gpuhooks.node.health.drain import keep_trying
    from gpuhooks.node.site import Site

    site = Site("", log, slurm_conf=slurm_conf, config_path=config_path or None)
    keep_trying(Layout(root, node), site, may_resume=aim == "resume")
    return 0


def idle(root: str, node: str, claim_id: str) -> int:
    from gpuhooks.node.lifecycle.idle import run

    run(Layout(root, node), claim_id)
    return 0


def recover(root: str, node: str) -> int:
    from gpuhooks.node.lifecycle.recover import run

    run(Layout(root, node), None, None)
    return 0


def follow(root: str, node: str) -> int:
    from gpuhooks.node.lifecycle.following import run

    result = run(Layout(root, node))
    return int(result.failed or not result.done)


def govern(root: str, node: str, claim_id: str) -> int:
    from gpuhooks.node.lifecycle.governing import run

    run(Layout(root, node), claim_id)
    return 0


def expiry(root: str, node: str) -> int:
    from gpuhooks.node.lifecycle.expiry import run

    run(Layout(root, node))
    return 0


def hold(*terms: str) -> int:
    from gpuhooks.node.hold.process import main

    return main(*terms)
