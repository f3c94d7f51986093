"""Has all the node's GPUs follow a change of the config or of a cap, under running jobs too."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from gpuhooks.hardware.device import Gpu, Settings
from gpuhooks.hardware.errors import NotInstalled
from gpuhooks.node.control import orders, wake
from gpuhooks.node.control.claims import Claim, ClaimedGpu, Claims
from gpuhooks.node.control.orders import ALL, Orders
from gpuhooks.node.control.reconcile import Outcome, why_not_restored
from gpuhooks.node.lifecycle import expiry, node_config, opening
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.site import config_now
from gpuhooks.policy.config import Config
from gpuhooks.system import schema, watchdog
from gpuhooks.system.deadline import Call, Deadline, TimedOut, calls_for, wait_for_most
from gpuhooks.system.errors import EXPECTED
from gpuhooks.system.layout import Layout

_LAG_S = 10.0  # so long after the last GPU that answered, one that has not is taken to hang
_SPOOL_S = 1.0


def run(layout: Layout) -> watchdog.Result:
    """For the helper that the sampler starts after an edit, and that a cap's expiry starts."""

    def work(link: watchdog.Link) -> None:
        claims = Claims(layout)
        config = node_config.load(claims, None, None).config
        site = next((claim.site for claim in claims.live()), None)
        with Worker(layout, site or node_config.site(claims, config), link, "follow", None) as w:
            finish(w, follow(w, config))

    return watchdog.supervise(work, watchdog.remembered_deadline(layout), time.monotonic())


def after_hook(worker: Worker) -> None:
    """A hook has dealt with its own GPUs. This does the others, where nothing has yet."""
    site = worker.site
    config = config_now(worker.layout, site) if site.config_path or site.slurm_conf else None
    standing = take_config(worker, config)
    if standing.followed != _crc32(config) or standing.caps.are_due():
        follow(worker, config)
    else:
        worker.reconcile(lifted := lift_baselines(worker, config), lifted)
        expiry.ensure(worker.layout, worker.log)


def finish(worker: Worker, troubles: Iterable[str]) -> None:
    for trouble in troubles:
        worker.link.say(trouble)
        worker.link.failed()
    worker.events.flush()
    worker.link.done()
    for _ in worker.linger():
        pass


def follow(worker: Worker, config: Config | None) -> list[str]:
    """Return what could not be done. It applies no baseline, which is a Prolog's or `recover`'s."""
    standing = take_config(worker, config)
    lifted = lift_baselines(worker, config)
    described, unreached = {}, None
    if standing.has_ceilings:
        try:
            described = describe_all(worker, worker.deadline)
        except NotInstalled:  # a node with no GPU may have the same config as the others
            pass
        except EXPECTED as error:
            unreached = str(error)
    return reconcile_all(worker, config, described, lifted, unreached)


@contextlib.contextmanager
def editing(worker: Worker) -> Iterator[Orders]:
    try:
        recalled = orders.load_or_recall(worker.layout)
    except schema.Unreadable as error:
        worker.log.error("caps_lost", error=str(error))
        worker.link.say(f"the cap from before the reboot is lost: {error}")
        recalled = Orders()
    with worker.claims.lock(), orders.editing(worker.layout, recalled) as standing:
        yield standing


def take_config(worker: Worker, config: Config | None, gpus: Iterable[Gpu] = ()) -> Orders:
    """Tell the reconcile of the config, unless that is None, and of these GPUs."""
    with editing(worker) as standing:
        if config:
            standing.take_config(config, worker.layout.node)
        for gpu in gpus:
            standing.take_gpu(gpu, config, worker.layout.node)
    return standing


def has_left_enforce(config: Config | None, claim: Claim) -> bool:
    if config is None or not (config.is_given and claim.follows_config):
        return False
    return not config.may_enforce_for(claim.job)


