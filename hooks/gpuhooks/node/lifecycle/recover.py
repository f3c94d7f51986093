"""Repair: drop dead claims, reconcile every GPU we have a say on, and restart the sampler."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable

from gpuhooks.hardware.device import Settings
from gpuhooks.node.control.claims import ClaimedGpu, Claims, split_id
from gpuhooks.node.control.reconcile import why_not_restored
from gpuhooks.node.health import register
from gpuhooks.node.lifecycle import (
    closing,
    following,
    last_steps,
    node_config,
    quarantine,
    releasing,
)
from gpuhooks.node.lifecycle.gate import Gate
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.mps import daemons
from gpuhooks.policy.baseline import baseline_for
from gpuhooks.policy.config import Config
from gpuhooks.slurm import controller
from gpuhooks.slurm.job import Job
from gpuhooks.system import watchdog
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running
from gpuhooks.system.text import printable

_HEALTH_CHECK_S = 55.0  # slurmd kills a HealthCheckProgram after a minute
_CONTROLLER_S = 25.0
_LAG_S = 2.0  # a GPU that is this far behind the others gets its baseline next time
_MPS_S = 10.0  # for a daemon to be stopped or replaced


def run(layout: Layout, slurm_conf: str | None, config_path: str | None) -> watchdog.Result:
    """The sampler names no slurm.conf: the claims then say all that is needed."""
    layout.create()
    seconds = min(watchdog.remembered_deadline(layout) + _CONTROLLER_S, _HEALTH_CHECK_S)
    work = functools.partial(_recover, layout, slurm_conf, config_path)
    return watchdog.supervise(work, seconds, time.monotonic())


def _recover(
    layout: Layout, slurm_conf: str | None, config_path: str | None, link: watchdog.Link
) -> None:
    claims, config = Claims(layout), Config()
    if slurm_conf:
        loaded = node_config.load(claims, slurm_conf, config_path)
        config = loaded.config
        if loaded.problem:
            link.say(loaded.problem)
    site = node_config.site(claims, config)
    site.slurm_conf = slurm_conf or site.slurm_conf
    with Worker(layout, site, link, "recover", None) as worker:
        _repair(worker, config, slurm_conf)


def _repair(worker: Worker, config: Config, slurm_conf: str | None) -> None:
    claims, link = worker.claims, worker.link
    with worker.trying("hold the GPUs to their ceiling"):  # first, as the controller may be slow
        for shortfall in following.follow(worker, config if slurm_conf else None):
            link.say(shortfall)
            link.failed()
    with worker.trying("look after the MPS daemons"):
        _repair_mps(worker)
    dead = _dead_claims(worker, slurm_conf)
    link.shorten(worker.site.deadline_s)

    if dead:
        why = "no Epilog came: the job was found gone, and its energy is counted until then"
        releasing.end_claims(worker, dead, closing.Ending(why_incomplete=why))
        link.say(
            f"dropped the claims of jobs that are gone: {', '.join(split_id(d)[0] for d in dead)}"
        )
    known = {gpu.uuid: gpu for name in claims.ended_ids() for gpu in _changed_by(claims, name)}
    with worker.trying("find the GPUs' baselines"):
        known.update(_baselines(worker, config, known))
    was_dirty = claims.journals.dirty()
    uuids = {*known, *was_dirty, *claims.journals.journalled()} - claims.held_by_torn_claims()
    worker.expect(gpu for claim in claims.live() for gpu in claim.gpus)
    worker.expect(gpu for gpu in known.values() if gpu.nvml_index is not None)
    outcomes = worker.reconcile(uuids, known)
    for uuid, outcome in outcomes.items():
        if trouble := why_not_restored(outcome):
            link.say(f"{uuid} is still dirty: {trouble}")
            link.failed()
        elif uuid in was_dirty:
            link.say(f"{uuid} is clean again")
    if worker.site.slurm_conf:  # else the node has had only jobs of `gpuhooks run`
        with worker.trying("look after the GPUs' health"):
            _review_health(worker, outcomes)
    last_steps.run(worker, after_return=False)
    last_steps.linger(worker)


def _review_health(worker: Worker, uuids: Iterable[str]) -> None:
    gate = Gate(worker)
    is_whole = gate.examine_all()
    gate.note_restores(uuids)
    for chart in register.load(worker.layout).sick:
        worker.link.say(printable(f"{chart.name} is sick: {chart.sick[0].cause}"))
    quarantine.drain(worker, quarantine.within_the_hook(worker), may_resume=is_whole)


def _repair_mps(worker: Worker) -> None:
    """This leaves dirty the GPUs whose compute mode has to change, for the reconcile after it."""
    claims, site = worker.claims, worker.site
    for daemon in daemons.daemons(claims, site):
        with worker.trying(f"repair the MPS daemon {daemon.name}"):
            if done := daemons.repair(claims, daemon, site, worker.deadline.within(_MPS_S)):
                worker.log.warning("mps_repaired", daemon=daemon.name, what=done)
                worker.link.say(f"{daemon.name}: {done}")


def _changed_by(claims: Claims, name: str) -> list[ClaimedGpu]:
    claim = claims.load(name)
    return [gpu for gpu in claim.gpus if gpu.journal] if claim else []


def _dead_claims(worker: Worker, slurm_conf: str | None) -> list[str]:
    """Listed before the controller is asked, so that its answer is never older than a claim."""
    dead, questions = [], {}
    for name in worker.claims.live_ids():
        (job_id, born), claim = split_id(name), worker.claims.load(name)
        if claim is None and (problem := worker.claims.problem(name)):
            worker.link.say(problem)
        if claim and claim.job.runner_pid:
            dead += [] if is_running(claim.job.runner_pid, born) else [name]
        elif claim or (slurm_conf and job_id.isdecimal()):
            stub = Job(job_id, worker.layout.node, 0, 0, "", slurm_conf=slurm_conf or "")
            questions[name] = Call(
                functools.partial(controller.has_left, claim.job if claim else stub)
            )
    patience = Deadline(_CONTROLLER_S)
    for name, question in questions.items():
        try:
            dead += [name] if question.result(patience, "the controller") else []
        except Failure as error:
            worker.link.say(f"job {split_id(name)[0]} is taken to be alive: {error}")
    return dead


def _baselines(
    worker: Worker, config: Config, known: dict[str, ClaimedGpu]
) -> dict[str, ClaimedGpu]:
    claims = worker.claims
    if config.all_off:
        wanted = dict.fromkeys(claims.journals.journalled(), Settings())
    elif config.baseline or (config.path and claims.journals.journalled()):
        gpus = worker.backend.inventory(worker.deadline, lag_s=_LAG_S).gpus
        baselines = {gpu.uuid: baseline_for(config, gpu, worker.layout.node) for gpu in gpus}
        changed = claims.journals.journalled()
        wanted = {
            uuid: baseline or Settings()
            for uuid, baseline in baselines.items()
            if baseline is not None or uuid in changed
        }
    else:
        return {}
    return {
        uuid: replace(known.get(uuid, ClaimedGpu(uuid)), baseline=baseline)
        for uuid, baseline in wanted.items()
        if not claims.on(uuid)
    }