def lift_baselines(worker: Worker, config: Config | None) -> dict[str, ClaimedGpu]:
    """Return the GPUs that are to lose theirs, and their governor, at their next reconcile."""
    claims, lifted = worker.claims, []
    with claims.lock():
        for claim in claims.live():
            gpus = [gpu for gpu in claim.gpus if gpu.baseline or claim.governs(gpu.uuid)]
            # A Prolog that is still at work would write its own copy of the claim over ours.
            if gpus and claim.started and has_left_enforce(config, claim):
                for gpu in gpus:
                    gpu.baseline = Settings()
                    claims.journals.mark_dirty(gpu.uuid)
                    lifted.append(gpu.uuid)
                claim.governing = None
                claims.save(claim)
                wake.poke(worker.layout)
                worker.expect(gpus)
    if config and config.is_given and not config.may_enforce_on(worker.layout.node):
        lifted += [uuid for uuid, journal in claims.journals.readable() if journal.baseline]
    return {uuid: ClaimedGpu(uuid, baseline=Settings()) for uuid in lifted}


def describe_all(worker: Worker, patience: Deadline) -> dict[int, Call[Gpu]]:
    count = Call(worker.backend.count).result(patience)
    return calls_for(worker.backend.describe, range(count))


def reconcile_all(
    worker: Worker,
    config: Config | None,
    described: Mapping[int, Call[Gpu]],
    lifted: Mapping[str, ClaimedGpu],
    none_reached: str | None,
    before_each: Callable[[Gpu], None] = lambda _: None,
) -> list[str]:
    """Reconcile each GPU that has or had a ceiling, as soon as it has answered.

    Return what could not be done. `none_reached` says why the driver gave no list of GPUs.
    """
    claims, outcomes = worker.claims, dict[str, Call[Outcome]]()
    capped = {uuid for uuid, journal in claims.journals.readable() if journal.ceiling_w}
    spared = claims.held_by_torn_claims()

    def one(index: int) -> str:
        # Even a job whose claim is torn gives way to a ceiling.
        gpu = described[index].result(worker.deadline)
        before_each(gpu)
        carrier = gpu.carriers().get("power", gpu.uuid)
        if take_config(worker, config, [gpu]).ceiling_w(carrier) or carrier in capped:
            outcomes.update(worker.start_reconcile([carrier], lifted))
        return gpu.uuid

    asked = calls_for(one, described)
    wait_for_most(asked.values(), worker.deadline, _LAG_S)
    has_silent = not all(call.succeeded() for call in asked.values())
    # The search for a silent GPU by its UUID would only be waited for a second time.
    rest = {*lifted, *(() if has_silent else capped)} - outcomes.keys() - spared
    started = {**outcomes, **worker.start_reconcile(rest, lifted)}
    wait_for_most(started.values(), worker.deadline, _LAG_S)

    unreached, names = {ALL: none_reached} if none_reached else {}, {}
    for index, call in asked.items():
        try:
            names[call.result(Deadline(0))] = f"GPU {index}"
        except EXPECTED as error:
            unreached[str(index)] = str(error)
            worker.start("wait for a GPU that is late", call.join)  # for the deadline at most
    troubles = [orders.not_reached(index, why) for index, why in unreached.items()]
    for uuid, outcome in worker.outcomes(started, Deadline(0)).items():
        if why := (outcome and outcome.over_ceiling) or why_not_restored(outcome):
            troubles.append(f"{names.get(uuid, uuid)} may not have the limit that it should: {why}")
    _close(worker, config, unreached)
    update_records(worker, started)
    return troubles


def update_records(worker: Worker, uuids: Collection[str]) -> None:
    """So that the report of a job that is still running has its new timeline."""

    def update() -> None:
        for claim in worker.claims.live():
            if claim.sampled and not claim.recorded_gpus.keys().isdisjoint(uuids):
                # Its Epilog is closing the record, or the spool is full: no fault of the GPUs'.
                with contextlib.suppress(TimedOut, OSError):
                    opening.save_record(worker, claim.id)

    if uuids:
        worker.wait_for(worker.start("update the records", update), Deadline(_SPOOL_S))


def _close(worker: Worker, config: Config | None, unreached: dict[str, str]) -> None:
    """Whatever has failed is tried again by `recover`, and not by every hook."""
    with editing(worker) as standing:
        standing.followed, standing.unreached = _crc32(config), unreached
        # One that has run out only since its GPUs' reconcile stays, to be due again.
        if expired := standing.caps.drop_expired(by=worker.began_at):
            worker.log.info("cap_expired")
    if expired:
        with worker.trying("forget the cap that has expired"):
            Call(lambda: orders.keep_caps(worker.layout)).result(worker.deadline, "the disk")
    expiry.ensure(worker.layout, worker.log)


def _crc32(config: Config | None) -> int:
    return (config and config.crc32) or 0
